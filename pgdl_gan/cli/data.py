"""The argument DATA, which is a dataset or a directory of tasks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pgdl_gan.data.datasets import DatasetOptions, read_training_examples
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.tasks.demogen import DemogenTask
from pgdl_gan.tasks.discovery import list_tasks_in_any_layout
from pgdl_gan.tasks.layout import Task, select_tasks


def _read_training_set(task: Task) -> Examples:
    from pgdl_gan.tasks.shards import read_split

    return read_training_examples(task.source) if isinstance(task, DemogenTask) else read_split(task)


def find_training_sets(
    data: str, task_names: Sequence[str], dataset_options: DatasetOptions
) -> dict[str, Callable[[], Examples]]:
    """Return a reader for each training set in `data`, by name."""
    if Path(data).is_dir() and (tasks := list_tasks_in_any_layout(Path(data))):
        return {task.name: partial(_read_training_set, task) for task in select_tasks(tasks, task_names, Path(data))}
    return {data: partial(read_training_examples, data, dataset_options)}
