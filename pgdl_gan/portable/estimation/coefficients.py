"""The fitted coefficients of the image estimator. `python benchmarks/fit_estimator.py` refits them."""

from typing import NamedTuple


class Coefficients(NamedTuple):
    """docs/method.md has the equations that use them."""

    extrapolation_power: float = 0.455
    """The cost of the mild augmentation, relative to the further cost of the strong one, in log lead over chance."""
    prior_lead: float = 0.232
    """The samples' lead over chance, in probits, below which that extrapolation replaces them."""
    augmented_retention: float = 0.159
    """The fraction of the gap on the mirrored images that memorization keeps under the augmentations."""
    mirror_retention: float = 0.115
    """The fraction of the gap that a model trained without flips keeps on mirrored images."""
    mirror_weight: float = 8.383
    """The weight of the mirror reading against the paired readings, where it agrees and the relative cost is 1."""
    base_width: float = 0.079
    """The interval's half-width, in probits, for a model whose readings agree."""
    disagreement_width: float = 0.371
    """The half-width that each probit of disagreement among the paired readings adds."""
    sample_shift_width: float = 0.202
    """The half-width that each probit between the estimate and the accuracy on the samples adds."""
    class_shift_width: float = 0.389
    """The half-width that each probit of `compute_class_shift` adds."""
    plain_width: float = 1.643
    """The half-width, in probits, of the plain accuracy on the samples."""


COEFFICIENTS = Coefficients()
