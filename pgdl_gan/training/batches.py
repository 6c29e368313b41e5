"""Batches of a quantized training set."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import DataShape, State
from pgdl_gan.portable.data.disk_array import DiskArray
from pgdl_gan.training.backend_base import Backend

MAX_RESIDENT_BYTES = 2**30
"""A training set up to this size is kept in device memory. A larger one is read from disk batch by batch."""
MAX_FIT_VALUES = 2**23
"""The total size of the examples to which a Gaussian is fitted."""


def to_signed_unit_range(codes: Tensor) -> Tensor:
    """Convert unsigned integer `codes` to float32 in [-1, 1]."""
    return ops.cast(codes, "float32") * (2 / np.iinfo(ops.dtype(codes)).max) - 1


def decode_images(batch: State) -> Tensor:
    """Return the examples of `batch` in [-1, 1], flipped horizontally where `batch["flip"]` is set."""
    images = to_signed_unit_range(batch["codes"])
    return ops.where(batch["flip"][:, None, None, None], ops.flip(images, 2), images)


class Batches:
    """Selects and loads examples. `codes` has shape (count, height, width, channels); `labels` are class indices."""

    def __init__(self, codes: DiskArray | np.ndarray, labels: np.ndarray, backend: Backend) -> None:
        self.labels, self.backend = labels, backend
        self.indices = np.arange(len(labels), dtype="int32")
        height, width, channels = codes.shape[1:]
        self.data_shape = DataShape(height, width, channels, int(labels.max()) + 1)
        self._gather: Callable[[np.ndarray], Tensor]
        if codes.nbytes <= MAX_RESIDENT_BYTES and backend.on_gpu:
            gather = backend.compile(lambda resident, indices: ops.take(resident, indices, axis=0))
            self._gather = functools.partial(gather, ops.convert_to_tensor(codes[:]))
        else:
            source = codes[:] if codes.nbytes <= MAX_RESIDENT_BYTES else codes
            self._gather = lambda indices: source[indices.ravel()].reshape(*indices.shape, *codes.shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def scale_count(self, count: int) -> int:
        """Return `count`, reduced in proportion to the longer image side if that exceeds 64 pixels."""
        return max(round(count * min(64 / max(self.data_shape.shape[:2]), 1)), 1)

    def select(self, indices: np.ndarray, rng: np.random.Generator, flips: np.ndarray) -> State:
        """Return the batch at `indices` without its inputs. Classes set in `flips` are flipped with probability 0.5."""
        labels = self.labels[indices]
        return {"indices": indices, "labels": labels, "flip": flips[labels] & (rng.random(len(indices)) < 0.5)}

    def select_random(self, rng: np.random.Generator, size: int, flips: np.ndarray) -> State:
        """Like `select`, for `size` examples drawn with replacement."""
        return self.select(rng.integers(len(self), size=size, dtype="int32"), rng, flips)

    def load(self, batch: State) -> State:
        """Return `batch` with `codes`, the inputs at `batch["indices"]`, which may have any number of axes."""
        return batch | {"codes": self._gather(batch["indices"])}

    def load_subset(self, flips: np.ndarray, max_count: int = 2**15) -> tuple[np.ndarray, np.ndarray]:
        """Return random examples in [-1, 1] and their labels, enough to fit a Gaussian to."""
        count = min(max(MAX_FIT_VALUES // math.prod(self.data_shape.shape), 64), len(self), max_count)
        batch = self.load(self.select_random(np.random.default_rng(0), count, flips))
        return ops.convert_to_numpy(decode_images(batch)), batch["labels"]


def get_epoch_batch(indices: np.ndarray, batch_index: int, size: int) -> np.ndarray:
    """Return batch `batch_index` of repeated shuffled passes over `indices`. The order depends on the epoch alone."""
    epoch, start = divmod(batch_index * size, len(indices))
    order = _get_permutation(len(indices), epoch)
    return indices[order.take(np.arange(start, start + size), mode="wrap")].astype("int32")


@functools.lru_cache(maxsize=1)
def _get_permutation(count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(count)


def map_in_batches(function: Callable[..., Tensor], size: int, *arrays: np.ndarray) -> np.ndarray:
    """Map `function` over batches of `size` rows. The last batch is padded, so a compiled function sees one shape."""
    count = len(arrays[0])
    batches = (np.arange(start, start + size) % count for start in range(0, count, size))
    outputs = [ops.convert_to_numpy(function(*(array[indices] for array in arrays))) for indices in batches]
    return np.concatenate(outputs)[:count]
