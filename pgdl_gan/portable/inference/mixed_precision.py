"""Class scores in bfloat16, with near ties recomputed in float32 so that the predictions stay the same."""

import functools
import os
from typing import Callable

import numpy as np

PROBE_ROW_COUNT = 64
"""This many rows of each call run in both precisions, to measure the rounding error."""
MIN_ROW_COUNT = 8 * PROBE_ROW_COUNT
TOLERANCE_FACTOR = 2.0
"""A margin below this multiple of the probe's largest error is a near tie."""
MAX_TIE_FRACTION = 0.4
"""With more near ties in the probe, float32 alone is faster."""

Forward = Callable[[np.ndarray], np.ndarray]


@functools.lru_cache(maxsize=1)
def has_native_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16, and TensorFlow's oneDNN kernels, which use that, are enabled."""
    if not os.path.exists("/proc/cpuinfo"):
        return False
    with open("/proc/cpuinfo") as file:
        words = set(file.read().split())
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1" if "GenuineIntel" in words else "0") == "1"
    return uses_onednn and not words.isdisjoint(("avx512_bf16", "amx_bf16"))


def is_probability(scores: np.ndarray) -> bool:
    """Return whether all `scores` lie in [0, 1]."""
    return bool(scores.min() >= 0 and scores.max() <= 1)


def expand_binary_scores(scores: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Return two columns for scores of class 1: `(1 - p, p)` for probabilities, and `(0, z)` for logits."""
    scores = scores.reshape(-1)
    return np.stack([1 - scores if are_probabilities else np.zeros_like(scores), scores], 1)


def _to_logits(scores: np.ndarray, are_probabilities: bool) -> np.ndarray:
    scores = expand_binary_scores(scores, are_probabilities) if scores.size == len(scores) else scores
    return (np.log(scores.clip(1e-30)) if are_probabilities else scores.clip(-1e30)).reshape(len(scores), -1)


def _compute_margins(logits: np.ndarray, ranking_logits: np.ndarray) -> np.ndarray:
    """Return each row's difference in `logits` between the two classes that `ranking_logits` ranks highest."""
    top_two = np.take_along_axis(logits, np.argpartition(ranking_logits, -2, 1)[:, -2:], 1)
    return top_two[:, 1] - top_two[:, 0]


def compute_mixed_scores(x: np.ndarray, forward_float32: Forward, forward_bfloat16: Forward) -> np.ndarray:
    """Return scores for the rows of `x`, of which there are at least `MIN_ROW_COUNT`, with float32's argmax."""
    probe = x[np.arange(PROBE_ROW_COUNT) * len(x) // PROBE_ROW_COUNT]
    exact_scores = forward_float32(probe)
    are_probabilities = is_probability(exact_scores)
    exact, rounded = (_to_logits(scores, are_probabilities) for scores in (exact_scores, forward_bfloat16(probe)))
    exact_margins = _compute_margins(exact, exact)
    tolerance = TOLERANCE_FACTOR * np.abs(_compute_margins(rounded, exact) - exact_margins).max()
    # An error of 0 means discrete outputs, whose margins do not show a near tie.
    if not tolerance > 0 or np.mean(exact_margins < tolerance) > MAX_TIE_FRACTION:
        return forward_float32(x)
    scores = forward_bfloat16(x)
    logits = _to_logits(scores, are_probabilities)
    is_near_tie = ~(_compute_margins(logits, logits) >= tolerance)  # true for NaN
    if is_near_tie.any():
        scores[is_near_tie] = forward_float32(x[is_near_tie])
    return scores
