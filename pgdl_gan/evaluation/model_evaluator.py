"""Evaluates users' models on one dataset, with one set of options, and chooses the estimator for each model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from pgdl_gan.config.presets import get_presets, resolve_recipe
from pgdl_gan.config.settings import DEFAULT_BUDGET_SECONDS, Settings
from pgdl_gan.data.datasets import Dataset, DatasetOptions, read_dataset
from pgdl_gan.data.images import ResizeOptions, get_image_layout
from pgdl_gan.data.training_set import check_trainable
from pgdl_gan.evaluation.adapters import ScikitLearnAdapter, create_adapter
from pgdl_gan.evaluation.cross_validation import RefitError, cross_validate
from pgdl_gan.evaluation.diagnosis import check_preprocessing
from pgdl_gan.evaluation.input_converters import get_declared_resize_options
from pgdl_gan.evaluation.model_files import load_model_file
from pgdl_gan.evaluation.preprocessed_model import ModelOptions, PreprocessedModel
from pgdl_gan.evaluation.ranking import compute_paired_error
from pgdl_gan.evaluation.results import Result
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import Estimate
from pgdl_gan.portable.estimation.tables import estimate_table_accuracy
from pgdl_gan.portable.inference.classifier import Classifier, check_model
from pgdl_gan.portable.inference.predictions import PredictionCollector
from pgdl_gan.portable.measure import run_estimator
from pgdl_gan.progress import get_eta_tracker, show_progress, track_eta

MAX_RETAINED_BYTES = 2**30
"""Models stay loaded for the second pass of a ranking while their files total less than this."""

Estimator = Callable[[bool], Estimate]
"""Takes `for_ranking`, which asks for less sampling noise. Each call adds to the last."""


class DatasetError(PgdlError):
    """An error in the dataset or in its synthetic test set, which would recur for every model."""


@contextmanager
def _attribute_errors_to_dataset() -> Iterator[None]:
    try:
        yield
    except PgdlError as error:
        raise DatasetError(str(error)) from error


@dataclass
class ModelEvaluator:
    """Reads `source` once for each image size that the models declare, and gets a test set only if a model needs it."""

    source: Any
    dataset_options: DatasetOptions
    model_options: ModelOptions
    settings: Settings
    datasets: dict[ResizeOptions, Dataset] = field(default_factory=dict)
    test_sets: dict[str, tuple[Dataset, SyntheticTestSet]] = field(default_factory=dict)
    """By the training set's fingerprint."""
    set_seconds: float = 0.0

    @property
    def budget_seconds(self) -> float:
        return self.settings.budget or DEFAULT_BUDGET_SECONDS

    def _get_dataset(self, declared_options: ResizeOptions) -> Dataset:
        resize_options = self.dataset_options.resize_options.fill_defaults(declared_options)
        if resize_options not in self.datasets:
            with _attribute_errors_to_dataset():
                dataset_options = replace(self.dataset_options, resize_options=resize_options)
                self.datasets[resize_options] = read_dataset(self.source, dataset_options)
        return self.datasets[resize_options]

    def get_test_set(self, dataset: Dataset) -> SyntheticTestSet:
        """Return the synthetic test set for `dataset`, from the cache or else by training a generator."""
        from pgdl_gan.synthesis.provider import get_or_build_entry, load_and_log_test_set  # imports TensorFlow

        if (fingerprint := dataset.examples.fingerprint) not in self.test_sets:
            start = time.monotonic()
            with get_eta_tracker().time_test_set(), _attribute_errors_to_dataset():
                entry = get_or_build_entry(dataset.examples, self.settings, dataset.reread)
                self.test_sets[fingerprint] = dataset, load_and_log_test_set(entry)
            self.set_seconds += time.monotonic() - start
        return self.test_sets[fingerprint][1]

    def prepare_model(self, model: Any, is_trained: bool = True) -> PreprocessedModel:
        """Load `model` if it is a path, read the dataset for it, and check that the two fit together."""
        loaded_model = load_model_file(Path(model).expanduser()) if isinstance(model, str | Path) else model
        adapter = create_adapter(loaded_model, self.model_options.output)
        prepared_model = PreprocessedModel(
            adapter, self._get_dataset(get_declared_resize_options(adapter)), self.model_options
        )
        check_model(prepared_model, prepared_model.dataset.examples)
        if is_trained:  # an untrained model can look as if its classes were in another order
            check_preprocessing(prepared_model)
        return prepared_model

    def create_estimator(self, model: PreprocessedModel, refit_seconds: float | None = None) -> Estimator:
        """Choose cross-validation, the table estimator or a synthetic test set for `model`, in that order.

        Cross-validation may take `refit_seconds`, by default the whole budget. A recipe with `relabel: false` asks for
        the plain accuracy on its generator's samples, and so always gets a synthetic test set.
        """
        dataset, examples = model.dataset, model.dataset.examples
        with _attribute_errors_to_dataset():
            is_plain = not resolve_recipe(self.settings.recipe, get_presets(False, 1)).relabel
            is_table = not get_image_layout(examples.shape).is_image
            is_refittable = isinstance(model.adapter, ScikitLearnAdapter) and not is_plain
            if is_table or is_refittable:
                check_trainable(examples)
        cause = "the recipe has `relabel: false`" if is_plain else "it is not a scikit-learn estimator"
        if is_refittable:
            try:
                estimate = cross_validate(model, self.budget_seconds if refit_seconds is None else refit_seconds)
                return lambda _: estimate
            except RefitError as error:
                cause = str(error)
        if not dataset.can_generate:
            raise PgdlError(
                f"No samples can be generated for raw text or a very large sparse matrix, and `model` cannot be "
                f"cross-validated, because {cause}. Pass a scikit-learn pipeline with the data that it was fitted on, "
                "or dense embeddings with the classifier that takes them."
            )
        estimator: Estimator
        if is_table and not is_plain:
            estimate = estimate_table_accuracy(Classifier(model, examples.shape), examples)
            estimator = lambda _: estimate  # noqa: E731
        else:
            estimator = partial(run_estimator, PredictionCollector(model, examples, self.get_test_set(dataset)))
        reasons = (f"The model was not cross-validated, because {cause}.",) if is_refittable else ()
        return lambda for_ranking: _add_reasons(estimator(for_ranking), reasons)

    def estimate_accuracy(self, model: Any) -> Estimate:
        """Return the estimate for one `model`, or for the model file at that path."""
        return self.create_estimator(self.prepare_model(model))(False)


