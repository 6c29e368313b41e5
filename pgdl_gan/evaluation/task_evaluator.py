"""Applies a measure to every model of a task."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pgdl_gan import __version__
from pgdl_gan.baselines.names import BASELINES
from pgdl_gan.config.settings import Settings
from pgdl_gan.data import datasets
from pgdl_gan.evaluation.adapters import ModelAdapter
from pgdl_gan.evaluation.preprocessed_model import ModelOptions, PreprocessedModel
from pgdl_gan.evaluation.results import Result, Results, get_results_path
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.pixels import standardize
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.portable.inference.classifier import check_model, get_cpu_count
from pgdl_gan.portable.measure import estimate_accuracy
from pgdl_gan.progress import get_eta_tracker
from pgdl_gan.synthesis.provider import get_test_set_for_estimates
from pgdl_gan.tasks.demogen import DemogenTask
from pgdl_gan.tasks.demogen_nets import load_checkpoint
from pgdl_gan.tasks.layout import Task
from pgdl_gan.tasks.models import load_model

SMALL_MODEL_BYTES = 2**24
MAX_THREAD_COUNT = 8

_loading_lock = threading.Lock()


def get_thread_count(task: Task) -> int:
    """Return the number of models to evaluate concurrently.

    A small model cannot keep many CPUs busy, and loading, tracing and estimating use only one.
    """
    max_file_bytes = max(
        path.stat().st_size for directory in task.list_model_directories() for path in directory.iterdir()
    )
    return min(get_cpu_count() // 2 + 1, MAX_THREAD_COUNT) if max_file_bytes <= SMALL_MODEL_BYTES else 1


@dataclass
class TaskEvaluator:
    """A task with its training set and its synthetic test set, each loaded or built on first use."""

    task: Task
    settings: Settings
    set_seconds: float = 0.0

    def read_examples(self, split: str) -> Examples:
        from pgdl_gan.tasks.shards import read_split

        return read_split(self.task, split)

    def load_model(self, directory: Path) -> Any:
        return load_model(directory)

    def preprocess_inputs(self, x: Any) -> Any:
        """Return examples or samples `x` with the preprocessing that the models were trained with."""
        return x

    def wrap_model(self, model: Any) -> Any:
        """Return `model` wrapped so that it takes examples without preprocessing."""
        return model

    @cached_property
    def training(self) -> Examples:
        return self.read_examples("train")

    @cached_property
    def preprocessed_training(self) -> Examples:
        return self.training

    def _check_any_model_works(self) -> Examples:
        """Return the training set, or raise `PgdlError` if no model runs on it, before any generator is trained."""
        errors, training = [], self.training
        for directory in self.task.list_model_directories():
            try:
                check_model(self.load_model(directory), training)
                return training
            except PgdlError as error:
                errors.append(f"{self.task.name}/{directory.name}: {error}")
        raise PgdlError(errors[0] + f" None of its {len(errors)} models works." * (len(errors) > 1))

    @cached_property
    def test_set(self) -> SyntheticTestSet:
        start = time.monotonic()
        with get_eta_tracker().time_test_set():
            test_set = get_test_set_for_estimates(self.training, self.settings, self._check_any_model_works)
        self.set_seconds = time.monotonic() - start
        return test_set

    def get_measure_label(self, measure: str) -> str:
        return self.test_set.label if measure == SYNTHETIC else measure

    def load_results(self, output_directory: Path, name: str, uses_test_set: bool, extra_key: str = "") -> Results:
        """Return the results in results/<task>.<name>.json that were computed from the current inputs."""
        test_set = self.test_set.content_hash() if uses_test_set else None
        fingerprint = None if self.task.list_shards() else self.training.fingerprint
        key = [__version__, test_set, fingerprint, extra_key]
        results = Results(get_results_path(output_directory, self.task.name, name), self.task, key)
        if len(results.models) < len(results.directories):
            _ = self.training  # a bad shard is the task's failure, not each model's
        return results

    def measure_model(self, name: str, directory: Path) -> Result:
        """Return the result of the measure `name` for the model in `directory`."""
        with _loading_lock:
            model = self.load_model(directory)
        if name == SYNTHETIC:
            estimate = estimate_accuracy(self.wrap_model(model), self.training, self.test_set)
            return {"value": estimate.gap, **estimate._asdict()}
        from pgdl_gan.baselines import margins, measures

        if name in BASELINES:
            return {"value": measures.compute_baseline(name, model, self.preprocessed_training)}
        check_model(model, self.training)
        return {"value": margins.compute_signature(name, model, self.preprocessed_training).tolist()}

    def measure(self, name: str, output_directory: Path, file: str | None = None) -> Results:
        """Apply the measure `name` to each model that has no stored result, and return all results."""
        results = self.load_results(output_directory, file or name, uses_test_set=name == SYNTHETIC)
        results.complete(partial(self.measure_model, name), thread_count=get_thread_count(self.task))
        return results


@dataclass
class DemogenTaskEvaluator(TaskEvaluator):
    """DEMOGEN's models take standardized images. The test set is of raw images, so it is shared."""

    task: DemogenTask

    def read_examples(self, split: str) -> Examples:
        if not (dataset := datasets.read_split(self.task.source, split, datasets.DatasetOptions())):
            raise PgdlError(f"{self.task.source} has no {split} split.")
        return dataset.examples

    def load_model(self, directory: Path) -> Any:
        return load_checkpoint(directory)

    def preprocess_inputs(self, x: Any) -> Any:
        return standardize(x)

    def wrap_model(self, model: Any) -> Any:
        return PreprocessedModel(
            ModelAdapter(model, None), datasets.Dataset(self.training), ModelOptions("standardized")
        )

    @cached_property
    def preprocessed_training(self) -> Examples:
        raw = self.training
        return Examples(
            ((standardize(raw.get_inputs(indices)), raw.labels[indices]) for indices in raw.iter_slices()), raw.name
        )


def create_task_evaluator(task: Task, settings: Settings) -> TaskEvaluator:
    return DemogenTaskEvaluator(task, settings) if isinstance(task, DemogenTask) else TaskEvaluator(task, settings)
