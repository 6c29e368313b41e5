"""Terms: a model's accuracies on views, for the classes that are mirrored and for the others."""

from typing import Dict, List, NamedTuple, Tuple

import numpy as np

from pgdl_gan.portable.data.views import GENERATED, MILD, MIRROR, PAIRED_AUGMENTATIONS, TRAINING, View
from pgdl_gan.portable.estimation.probit import clipped_probit
from pgdl_gan.portable.inference.predictions import Predictions

SMOOTHED_FRACTION = 1.7
"""The fraction of the examples that `smooth_hits` changes, as a multiple of the rarer of the hit and error rates."""


class Term(NamedTuple):
    dataset: str
    accuracy: float
    deviations: np.ndarray
    """Each example's contribution to the sampling error of `accuracy`."""


class ClassGroup(NamedTuple):
    fraction: float
    """Of the training set."""
    chance: float
    terms: Dict[str, Term]


def get_class_fractions(predictions: Predictions) -> np.ndarray:
    return np.bincount(predictions.labels[TRAINING]) / len(predictions.labels[TRAINING])


def get_view_labels(predictions: Predictions, view: View) -> np.ndarray:
    return predictions.labels[view.dataset].take(np.arange(len(predictions.margins[view])), mode="wrap")


def count_hits(predictions: Predictions, views: List[View]) -> Tuple[np.ndarray, np.ndarray]:
    """Return each class's number of correct predictions and number of examples, over all `views`."""
    labels = np.concatenate([get_view_labels(predictions, view) for view in views])
    hits, class_count = np.concatenate([predictions.margins[view] > 0 for view in views]), len(predictions.is_mirrored)
    return np.bincount(labels, hits, class_count), np.bincount(labels, None, class_count)


def compute_class_shift(predictions: Predictions) -> float:
    """Return how unevenly the samples' classes differ in difficulty from real ones, in probits.

    It is the standard deviation over classes of the difference in recall between the mildly augmented samples and
    training images, without the part that sampling noise explains. A generator can match the overall accuracy with
    some classes too easy and others too hard, and then the readings agree by accident.
    """
    views = View(TRAINING, MILD), View(GENERATED, MILD)
    if any(view not in predictions.margins for view in views):
        return 0.0
    hit_counts, counts = np.stack([count_hits(predictions, [view]) for view in views], 1)
    is_measured = (counts > 1).all(0)
    if not is_measured.any():
        return 0.0
    counts, weights = counts[:, is_measured], get_class_fractions(predictions)[is_measured]
    recalls, weights = hit_counts[:, is_measured] / counts, weights / weights.sum()
    differences, noise_variances = recalls[0] - recalls[1], np.sum(recalls * (1 - recalls) / (counts - 1), 0)
    variance = weights @ (np.square(differences - weights @ differences) - (1 - weights) * noise_variances)
    density = np.exp(-np.square(clipped_probit(recalls.mean(0) @ weights)) / 2) / np.sqrt(2 * np.pi)
    return float(np.sqrt(max(variance, 0)) / density)


def compute_magnitude_ranks(margins: np.ndarray) -> np.ndarray:
    """Return, for each of `margins`, the fraction of them whose absolute value is no larger."""
    magnitudes = np.abs(margins)
    return np.searchsorted(np.sort(magnitudes), magnitudes, "right") / len(margins)


def smooth_hits(margins: np.ndarray) -> np.ndarray:
    """Return `margins > 0`, smoothed near the decision boundary: nearly the same mean, with less sampling noise.

    The kernel is of fourth order, and acts on the ranks of the absolute margins. So their scale has no effect, and
    margins of one size, as from a model that returns only labels, are not smoothed.
    """
    ranks, accuracy = compute_magnitude_ranks(margins), np.mean(margins > 0)
    u = np.sign(margins) * ranks / np.maximum(ranks, SMOOTHED_FRACTION * min(accuracy, 1 - accuracy))
    return 0.5 + (9 * u - 5 * u**3) / 8


def compute_term(predictions: Predictions, view: View, class_weights: np.ndarray, smooth: bool = True) -> Term:
    """Return the accuracy on `view`, in which each class has its `class_weights`. A missing view is at chance."""
    if view not in predictions.margins:
        return Term(TRAINING, float(class_weights @ class_weights / class_weights.sum()), np.zeros(0))
    margins, labels = predictions.margins[view], get_view_labels(predictions, view)
    hits, weights = smooth_hits(margins) if smooth else margins > 0, class_weights[labels] / np.bincount(labels)[labels]
    weights = weights / max(weights.sum(), 1e-12)
    accuracy = float(weights @ hits)
    return Term(view.dataset, accuracy, weights * (hits - accuracy))


def split_class_groups(predictions: Predictions) -> List[ClassGroup]:
    """Return the terms that `combine_readings` takes, for each group that has a class."""
    groups, class_fractions = [], get_class_fractions(predictions)
    views = {f"{name}.{key}": View(key, name) for name in PAIRED_AUGMENTATIONS for key in (TRAINING, GENERATED)}
    views[GENERATED] = View(GENERATED)
    for is_mirrored in sorted(set(predictions.is_mirrored.tolist())):
        weights = class_fractions * (predictions.is_mirrored == is_mirrored)
        terms = {name: compute_term(predictions, view, weights) for name, view in views.items()}
        terms[TRAINING] = compute_term(predictions, View(TRAINING), weights, smooth=False)
        terms[MIRROR] = compute_term(predictions, View(TRAINING, MIRROR), weights) if is_mirrored else terms[TRAINING]
        groups.append(ClassGroup(float(weights.sum()), float(weights @ weights / weights.sum()), terms))
    return groups
