"""Euclidean distances and nearest neighbors."""

from typing import Tuple

import numpy as np

from pgdl_gan.portable.data.disk_array import iter_chunks


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the squared distances between the rows of `a` and `b`, of shape (len(a), len(b))."""
    return np.maximum(np.einsum("ij,ij->i", a, a)[:, None] - 2 * a @ b.T + np.einsum("ij,ij->i", b, b), 0)


def find_nearest(queries: np.ndarray, points: np.ndarray, count: int) -> Tuple[np.ndarray, np.ndarray]:
    """Return the distances to each query's `count` nearest `points`, nearest first, and the indices of those points."""
    count = min(count, len(points))
    distances, indices = [], []
    for chunk in iter_chunks(len(queries), len(points)):
        squared = compute_squared_distances(queries[chunk], points)
        nearest = np.argpartition(squared, count - 1, axis=1)[:, :count]
        nearest = np.take_along_axis(nearest, np.take_along_axis(squared, nearest, 1).argsort(1), 1)
        distances.append(np.sqrt(np.take_along_axis(squared, nearest, 1)))
        indices.append(nearest)
    return np.concatenate(distances), np.concatenate(indices)
