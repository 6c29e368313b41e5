"""Distances between points, and between sets of them."""

from __future__ import annotations

import numpy as np


def downsample_images(codes: np.ndarray, side: int) -> np.ndarray:
    """Return the quantized images `codes`, average-pooled to about `side` pixels per axis and scaled to [0, 1]."""
    count, height, width, channels = codes.shape
    row_stride, column_stride = max(height // side, 1), max(width // side, 1)
    x = codes[:, : height // row_stride * row_stride, : width // column_stride * column_stride]
    x = x.reshape(count, height // row_stride, row_stride, -1).sum(2, dtype=np.float32)
    x = x.reshape(count, height // row_stride, -1, column_stride, channels).sum(3)
    return x / np.float32(row_stride * column_stride * np.iinfo(codes.dtype).max)


def _factor_covariance(x: np.ndarray) -> np.ndarray:
    """Return a matrix R such that R.T @ R is the covariance of the rows of `x`."""
    return np.asarray(np.linalg.qr((x - x.mean(0)) / np.sqrt(max(len(x) - 1, 1)), mode="r"))


def compute_frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return the squared Fréchet distance between Gaussians fitted to two sets of rows.

    The trace of (Ca Cb)^(1/2) is the sum of the singular values of Ra Rb.T. That needs no matrix square root, so it
    stays real and finite for constant features and for fewer rows than columns.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    factor_a, factor_b = _factor_covariance(a), _factor_covariance(b)
    cross_term = np.linalg.svd(factor_a @ factor_b.T, compute_uv=False).sum()
    return max(
        float(((a.mean(0) - b.mean(0)) ** 2).sum() + (factor_a**2).sum() + (factor_b**2).sum() - 2 * cross_term), 0.0
    )
