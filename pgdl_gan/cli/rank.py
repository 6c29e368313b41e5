"""The `rank` command."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pgdl_gan import outputs
from pgdl_gan.cli.estimates import print_estimates
from pgdl_gan.evaluation.model_evaluator import ModelEvaluator, evaluate_models
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.portable.files import read_json
from pgdl_gan.reporting.html_report import REPORT_FILE, check_report_writable, write_report
from pgdl_gan.reporting.tables import write_csv
from pgdl_gan.reporting.task_report import TaskReport
from pgdl_gan.tasks.ground_truth import GroundTruth, parse_finite_number

RANKING_FILE = "ranking.csv"


def _read_test_accuracies(path: Path, model_names: list[str]) -> dict[str, float]:
    content = read_json(path)
    accuracies = {
        name: parse_finite_number(content.get(name), f"{path}: the accuracy of {name}") for name in model_names
    }
    for name, accuracy in accuracies.items():
        if not 0 <= accuracy <= 1:
            raise PgdlError(f"{path}: the accuracy of {name} is {accuracy:g}. Expected a fraction from 0 to 1.")
    return accuracies


def rank_models(
    model_paths: Mapping[str, Path], evaluator: ModelEvaluator, output_directory: Path, accuracy_path: Path | None
) -> None:
    """Write the ranking and the report. If some models fail, rank the others and then raise `PgdlError`."""
    test_accuracies = _read_test_accuracies(accuracy_path, list(model_paths)) if accuracy_path else None
    dataset_name = Path(os.path.abspath(evaluator.source)).name
    outputs.RANKING_TABLE.check_writable(output_directory / RANKING_FILE)
    check_report_writable(output_directory, dataset_name, bool(test_accuracies), has_frechet=False)
    failures: list[PgdlError] = []
    if results := evaluate_models(model_paths, evaluator, failures.append):
        report = TaskReport(dataset_name, SYNTHETIC, results, evaluator.set_seconds)
        if evaluator.test_sets:
            dataset, test_set = next(iter(evaluator.test_sets.values()))
            report.measure_label = test_set.label
            report.add_test_set(test_set, dataset.examples)
        if test_accuracies:
            accuracies = report.get_column("training_accuracy"), np.array([test_accuracies[name] for name in results])
            report.add_ground_truth(GroundTruth(accuracy_path, list(results), *accuracies, {}, {}))
        write_csv(output_directory / RANKING_FILE, report.ranking, outputs.RANKING_TABLE)
        write_report(output_directory, [report])
        print_estimates(report, list_models=True)
        print(f"\nIn {output_directory}: {RANKING_FILE}, {REPORT_FILE} and figures/")
    if failures:
        raise PgdlError("\n".join(map(str, failures)))
