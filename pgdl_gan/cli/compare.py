"""The `compare` and `augmentation` commands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pgdl_gan import outputs
from pgdl_gan.cli.tables import print_table
from pgdl_gan.config.settings import Settings
from pgdl_gan.evaluation.bootstrap import compute_cmi_interval
from pgdl_gan.evaluation.cmi import compute_cmi, compute_kendall_tau
from pgdl_gan.evaluation.results import check_results_writable
from pgdl_gan.evaluation.task_evaluator import create_task_evaluator
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.reporting import experiments, figures
from pgdl_gan.reporting.tables import write_csv
from pgdl_gan.tasks.discovery import load_ground_truth
from pgdl_gan.tasks.ground_truth import GroundTruth
from pgdl_gan.tasks.layout import Task

AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "real-only": {"augment": "crop", "augment_fakes": False, "flips": "all"},
    "none": {"augment": "none", "flips": "none"},
    "diffaugment": {"augment": "diffaugment", "augment_fakes": True},
}


def _read_complete_ground_truth(task: Task) -> GroundTruth:
    ground_truth = load_ground_truth(task)
    ground_truth.compute_grid_indices()  # raises if the grid is incomplete
    return ground_truth


def _write_rows_and_raise(
    rows: list[dict[str, Any]], path: Path, output_format: outputs.OutputFormat, errors: list[str]
) -> None:
    if rows:
        write_csv(path, pd.DataFrame(rows), output_format)
        print(f"\nWrote {path}.")
    if errors:
        raise PgdlError("\n".join(errors))


def compare_measures(
    tasks: Sequence[Task], output_directory: Path, measures: Sequence[str], settings: Settings
) -> None:
    """Print and write each measure's CMI on each task."""
    ground_truths, csv_path = list(map(_read_complete_ground_truth, tasks)), output_directory / "compare.csv"
    outputs.COMPARISON_TABLE.check_writable(csv_path)
    check_results_writable(output_directory, tasks, *measures)
    rows, errors, cells = [], [], dict[str, dict[str, str]]()
    for task, ground_truth in zip(tasks, ground_truths, strict=True):
        evaluator, gaps, grid = (
            create_task_evaluator(task, settings),
            ground_truth.gaps,
            ground_truth.compute_grid_indices(),
        )
        for measure in dict.fromkeys(measures):
            try:
                results = evaluator.measure(measure, output_directory)
                results.raise_failures()
                values = ground_truth.align_predictions(results.get_values(), task.directory)
            except PgdlError as error:
                errors.append(f"{measure}: {error}")
                continue
            score, low, high = 100 * np.array(
                [compute_cmi(values, gaps, grid), *compute_cmi_interval(values, gaps, grid)]
            )
            rows.append(
                {
                    "task": task.name,
                    "measure": evaluator.get_measure_label(measure),
                    "cmi": score,
                    "cmi_low": low,
                    "cmi_high": high,
                    "kendall_tau": compute_kendall_tau(values, gaps),
                    "seconds_a_model": results.seconds / len(values),
                }
            )
            cells.setdefault(evaluator.get_measure_label(measure), {})[task.name] = (
                f"{score:.1f} ({low:.1f} to {high:.1f})"
            )
    if rows:
        print_table(
            ["CMI (90% interval)", *(task.name for task in tasks)],
            [[label, *(row.get(task.name, "-") for task in tasks)] for label, row in cells.items()],
        )
    _write_rows_and_raise(rows, csv_path, outputs.COMPARISON_TABLE, errors)


def _configure_augmentation(settings: Settings, name: str) -> Settings:
    recipe = {"base": "biggan", "relabel": False} | settings.recipe | {"name": f"gan-{name}"}
    # The reconstruction loss would show the generator unaugmented images, and the random affine augments its samples.
    recipe["gan"] = {"anchor": 0, "pose": 0} | (settings.recipe.get("gan") or {}) | AUGMENTATIONS[name]
    return replace(settings, recipe=recipe)


def compare_augmentations(tasks: Sequence[Task], output_directory: Path, settings: Settings) -> None:
    """Score the paper's plain synthetic accuracy under each GAN augmentation, by the models' `augment` value."""
    ground_truths, csv_path = list(map(_read_complete_ground_truth, tasks)), output_directory / "augmentation.csv"
    outputs.AUGMENTATION_TABLE.check_writable(csv_path)
    check_results_writable(output_directory, tasks, *(f"gan-{name}" for name in AUGMENTATIONS))
    for task in tasks:
        figures.check_figure_writable(output_directory, f"{task.name}.augmentation")
    rows, errors = [], []
    for task, ground_truth in zip(tasks, ground_truths, strict=True):
        groups = np.array(list(map(str, ground_truth.current.get("augment", ["-"] * len(ground_truth.models)))))
        predictions = {}
        for name in AUGMENTATIONS:
            try:
                evaluator = create_task_evaluator(task, _configure_augmentation(settings, name))
                results = evaluator.measure(SYNTHETIC, output_directory, f"gan-{name}")
                results.raise_failures()
                predictions[name] = ground_truth.align_predictions(results.get_values("accuracy"), task.directory)
            except PgdlError as error:
                errors.append(f"{name}: {error}")
                continue
            for group in dict.fromkeys(groups):
                predicted, actual = predictions[name][groups == group], ground_truth.test_accuracy[groups == group]
                scores = {
                    "bias": (predicted - actual).mean(),
                    "mean_absolute_error": np.abs(predicted - actual).mean(),
                    "kendall_tau": compute_kendall_tau(predicted, actual),
                }
                rows.append({"task": task.name, "gan_augmentation": name, "classifier_augmented": str(group), **scores})
        if predictions:
            figure = experiments.plot_augmentation(ground_truth.test_accuracy, predictions, groups)
            figures.save_figure(figure, output_directory, f"{task.name}.augmentation")
    if rows:
        print_table(
            list(rows[0]), [[cell if isinstance(cell, str) else f"{cell:.3f}" for cell in row.values()] for row in rows]
        )
    _write_rows_and_raise(rows, csv_path, outputs.AUGMENTATION_TABLE, errors)
