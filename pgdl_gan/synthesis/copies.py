"""Removes generated samples that copy a training example, so that no stored set reveals one."""

from __future__ import annotations

import numpy as np

from pgdl_gan.data.training_set import TrainingSet
from pgdl_gan.portable.data.disk_array import DiskArray
from pgdl_gan.portable.data.test_set import Samples
from pgdl_gan.portable.neighbors import find_nearest
from pgdl_gan.synthesis.quality import compute_thumbnails


class ImageCopyDetector:
    """Holds the thumbnails of the distinct training images of each class."""

    def __init__(self, data: TrainingSet) -> None:
        indices = np.flatnonzero(~data.is_repeat)
        self._thumbnails = DiskArray(map(compute_thumbnails, data.iter_input_chunks(indices)))
        self._labels = data.labels[indices]

    def find_copies(self, samples: Samples) -> np.ndarray:
        """Flag thumbnails twice as near to one training image of their class, or its mirror, as to any other."""
        is_copy = np.zeros(len(samples.labels), bool)
        for label in np.unique(samples.labels):
            real, indices = self._thumbnails[self._labels == label], np.flatnonzero(samples.labels == label)
            for codes in (samples.codes[indices], samples.codes[indices, :, ::-1]):
                distances = find_nearest(compute_thumbnails(codes), real, 2)[0]
                is_copy[indices] |= 2 * distances[:, 0] < np.maximum(distances[:, -1], 1e-2)
        return is_copy


def _find_row_copies(samples: Samples, data: TrainingSet) -> np.ndarray:
    real_rows = {row.tobytes() for codes in data.iter_input_chunks(np.arange(len(data.labels))) for row in codes}
    return np.array([row.tobytes() in real_rows for row in samples.codes])


def remove_copies(samples: Samples, data: TrainingSet) -> Samples:
    """Return the `samples` that copy no example of `data`.

    Where fresh rows of a table would repeat training rows too, copies belong to the distribution and are kept. Such
    samples never leave the cache: see `cache.transfer.strip_private_samples`.
    """
    if data.has_chance_duplicates:
        return samples
    is_copy = ImageCopyDetector(data).find_copies(samples) if data.pixels.is_image else _find_row_copies(samples, data)
    return samples.select(~is_copy)
