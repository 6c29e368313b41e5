"""The estimator for tables and embeddings, for models that can only be called. docs/tables.md has its equations.

A calibrated reference labels new rows with probabilities, which give the model's expected accuracy on them. The
reference's own accuracy on those rows and on held-out training rows then corrects for their difficulty.
"""

import math
import threading
from typing import Dict, NamedTuple

import numpy as np

from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.oversampling import find_origins, get_group_origins
from pgdl_gan.portable.data.table_rows import MAX_STRUCTURE_ROWS, has_chance_duplicates, shuffle_fields
from pgdl_gan.portable.data.table_sampling import sample_rows
from pgdl_gan.portable.estimate import FOLDS, RELIABLE, Estimate, get_verdict
from pgdl_gan.portable.estimation.probit import from_probit, probit
from pgdl_gan.portable.estimation.table_references import ReferenceProblem, predict_references
from pgdl_gan.portable.inference.classifier import Classifier

RESAMPLED = "resampled"
SAMPLE_COUNT, SHUFFLED_COUNT = 4096, 1024
MAX_VALUES, MAX_SCORES = 2**25, 2**22
"""Limits on rows times columns and on rows times classes, which bound the memory."""
DISAGREEMENT_BIAS = 0.05
"""Fitted: the standard deviation of the bias, over the root of the fraction of samples on which two models differ."""
CORRECTION_BIAS = 0.15
"""Fitted: the standard deviation of the error of the level correction, as a fraction of that correction."""


class TableTestSet(NamedTuple):
    """Held in memory only, since its values come from the training set."""

    rows: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray
    """The reference's, of shape (rows, classes)."""
    held_out_confidence: float
    """The reference's expected accuracy on held-out training rows."""
    weights: np.ndarray
    """For each original row that the reference was fitted on, the number of training rows that it stands for."""
    shuffled_rows: np.ndarray
    """The first training rows, with each field permuted within each class."""
    shuffled_accuracy: float
    """The reference's accuracy on `shuffled_rows`."""


_cache: Dict[str, TableTestSet] = {}
_cache_lock = threading.Lock()


