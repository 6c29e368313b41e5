"""The estimates of several models as one table. Each estimate is a mapping with the fields of an `Estimate`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("accuracy", "low", "high", "training_accuracy", "verdict")

EstimateFields = Mapping[str, Any]


def _are_paired(a: EstimateFields, b: EstimateFields) -> bool:
    """Return whether both estimates were measured on the same samples."""
    return a.get("set") == b.get("set") and bool(a["sources"].keys() & b["sources"].keys())


def compute_paired_error(a: EstimateFields, b: EstimateFields) -> float:
    """Return the standard error of the difference of two estimates. On the same samples, much of the noise cancels."""
    if not _are_paired(a, b):
        return math.hypot(a["standard_error"], b["standard_error"])
    return float(np.linalg.norm(np.subtract(a["folds"], b["folds"])))


def compute_difference_margin(a: EstimateFields, b: EstimateFields) -> float:
    """Return the half-width of a 95% interval for the difference in accuracy.

    Bias cancels to the extent that both estimates rest on the same sources, and those sources agree on the difference.
    """
    shared_sources = a["sources"].keys() & b["sources"].keys() if _are_paired(a, b) else ()
    weights = {name: min(a["sources"][name], b["sources"][name]) for name in sorted(shared_sources)}
    difference = a["accuracy"] - b["accuracy"]
    source_disagreement = math.hypot(
        *(weight * (a["by_source"][name] - b["by_source"][name] - difference) for name, weight in weights.items())
    )
    half_widths = ((estimate["high"] - estimate["low"]) / 2 for estimate in (a, b))
    unshared_margin = (1 - sum(weights.values())) * math.hypot(*half_widths)
    return math.hypot(1.96 * compute_paired_error(a, b), 1.96 * source_disagreement, unshared_margin)


def create_ranking_table(estimates: Mapping[str, EstimateFields]) -> pd.DataFrame:
    """Return one row for each of the named `estimates`, in descending order of accuracy."""
    import pandas as pd

    best = max(estimates.values(), key=lambda estimate: estimate["accuracy"])
    rows = [
        {"model": name}
        | {column: estimate[column] for column in COLUMNS}
        | {"tied_with_best": best["accuracy"] - estimate["accuracy"] <= compute_difference_margin(best, estimate)}
        | {"reasons": " ".join(estimate["reasons"])}
        | {f"by_{source}": accuracy for source, accuracy in estimate["by_source"].items()}
        for name, estimate in estimates.items()
    ]
    return pd.DataFrame(rows).sort_values("accuracy", ascending=False, kind="stable", ignore_index=True)
