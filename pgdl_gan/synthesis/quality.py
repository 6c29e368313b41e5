"""The quality check: compares samples with the training set, in pixels and in an independent classifier's features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pgdl_gan.data.training_set import TrainingSet
from pgdl_gan.distances import compute_frechet_distance, downsample_images
from pgdl_gan.portable.data.disk_array import iter_chunks
from pgdl_gan.portable.neighbors import find_nearest

if TYPE_CHECKING:  # `cache show` imports this module, and must not import Keras
    from pgdl_gan.training.references.ensemble import Reference

CHECK_SAMPLES = 500
MAX_COMPARED_EXAMPLES = 100_000
MAX_COPY_RATE = 0.1
MIN_DIVERSITY = 0.25


def get_check_size(data: TrainingSet) -> int:
    """Return the number of samples in a quality check, which is lower for large images."""
    return int(np.clip(2**22 // data.codes[:1].size, 50, CHECK_SAMPLES))


def find_quality_fault(copying: float, variety: float) -> str | None:
    """Return the reason to reject a generator with this copy rate and diversity, or None."""
    if copying > MAX_COPY_RATE:
        return f"it copies training examples ({copying:.0%} of its samples)"
    if variety < MIN_DIVERSITY:
        return f"it has collapsed (variety {variety:.2f})"
    return None


@dataclass(frozen=True)
class Quality:
    copying: float
    """The fraction of samples twice as near to one training example as to any other, minus that of real examples."""
    variety: float
    """Diversity: the median nearest-neighbour distance among samples, divided by that among real examples."""
    coverage: float
    """The fraction of real examples with a sample among their 5 nearest neighbours (Naeem et al. 2020, equation 6)."""
    fidelity: float
    """The quality classifier's accuracy on the samples, divided by its accuracy on held-out examples."""
    distance: float
    """The Fréchet distance to real examples in that classifier's features, divided by their total variance."""

    @property
    def fault(self) -> str | None:
        return find_quality_fault(self.copying, self.variety)

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.2f}" for name, value in vars(self).items())


def compute_thumbnails(codes: np.ndarray) -> np.ndarray:
    """Return images average-pooled to about 8x8, as rows, for a fast search for near copies."""
    return downsample_images(codes, 8).reshape(len(codes), -1) - 0.5


def _get_copy_rate(distances: np.ndarray) -> float:
    return float(np.mean(2 * distances[:, -2] < distances[:, -1]))


def _get_median_spacing(points: np.ndarray) -> float:
    return float(np.median(find_nearest(points, points, 2)[0][:, -1]))


class TrainingSetComparator:
    """Compares samples with the distinct training examples, as thumbnails. `read` loads examples by index."""

    def __init__(self, read: Callable[[np.ndarray], np.ndarray], is_repeat: np.ndarray) -> None:
        self.rows = np.flatnonzero(~is_repeat)[:MAX_COMPARED_EXAMPLES]
        parts = iter_chunks(len(self.rows), 4 * read(self.rows[:1]).size)
        self._real = np.concatenate([compute_thumbnails(read(self.rows[part])) for part in parts])

    def find_nearest_indices(self, codes: np.ndarray) -> np.ndarray:
        return self.rows[find_nearest(compute_thumbnails(codes), self._real, 1)[1][:, 0]]

    @cached_property
    def _real_copy_rate(self) -> float:
        return _get_copy_rate(find_nearest(self._real[:CHECK_SAMPLES], self._real, 3)[0])

    def measure_copy_rate(self, codes: np.ndarray) -> float:
        """Horizontally flipped copies count too."""
        views = [codes, codes[:, :, ::-1]] if codes.shape[1] > 1 else [codes]
        rates = (_get_copy_rate(find_nearest(compute_thumbnails(view), self._real, 2)[0]) for view in views)
        return min(sum(max(rate - self._real_copy_rate, 0) for rate in rates), 1.0)

    def measure_diversity(self, codes: np.ndarray) -> float:
        size = min(len(codes), len(self._real))
        sample_spacing = _get_median_spacing(compute_thumbnails(codes[:size]))
        return (sample_spacing + 1e-6) / (_get_median_spacing(self._real[:size]) + 1e-6)


class QualityEvaluator:
    def __init__(self, reference: Reference, data: TrainingSet) -> None:
        self.reference, self.data = reference, data

    @cached_property
    def _resemblance(self) -> TrainingSetComparator:
        return TrainingSetComparator(self.data.codes.__getitem__, self.data.is_repeat)

    @cached_property
    def _real_features(self) -> np.ndarray:
        """Held-out examples come first, because like samples they are new to the classifier."""
        indices = np.concatenate([self.reference.held_out_indices, self.reference.training_indices])[
            : 2 * get_check_size(self.data)
        ]
        return np.concatenate([self.reference.predict(codes) for codes in self.data.iter_input_chunks(indices)])[
            :, len(self.data.classes) :
        ]

    def evaluate(self, codes: np.ndarray, labels: np.ndarray, untransformed: np.ndarray | None = None) -> Quality:
        """Return the quality of the quantized samples `codes` with the class indices `labels`.

        The copy rate is that of `untransformed`, if given: samples without the affine transform, which hides copies.
        """
        logits, features = np.split(self.reference.predict(codes), [len(self.data.classes)], axis=1)
        real, size = self._real_features, min(len(codes), len(self._real_features))
        radii = find_nearest(real[:size], real[:size], 6)[0][:, -1] + 1e-2 * real.std()
        copying, variety = 0.0, 1.0
        if not self.data.has_chance_duplicates:
            copying = self._resemblance.measure_copy_rate(codes if untransformed is None else untransformed)
            variety = self._resemblance.measure_diversity(codes)
        return Quality(
            copying,
            variety,
            coverage=float(np.mean(find_nearest(real[:size], features[:size], 1)[0][:, 0] <= radii)),
            fidelity=float(np.mean(logits.argmax(1) == labels)) / max(self.reference.accuracy, 1e-9),
            distance=compute_frechet_distance(real, features) / max(float(real.var(0).sum()), 1e-9),
        )
