"""Identifies a dataset with random augmentation, whose fingerprint differs on each pass, by its class means."""

from __future__ import annotations

import hashlib
import math

import numpy as np

from pgdl_gan.cache.entries import Cache, CacheEntry
from pgdl_gan.cache.workspace import quarantine_file
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import CorruptFileError

MAX_FEATURES = 1024
MAX_Z_SCORE = 7
MAX_DISTANCE_RATIO = 1.4
"""Another pass over the same dataset differs by at most this multiple of the distance between two known passes."""


def _compute_class_means(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return the class means of [mean, std, standardized features] of each example, and their standard errors."""
    feature_count, class_count = math.prod(examples.shape), len(examples.classes)
    feature_indices = np.random.default_rng(0).permutation(feature_count)[:MAX_FEATURES]
    class_indices = np.searchsorted(examples.classes, examples.labels)
    sums, square_sums = np.zeros((2, class_count, len(feature_indices) + 2))
    for batch in examples.iter_slices():
        x = examples.get_inputs(batch).reshape(-1, feature_count).astype(np.float64)
        mean, std = x.mean(1, keepdims=True), x.std(1, keepdims=True)
        values = np.concatenate([mean, std, (x[:, feature_indices] - mean) / (std + 1e-9)], 1)
        one_hot = np.float64(np.arange(class_count)[:, None] == class_indices[batch])
        sums, square_sums = sums + one_hot @ values, square_sums + one_hot @ values**2
    counts = np.bincount(class_indices)[:, None]
    variances = np.maximum(square_sums.sum(0) / len(examples) - (sums.sum(0) / len(examples)) ** 2, 1e-12)
    return sums / counts, np.sqrt(variances / counts)


def resolve_fingerprint(cache: Cache, first_pass: Examples, second_pass: Examples) -> str:
    """Return the fingerprint that `cache` knows this dataset by. A new dataset is registered as `first_pass`."""
    signature = repr((first_pass.shape, len(first_pass), first_pass.classes.tolist()))
    directory = cache.directory / "passes" / hashlib.sha256(signature.encode()).hexdigest()[:16]
    class_means, standard_errors = _compute_class_means(first_pass)

    def compute_z_scores(other_means: np.ndarray) -> np.ndarray:
        if other_means.shape != class_means.shape:
            return np.full((1, 3), np.inf)
        return np.abs(other_means - class_means) / standard_errors

    pass_distance = np.nan_to_num(compute_z_scores(_compute_class_means(second_pass)[0])[:, 2:].mean(), posinf=0)
    with CacheEntry(directory).acquire_lock():
        for path in sorted(directory.glob("*.npz")):
            try:
                z_scores = compute_z_scores(archive.load(path)[1]["portraits"])
            except CorruptFileError as error:
                quarantine_file(path, error)
                continue
            if z_scores.max() < MAX_Z_SCORE and z_scores[:, 2:].mean() <= MAX_DISTANCE_RATIO * pass_distance + 1e-3:
                return path.stem
        archive.save(directory / f"{first_pass.fingerprint}.npz", {}, {"portraits": class_means})
    return first_pass.fingerprint
