"""The competition's score, conditional mutual information (Jiang et al. 2020), and Kendall's tau."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from pgdl_gan.tasks.ground_truth import parse_ground_truth


def _sum_entropies(probabilities: np.ndarray) -> float:
    probabilities = probabilities[probabilities > 0]
    return float(-(probabilities * np.log2(probabilities)).sum())


def compute_cmi_by_pair(
    values: np.ndarray, gaps: np.ndarray, grid: np.ndarray, weights: np.ndarray | None = None
) -> dict[tuple[int, int], float]:
    """Return the normalized CMI for each pair of hyperparameters. As in the kit, it is 0 where gaps never differ.

    Args:
        values: The measure, of shape (models,).
        gaps: The true generalization gaps, of shape (models,).
        grid: Each model's value index for each hyperparameter, of shape (models, hyperparameters).
        weights: Optional model weights, of shape (models,).
    """
    is_gap_greater, is_value_greater = gaps[:, None] > gaps, values[:, None] > values
    indicators = np.stack([is_gap_greater, is_value_greater, is_gap_greater & is_value_greater]).astype(np.float64)
    scores = {}
    for first, second in itertools.combinations(range(grid.shape[1]), 2):
        groups, group_indices = np.unique(grid[:, first] * len(grid) + grid[:, second], return_inverse=True)
        membership = np.eye(len(groups))[group_indices] * (1 if weights is None else weights[:, None])
        pair_counts = np.outer(membership.sum(0), membership.sum(0))
        p_gap, p_value, p_both = membership.T @ indicators @ membership / pair_counts
        joint = np.stack([p_both, p_gap - p_both, p_value - p_both, 1 - p_gap - p_value + p_both])
        gap_entropy, value_entropy = (_sum_entropies(np.stack([p, 1 - p])) for p in (p_gap, p_value))
        information = gap_entropy + value_entropy - _sum_entropies(joint)
        scores[first, second] = min(max(information / gap_entropy, 0.0), 1.0) if gap_entropy > 1e-9 else 0.0
    return scores


def compute_cmi(values: np.ndarray, gaps: np.ndarray, grid: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return a task's score: the minimum of `compute_cmi_by_pair`."""
    return min(compute_cmi_by_pair(values, gaps, grid, weights).values())


def conditional_mutual_information(predictions: Mapping[Any, float], model_configs: Mapping[Any, Any]) -> float:
    """Return the competition's score for one task, from 0 to 1.

    Args:
        predictions: Each model's measure by model id, as in a .predict file.
        model_configs: Each model's `metrics` and `hparams` by model id, as in model_configs.json.
    """
    ground_truth = parse_ground_truth(model_configs, "model_configs")
    return compute_cmi(
        ground_truth.align_predictions(predictions, "predictions"),
        ground_truth.gaps,
        ground_truth.compute_grid_indices(),
    )


def compute_kendall_tau(a: np.ndarray, b: np.ndarray) -> float:
    """Return tau-b, or 0 if `a` or `b` is constant. The scoring program runs without SciPy."""
    signs_a, signs_b = ((x[:, None] > x).astype(np.int8) - (x[:, None] < x) for x in (a, b))
    scale = np.sqrt(float(np.count_nonzero(signs_a)) * np.count_nonzero(signs_b))
    return float((signs_a * signs_b).sum() / scale) if scale else 0.0
