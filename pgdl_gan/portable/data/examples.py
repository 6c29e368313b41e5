"""A validated set of labelled examples, in an order that depends only on its content."""

import hashlib
from typing import Any, Iterable, Iterator, List, Optional, Tuple

import numpy as np

from pgdl_gan.portable.data.disk_array import DiskArray, iter_chunks
from pgdl_gan.portable.errors import PgdlError

MAX_EXAMPLES = 2_000_000
MAX_BYTES = 64 * 2**30
MAX_VALUES = 256 * 256 * 4
"""The limit on the number of values in one example."""
MAX_CLASSES = 1_000
MAX_LABEL = 99_999

Batch = Tuple[Any, Any]


class LabelRangeError(PgdlError):
    """The labels are integers, but not valid class indices."""


class MixedShapesError(PgdlError):
    """The examples of a dataset differ in shape."""

    def __init__(self, dataset_name: str, *shapes: Tuple[int, ...]) -> None:
        super().__init__(
            f"{dataset_name} mixes inputs of the shapes {' and '.join(map(str, shapes))}. Pad or resize them to one "
            "size; for images, set `size` (--size)."
        )
        self.shapes = shapes


def check_size(example_count: int, value_count: int, name: str) -> None:
    """Raise `PgdlError` if `example_count` examples of `value_count` values each exceed a limit."""
    if value_count > MAX_VALUES:
        raise PgdlError(f"{name} has {value_count:,} values per example. The limit is {MAX_VALUES:,} (256x256x4).")
    if example_count > MAX_EXAMPLES or 4 * example_count * value_count > MAX_BYTES:
        raise PgdlError(f"{name} exceeds the limit of {MAX_EXAMPLES:,} examples or {MAX_BYTES // 2**30} GB as float32.")


def convert_to_class_indices(labels: Any, name: str) -> np.ndarray:
    """Return integer or one-hot `labels` as an int32 vector."""
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf":
        raise PgdlError(f"The labels of {name} must be class indices or one-hot rows, got dtype {labels.dtype}.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (labels.min() >= 0 and np.allclose(labels.sum(1), 1, atol=1e-2)):
            raise PgdlError(f"The labels of {name} are rows of {labels.shape[1]} values, but are not one-hot.")
        labels = labels.argmax(1)
    if labels.size != len(labels):
        raise PgdlError(f"Expected 1 label per example in {name}, got labels of shape {labels.shape[1:]}.")
    labels = labels.reshape(-1).astype(np.float64)
    is_integer = labels == np.round(labels)
    if not is_integer.all():
        raise PgdlError(f"{name} has the label {labels[~is_integer][0]:g}. Numeric labels must be whole numbers.")
    is_in_range = (labels >= 0) & (labels <= MAX_LABEL)
    if not is_in_range.all():
        raise LabelRangeError(
            f"{name} has the label {labels[~is_in_range][0]:g}. Renumber the classes from 0 to at most {MAX_LABEL:,}."
        )
    return labels.astype(np.int32)


def validate_batch(inputs: Any, labels: Any, name: str) -> Batch:
    """Validate a batch, and return it as finite float32 inputs and int32 class indices."""
    if np.asarray(inputs).dtype.kind not in "biuf":
        raise PgdlError(f"The inputs of {name} must be numeric arrays of one shape.")
    x, y = np.ascontiguousarray(inputs, np.float32), convert_to_class_indices(labels, name)
    if len(x) != len(y) or x.ndim < 2 or not x.size:
        raise PgdlError(f"{name} has {len(y)} labels for inputs of shape {x.shape}. Each needs one vector or image.")
    if not np.isfinite(x).all():
        raise PgdlError(f"The inputs of {name} contain NaN or infinity.")
    return x, y


class Examples:
    """Float32 inputs and int32 labels, sorted by their SHA-256 digests.

    The sort is a shuffle that is independent of shard order and batch size, so any prefix is a random sample. `name`
    is for messages. `may_be_infinite` enables the detection of a source that repeats without end.
    """

    def __init__(self, batches: Iterable[Batch], name: str = "the dataset", may_be_infinite: bool = False) -> None:
        self.name = name
        self.cache_alias: Optional[str] = None
        """For a dataset that changes on each pass, the fingerprint under which its synthetic test set is cached."""
        self.one_hot_width: Optional[int] = None
        """The width of the source's label rows, if they were one-hot."""
        labels: List[np.ndarray] = []
        digests: List[bytes] = []
        self._rows = DiskArray(self._validate_and_hash(batches, labels, digests, may_be_infinite))
        if not digests:
            raise PgdlError(f"There are no examples in {name}.")
        keys = np.array(digests, "S32")
        self.source_indices = np.argsort(keys, kind="stable")
        """For each example, its index in the order in which the source was read."""
        keys = keys[self.source_indices]
        self.shape = self._rows.shape[1:]
        self.is_repeat = np.concatenate([[False], keys[1:] == keys[:-1]])
        if len(self.shape) == 1 and self.is_repeat.any():
            # A table can have many duplicate rows, which would bias a prefix if they were adjacent.
            permutation = np.random.RandomState(0).permutation(len(keys))
            self.source_indices, self.is_repeat = self.source_indices[permutation], self.is_repeat[permutation]
        self.labels = np.concatenate(labels)[self.source_indices]
        self.classes, counts = np.unique(self.labels, return_counts=True)
        self.class_fractions = counts / len(self.labels)
        if len(self.classes) > MAX_CLASSES:
            raise PgdlError(f"{name} has {len(self.classes):,} classes. The limit is {MAX_CLASSES:,}.")
        self.fingerprint = hashlib.sha256(repr(self.shape).encode() + keys.tobytes()).hexdigest()

    def _validate_and_hash(
        self, batches: Iterable[Batch], labels: List[np.ndarray], digests: List[bytes], may_be_infinite: bool
    ) -> Iterator[np.ndarray]:
        """Yield the inputs of each batch, and append its labels and per-example digests to the two lists."""
        shape, distinct_digests = None, set()
        for inputs, targets in batches:
            if not len(inputs):
                continue
            x, y = validate_batch(inputs, targets, self.name)
            if np.size(targets) > len(y):
                self.one_hot_width = np.shape(targets)[1]
            shape = shape or x.shape[1:]
            if x.shape[1:] != shape:
                raise MixedShapesError(self.name, shape, x.shape[1:])
            check_size(len(digests) + len(x), x[0].size, self.name)
            records = np.concatenate([x.reshape(len(x), -1).view(np.int32), y[:, None]], 1)
            digests.extend([hashlib.sha256(record).digest() for record in records])
            labels.append(y)
            if may_be_infinite:
                distinct_digests.update(digests[-len(x) :])
                if len(digests) > max(20_000, 5 * len(distinct_digests)):
                    raise PgdlError(f"{self.name} seems to repeat for ever. Pass it without .repeat().")
            yield x

    def __len__(self) -> int:
        return len(self.labels)

    def get_inputs(self, index: Any) -> np.ndarray:
        """Return the inputs at `index`, a slice or an array of indices."""
        return self._rows[self.source_indices[index]]

    def iter_slices(self) -> Iterator[slice]:
        """Yield slices that cover the examples, a few megabytes each."""
        return iter_chunks(len(self), self._rows.nbytes // len(self))
