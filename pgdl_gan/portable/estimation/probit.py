"""The probit scale, on which classifiers' accuracies on two test sets lie near a line (Miller et al. 2021)."""

import math
from typing import Any

import numpy as np

_Z = np.linspace(-4, 4, 4001)
_P = np.array([0.5 * math.erfc(-z / math.sqrt(2)) for z in _Z])


def probit(accuracy: Any) -> Any:
    """Return the standard normal quantile of `accuracy`, from -4 to 4."""
    return np.interp(accuracy, _P, _Z)


def clipped_probit(accuracy: Any) -> Any:
    """Return `probit` within the range that a few thousand examples can resolve."""
    return probit(np.clip(accuracy, 1e-3, 1 - 1e-3))


def from_probit(z: Any) -> Any:
    """Return the standard normal distribution function at `z`."""
    return np.interp(z, _Z, _P)
