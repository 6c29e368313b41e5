"""A generator for tables and embeddings that needs no training: it draws each row near a training row."""

import numpy as np

from pgdl_gan.portable.data.table_rows import find_binary_columns, find_fields, find_first_copies
from pgdl_gan.portable.neighbors import find_nearest

GAUSSIAN_ROW_COUNT = 32
"""Rows that a local Gaussian is fitted on. With fewer, its samples stay near rows that a model has memorized."""
PARTNER_RANGES = (5, 10, 20, 40, 80)
"""The numbers of neighbors among which a partner is chosen. A sample that copies a training row tries the next."""
MAX_DISCRETE_VALUES = 10


def standardize_columns(x: np.ndarray, training_rows: np.ndarray) -> np.ndarray:
    """Return `x` in float64, scaled so that `training_rows` has unit variance, or unit range in its binary columns."""
    rows = training_rows.astype(np.float64)
    scales = np.where(find_binary_columns(rows), np.ptp(rows, 0), rows.std(0))
    return (x - rows.mean(0)) / np.where(scales > 0, scales, 1)


def swap_fields(first: np.ndarray, second: np.ndarray, fields: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Return rows that take each of the `fields` from `first` or from `second`, with equal probability."""
    return np.where((rng.rand(len(first), fields[-1] + 1) < 0.5)[:, fields], first, second)


def sample_rows(rows: np.ndarray, parents: np.ndarray, allow_copies: bool, rng: np.random.RandomState) -> np.ndarray:
    """Return one unlabeled sample near each of `rows[parents]`. Every value occurs in its column of `rows`.

    A continuous column is drawn from the Gaussian with the mean and covariance of the parent's neighborhood, then
    rounded to the nearest training value. A discrete field comes from the parent or from one of its neighbors.
    """
    features, fields = standardize_columns(rows, rows), find_fields(rows)
    neighbors = find_nearest(features[parents], features, PARTNER_RANGES[-1] + 1)[1]
    donors = neighbors[:, :GAUSSIAN_ROW_COUNT]
    noise = rng.randn(*donors.shape) / np.sqrt(donors.shape[1] - 1)
    coefficients = noise - noise.mean(1, keepdims=True) + 1 / donors.shape[1]
    samples, is_discrete = rows[parents], np.ones(rows.shape[1], bool)
    for index, column in enumerate(np.ascontiguousarray(rows.T)):
        values = np.unique(column)
        if len(values) > MAX_DISCRETE_VALUES:
            drawn = np.sum(coefficients * column[donors], 1)
            samples[:, index] = values[np.searchsorted(values[:-1] / 2 + values[1:] / 2, drawn)]
            is_discrete[index] = False
    pending = np.arange(len(parents))
    for partner_range in PARTNER_RANGES:
        partners = neighbors[pending, rng.randint(1, min(partner_range + 1, len(rows)), len(pending))]
        swapped = swap_fields(rows[parents[pending]], rows[partners], fields, rng)
        samples[pending] = np.where(is_discrete, swapped, samples[pending])
        pending = np.flatnonzero(find_first_copies([*rows, *samples])[len(rows) :] < len(rows))
        if allow_copies or not len(pending):
            break
    return samples
