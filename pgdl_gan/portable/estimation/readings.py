"""Readings: estimates of test accuracy from a model's accuracies on views. docs/method.md numbers the equations.

The functions work elementwise on arrays, so that many models or perturbations are computed at once.
"""

from typing import Any, Dict, NamedTuple

import numpy as np

from pgdl_gan.portable.data.views import GENERATED, MILD, MIRROR, PAIRED_AUGMENTATIONS, STRONG, TRAINING
from pgdl_gan.portable.estimation.coefficients import Coefficients
from pgdl_gan.portable.estimation.probit import clipped_probit, from_probit

LEAD_OFFSET = 0.1
MIN_DIFFERENCE = 0.01
"""Both guard divisions: by a lead over chance in probits, and by a difference of accuracies."""
MIRROR_TOLERANCE = 0.5
"""A mirror reading that is nearer to the training accuracy than to the level counts as memorized."""


class Readings(NamedTuple):
    accuracy: Any
    """The weighted sum of `values`."""
    values: Dict[str, Any]
    weights: Dict[str, Any]


def _average_readings(values: Dict[str, Any], weights: Dict[str, Any]) -> Readings:
    total = sum(weights.values())
    weights = {name: weight / total for name, weight in weights.items()}
    return Readings(sum(weights[name] * values[name] for name in weights), values, weights)


def _compute_biweight(distance: Any) -> Any:
    """Return Tukey's biweight, which falls from 1 at a `distance` of 0 to 0 at -1 and 1."""
    return np.square(np.maximum(1 - np.square(distance), 0))


def _remove_retention(accuracy: Any, memorized_accuracy: Any, retention: float) -> Any:
    return (accuracy - retention * memorized_accuracy) / (1 - retention)


def _compute_paired_readings(accuracies: Dict[str, Any], chance: Any, coefficients: Coefficients) -> Dict[str, Any]:
    def get_lead(term: str) -> Any:
        return np.maximum(clipped_probit(accuracies[term]) - clipped_probit(chance), 0)

    leads = {name: get_lead(f"{name}.{TRAINING}") for name in PAIRED_AUGMENTATIONS}
    mild_lead, strong_lead = leads[MILD] + LEAD_OFFSET, leads[STRONG] + LEAD_OFFSET
    extrapolated_lead = mild_lead * (mild_lead / strong_lead) ** coefficients.extrapolation_power
    values, sample_lead = {}, get_lead(GENERATED)
    weight = np.square(sample_lead / coefficients.prior_lead)
    for name, lead in leads.items():
        prior = extrapolated_lead / (lead + LEAD_OFFSET)
        sensitivity = (weight * sample_lead + prior) / (weight * get_lead(f"{name}.{GENERATED}") + 1)
        paired = from_probit(clipped_probit(chance) + sensitivity * lead)  # equations 1 and 2
        corrected = _remove_retention(paired, accuracies[MIRROR], coefficients.augmented_retention)  # equation 3
        values[name] = np.clip(corrected, 0, accuracies[TRAINING])
    return values


def combine_readings(accuracies: Dict[str, Any], chance: Any, coefficients: Coefficients) -> Readings:
    """Return the readings for one group of classes.

    Args:
        accuracies: By term: "training", "mirror", "generated", and for each paired augmentation "<name>.training" and
            "<name>.generated".
        chance: The accuracy of guessing each class as often as it occurs.
        coefficients: The fitted coefficients.
    """
    training, values = accuracies[TRAINING], _compute_paired_readings(accuracies, chance, coefficients)
    mean = np.mean(list(values.values()), 0)
    costs = {name: np.maximum(mean - accuracies[f"{name}.{TRAINING}"], 0) for name in values}
    base_variance = MIN_DIFFERENCE**2 + np.square(coefficients.augmented_retention * (accuracies[MIRROR] - mean))
    # Equation 4.
    level, _, weights = _average_readings(values, {name: 1 / (base_variance + costs[name] ** 2) for name in values})

    # Equation 5.
    values[MIRROR] = np.clip(
        _remove_retention(accuracies[MIRROR], training, coefficients.mirror_retention), 0, training
    )
    gap, error = (np.maximum(value, MIN_DIFFERENCE) for value in (training - level, 1 - level))
    relative_cost = np.mean(list(costs.values()), 0) / error
    mirror_agreement = _compute_biweight((1 - (training - values[MIRROR]) / gap) / MIRROR_TOLERANCE)
    weights[MIRROR] = coefficients.mirror_weight * relative_cost * mirror_agreement
    return _average_readings(values, weights)


def compute_bias_width(readings: Readings, sample_accuracy: Any, class_shift: Any, coefficients: Coefficients) -> Any:
    """Return the half-width of the 95% interval in probits, without sampling noise (equation 6)."""
    z = clipped_probit(readings.accuracy)
    variance = np.mean([np.square(clipped_probit(readings.values[name]) - z) for name in PAIRED_AUGMENTATIONS], 0)
    return np.sqrt(
        coefficients.base_width**2
        + coefficients.disagreement_width**2 * variance
        + np.square(coefficients.sample_shift_width * (clipped_probit(sample_accuracy) - z))
        + np.square(coefficients.class_shift_width * class_shift)
    )
