"""Detects aligned images, such as centred product photos, whose distribution an affine transform would change."""

from __future__ import annotations

import numpy as np

from pgdl_gan.data.training_set import TrainingSet
from pgdl_gan.portable.data.augmentation import AugmentationParams, augment_images
from pgdl_gan.synthesis.quality import get_check_size
from pgdl_gan.training.references.ensemble import Reference

AFFINE_PARAMS = AugmentationParams(rotation=0.22, zoom=0.26)
WARP_COUNT = 50
MAX_ERROR_RATIO = 3.0
"""Images are aligned if the transform multiplies the error rate by more than this, or halves the lead over chance."""
MAX_MEAN_SHIFT = 0.2
"""Images are also aligned if the transform changes the mean image by more than this many standard deviations."""


def _transform_images(codes: np.ndarray) -> np.ndarray:
    chunks = np.array_split(codes, min(WARP_COUNT, len(codes)))
    return np.concatenate([augment_images(chunk, chunk, AFFINE_PARAMS, seed) for seed, chunk in enumerate(chunks)])


def tolerates_affine(data: TrainingSet, classifier: Reference) -> bool:
    """Return whether rotated and zoomed images of `data` resemble the originals, on average and to `classifier`."""
    if not data.pixels.is_image or not classifier.beats_chance:
        return False
    count = min(len(data.labels), get_check_size(data))
    original = data.codes[np.arange(count)]
    if (
        np.sqrt(np.mean((_transform_images(original).mean(0) - original.mean(0)) ** 2))
        > MAX_MEAN_SHIFT * original.std()
    ):
        return False
    indices = classifier.held_out_indices[:count]
    logits = classifier.predict(_transform_images(data.codes[indices]))[:, : len(data.classes)]
    accuracy = np.mean(logits.argmax(1) == data.labels[indices])
    keeps_lead = accuracy - data.chance_accuracy >= (classifier.accuracy - data.chance_accuracy) / 2
    return bool(keeps_lead and 1 - accuracy <= MAX_ERROR_RATIO * (1 - classifier.accuracy))
