"""Scores .predict files and writes the files that CodaLab and Codabench read. TensorFlow is never imported."""

from __future__ import annotations

import html
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from pgdl_gan import outputs
from pgdl_gan.evaluation.cmi import compute_cmi, compute_kendall_tau
from pgdl_gan.portable.console import log_message
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json
from pgdl_gan.tasks.ground_truth import GroundTruth, parse_finite_number, read_ground_truth
from pgdl_gan.tasks.layout import find_ground_truth_files, require_directory, unwrap_directory

EXCEEDED = "EXCEEDED"
UNSCORED = -0.999999
MAX_KEY_LENGTH = 36
PAGE_NAMES = ("detailed_results.html", "scores.html")

GroundTruthReaders = dict[str, Callable[[], GroundTruth]]
"""By task name."""


@dataclass(frozen=True)
class TaskScore:
    task_name: str
    cmi_score: float = UNSCORED
    tau: float | None = None
    is_over_budget: bool = False
    error: str | None = None


def get_score_key(task_name: str) -> str:
    """Return the task's key in scores.txt, whose lines the platforms split at their only colon."""
    return "task_{}_score".format(re.sub(r"[:\x00-\x1f\x85\u2028\u2029]", "_", task_name))


def get_column_key(task_name: str) -> str:
    """Return the task's leaderboard key. To fit Codabench's limit, the end of a long name becomes its checksum."""
    key = get_score_key(task_name)
    if len(key) <= MAX_KEY_LENGTH:
        return key
    return f"{key[: MAX_KEY_LENGTH - 15]}_{zlib.crc32(os.fsencode(task_name)):08x}_score"


def _score_task(name: str, read_ground_truth: Callable[[], GroundTruth], predictions_path: Path) -> TaskScore:
    try:
        predictions = read_json(predictions_path)
        if EXCEEDED in predictions.values():
            log_message(f"{predictions_path} records an exceeded time budget, so the whole submission scores 0.")
            return TaskScore(name, 0.0, is_over_budget=True)
        ground_truth = read_ground_truth()
        grid, values = (
            ground_truth.compute_grid_indices(),
            ground_truth.align_predictions(predictions, predictions_path),
        )
    except PgdlError as error:
        return TaskScore(name, error=str(error))
    if (grid.max(0) > 0).sum() < 3:
        log_message(f"{name} varies fewer than three hyperparameters, so its CMI is 0 for any measure.")
    return TaskScore(name, compute_cmi(values, ground_truth.gaps, grid), compute_kendall_tau(values, ground_truth.gaps))


def _read_elapsed_seconds(predictions_directory: Path) -> float:
    """Return the duration that the platform recorded beside the predictions, or 0."""
    try:
        metadata = yaml.safe_load((predictions_directory / "metadata").read_bytes())
        return parse_finite_number(metadata["elapsedTime"], "elapsedTime")
    except (OSError, yaml.YAMLError, KeyError, TypeError, PgdlError):
        return 0.0


def _render_row(score: TaskScore) -> str:
    note = score.error or ("Time budget exceeded" if score.is_over_budget else "")
    cells = [score.task_name, *(["", ""] if note else [f"{100 * score.cmi_score:.2f}", f"{score.tau:.3f}"]), note]
    return "<tr>" + "".join(f"<td>{html.escape(cell)}</td>" for cell in cells) + "</tr>\n"


def _render_page(scores: Sequence[TaskScore]) -> str:
    rows = "".join(map(_render_row, scores))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>PGDL scores</title>\n'
        "<style>body{font-family:sans-serif}td,th{padding:.3em 1em;text-align:left}</style>\n"
        f"<h1>Average CMI: {_compute_average(scores):.2f}</h1>\n"
        f"<table><tr><th>Task</th><th>CMI</th><th>Kendall's tau</th><th></th></tr>\n{rows}</table></html>\n"
    )


def _compute_average(scores: Sequence[TaskScore]) -> float:
    """Return the mean CMI times 100, over the tasks that could be scored."""
    values = [score.cmi_score for score in scores if not score.error]
    return 0.0 if any(score.is_over_budget for score in scores) else 100 * sum(values) / len(values)


def check_scores_writable(output_directory: Path) -> None:
    outputs.SCORES_TEXT.check_writable(output_directory / "scores.txt")
    outputs.SCORES_JSON.check_writable(output_directory / "scores.json")
    outputs.SCORES_PAGE.check_writable(*(output_directory / name for name in PAGE_NAMES))


def score_tasks(
    readers: GroundTruthReaders,
    predictions_directory: Path,
    output_directory: Path,
    elapsed_seconds: float | None = None,
) -> list[TaskScore]:
    """Score each task's .predict file. Write the score files, unless no task can be scored."""
    scores = [_score_task(name, reader, predictions_directory / f"{name}.predict") for name, reader in readers.items()]
    if all(score.error for score in scores):
        return scores
    values = {get_score_key(score.task_name): score.cmi_score for score in scores}
    values["task_average_score"] = _compute_average(scores)
    values["Duration"] = elapsed_seconds or _read_elapsed_seconds(predictions_directory)
    text = "".join(f"{key}: {value:.12f}\n" for key, value in values.items())
    outputs.SCORES_TEXT.save_text(output_directory / "scores.txt", text)
    values |= {get_column_key(score.task_name): score.cmi_score for score in scores}
    outputs.SCORES_JSON.save_json(output_directory / "scores.json", values)
    for name in PAGE_NAMES:
        outputs.SCORES_PAGE.save_text(output_directory / name, _render_page(scores))
    return scores


def score_directories(
    reference_directory: Path, predictions_directory: Path, output_directory: Path, allow_partial: bool = False
) -> None:
    """Score and print all tasks. With `allow_partial`, raise `PgdlError` only if no task can be scored."""
    check_scores_writable(output_directory)
    readers: GroundTruthReaders = {
        name: partial(read_ground_truth, path) for name, path in find_ground_truth_files(reference_directory).items()
    }
    predictions_directory = unwrap_directory(
        require_directory(predictions_directory), lambda path: any(path.glob("*.predict"))
    )
    scores = score_tasks(readers, predictions_directory, output_directory)
    for score in scores:
        if score.tau is not None:
            print(f"{score.task_name}: CMI {100 * score.cmi_score:.2f}, Kendall's tau {score.tau:.3f}")
    errors = [score.error for score in scores if score.error]
    if len(errors) < len(scores):
        print(f"Average CMI {_compute_average(scores):.2f}. The scores are in {output_directory}.")
    if errors and allow_partial and len(errors) < len(scores):
        log_message("\n".join(f"Not scored: {error}" for error in errors))
    elif errors:
        raise PgdlError("\n".join(errors))


def main(arguments: Sequence[str], root_directory: Path) -> None:
    """Run the kit's command line. With no `arguments`, use the default directories in `root_directory`."""
    paths = [Path(argument) for argument in arguments]
    if len(paths) == 2:
        paths = [paths[0] / "ref", paths[0] / "res", paths[1]]
    if len(paths) not in (0, 3):
        raise PgdlError("Usage: score.py INPUT OUTPUT, or score.py REFERENCE PREDICTIONS OUTPUT")
    reference, predictions, output = paths or [
        root_directory / name for name in ("sample_data", "sample_result_submission", "scoring_output")
    ]
    # A platform publishes no score at all after a non-zero exit status.
    score_directories(reference, predictions, output, allow_partial=True)
