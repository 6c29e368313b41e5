"""The estimator for images: a pure function from a model's predictions to an `Estimate`."""

from typing import Any, Dict, List, Mapping, Tuple

import numpy as np

from pgdl_gan.portable.data.views import GENERATED, MILD, MIRROR, TRAINING, View
from pgdl_gan.portable.estimate import FOLDS, RELIABLE, UNRESOLVED, Estimate, get_verdict
from pgdl_gan.portable.estimation.coefficients import COEFFICIENTS, Coefficients
from pgdl_gan.portable.estimation.probit import clipped_probit, from_probit
from pgdl_gan.portable.estimation.readings import Readings, combine_readings, compute_bias_width
from pgdl_gan.portable.estimation.terms import (
    ClassGroup,
    Term,
    compute_class_shift,
    compute_term,
    count_hits,
    get_class_fractions,
    split_class_groups,
)
from pgdl_gan.portable.inference.predictions import Predictions

DIFFERENCE_STEP = 0.003
"""The step in accuracy of the finite differences that propagate sampling noise."""
Z_95 = 1.96


def _merge_groups(groups: List[ClassGroup], coefficients: Coefficients) -> Tuple[Readings, List[Term]]:
    """Return the readings over all classes, and the terms with their deviations scaled to errors of the estimate."""
    accuracy = 0.0
    values: Dict[str, float] = {}
    weights: Dict[str, float] = {}
    error_terms: List[Term] = []
    for fraction, chance, terms in groups:
        # Column 0 is unperturbed. Columns 2i + 1 and 2i + 2 raise and lower term i.
        steps = np.pad(np.kron(np.eye(len(terms)), [DIFFERENCE_STEP, -DIFFERENCE_STEP]), ((0, 0), (1, 0)), "constant")
        accuracies = {name: term.accuracy + step for (name, term), step in zip(terms.items(), steps)}
        readings = combine_readings(accuracies, chance, coefficients)
        slopes = fraction * (readings.accuracy[1::2] - readings.accuracy[2::2]) / (2 * DIFFERENCE_STEP)
        error_terms += [
            term._replace(deviations=slope * term.deviations) for term, slope in zip(terms.values(), slopes)
        ]
        accuracy += fraction * float(readings.accuracy[0])
        for name in readings.values:
            is_measured = name != MIRROR or terms[MIRROR] is not terms[TRAINING]
            value = readings.values[name] if is_measured else readings.accuracy
            values[name] = values.get(name, 0.0) + fraction * float(value[0])
            weights[name] = weights.get(name, 0.0) + fraction * float(readings.weights[name][0])
    return Readings(accuracy, values, weights), error_terms


def _sum_errors(error_terms: List[Term], predictions: Predictions) -> np.ndarray:
    """Return each example's contribution to the sampling error, summed over the views that contain it."""
    errors = {dataset: np.zeros(len(labels)) for dataset, labels in predictions.labels.items()}
    for dataset, _, deviations in error_terms:
        size = len(errors[dataset])
        errors[dataset] += np.bincount(np.arange(len(deviations)) % size, deviations, size)
    return np.concatenate([errors[dataset] for dataset in sorted(errors)])


def _compute_class_accuracies(predictions: Predictions, views: List[View], accuracy: float) -> np.ndarray:
    """Return the recalls on `views`, shifted in probits to average `accuracy`. None exceeds its training recall."""
    fractions = get_class_fractions(predictions)

    def get_recalls(selected_views: List[View]) -> np.ndarray:
        hit_counts, counts = count_hits(predictions, selected_views)
        return np.where(counts > 0, hit_counts / np.maximum(counts, 1), hit_counts.sum() / counts.sum())

    shifts, limits = np.linspace(-6, 6, 601), get_recalls([View(TRAINING)])
    candidates = np.minimum(from_probit(clipped_probit(get_recalls(views)) + shifts[:, None]), limits)
    return np.array([np.interp(accuracy, candidates @ fractions, column) for column in candidates.T])


