"""Class means and principal components of training examples."""

from __future__ import annotations

import math

import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor

SUBSPACE_ITERATIONS = 3
MEAN_PSEUDO_COUNT = 20


def downsample_to_rows(x: Tensor, max_side: int) -> Tensor:
    """Average-pool images `x` to at most `max_side` pixels a side, and flatten each into a row."""
    pool_size = tuple(math.ceil(side / max_side) for side in x.shape[1:3])
    x = ops.average_pool(x, pool_size, pool_size, "same", "channels_last") if max(pool_size) > 1 else x
    return ops.reshape(x, (-1, math.prod(x.shape[1:])))


def compute_class_means(x: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's mean of `x`, shrunk towards the overall mean so that a small class is not memorized."""
    membership = np.float32(np.arange(class_count)[:, None] == labels)
    weights = (membership + MEAN_PSEUDO_COUNT / len(x)) / (membership.sum(1, keepdims=True) + MEAN_PSEUDO_COUNT)
    return np.tensordot(weights, x, 1)


def compute_principal_axes(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` principal axes of centred rows `x`, as columns, and the standard deviation along each."""
    basis = np.random.default_rng(0).standard_normal((x.shape[1], count + 16), "float32")
    for _ in range(SUBSPACE_ITERATIONS):  # Halko et al. 2011, algorithm 4.4
        basis = np.linalg.qr(x.T @ (x @ basis))[0]
    _, stds, rotation = np.linalg.svd(x @ basis / math.sqrt(len(x)), full_matrices=False)
    rank = int(np.sum(stds[:count] > 1e-3 * stds[0]))
    return basis @ rotation[:rank].T, stds[:rank]
