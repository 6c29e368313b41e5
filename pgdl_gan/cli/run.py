"""The `run` and `report` commands."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pgdl_gan import outputs
from pgdl_gan.cli.estimates import print_estimates
from pgdl_gan.cli.tables import print_table
from pgdl_gan.cli.train import build_test_sets, select_backend
from pgdl_gan.competition.scoring import GroundTruthReaders, check_scores_writable, score_tasks
from pgdl_gan.config.settings import DEFAULT_BUDGET_SECONDS, Settings
from pgdl_gan.evaluation import frechet
from pgdl_gan.evaluation.results import check_results_writable
from pgdl_gan.evaluation.sharding import ShardedEvaluation
from pgdl_gan.evaluation.task_evaluator import TaskEvaluator, create_task_evaluator
from pgdl_gan.portable.console import format_duration
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.progress import track_eta
from pgdl_gan.reporting.html_report import REPORT_FILE, check_report_writable, write_report
from pgdl_gan.reporting.tables import write_csv
from pgdl_gan.reporting.task_report import TaskReport, build_task_report
from pgdl_gan.tasks.discovery import has_ground_truth, load_ground_truth
from pgdl_gan.tasks.layout import Task
from pgdl_gan.training.backend_tensorflow import DistributedBackend

HEADER = ["Task", "Measure", "Models", "CMI", "Kendall's tau", "Mean abs. error", "Coverage", "Synthesis", "Evaluation"]


def _check_outputs(tasks: Sequence[Task], output_directory: Path, measure: str, with_frechet: bool) -> None:
    for task in tasks:
        outputs.PREDICTIONS.check_writable(output_directory / f"{task.name}.predict")
        if measure == SYNTHETIC:
            outputs.RANKING_TABLE.check_writable(output_directory / f"{task.name}.csv")
        check_report_writable(output_directory, task.name, has_ground_truth(task), with_frechet)
    check_results_writable(output_directory, tasks, measure, *[frechet.RESULTS_NAME] * with_frechet)
    if any(map(has_ground_truth, tasks)):
        check_scores_writable(output_directory)


def _evaluate_task(evaluator: TaskEvaluator, measure: str, output_directory: Path, with_frechet: bool) -> TaskReport:
    results = evaluator.measure(measure, output_directory)
    results.raise_failures()
    report = build_task_report(evaluator, measure, results)
    if with_frechet:
        report.frechet_distances = frechet.compute_task_distances(evaluator, output_directory)
    outputs.PREDICTIONS.save_json(output_directory / f"{report.task_name}.predict", results.get_values())
    if report.has_estimates:
        write_csv(output_directory / f"{report.task_name}.csv", report.ranking, outputs.RANKING_TABLE)
    return report


def _format_row(report: TaskReport) -> list[str]:
    metrics = (report.cmi_score, 2), (report.tau, 3), (report.mean_absolute_error, 4), (report.interval_coverage, 2)
    cells = ["-" if value is None else f"{value:.{digits}f}" for value, digits in metrics]
    durations = format_duration(report.test_set_seconds), format_duration(report.evaluation_seconds)
    return [report.task_name, report.measure_label, str(len(report.results)), *cells, *durations]


def _print_summary(reports: Sequence[TaskReport], output_directory: Path, is_scored: bool, settings: Settings) -> None:
    file_names = []
    for report in reports:
        file_names.append(f"{report.task_name}.predict")
        if report.has_estimates:
            file_names.append(f"{report.task_name}.csv")
            print_estimates(report, list_models=not report.ground_truth)
    print()
    print_table(HEADER, list(map(_format_row, reports)))
    print(f"\nIn {output_directory}: {', '.join([*file_names, *['scores.txt'] * is_scored, REPORT_FILE])} and figures/")
    if reports[0].test_set:
        print(f"Synthetic test sets are cached in {settings.cache}.")


def run_tasks(
    tasks: Sequence[Task],
    output_directory: Path,
    measure: str,
    settings: Settings,
    distribute: bool = False,
    with_frechet: bool = False,
) -> None:
    """Evaluate, score and report `tasks`. If some fail, write the others' output and then raise `PgdlError`."""
    start, backend = time.monotonic(), select_backend(distribute)
    if backend.is_chief:
        _check_outputs(tasks, output_directory, measure, with_frechet)
    sharding = None
    if isinstance(backend, DistributedBackend) and backend.replicas > 1:
        sharding = ShardedEvaluation(backend, measure)
        if measure == SYNTHETIC:
            build_test_sets((create_task_evaluator(task, settings).training for task in tasks), settings, backend)
        if not backend.is_chief:
            sharding.run_worker(tasks, settings)
            return
    reports, errors = [], []
    readers: GroundTruthReaders = {}
    model_count = sum(len(task.list_model_directories()) for task in tasks)
    with track_eta(len(tasks) * (measure == SYNTHETIC), model_count, settings.budget or DEFAULT_BUDGET_SECONDS):
        for task in tasks:
            try:
                evaluator = create_task_evaluator(task, settings)
                if sharding:
                    sharding.evaluate_task(evaluator, output_directory)
                reports.append(_evaluate_task(evaluator, measure, output_directory, with_frechet))
                if has_ground_truth(task):
                    readers[task.name] = partial(load_ground_truth, task)
            except PgdlError as error:
                errors.append(str(error))
                if (path := output_directory / f"{task.name}.predict").exists():
                    errors.append(f"{path} and the task's other output files are from an earlier run.")
    if sharding:
        sharding.stop_workers()
    scores = score_tasks(readers, output_directory, output_directory, time.monotonic() - start)
    if reports:
        write_report(output_directory, reports)
        _print_summary(reports, output_directory, any(not score.error for score in scores), settings)
    if errors := errors + [score.error for score in scores if score.error]:
        raise PgdlError("\n".join(errors))
