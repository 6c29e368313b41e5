"""Calibrates the generator's random affine transform, so that samples are framed as variably as real images.

A linear classifier on thumbnails depends on where each class's colours and edges are. Samples that are framed too
uniformly are too easy for it, and so they are for any shallow classifier. No generator is trained against it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pgdl_gan.data.training_set import TrainingSet
from pgdl_gan.distances import downsample_images
from pgdl_gan.portable.inference.predictions import compute_raw_margins
from pgdl_gan.training.references.ensemble import is_above_chance

THUMBNAIL_SIDE = 8
MAX_CHANNELS = 4
"""More channels are subsampled, because the cost of the fit is cubic in the number of features."""
MAX_FIT_EXAMPLES = 10_000
MAX_FIT_VALUES = 2**28
RIDGE_PENALTY = 0.1
"""Relative to the variance of a feature."""
PROBE_SAMPLE_FRACTION = 1 / 8
"""Each step of the search draws this fraction of the final sample count, within `PROBE_SAMPLE_RANGE`."""
PROBE_SAMPLE_RANGE = (250, 2000)
MAX_SEARCH_STEPS = 4
"""The search moves the standard deviation by at most the recipe's `pose`, in this many equal steps."""


def _compute_features(codes: np.ndarray) -> np.ndarray:
    """Return a row for each image: its thumbnail, and those of its vertical and horizontal edge strengths."""
    codes = codes[..., :: math.ceil(codes.shape[-1] / MAX_CHANNELS)]
    grey = codes.mean(-1, np.float32, keepdims=True)
    gradients = [np.abs(np.diff(grey, axis=axis, append=grey.take([-1], axis))) for axis in (1, 2)]
    edges = downsample_images(np.rint(np.concatenate(gradients, -1)).astype(codes.dtype), THUMBNAIL_SIDE)
    return np.concatenate([downsample_images(codes, THUMBNAIL_SIDE), np.sqrt(edges)], -1).reshape(len(codes), -1)


class LinearProbe:
    """Ridge regression from thumbnails to one-hot labels, fitted to distinct training images."""

    def __init__(self, data: TrainingSet) -> None:
        indices = np.flatnonzero(~data.is_repeat)[: min(MAX_FIT_EXAMPLES, MAX_FIT_VALUES // data.codes[:1].size + 1)]
        features = np.concatenate([_compute_features(codes) for codes in data.iter_input_chunks(indices)])
        self.labels = data.labels[indices]
        targets = np.float32(self.labels[:, None] == np.arange(len(data.classes)))
        self._mean, self._scale, self._bias = features.mean(0), features.std(0) + 1e-3, targets.mean(0)
        x = (features - self._mean) / self._scale
        projection = np.linalg.inv(x.T @ x + RIDGE_PENALTY * len(x) * np.eye(x.shape[1])) @ x.T
        self._weights = projection @ (targets - self._bias)
        leverages = (x * projection.T).sum(1, keepdims=True) + 1 / len(x)
        held_out_scores = (x @ self._weights + self._bias - leverages * targets) / (1 - leverages)
        margins = compute_raw_margins(held_out_scores, self.labels)
        self.held_out_margin = float(margins.mean())
        """The mean leave-one-out margin, which is the expected margin of a fresh real image."""
        majority_fraction = float(self._bias.max())
        self.beats_chance = is_above_chance(float(np.mean(margins > 0)), majority_fraction, len(x))

    def compute_mean_margin(self, codes: np.ndarray, labels: np.ndarray) -> float:
        scores = (_compute_features(codes) - self._mean) / self._scale @ self._weights + self._bias
        return float(compute_raw_margins(scores, labels).mean())


def find_root_near(function: Callable[[float], float], start: float, max_distance: float) -> float:
    """Return the non-negative root of a decreasing `function` within `max_distance` of `start`, or else `start`."""
    point, value = start, function(start)
    step = np.sign(value) * max_distance / MAX_SEARCH_STEPS
    for _ in range(MAX_SEARCH_STEPS):
        if (next_point := max(point + step, 0.0)) == point:
            break
        next_value = function(next_point)
        if value * next_value <= 0:
            return float(point + (next_point - point) * value / (value - next_value))
        point, value = next_point, next_value
    return start


def calibrate_affine_std(
    data: TrainingSet,
    sample: Callable[[np.ndarray, np.random.Generator, float], np.ndarray],
    sample_count: int,
    trained_std: float,
    max_change: float,
) -> float:
    """Return the standard deviation at which the probe's mean margin on samples equals that on fresh real images.

    `sample(labels, rng, std)` returns quantized images. The result is `trained_std` if the probe is at chance, or if
    no value within `max_change` of it closes the difference, which then has another cause than framing.
    """
    probe = LinearProbe(data)
    if not probe.beats_chance:
        return trained_std
    count = int(np.clip(PROBE_SAMPLE_FRACTION * sample_count, *PROBE_SAMPLE_RANGE))
    stratified_labels = np.sort(probe.labels)[np.linspace(0, len(probe.labels) - 1, count).astype(int)]
    labels = np.random.default_rng(0).permutation(stratified_labels)

    def compute_excess_margin(std: float) -> float:
        codes = sample(labels, np.random.default_rng(0), std)  # equal latents make the margin smooth in `std`
        return probe.compute_mean_margin(codes, labels) - probe.held_out_margin

    return find_root_near(compute_excess_margin, trained_std, max_change)
