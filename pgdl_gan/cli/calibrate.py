"""The `calibrate` command."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pgdl_gan import outputs
from pgdl_gan.baselines.names import SIGNATURES
from pgdl_gan.cli.tables import print_table
from pgdl_gan.config.settings import Settings
from pgdl_gan.evaluation.calibration import Calibration, describe_refit
from pgdl_gan.evaluation.results import check_results_writable
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.reporting.tables import read_model_table, write_csv
from pgdl_gan.runtime import start_backend
from pgdl_gan.tasks.discovery import find_tasks_in_any_layout, load_ground_truth
from pgdl_gan.tasks.layout import Task

HEADER = ["Task", "Models", "Fit", "Adjusted R2", "10-fold R2", "R2 of y = x", "Kendall's tau"]


@dataclass(frozen=True)
class ModelGroup:
    """The models of one task or CSV file."""

    name: str
    model_names: list[str]
    features: np.ndarray
    target: np.ndarray | None
    """None when a calibration is applied."""
    relabel: bool | None = None


def _read_group(path: Path, is_fitting: bool) -> ModelGroup:
    table = read_model_table(path, require_test_accuracy=is_fitting)
    target = table["test_accuracy"].to_numpy() if is_fitting else None
    return ModelGroup(path.stem, list(table["model"]), table["synthetic_accuracy"].to_numpy(), target)


def _evaluate_group(
    task: Task, output_directory: Path, measure: str, is_fitting: bool, settings: Settings
) -> ModelGroup:
    start_backend()
    from pgdl_gan.evaluation.task_evaluator import create_task_evaluator

    model_names, target, is_synthetic = (
        [directory.name for directory in task.list_model_directories()],
        None,
        measure == SYNTHETIC,
    )
    if is_fitting:
        ground_truth = load_ground_truth(task)
        indices = ground_truth.align_predictions(
            {name: index for index, name in enumerate(model_names)}, task.directory
        )
        target = (ground_truth.test_accuracy if is_synthetic else ground_truth.gaps)[np.argsort(indices)]
    evaluator = create_task_evaluator(task, settings)
    results = evaluator.measure(measure, output_directory)
    results.raise_failures()
    features = results.get_values("accuracy" if is_synthetic else "value")
    relabel = evaluator.test_set.meta["relabel"] if is_synthetic else None
    return ModelGroup(task.name, model_names, np.array([features[name] for name in model_names]), target, relabel)


def _write_predictions(path: Path, group: ModelGroup, calibration: Calibration) -> None:
    is_synthetic = calibration.measure == SYNTHETIC
    target_name = "test_accuracy" if is_synthetic else "gap"
    columns = {
        "model": group.model_names,
        "synthetic_accuracy": group.features if is_synthetic else None,
        f"predicted_{target_name}": calibration(group.features),
        target_name: group.target,
    }
    table = pd.DataFrame({name: values for name, values in columns.items() if values is not None})
    write_csv(path, table, outputs.CALIBRATION_TABLE)


def _fit_groups(group_names: Sequence[str], groups: Iterable[ModelGroup], output_directory: Path, measure: str) -> None:
    from pgdl_gan.reporting import experiments, figures

    for name in group_names:
        outputs.CALIBRATION_TABLE.check_writable(output_directory / f"{name}.{measure}.fitted.csv")
        outputs.CALIBRATION.check_writable(output_directory / f"{name}.{measure}.calibration.json")
        figures.check_figure_writable(output_directory, f"{name}.{measure}.calibration")
    rows = []
    for group in groups:
        assert group.target is not None
        stem = f"{group.name}.{measure}"
        fit = replace(Calibration.fit(group.features, group.target, measure), relabel=group.relabel)
        _write_predictions(output_directory / f"{stem}.fitted.csv", group, fit)
        fit.save(output_directory / f"{stem}.calibration.json")
        figure = experiments.plot_calibration(group.name, group.features, group.target, fit)
        figures.save_figure(figure, output_directory, f"{stem}.calibration")
        line = f"{fit.slopes[0]:.4f} x {fit.intercept:+.4f}" if measure == SYNTHETIC else f"{len(fit.slopes)} features"
        scores = (fit.adjusted_r2, fit.ten_fold_r2, fit.identity_r2, fit.kendall_tau)
        rows.append(
            [group.name, str(fit.models), line, *("-" if score is None else f"{score:.4f}" for score in scores)]
        )
    print_table(HEADER, rows)
    print(
        f"\nIn {output_directory}: <task>.{measure}.calibration.json for --apply, <task>.{measure}.fitted.csv "
        "and figures/"
    )


def _apply_to_groups(
    group_names: Sequence[str],
    groups: Iterable[ModelGroup],
    output_directory: Path,
    calibration: Calibration,
    calibration_path: Path,
) -> None:
    paths = {name: output_directory / f"{name}.{calibration.measure}.applied.csv" for name in group_names}
    outputs.CALIBRATION_TABLE.check_writable(*paths.values())
    for group in groups:
        if {calibration.relabel, group.relabel} == {True, False}:
            raise PgdlError(
                f"{calibration_path} was fitted under another estimator: its recipe has relabel={calibration.relabel}, "
                f"and this one has relabel={group.relabel}. {describe_refit(calibration_path)} Pass the same --recipe."
            )
        _write_predictions(paths[group.name], group, calibration)
        predictions = zip(group.model_names, calibration(group.features), strict=True)
        print_table(
            ["Model", "Predicted test accuracy" if calibration.measure == SYNTHETIC else "Predicted gap"],
            [[name, f"{value:.4f}"] for name, value in predictions],
        )
        print(f"Wrote {paths[group.name]}.")


def run_calibration(
    source: Path,
    output_directory: Path,
    task_names: Sequence[str],
    measure: str,
    calibration_path: Path | None,
    dataset: str | None,
    settings: Settings,
) -> None:
    """Fit a calibration to each group of models in `source`, or apply the one in `calibration_path`."""
    calibration = Calibration.load(calibration_path) if calibration_path else None
    measure, is_fitting = calibration.measure if calibration else measure, calibration is None
    if measure not in (SYNTHETIC, *SIGNATURES) or source.is_file() and measure != SYNTHETIC:
        raise PgdlError(f"The measure {measure!r} cannot be calibrated from {source}.")
    groups: Iterable[ModelGroup]
    if source.is_file():
        group_names, groups = [source.stem], [_read_group(source, is_fitting)]
    else:
        tasks = find_tasks_in_any_layout(source, task_names, dataset)
        check_results_writable(output_directory, tasks, measure)
        group_names = [task.name for task in tasks]
        # A generator, so that no task is evaluated before the output paths are checked.
        groups = (_evaluate_group(task, output_directory, measure, is_fitting, settings) for task in tasks)
    if calibration and calibration_path:
        _apply_to_groups(group_names, groups, output_directory, calibration, calibration_path)
    else:
        _fit_groups(group_names, groups, output_directory, measure)
