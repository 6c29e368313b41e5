"""A confidence interval for a task's CMI."""

from __future__ import annotations

import numpy as np

from pgdl_gan.evaluation.cmi import compute_cmi

REPLICATE_COUNT = 200


def compute_cmi_interval(values: np.ndarray, gaps: np.ndarray, grid: np.ndarray) -> tuple[float, float]:
    """Return a 90% interval from the Bayesian bootstrap. The parameters are those of `compute_cmi_by_pair`.

    Models are reweighted, since resampling would leave the grid incomplete. Reweighted scores are biased, so their
    percentiles are shifted to put the median at the score itself.
    """
    rng = np.random.default_rng(0)
    replicate_count = REPLICATE_COUNT if len(gaps) <= 200 else REPLICATE_COUNT // 5
    low, median, high = np.percentile(
        [compute_cmi(values, gaps, grid, rng.exponential(size=len(gaps))) for _ in range(replicate_count)], [5, 50, 95]
    )
    score = compute_cmi(values, gaps, grid)
    return max(score + float(low - median), 0.0), min(score + float(high - median), 1.0)
