"""Views: the training set or the generated samples, as they are or under one augmentation.

A view is a function of the training set, the synthetic test set and fixed seeds, so every model sees the same inputs.
"""

import copy
import functools
import zlib
from typing import Dict, NamedTuple, Tuple

import numpy as np

from pgdl_gan.portable.data.augmentation import AugmentationParams, augment_images
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet

TRAINING, GENERATED = "training", "generated"
IDENTITY, MIRROR = "identity", "mirror"
COLOR, MILD, STRONG = "paired-color", "paired-mild", "paired-strong"
PAIRED_AUGMENTATIONS = {
    COLOR: AugmentationParams(rotation=0.08, stretch=0.08, hue=0.4, gamma=0.35, color_transfer=1.0),
    MILD: AugmentationParams(rotation=0.075, zoom=0.04, stretch=0.1, elastic=0.03, color_transfer=1.0),
    STRONG: AugmentationParams(0.15, 0.08, 0.2, 0.06, hue=0.6, gamma=0.35, color_transfer=1.0),
}
"""On training images, each follows `MIRROR`. They differ in kind, so that training with one does not bias all."""
MIN_SYMMETRY = 0.2
"""`MIRROR` flips the classes whose stored symmetry is higher. Oriented classes, such as shoes, are near 0."""
BLOCK_SIZE = 32
"""Examples are augmented and cached in blocks. Block i has the same random draws in both datasets."""
MAX_CACHED_BYTES = 2**30


class View(NamedTuple):
    dataset: str
    """`TRAINING` or `GENERATED`."""
    augmentation: str = IDENTITY
    """`IDENTITY`, `MIRROR` or a key of `PAIRED_AUGMENTATIONS`."""


def _find_partners(labels: np.ndarray) -> np.ndarray:
    """Return, for each example, the index of another one of its class: the one half of the class later."""
    order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
    starts, sizes = (np.cumsum(counts) - counts)[labels[order]], counts[labels[order]]
    partners = np.empty_like(order)
    partners[order] = order[starts + (np.arange(len(order)) - starts + sizes // 2) % sizes]
    return partners


class ViewReader:
    """Reads ranges of views. An index past a dataset's end repeats an example, with other random draws."""

    def __init__(self, training: Examples, test_set: SyntheticTestSet) -> None:
        self.training, self.pixels = training, test_set.pixels
        self.labels = {TRAINING: np.searchsorted(training.classes, training.labels)}
        self.is_mirrored = np.array(test_set.meta["symmetry"]) > MIN_SYMMETRY
        self.source = max(test_set.sources, key=lambda name: len(test_set.sources[name].labels), default="")
        sources = list(test_set.sources.values())
        if len(sources) > 1:  # interleaved, so that any prefix holds each source in proportion
            order = np.argsort(np.concatenate([np.linspace(0, 1, len(labels)) for _, labels in sources]), kind="stable")
            sources = [Samples._make(np.concatenate(arrays)[order] for arrays in zip(*sources))]
        if sources:
            self._generated_codes, self.labels[GENERATED] = sources[0]
        self._partners = {dataset: _find_partners(labels) for dataset, labels in self.labels.items()}
        self._blocks: Dict[Tuple[View, int, bytes], np.ndarray] = {}

    def replace_mirrored_classes(self, is_mirrored: np.ndarray) -> "ViewReader":
        """Return a reader that flips the classes set in `is_mirrored`, and shares this one's cache."""
        reader = copy.copy(self)
        reader.is_mirrored = is_mirrored
        return reader

    def _read_codes(self, dataset: str, indices: np.ndarray) -> np.ndarray:
        if dataset == GENERATED:
            return self._generated_codes[indices]
        return self.pixels.encode(self.training.get_inputs(indices))

    def _get_block(self, view: View, block_index: int) -> np.ndarray:
        # Samples are not memorized, and flipping them would only decorrelate them from their control.
        is_class_mirrored = self.is_mirrored & (view.dataset == TRAINING)
        key = view, block_index, is_class_mirrored.tobytes()
        codes = self._blocks.get(key)
        if codes is None:
            indices = (block_index * BLOCK_SIZE + np.arange(BLOCK_SIZE)) % len(self.labels[view.dataset])
            codes = self._read_codes(view.dataset, indices)
            is_mirrored = is_class_mirrored[self.labels[view.dataset][indices]]
            codes[is_mirrored] = codes[is_mirrored, :, ::-1]
            if view.augmentation != MIRROR:
                partner_codes = self._read_codes(view.dataset, self._partners[view.dataset][indices])
                seed = [zlib.crc32(view.augmentation.encode()), block_index]
                codes = augment_images(codes, partner_codes, PAIRED_AUGMENTATIONS[view.augmentation], seed)
            if len(self._blocks) * codes.nbytes < MAX_CACHED_BYTES:
                self._blocks[key] = codes
        return codes

    def read_inputs(self, view: View, start: int, stop: int) -> np.ndarray:
        """Return examples `start` to `stop` of `view`, as float32 in the training set's range and shape."""
        if view == View(TRAINING):
            return self.training.get_inputs(slice(start, stop))
        if view == View(GENERATED):
            return self.pixels.decode(self._generated_codes[start:stop])
        blocks = [self._get_block(view, index) for index in range(start // BLOCK_SIZE, -(-stop // BLOCK_SIZE))]
        return self.pixels.decode(np.concatenate(blocks)[start % BLOCK_SIZE :][: stop - start])


get_view_reader = functools.lru_cache(maxsize=1)(ViewReader)
"""Return the reader that all models of one training set share."""