def _get_reasons(
    readings: Readings, sample_accuracy: float, class_shift: float, has_samples: bool, is_noisy: bool
) -> Tuple[str, ...]:
    """Return the causes of a wide interval. They hold no figures, so that equal ones can be counted."""
    reasons = []
    if not has_samples:
        reasons.append("The set has no samples to show what augmentation costs the model. Use a larger budget.")
    elif abs(clipped_probit(sample_accuracy) - clipped_probit(readings.accuracy)) > 0.25:
        reasons.append("The model's accuracy on the samples is far from its estimate. A larger budget improves them.")
    elif class_shift > 0.25:
        reasons.append("The samples of some classes are too easy and others too hard. A larger budget improves them.")
    if is_noisy:
        reasons.append("Much of the interval is sampling noise. More examples or samples reduce it.")
    return tuple(reasons) or ("Models of equal accuracy differ this much in the readings, on the fitted corpus.",)


def compute_estimate(
    meta: Mapping[str, Any], predictions: Predictions, coefficients: Coefficients = COEFFICIENTS
) -> Estimate:
    """Return the estimate from one model's `predictions`. `meta` is the synthetic test set's metadata."""
    fractions, has_samples = get_class_fractions(predictions), bool(predictions.source)
    chance, training_accuracy = float(fractions @ fractions), float(np.mean(predictions.margins[View(TRAINING)] > 0))
    plain = compute_term(predictions, View(GENERATED), fractions, smooth=False)
    class_shift = compute_class_shift(predictions)
    if meta["relabel"]:
        readings, error_terms = _merge_groups(split_class_groups(predictions), coefficients)
        accuracy = min(readings.accuracy, training_accuracy)
        bias_width = float(compute_bias_width(readings, plain.accuracy, class_shift, coefficients))
    else:
        readings, error_terms = Readings(plain.accuracy, {}, {}), [plain]
        accuracy, bias_width = plain.accuracy, coefficients.plain_width
    errors = _sum_errors(error_terms, predictions)
    standard_error = float(np.linalg.norm(errors))
    z = clipped_probit(accuracy)
    # Equation 7. Test accuracy exceeds the training accuracy only by chance.
    noise_width = Z_95 * standard_error
    low = max(accuracy - np.hypot(accuracy - from_probit(z - bias_width), noise_width), 0.0)
    high = accuracy + np.hypot(from_probit(z + bias_width) - accuracy, noise_width)
    training_count = len(predictions.margins[View(TRAINING)])
    training_noise = np.sqrt((training_accuracy * (1 - training_accuracy) + 1 / training_count) / training_count)
    high = min(high, max(training_accuracy + Z_95 * training_noise, accuracy + noise_width), 1.0)
    verdict = get_verdict((high - low) / 2)
    reasons = _get_reasons(readings, plain.accuracy, class_shift, has_samples, 3 * noise_width > high - low)
    if not meta["relabel"]:
        reasons = ("This recipe gives the plain accuracy on the samples, with its bias.",)
    elif verdict == RELIABLE:
        reasons = ("The readings agree closely.",)
    if training_accuracy < chance + 3 * training_noise:
        verdict, reasons = (
            UNRESOLVED,
            (
                "The model is no better than chance on its own training set. The likely cause is inputs in another "
                "range or size than it was trained on, or classes in another order.",
            ),
        )
    names = [name for name in readings.values if name != MIRROR or predictions.is_mirrored.any()]
    by_source = {predictions.source: plain.accuracy} if has_samples else {}
    weights = dict.fromkeys(by_source, 0.0 if meta["relabel"] else 1.0)
    views = [view for view in (View(GENERATED), View(TRAINING, MILD)) if view in predictions.margins]
    return Estimate(
        accuracy=accuracy,
        low=float(low),
        high=float(high),
        training_accuracy=training_accuracy,
        verdict=verdict,
        reasons=reasons,
        by_source={**by_source, **{name: readings.values[name] for name in names}},
        sources={**weights, **{name: readings.weights[name] for name in names}},
        per_class=dict(zip(meta["classes"], _compute_class_accuracies(predictions, views, accuracy).tolist())),
        standard_error=standard_error,
        level_correction=accuracy - plain.accuracy if has_samples else 0.0,
        folds=tuple(np.bincount(np.arange(len(errors)) % FOLDS, errors, FOLDS).tolist()),
    )