def _add_reasons(estimate: Estimate, reasons: tuple[str, ...]) -> Estimate:
    return estimate._replace(reasons=reasons + estimate.reasons)


def _get_file_bytes(model: Any) -> int:
    """Return the size of the file or directory at the path `model`, or 0 for a model that is already in memory."""
    if not isinstance(model, str | Path):
        return 0
    path = Path(model).expanduser()
    return sum(file.stat().st_size for file in (path, *path.rglob("*")))


def _find_close_models(results: Mapping[str, Result]) -> list[str]:
    """Return the models whose difference from an adjacent one in the ranking may be sampling noise."""
    close_names: list[str] = []
    for worse, better in pairwise(sorted(results, key=lambda name: results[name]["accuracy"])):
        difference = results[better]["accuracy"] - results[worse]["accuracy"]
        if difference < 2 * compute_paired_error(results[worse], results[better]):
            close_names += worse, better
    return list(dict.fromkeys(close_names))


def evaluate_models(
    models: Mapping[str, Any], evaluator: ModelEvaluator, on_failure: Callable[[PgdlError], None]
) -> dict[str, Result]:
    """Estimate each of the named `models`, then refine those whose order is uncertain.

    `on_failure` receives the error of each model that fails, which then has no result. The models share the budget.
    """
    results, estimators = dict[str, Result](), dict[str, Estimator]()
    deadline, loaded_bytes = time.monotonic() + evaluator.budget_seconds, 0

    def evaluate_model(name: str, for_ranking: bool) -> None:
        nonlocal loaded_bytes
        start, previous_set_seconds = time.monotonic(), evaluator.set_seconds
        result = results.get(name, {"seconds": 0.0})
        if not (estimator := estimators.get(name)):
            model = evaluator.prepare_model(models[name])
            refit_seconds = (deadline + evaluator.set_seconds - start) / max(len(models) - len(results), 1)
            estimator = evaluator.create_estimator(model, refit_seconds)
            result["set"] = model.dataset.examples.fingerprint
            loaded_bytes += _get_file_bytes(models[name])
            if loaded_bytes < MAX_RETAINED_BYTES:
                estimators[name] = estimator
        with show_progress("models") as show:
            show(len(results) / len(models), name)
            estimate = estimator(for_ranking)
        seconds = time.monotonic() - start - (evaluator.set_seconds - previous_set_seconds)
        get_eta_tracker().record_model(seconds)
        results[name] = result | estimate._asdict() | {"value": estimate.gap, "seconds": result["seconds"] + seconds}

    with track_eta(1, len(models), evaluator.budget_seconds):
        for name in models:
            try:
                evaluate_model(name, False)
            except DatasetError:
                raise
            except PgdlError as error:
                on_failure(PgdlError(f"{name}: {error}"))
        close_names = _find_close_models(results)
        get_eta_tracker().model_count = len(close_names)
        for name in close_names:
            evaluate_model(name, True)
    return results
