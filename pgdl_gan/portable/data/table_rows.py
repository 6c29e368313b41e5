"""The structure of a table, given as an array of shape (rows, columns): its fields and its duplicate rows."""

import hashlib
from typing import Dict, Iterable, Tuple

import numpy as np

MAX_STRUCTURE_ROWS = 20_000
"""The structure is inferred from at most this many rows."""


def find_binary_columns(rows: np.ndarray) -> np.ndarray:
    """Return whether each column takes exactly two values."""
    return np.all((rows == rows.max(0)) != (rows == rows.min(0)), 0)


def find_fields(rows: np.ndarray) -> np.ndarray:
    """Return the field index of each column. Adjacent one-hot columns share a field."""
    is_high, is_binary = rows == rows.max(0), find_binary_columns(rows)
    starts_field, is_set = np.ones(rows.shape[1], bool), np.ones(len(rows), bool)
    for column in np.flatnonzero(is_binary):
        starts_field[column] = not (column and is_binary[column - 1]) or (is_set & is_high[:, column]).any()
        is_set = is_high[:, column] | (is_set & ~starts_field[column])
    return np.cumsum(starts_field) - 1


def find_first_copies(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Return, for each row, the index of the first row with the same bytes."""
    first_indices: Dict[bytes, int] = {}
    digests = (hashlib.sha256(row.tobytes()).digest() for row in rows)
    return np.array([first_indices.setdefault(digest, index) for index, digest in enumerate(digests)])


def shuffle_fields(rows: np.ndarray, labels: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Return `rows` with each field permuted independently within each class. `labels` still applies to the result."""
    fields, shuffled = find_fields(rows), np.empty_like(rows)
    sort_keys = labels[:, None] + rng.rand(len(rows), fields[-1] + 1)
    shuffled[np.argsort(labels)] = np.take_along_axis(rows, sort_keys.argsort(0)[:, fields], 0)
    return shuffled


def _count_singletons(rows: np.ndarray) -> Tuple[int, int]:
    """Return the number of `rows` that have no duplicate, and the number that have one."""
    singleton_count = int(np.sum(np.bincount(find_first_copies(rows)) == 1))
    return singleton_count, len(rows) - singleton_count


def has_chance_duplicates(rows: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether so few rows are possible that test data would repeat the training rows too.

    The class with the most distinct rows decides, because oversampling leaves it unchanged. Its duplicates are due to
    chance if shuffling each field independently changes neither their number nor that of the other rows fourfold.
    """
    rows, labels = rows[:MAX_STRUCTURE_ROWS], labels[:MAX_STRUCTURE_ROWS]
    in_class = labels == np.bincount(labels[np.unique(find_first_copies(rows))]).argmax()
    counts, tolerance = np.array(_count_singletons(rows[in_class])), 0.01 * in_class.sum()
    if counts[1] <= tolerance:
        return False
    shuffled_counts = np.array(_count_singletons(shuffle_fields(rows, labels, np.random.RandomState(0))[in_class]))
    ratios = (counts + tolerance) / (shuffled_counts + tolerance)
    return bool(ratios.min() > 1 / 4 and ratios.max() < 4)
