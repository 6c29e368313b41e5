"""Cross-validation as the estimator, for models that `sklearn.base.clone` can refit."""

from __future__ import annotations

import math
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pgdl_gan.data.datasets import Dataset
from pgdl_gan.data.images import get_image_layout
from pgdl_gan.data.training_set import describe_training_set, encode_training_set
from pgdl_gan.evaluation.adapters import create_adapter
from pgdl_gan.evaluation.preprocessed_model import PreprocessedModel
from pgdl_gan.portable.data.oversampling import RowOrigins, find_origins, get_group_origins
from pgdl_gan.portable.data.table_rows import find_fields, find_first_copies, has_chance_duplicates
from pgdl_gan.portable.data.table_sampling import swap_fields
from pgdl_gan.portable.estimate import FOLDS, RELIABLE, Estimate, get_verdict
from pgdl_gan.portable.estimation.tables import compute_half_width, compute_recalls, compute_standard_error
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.training.references.duplicates import find_groups

CROSS_VALIDATION = "cross-validation"
FOLD_COUNT = 7
MAX_TABLE_VALUES = 2**27
"""A larger table is searched for exact copies only, without loading it at once."""
CHECK_ROW_COUNT = 256
PROBED_FOLD_COUNT = 3
MAX_DISAGREEMENT_RATIO, DISAGREEMENT_TOLERANCE = 1.5, 0.025
"""The given model may differ from the refits by this multiple of their mutual disagreement, plus the tolerance."""
MIN_PILOT_ROWS, PILOT_STRIDE = 512, 16
LEARNING_CURVE_EXPONENT = 0.5
"""The reducible error is taken to fall with this power of the number of training rows."""


class RefitError(Exception):
    """Cross-validation cannot stand for the given model. The message is a clause that gives the cause."""


def _clone_model(model: Any, seed: int) -> Any:
    """Return an unfitted copy of `model` that shares no estimator with it, with `seed` for each unset random state."""
    from sklearn.base import clone

    copy = clone(model)
    parts = {id(part) for part in (model, *model.get_params().values()) if hasattr(part, "fit")}
    parameters = copy.get_params()
    if any(id(part) in parts for part in (copy, *parameters.values())):
        raise RefitError("it holds a frozen estimator, which may have seen the held-out rows")
    unset = [name for name, value in parameters.items() if name.endswith("random_state") and value is None]
    return copy.set_params(**dict.fromkeys(unset, seed)) if unset else copy