def build_table_test_set(training: Examples) -> TableTestSet:
    """Sample new rows, and label them with references that are fitted on a prefix of `training`."""
    rng, column_count = np.random.RandomState(0), int(np.prod(training.shape))
    max_rows = min(MAX_STRUCTURE_ROWS, MAX_VALUES // column_count, MAX_SCORES // len(training.classes))
    rows = training.get_inputs(slice(max_rows)).reshape(-1, column_count)
    classes, labels = np.unique(training.labels[:max_rows], return_inverse=True)
    allow_copies = has_chance_duplicates(rows, labels)
    origins = get_group_origins(np.arange(len(rows))) if allow_copies else find_origins(rows, labels)
    originals = np.flatnonzero(origins.weights)
    weights, row_parents = origins.weights[originals], originals.searchsorted(origins.indices[:, 0])
    parents = np.resize(rng.permutation(row_parents), min(SAMPLE_COUNT, max_rows))
    samples = sample_rows(rows[originals], parents, allow_copies, rng)
    shuffled = shuffle_fields(rows, labels, rng)[:SHUFFLED_COUNT]
    all_rows = np.concatenate([rows[originals], samples, shuffled])
    all_parents = np.concatenate([np.arange(len(originals)), parents, row_parents[:SHUFFLED_COUNT]])
    probabilities = predict_references(ReferenceProblem(all_rows, all_parents, labels[originals], weights), rng)
    on_originals, on_samples, on_shuffled = np.split(probabilities, [len(originals), -len(shuffled)])
    return TableTestSet(
        rows=samples.reshape(-1, *training.shape),
        classes=classes,
        probabilities=on_samples,
        held_out_confidence=float(np.average(on_originals.max(1), weights=weights)),
        weights=weights,
        shuffled_rows=shuffled.reshape(-1, *training.shape),
        shuffled_accuracy=float(np.mean(on_shuffled.argmax(1) == labels[:SHUFFLED_COUNT])),
    )


def get_table_test_set(training: Examples) -> TableTestSet:
    """Return the test set for `training`. The most recent one is cached for further models."""
    with _cache_lock:
        if training.fingerprint not in _cache:
            _cache.clear()
            _cache[training.fingerprint] = build_table_test_set(training)
        return _cache[training.fingerprint]


def predict_training_classes(classifier: Classifier, training: Examples) -> np.ndarray:
    """Return the class that `classifier` predicts for each example of `training`."""
    highest_label = int(training.classes[-1])
    return np.concatenate(
        [classifier.predict_classes(training.get_inputs(chunk), highest_label) for chunk in training.iter_slices()]
    )


def compute_recalls(labels: np.ndarray, hits: np.ndarray, weights: np.ndarray) -> Dict[int, float]:
    """Return the weighted mean of `hits` for each class in `labels`."""
    hit_weights, class_weights = np.bincount(labels, weights * hits), np.bincount(labels, weights)
    return {label: float(hit_weights[label] / class_weights[label]) for label in np.unique(labels).tolist()}


def compute_standard_error(accuracy: float, weights: np.ndarray) -> float:
    """Return the Agresti-Coull standard error of `accuracy`, measured on rows with these `weights`."""
    effective_count = weights.sum() ** 2 / np.square(weights).sum()
    center = (effective_count * accuracy + 2) / (effective_count + 4)
    return math.sqrt(center * (1 - center) / (effective_count + 4))


def compute_half_width(standard_error: float, bias: float) -> float:
    """Return the half-width of a 95% interval for the accuracy on a test set as large as the training set."""
    return 1.96 * math.sqrt(2 * standard_error**2 + bias**2)


def _compute_upper_limit(
    classifier: Classifier, training: Examples, accuracy: float, training_accuracy: float
) -> float:
    """Return how accurate the model may be if it has learned what the references have not.

    The signs of that are training rows that they never saw, and a higher accuracy than theirs on shuffled rows.
    """
    test_set = get_table_test_set(training)
    unused_fraction = 1 - float(test_set.weights.sum()) / len(training)
    predictions = classifier.predict_classes(test_set.shuffled_rows, int(training.classes[-1]))
    advantage = float(np.mean(predictions == training.labels[: len(predictions)])) - test_set.shuffled_accuracy
    unused_margin = unused_fraction * (training_accuracy - accuracy)
    return min(accuracy + max(advantage, unused_margin), training_accuracy)


def _get_reason(half_width: float, standard_error: float, may_be_stronger: bool) -> str:
    remedy = "Pass the scikit-learn estimator itself, if there is one, to have it cross-validated."
    if get_verdict(half_width) == RELIABLE:
        return "The model agrees closely with reference classifiers whose held-out accuracy is known."
    if may_be_stronger:
        return f"The model may be stronger than the reference classifiers, which then understate it. {remedy}"
    if compute_half_width(standard_error, 0) > 0.7 * half_width:
        return "Most of the interval is sampling noise, which only more training rows would reduce."
    return f"The model often disagrees with the reference classifiers, whose labels then decide its accuracy. {remedy}"


def estimate_table_accuracy(classifier: Classifier, training: Examples) -> Estimate:
    """Predict the test accuracy of `classifier` from `training`, whose examples are vectors."""
    training_hits = predict_training_classes(classifier, training) == training.labels
    training_accuracy, per_class = (
        float(training_hits.mean()),
        compute_recalls(training.labels, training_hits, np.ones(len(training))),
    )
    test_set = get_table_test_set(training)
    probabilities = test_set.probabilities
    is_predicted = classifier.predict_classes(test_set.rows, int(training.classes[-1]))[:, None] == test_set.classes
    expected_hits = probabilities * is_predicted
    plain_accuracy = float(expected_hits.sum(1).mean())
    shift = probit(test_set.held_out_confidence) - probit(probabilities.max(1).mean())
    corrected_accuracy = float(from_probit(probit(plain_accuracy) + shift))
    accuracy = min(corrected_accuracy, training_accuracy)
    for label, recall in zip(test_set.classes.tolist(), expected_hits.sum(0) / probabilities.sum(0)):
        per_class[label] = min(float(from_probit(probit(recall) + shift)), per_class[label])

    disagreement = 1 - is_predicted[np.arange(len(probabilities)), probabilities.argmax(1)].mean()
    bias = math.hypot(
        DISAGREEMENT_BIAS * math.sqrt(disagreement), CORRECTION_BIAS * (corrected_accuracy - plain_accuracy)
    )
    standard_error = compute_standard_error(accuracy, test_set.weights)
    margin = compute_half_width(standard_error, bias)
    upper_margin = max(margin, _compute_upper_limit(classifier, training, accuracy, training_accuracy) - accuracy)
    half_width = (margin + upper_margin) / 2
    # Random signs make the distance between two models' folds the bias that their disagreement allows.
    signs = np.random.RandomState(0).choice([-1, 1], probabilities.shape)
    folds = np.bincount(np.arange(len(signs)) % FOLDS, (signs * is_predicted).sum(1)) / math.sqrt(2 * len(signs))
    return Estimate(
        accuracy=accuracy,
        low=max(accuracy - margin, 0.0),
        high=min(accuracy + upper_margin, 1.0),
        training_accuracy=training_accuracy,
        verdict=get_verdict(half_width),
        reasons=(_get_reason(half_width, standard_error, upper_margin > margin),),
        by_source={RESAMPLED: accuracy},
        sources={RESAMPLED: 1.0},
        per_class=per_class,
        standard_error=standard_error,
        level_correction=accuracy - plain_accuracy,
        folds=tuple((DISAGREEMENT_BIAS * folds).tolist()),
    )
