"""Finds tasks in either layout: the competition's or DEMOGEN's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.tasks.demogen import DemogenTask, find_demogen_tasks
from pgdl_gan.tasks.ground_truth import GroundTruth, read_ground_truth
from pgdl_gan.tasks.layout import Task, list_tasks, require_directory, select_tasks


def list_tasks_in_any_layout(data: Path, dataset: str | None = None) -> Sequence[Task]:
    """Return all tasks in the directory `data`. `dataset` overrides the training set of DEMOGEN's tasks."""
    return list_tasks(require_directory(data)) or find_demogen_tasks(require_directory(data), dataset)


def find_tasks_in_any_layout(data: Path, names: Iterable[str] = (), dataset: str | None = None) -> list[Task]:
    """Return the tasks in the directory `data` that have these `names`, or all of them."""
    return select_tasks(list_tasks_in_any_layout(data, dataset), names, data)


def has_ground_truth(task: Task) -> bool:
    """Return whether the test accuracies of the models of `task` are known."""
    return isinstance(task, DemogenTask) or bool(task.ground_truth_path)


def load_ground_truth(task: Task) -> GroundTruth:
    """Return the hyperparameters and accuracies of the models of `task`."""
    if isinstance(task, DemogenTask):
        return task.load_ground_truth()
    if not task.ground_truth_path:
        raise PgdlError(f"{task.directory} has no model_configs.json, so its models' test accuracies are not known.")
    return read_ground_truth(task.ground_truth_path)
