"""Finds the rows of a table that oversampling added: exact copies, and interpolations as SMOTE makes them."""

from typing import NamedTuple

import numpy as np

from pgdl_gan.portable.data.disk_array import iter_chunks
from pgdl_gan.portable.data.table_rows import find_first_copies
from pgdl_gan.portable.neighbors import find_nearest

NEIGHBOR_COUNT = 64
PILOT_ROW_COUNT = 32
"""Rows of each class that are searched to decide whether it has interpolated rows."""
MIN_INTERPOLATED_FRACTION = 0.1
MAX_COSINE = -1 + 1e-6
MIN_DIFFERENT_COLUMNS = 3
NO_INDEX = -1


class RowOrigins(NamedTuple):
    indices: np.ndarray
    """Shape (rows, 2): the two original rows that each row derives from. An original row derives from itself."""
    weights: np.ndarray
    """The number of rows that each row stands for: 0 for a derived row. Each class keeps its total."""


def _find_endpoints(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the indices of two `points` between which each query lies, or `NO_INDEX`, with shape (queries, 2)."""
    center, results = points.mean(0, dtype=np.float64), []
    neighbors = find_nearest(queries - center, points - center, NEIGHBOR_COUNT)[1]
    for chunk in iter_chunks(len(queries), 8 * NEIGHBOR_COUNT * (NEIGHBOR_COUNT + points.shape[1])):
        offsets = points[neighbors[chunk]].astype(np.float64) - queries[chunk, None]
        is_eligible = np.count_nonzero(offsets, axis=2) >= MIN_DIFFERENT_COLUMNS
        directions = offsets * (is_eligible / (np.linalg.norm(offsets, axis=2) + 1e-30))[..., None]
        cosines = (directions @ directions.transpose(0, 2, 1)).reshape(len(offsets), -1)
        pairs = np.take_along_axis(neighbors[chunk], np.stack(np.divmod(cosines.argmin(1), offsets.shape[1]), 1), 1)
        results.append(np.where(cosines.min(1, keepdims=True) < MAX_COSINE, pairs, NO_INDEX))
    return np.concatenate(results)


def _has_interpolated_rows(rows: np.ndarray) -> bool:
    return bool(np.mean(_find_endpoints(rows[:PILOT_ROW_COUNT], rows) != NO_INDEX) > MIN_INTERPOLATED_FRACTION)


def get_group_origins(groups: np.ndarray) -> RowOrigins:
    """Return the origins of rows that are copies of the rows at the indices `groups`."""
    return RowOrigins(np.stack([groups, groups], 1), np.bincount(groups, minlength=len(groups)).astype(np.float64))


def find_origins(rows: np.ndarray, labels: np.ndarray) -> RowOrigins:
    """Trace each of `rows`, which are in random order, to the original rows of its class.

    Interpolations count only if one of the largest classes has none: in few dimensions, rows are collinear by chance.
    """
    origins = get_group_origins(find_first_copies(np.column_stack([rows, labels.astype(rows.dtype)])))
    classes, class_sizes = np.unique(labels, return_counts=True)
    members = [np.flatnonzero((labels == label) & (origins.weights > 0)) for label in classes]
    is_oversampled = np.array([_has_interpolated_rows(rows[indices]) for indices in members])
    if is_oversampled[class_sizes >= 0.95 * class_sizes.max()].all():
        return origins
    first_copies = origins.indices[:, 0].copy()
    for class_index in np.flatnonzero(is_oversampled):
        indices = members[class_index]
        is_derived = _find_endpoints(rows[indices], rows[indices])[:, 0] != NO_INDEX
        derived, originals = indices[is_derived], indices[~is_derived]
        endpoints = _find_endpoints(rows[derived], rows[originals])
        nearest = find_nearest(rows[derived].astype(np.float64), rows[originals].astype(np.float64), 1)[1]
        origins.indices[derived] = originals[np.where(endpoints == NO_INDEX, nearest, endpoints)]
        origins.weights[derived] = 0
        origins.weights[originals] *= class_sizes[class_index] / origins.weights[originals].sum()
    return origins._replace(indices=origins.indices[first_copies])
