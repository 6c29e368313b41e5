"""The `bundle` command."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pgdl_gan import outputs
from pgdl_gan.cli.tables import format_file_size
from pgdl_gan.competition.bundle import get_shareable_test_set, write_submission
from pgdl_gan.competition.hosting import DEFAULT_QUEUE_SECONDS, collect_competition_files, compute_time_limit
from pgdl_gan.competition.packing import write_zip
from pgdl_gan.competition.self_check import check_submission
from pgdl_gan.config.settings import Settings
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.runtime import start_backend
from pgdl_gan.tasks.layout import Task


def bundle_submission(
    tasks: Sequence[Task], output_path: Path, measure: str, settings: Settings, max_bytes: int
) -> None:
    outputs.BUNDLE.check_writable(output_path)
    if settings.recipe.get("backbone"):
        raise PgdlError("A submission may use the training set alone, so it cannot have a backbone.")
    test_sets, fingerprints = {}, {}
    for task in tasks if measure == SYNTHETIC else ():
        start_backend()
        from pgdl_gan.evaluation.task_evaluator import TaskEvaluator

        evaluator = TaskEvaluator(task, settings)
        fingerprints[task.name] = evaluator.training.fingerprint
        test_sets[evaluator.training.fingerprint] = get_shareable_test_set(evaluator.test_set, evaluator.training)
    with outputs.BUNDLE.open_file(output_path) as file:
        options = {"measure": measure, "recipe": settings.recipe, "budget": settings.budget}
        fractions = write_submission(file, options, test_sets, max_bytes)
        check_submission(file, tasks)
    for name, fingerprint in fingerprints.items():
        fraction = fractions[fingerprint]
        note = f", subsampled to {fraction:.0%} to fit {max_bytes / 1e6:g} MB" * (fraction < 1)
        print(f"{name}: {test_sets[fingerprint].subsample(fraction).describe()}{note}")
    print(f"Wrote {output_path} ({format_file_size(output_path)}). It passed a test run in a temporary directory.")
    if not test_sets:
        print("It has no synthetic test set, so it needs current TensorFlow, not the competition's own image.")


def bundle_competition(tasks: Sequence[Task], output_path: Path) -> None:
    with outputs.BUNDLE.open_file(output_path) as file:
        write_zip(file, collect_competition_files(tasks))
    print(
        f"Wrote {output_path} ({format_file_size(output_path)}). Upload it to Codabench as a competition. "
        "It contains the ground truth: keep it private."
    )
    print(
        f"A run may take {compute_time_limit(tasks):,} s, and Codabench's default queue stops one at "
        f"{DEFAULT_QUEUE_SECONDS} s. Create a queue of your own, start a worker for it, and select it in the details."
    )