def find_row_origins(dataset: Dataset) -> RowOrigins:
    """Trace the examples of `dataset` to the originals that must be held out together with them."""
    examples = dataset.examples
    if dataset.can_generate and get_image_layout(examples.shape).is_image:
        training_set = encode_training_set(examples, describe_training_set(examples, examples.fingerprint))
        return get_group_origins(find_groups(training_set, len(examples)))
    column_count = math.prod(examples.shape)
    rows = examples.get_inputs(slice(MAX_TABLE_VALUES // column_count)).reshape(-1, column_count)
    if dataset.can_generate and has_chance_duplicates(rows, examples.labels[: len(rows)]):
        return get_group_origins(np.arange(len(examples)))
    if len(rows) == len(examples):
        return find_origins(rows, examples.labels)
    return get_group_origins(
        find_first_copies(row for chunk in examples.iter_slices() for row in examples.get_inputs(chunk))
    )


@dataclass
class Refitter:
    """Fits and calls clones of a model on the user's own data. All indices are those of the dataset's examples."""

    model: PreprocessedModel

    def __post_init__(self) -> None:
        self.inputs, self.labels = self.model.get_training_data()
        self.source_indices = self.model.dataset.examples.source_indices

    def _select_inputs(self, source_indices: np.ndarray) -> Any:
        from sklearn.utils import _safe_indexing, indexable

        return _safe_indexing(indexable(self.inputs)[0], source_indices)

    def fit_clone(self, indices: np.ndarray, seed: int) -> Any:
        """Return a clone that is fitted on the rows at `indices`, in the user's order."""
        clone, source_indices = _clone_model(self.model.adapter.model, seed), np.sort(self.source_indices[indices])
        clone.fit(self._select_inputs(source_indices), self.labels[source_indices])
        return clone

    def predict_labels(self, estimator: Any, indices: np.ndarray) -> np.ndarray:
        return np.asarray(estimator.predict(self._select_inputs(self.source_indices[indices]))).reshape(-1)

    def predict_probes(self, estimator: Any) -> np.ndarray:
        """Return the classes that `estimator` predicts for new inputs, each of which mixes two training rows."""
        examples = self.model.dataset.examples
        rows = examples.get_inputs(slice(CHECK_ROW_COUNT)).reshape(-1, math.prod(examples.shape))
        probes = swap_fields(rows, np.roll(rows, 1, 0), find_fields(rows), np.random.RandomState(0))
        model = PreprocessedModel(create_adapter(estimator, None), self.model.dataset, self.model.model_options)
        return Classifier(model, examples.shape).predict_classes(
            probes.reshape(-1, *examples.shape), int(examples.classes[-1])
        )


def _check_fit_time(refitter: Refitter, deadline: float) -> None:
    """Raise `RefitError` if a fit on a fraction of the rows shows that one refit would end after `deadline`."""
    indices, start = np.arange(0, len(refitter.labels), PILOT_STRIDE), time.monotonic()
    if len(indices) >= MIN_PILOT_ROWS:
        with suppress(ValueError):  # a class may have too few rows here
            refitter.fit_clone(indices, 0)
        if start + PILOT_STRIDE * (time.monotonic() - start) > deadline:
            raise RefitError("one refit would exceed `budget`")


def _check_agreement(given: np.ndarray, refits: list[np.ndarray], masks: list[np.ndarray], row_kind: str) -> None:
    """Raise `RefitError` if the `given` predictions differ from the `refits` more than those do from each other.

    Each refit counts on the rows where its entry of `masks` is true.
    """
    masked = list(zip(refits, masks, strict=True))
    disagreement = np.mean([np.mean(given[mask] != refit[mask]) for refit, mask in masked])
    mutual = [np.mean((a != b)[mask_a & mask_b]) for (a, mask_a), (b, mask_b) in pairwise(masked)] or [0.0]
    if disagreement > MAX_DISAGREEMENT_RATIO * np.mean(mutual) + DISAGREEMENT_TOLERANCE:
        raise RefitError(
            f"a refit predicts other labels for {row_kind}, as after fitting on other data, with sample weights or "
            "with early stopping"
        )


def _predict_held_out(refitter: Refitter, origins: RowOrigins, deadline: float) -> tuple[np.ndarray, np.ndarray]:
    """Return whether the given model is right on each row, and whether the refit that held the row out is.

    The second array is NaN for derived rows, and for the folds that did not fit in before `deadline`.
    """
    dataset, given_model = refitter.model.dataset, refitter.model.adapter.model
    labels, indices = refitter.labels[refitter.source_indices], np.arange(len(refitter.labels))
    originals, row_folds = np.flatnonzero(origins.weights), np.full(len(labels), -1)
    stratified = originals[np.argsort(dataset.examples.labels[originals], kind="stable")]
    row_folds[stratified] = np.arange(len(originals)) % FOLD_COUNT
    _check_fit_time(refitter, deadline)
    given, hits = refitter.predict_labels(given_model, indices), np.full(len(labels), np.nan)
    check_indices, check_predictions, check_masks, probe_predictions = indices[:CHECK_ROW_COUNT], [], [], []
    for fold in range(min(FOLD_COUNT, len(originals))):
        start, held_out = time.monotonic(), np.flatnonzero(row_folds == fold)
        train_mask = (row_folds[origins.indices] != fold).all(1)
        refit = refitter.fit_clone(indices[train_mask], fold)
        predictions = refitter.predict_labels(refit, np.concatenate([held_out, check_indices]))
        hits[held_out] = predictions[: len(held_out)] == labels[held_out]
        check_predictions.append(predictions[len(held_out) :])
        check_masks.append(train_mask[check_indices])
        if dataset.can_generate and fold < PROBED_FOLD_COUNT:
            probe_predictions.append(refitter.predict_probes(refit))
        if 2 * time.monotonic() - start > deadline:
            break
    _check_agreement(given[check_indices], check_predictions, check_masks, "the training rows")
    if len(probe_predictions) > 1:
        given_probes = refitter.predict_probes(given_model)
        probe_masks = [np.ones(len(given_probes), bool)] * len(probe_predictions)
        _check_agreement(given_probes, probe_predictions, probe_masks, "new rows")
        are_identical = np.all(given_probes == probe_predictions) and not np.any(hits == (given != labels))
        if are_identical and np.ptp(given_probes):  # a constant model has nothing to leak
            raise RefitError("every refit makes the same predictions, so `fit` may ignore its data")
    return given == labels, hits


def cross_validate(model: PreprocessedModel, budget_seconds: float) -> Estimate:
    """Estimate the test accuracy of a scikit-learn `model` from refits of its clones, which leave it unchanged.

    Folds that would end after `budget_seconds` are left out. Raises `RefitError` if the model cannot be refitted, or if
    the refits behave differently from it.
    """
    deadline, examples = time.monotonic() + budget_seconds, model.dataset.examples
    origins, refitter = find_row_origins(model.dataset), Refitter(model)
    try:
        with warnings.catch_warnings(action="ignore"):
            training_hits, hits = _predict_held_out(refitter, origins, deadline)
    except (RefitError, MemoryError):
        raise
    except Exception as error:  # each library raises its own types
        raise RefitError(
            f"refitting it failed ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
        ) from error
    indices = np.flatnonzero(~np.isnan(hits))
    hits, weights, labels = hits[indices], origins.weights[indices], examples.labels[indices]
    plain_accuracy, training_accuracy = float(np.average(hits, weights=weights)), float(training_hits.mean())
    # A refit has fewer rows than the model. The skill stands for the reducible fraction of its error.
    chance = float(examples.class_fractions.max())
    skill = max(plain_accuracy - chance, 0) / (1 - chance)
    gain = LEARNING_CURVE_EXPONENT * math.log(FOLD_COUNT / (FOLD_COUNT - 1)) * skill
    accuracy = min(plain_accuracy + gain * (1 - plain_accuracy), training_accuracy)
    per_class = compute_recalls(examples.labels, training_hits, np.ones(len(examples)))
    for label, recall in compute_recalls(labels, hits, weights).items():
        per_class[label] = min(recall + gain * (1 - recall), per_class[label])
    standard_error = compute_standard_error(accuracy, weights)
    # The given model is not one of the refits. Its accuracy varies from theirs with the rows on which they differ.
    refit_error = math.sqrt(np.sum(weights**2 * (hits != training_hits[indices]))) / weights.sum()
    half_width = compute_half_width(standard_error, math.hypot(refit_error, accuracy - plain_accuracy))
    if weights.sum() < 0.99 * len(examples):
        reason = "Only some cross-validation folds fitted into `budget`. A larger one narrows the interval."
    elif get_verdict(half_width) == RELIABLE:
        reason = "Refits of the model behave like it, and were cross-validated."
    elif plain_accuracy - accuracy > standard_error:
        reason = "The model is less accurate on its training set than its refits are on held-out rows."
    else:
        reason = "The interval is the sampling noise of cross-validation, which only more training rows would reduce."
    return Estimate(
        accuracy=accuracy,
        low=max(accuracy - half_width, 0.0),
        high=min(accuracy + half_width, 1.0),
        training_accuracy=training_accuracy,
        verdict=get_verdict(half_width),
        reasons=(reason,),
        by_source={CROSS_VALIDATION: accuracy},
        sources={CROSS_VALIDATION: 1.0},
        per_class=per_class,
        standard_error=standard_error,
        level_correction=accuracy - plain_accuracy,
        folds=tuple((np.bincount(indices % FOLDS, weights * (hits - plain_accuracy), FOLDS) / weights.sum()).tolist()),
    )
