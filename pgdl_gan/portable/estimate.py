"""The result for one model."""

from typing import Dict, NamedTuple, Tuple

SYNTHETIC = "synthetic"
"""The name of this package's measure, among the baselines."""
ESTIMATOR_VERSION = "paired-3"
"""Changes whenever estimates do. Saved results and calibrations are valid for one version."""
RELIABLE, ROUGH, UNRESOLVED = "reliable", "rough", "unresolved"
MAX_HALF_WIDTHS = {RELIABLE: 0.03, ROUGH: 0.08}
FOLDS = 32


def get_verdict(half_width: float) -> str:
    """Return the verdict for a 95% interval with this `half_width`, in accuracy."""
    return next((verdict for verdict, limit in MAX_HALF_WIDTHS.items() if half_width <= limit), UNRESOLVED)


class Estimate(NamedTuple):
    accuracy: float
    """The predicted test accuracy."""
    low: float
    high: float
    training_accuracy: float
    verdict: str
    reasons: Tuple[str, ...]
    """The causes of the verdict, and their remedies."""
    by_source: Dict[str, float]
    """Each reading's own estimate of the test accuracy."""
    sources: Dict[str, float]
    """Each reading's weight in the estimate."""
    per_class: Dict[int, float]
    standard_error: float
    """The sampling noise alone. It matters between models of one kind, whose biases are alike."""
    level_correction: float
    """`accuracy` minus the plain accuracy on the generated samples."""
    folds: Tuple[float, ...]
    """The part of the sampling error that falls in each fold of the samples. Two models' errors cancel fold by fold."""

    @property
    def gap(self) -> float:
        return self.training_accuracy - self.accuracy

    @property
    def interval(self) -> Tuple[float, float]:
        return self.low, self.high

    def __str__(self) -> str:
        headline = f"Predicted test accuracy {self.accuracy:.3f} ({self.low:.3f} to {self.high:.3f}): {self.verdict}."
        return " ".join((headline, *self.reasons))
