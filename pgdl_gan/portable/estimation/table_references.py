"""Reference classifiers for tables, in NumPy: a stack of a random forest and kernel ridge regressions.

Each query row has a parent among the training rows, and is predicted as if that parent had been left out of training.
"""

from typing import NamedTuple, Tuple

import numpy as np

from pgdl_gan.portable.data.table_rows import find_first_copies
from pgdl_gan.portable.data.table_sampling import standardize_columns
from pgdl_gan.portable.neighbors import compute_squared_distances

FOREST_COUNT, TREES_PER_FOREST, IN_BAG_TREES = 8, 20, 16
MAX_FOREST_COLUMNS = 256
SPLIT_CANDIDATES = 8
MAX_DEPTH = 32
MAX_CENTERS = 1000
KERNEL_WIDTHS = (0.5, 4.0)
"""Squared widths of the Gaussian kernels, as multiples of the total variance."""
RIDGE_PENALTIES = np.logspace(-4, 2, 13)
STACKING_PENALTY = 1.0
SCORE_SCALE = 4.0
"""Brings scores between 0 and 1 to the range of logits, so that one penalty suits all references."""


class ReferenceProblem(NamedTuple):
    """The training rows are the first `len(labels)` of `rows`, and are their own parents."""

    rows: np.ndarray
    parents: np.ndarray
    labels: np.ndarray
    """Class indices from 0, without gaps."""
    weights: np.ndarray
    """The number of rows that each training row stands for."""

    @property
    def targets(self) -> np.ndarray:
        return np.eye(self.labels.max() + 1)[self.labels]


def _choose_members(candidates: np.ndarray, nodes: np.ndarray, defaults: np.ndarray) -> np.ndarray:
    """Return the last of each node's `candidates`, or its entry in `defaults` if it has none."""
    chosen = defaults.copy()
    chosen[nodes] = candidates
    return chosen


def _draw_splits(first: np.ndarray, second: np.ndarray, rng: np.random.RandomState) -> Tuple[np.ndarray, np.ndarray]:
    """Return columns and thresholds of shape (candidates, nodes) that separate each row of `first` from `second`."""
    nodes, columns = np.nonzero(first != second)
    counts, indices = np.bincount(nodes), np.arange(len(first))
    columns = columns[np.cumsum(counts) - counts + (rng.rand(SPLIT_CANDIDATES, len(first)) * counts).astype(int)]
    low, high = np.sort([first[indices, columns], second[indices, columns]], 0).astype(np.float64)
    return columns, low + rng.rand(*columns.shape) * (high - low)


