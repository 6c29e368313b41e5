"""Runs any submission's `complexity` over the tasks, as the organisers' ingestion program does."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pgdl_gan import outputs
from pgdl_gan.competition.scoring import EXCEEDED
from pgdl_gan.evaluation.results import Result, Results
from pgdl_gan.portable.console import format_duration, log_message
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import remove_partial_files
from pgdl_gan.portable.inference.time_budget import SECONDS_PER_MODEL
from pgdl_gan.runtime import start_backend
from pgdl_gan.tasks.ground_truth import parse_finite_number
from pgdl_gan.tasks.layout import Task, compute_file_signature, find_tasks, require_directory, unwrap_directory


def _wrap_submission_error(error: BaseException) -> PgdlError:
    """Return a one-line error for an exception in a submission's code."""
    if any(base.__name__ == "PgdlError" for base in type(error).__mro__):  # also from the submission's own pgdl_gan
        return PgdlError(str(error))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return PgdlError(f"The submission raised {type(error).__name__}{location}: {error}")


def _import_complexity(directory: Path) -> Callable[..., Any]:
    if not (directory / "complexity.py").is_file():
        raise PgdlError(f"{directory} has no complexity.py.")
    sys.path.insert(0, str(directory))
    # A submission's own copy of the package must run. Ours stays alive through the functions that refer to it.
    if (directory / "pgdl_gan").is_dir():
        for name in [name for name in sys.modules if name.partition(".")[0] == "pgdl_gan"]:
            del sys.modules[name]
    try:
        return importlib.import_module("complexity").complexity
    except Exception as error:
        raise _wrap_submission_error(error) from error


class SubmissionRunner:
    """Calls one submission on each task's models, within the kit's time budget."""

    def __init__(self, directory: Path) -> None:
        start_backend()
        import keras

        from pgdl_gan.tasks import models, shards  # before the name pgdl_gan passes to the submission's copy

        self._clear_session, self._models, self._shards = keras.backend.clear_session, models, shards
        self._directory, self._complexity = directory, _import_complexity(directory)
        self.is_over_budget = False
        """Once true, no further model of any task is evaluated."""

    def evaluate_task(self, task: Task, results: Results) -> None:
        model_count, parameters = len(task.list_model_directories()), inspect.signature(self._complexity).parameters
        optional_arguments = {"program_dir": str(self._directory), "num_models": model_count}
        arguments = {name: value for name, value in optional_arguments.items() if name in parameters}
        self._shards.read_split(task)  # so that a corrupt shard is not reported as the submission's error
        dataset = self._shards.create_shard_dataset(task.list_shards())

        def evaluate_model(directory: Path) -> Result:
            self._clear_session()
            model = self._models.load_model(directory, with_initial_weights=True)
            try:
                value = float(self._complexity(model, dataset, **arguments))
            except Exception as error:
                raise _wrap_submission_error(error) from error
            return {"value": parse_finite_number(value, "The submission's value")}

        def is_over_budget() -> bool:
            return self.is_over_budget or results.seconds >= model_count * SECONDS_PER_MODEL

        results.complete(evaluate_model, is_over_budget)
        self.is_over_budget = is_over_budget()


def _compute_results_key(submission_directory: Path, output_directory: Path) -> list[Any]:
    environment = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("PGDL_GAN_"))
    paths = sorted(
        path
        for path in submission_directory.rglob("*")
        if path.suffix in (".py", ".json", ".npy") and output_directory not in path.parents
    )
    return [str(submission_directory), compute_file_signature(paths), environment]


def run_ingestion(data: Path, output_directory: Path, program_directory: Path, submission_directory: Path) -> None:
    """Write <task>.predict for each task in `data`. An interrupted run resumes from <task>.progress.json."""
    tasks = find_tasks(data)
    submission_directory = unwrap_directory(
        require_directory(submission_directory), lambda path: (path / "complexity.py").exists()
    )
    progress_paths = [output_directory / f"{task.name}.progress.json" for task in tasks]
    outputs.RESULTS.check_writable(*progress_paths)
    outputs.PREDICTIONS.check_writable(*(output_directory / f"{task.name}.predict" for task in tasks))
    remove_partial_files(output_directory)
    sys.path.append(str(program_directory))
    runner, errors = SubmissionRunner(submission_directory), []
    key = _compute_results_key(submission_directory, output_directory)
    for task, progress_path in zip(tasks, progress_paths, strict=True):
        try:
            results = Results(progress_path, task, key)
            runner.evaluate_task(task, results)
            results.raise_failures()
        except PgdlError as error:
            errors.append(str(error))
            continue
        path, values = output_directory / f"{task.name}.predict", results.get_values()
        outputs.PREDICTIONS.save_json(
            path, {model.name: values.get(model.name, EXCEEDED) for model in task.list_model_directories()}
        )
        log_message(
            f"{task.name}: {len(values)} models in {format_duration(results.seconds)}"
            f"{', over the time budget' * runner.is_over_budget}. Wrote {path}."
        )
    if errors:
        raise PgdlError("\n".join(errors))
    for path in progress_paths:
        outputs.RESULTS.remove_file(path)


def main(arguments: Sequence[str], root_directory: Path) -> None:
    """Run the kit's command line. With no `arguments`, use the default directories in `root_directory`."""
    if len(arguments) not in (0, 4):
        raise PgdlError("Usage: ingestion.py INPUT OUTPUT INGESTION_DIR SUBMISSION_DIR")
    defaults = ("sample_data", "sample_result_submission", "ingestion_program", "sample_code_submission")
    run_ingestion(*[Path(path).absolute() for path in arguments] or [root_directory / name for name in defaults])