def _compute_gains(goes_right: np.ndarray, nodes: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the decrease in Gini impurity of shape (candidates, nodes), for `goes_right` of (candidates, members)."""
    class_count = labels.max() + 1
    keys, cells = np.unique(nodes * class_count + labels, return_inverse=True)

    def compute_purity(counts: np.ndarray) -> np.ndarray:
        return np.bincount(keys // class_count, counts**2) / np.bincount(keys // class_count, counts)

    totals, right_counts = np.bincount(cells, weights), [np.bincount(cells, weights * mask) for mask in goes_right]
    purities = [compute_purity(counts) + compute_purity(totals - counts) for counts in right_counts]
    return np.maximum(purities - compute_purity(totals), 0)


def predict_forest(problem: ReferenceProblem, rng: np.random.RandomState) -> Tuple[np.ndarray, np.ndarray]:
    """Return out-of-bag class probabilities of shape (rows, classes), and each column's Gini importance.

    All trees grow together, one level at a time. A node's candidate splits separate two members of different classes.
    """
    labels, column_count = problem.labels, problem.rows.shape[1]
    used_columns = rng.permutation(column_count)[:MAX_FOREST_COLUMNS]
    x = np.ascontiguousarray(problem.rows[:, used_columns])
    first_copies = find_first_copies(x[: len(labels)])
    in_bag = rng.rand(len(labels), TREES_PER_FOREST).argsort(1) < IN_BAG_TREES
    members, nodes = np.nonzero(in_bag)
    queries, query_nodes = np.nonzero(~in_bag[problem.parents])
    votes, importances = np.zeros((len(x), labels.max() + 1), np.float32), np.zeros(column_count)
    node_count = TREES_PER_FOREST
    for depth in range(MAX_DEPTH + 1):
        order = rng.permutation(len(nodes))
        members, nodes = members[order], nodes[order]
        first = _choose_members(members, nodes, np.zeros(node_count, int))
        differs = (labels[members] != labels[first][nodes]) & (first_copies[members] != first_copies[first][nodes])
        second = _choose_members(members[differs], nodes[differs], first)
        is_split = (x[first] != x[second]).any(1) & (depth < MAX_DEPTH)
        at_leaf, split_indices = ~is_split[query_nodes], np.cumsum(is_split) - 1
        np.add.at(votes, (queries[at_leaf], labels[first][query_nodes[at_leaf]]), 1)
        if not is_split.any():
            break
        members, nodes = members[is_split[nodes]], split_indices[nodes[is_split[nodes]]]
        queries, query_nodes = queries[~at_leaf], split_indices[query_nodes[~at_leaf]]
        columns, thresholds = _draw_splits(x[first[is_split]], x[second[is_split]], rng)
        goes_right = x[members, columns[:, nodes]] > thresholds[:, nodes]
        gains = _compute_gains(goes_right, nodes, labels[members], problem.weights[members])
        best = gains.argmax(0), np.arange(gains.shape[1])
        columns, thresholds = columns[best], thresholds[best]
        importances += np.bincount(used_columns[columns], gains[best], column_count)
        node_count = 2 * len(columns)
        nodes = 2 * nodes + (x[members, columns[nodes]] > thresholds[nodes])
        query_nodes = 2 * query_nodes + (x[queries, columns[query_nodes]] > thresholds[query_nodes])
    return votes / votes.sum(1, keepdims=True), importances


def predict_kernel_ridge(problem: ReferenceProblem, features: np.ndarray, width: float) -> np.ndarray:
    """Return leave-one-out scores of shape (rows, classes), at the penalty with the least squared error.

    The Gaussian kernel on `features` is approximated on the first `MAX_CENTERS` rows (the Nystrom method).
    """
    row_count, weights, targets = len(problem.labels), problem.weights[:, None], problem.targets
    centers = features[: min(row_count, MAX_CENTERS)]
    kernel = np.exp(-compute_squared_distances(features, centers) / (width * features[:row_count].var(0).sum() + 1e-9))
    eigenvalues, eigenvectors = np.linalg.eigh(kernel[: len(centers)])
    whitening = eigenvectors[:, eigenvalues > 1e-6] / np.sqrt(eigenvalues[eigenvalues > 1e-6])
    whitened = kernel[:row_count] @ whitening
    eigenvalues, eigenvectors = np.linalg.eigh(whitened.T @ (weights * whitened))
    basis = kernel @ (whitening @ eigenvectors)
    training_basis, targets = basis[:row_count], targets - np.average(targets, 0, problem.weights)
    projections = training_basis.T @ (weights * targets)

    def predict(penalty: float, count: int) -> np.ndarray:
        shrinkage, parents = 1 / (eigenvalues + penalty), problem.parents[:count]
        scores = basis[:count] @ (shrinkage[:, None] * projections)
        leverages = ((basis[:count] * basis[parents]) @ shrinkage)[:, None] * weights[parents]
        return scores - leverages * ((targets - scores[:row_count]) / (1 - leverages[:row_count]))[parents]

    errors = [np.sum(weights * np.square(predict(penalty, row_count) - targets)) for penalty in RIDGE_PENALTIES]
    return predict(RIDGE_PENALTIES[np.argmin(errors)], len(features))


def _softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def stack_scores(problem: ReferenceProblem, scores: np.ndarray) -> np.ndarray:
    """Return calibrated class probabilities, from `scores` of shape (rows, classes, references).

    The logits are a weighted sum of the references' scores, fitted to the labels by damped Newton steps.
    """
    training_scores, coefficients = scores[: len(problem.labels)], np.zeros(scores.shape[2])
    weights, targets = problem.weights[:, None] / problem.weights.mean(), problem.targets
    for _ in range(30):
        probabilities = _softmax(training_scores @ coefficients)
        centered = training_scores - np.einsum("nc,nck->nk", probabilities, training_scores)[:, None]
        centered = centered.reshape(-1, len(coefficients))
        gradient = (weights * targets).ravel() @ centered - STACKING_PENALTY * coefficients
        hessian = centered.T @ ((weights * probabilities).reshape(-1, 1) * centered)
        step = np.linalg.solve(hessian + STACKING_PENALTY * np.eye(len(coefficients)), gradient)
        coefficients += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-3:
            break
    return _softmax(scores @ coefficients)


def _rank_columns(x: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
    """Return the mid-rank of each value of `x` in its column of `training_rows`, which removes heavy tails."""
    columns = zip(np.sort(training_rows.T), x.T)
    return np.stack(
        [ordered.searchsorted(values) + ordered.searchsorted(values, "right") for ordered, values in columns], 1
    )


def predict_references(problem: ReferenceProblem, rng: np.random.RandomState) -> np.ndarray:
    """Return the stack's class probabilities for `problem.rows`, of shape (rows, classes)."""
    forests = [predict_forest(problem, rng) for _ in range(FOREST_COUNT)]
    votes, importances = (np.mean(results, 0) for results in zip(*forests))
    scores, row_count = [np.log(votes + 0.02), SCORE_SCALE * votes], len(problem.labels)
    ranks = _rank_columns(problem.rows, problem.rows[:row_count])
    for x, scales in ((problem.rows, 1), (ranks, np.sqrt(importances))):
        features = standardize_columns(x, x[:row_count]) * scales
        scores += [SCORE_SCALE * predict_kernel_ridge(problem, features, width) for width in KERNEL_WIDTHS]
    for class_counts in (np.bincount(problem.labels), np.bincount(problem.labels, problem.weights)):
        scores.append(np.broadcast_to(np.log(class_counts), votes.shape))
    return stack_scores(problem, np.stack(scores, 2))
