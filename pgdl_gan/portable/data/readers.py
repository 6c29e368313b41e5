"""Reads a pair of arrays or a tf.data dataset into `Examples`."""

import weakref
from typing import Any, Iterator, Mapping, Optional, Tuple

import numpy as np

from pgdl_gan.portable.data.disk_array import iter_chunks
from pgdl_gan.portable.data.examples import Batch, Examples, check_size
from pgdl_gan.portable.errors import PgdlError

DEFAULT_NAME = "the dataset"
INPUT_KEYS = ("pixel_values", "image", "img", "features")
"""The keys that hold the input in a dict element, by priority."""

_last_read: Optional[Tuple[Any, Examples]] = None


def is_tf_dataset(dataset: Any) -> bool:
    """Return whether `dataset` is a tf.data dataset, which may yield other content on its next pass."""
    return hasattr(dataset, "element_spec")


def split_inputs_and_labels(element: Any) -> Batch:
    """Return the inputs and labels of a tuple or a dict. A third item, the sample weights, is ignored."""
    if isinstance(element, Mapping):
        label_keys = [key for key in ("label", "labels") if key in element]
        input_keys = [key for key in INPUT_KEYS if key in element]
        if label_keys and input_keys:
            return element[input_keys[0]], element[label_keys[0]]
    if isinstance(element, (tuple, list)) and len(element) in (2, 3):
        if not isinstance(element[1], Mapping):
            return element[0], element[1]
        if len(element[1]) == 1:
            return element[0], next(iter(element[1].values()))
        raise PgdlError(f"The dataset has several labels: {', '.join(element[1])}. Keep only the class label.")
    raise PgdlError(
        "`dataset` must be a pair of arrays (inputs, labels), or a tf.data dataset of such pairs or of dicts with "
        f"the keys 'image' and 'label'. Got an element of type {type(element).__name__}."
    )


def is_batched(inputs: Any, labels: Any, spec: Any) -> bool:
    """Return whether an element is a batch. A label vector as long as `inputs` may be a one-hot label."""
    if labels.ndim != 1:
        return bool(labels.ndim)
    if inputs.ndim < 1 or len(labels) != len(inputs):
        return False
    if inputs.ndim == 4 or spec is not None and spec.shape.rank and spec.shape.as_list()[0] is None:
        return True
    if inputs.ndim < 2 or labels.dtype.kind not in "biuf":
        return False
    return not (labels.min() >= 0 and abs(labels.sum() - 1) < 1e-2)


def iter_stream_batches(dataset: Any, name: str, batched: Optional[bool] = None) -> Iterator[Batch]:
    """Yield a tf.data dataset as NumPy batches. `batched` says whether its elements are batches, if that is known."""
    import tensorflow as tf

    spec = split_inputs_and_labels(dataset.element_spec)[0]
    if isinstance(spec, (Mapping, tuple)):
        raise PgdlError(f"{name} has several inputs per example. Put them in a dict, and use predict_accuracy.")
    try:
        for first in dataset.take(1):
            inputs, labels = (np.asarray(part) for part in split_inputs_and_labels(first))
            batched = is_batched(inputs, labels, spec) if batched is None else batched
            value_count = inputs[0].size if batched else inputs.size
            full_element_count = max(int(tf.data.experimental.cardinality(dataset)) - 1, 0)
            check_size(full_element_count * (len(inputs) if batched else 1), value_count, name)
            for element in dataset if batched else dataset.batch(max(1, min(1024, 2**21 // max(value_count, 1)))):
                inputs, labels = split_inputs_and_labels(element)
                yield inputs.numpy(), labels.numpy()
    except tf.errors.OpError as error:
        cause = error.message.split("}} ")[-1].splitlines()[0]
        raise PgdlError(f"Cannot read {name}: {cause}") from error


def iter_array_batches(inputs: Any, labels: np.ndarray, name: str) -> Iterator[Batch]:
    """Yield two arrays of equal length in batches of a few megabytes."""
    if not inputs.shape or not labels.ndim or len(inputs) != len(labels):
        raise PgdlError(f"{name} has inputs of shape {inputs.shape} and labels of shape {labels.shape}: counts differ.")
    value_count = max(int(np.prod(inputs.shape[1:])), 1)
    check_size(len(inputs), value_count, name)
    return ((inputs[rows], labels[rows]) for rows in iter_chunks(len(inputs), 4 * value_count))


def read_once(dataset: Any, name: str = DEFAULT_NAME) -> Examples:
    """Read one pass over a pair of arrays or a tf.data dataset, batched or not."""
    if is_tf_dataset(dataset):
        import tensorflow as tf

        cardinality = int(tf.data.experimental.cardinality(dataset))
        if cardinality == tf.data.experimental.INFINITE_CARDINALITY:
            raise PgdlError(f"{name} repeats for ever. Pass it without .repeat().")
        return Examples(iter_stream_batches(dataset, name), name, may_be_infinite=cardinality < 0)
    inputs, labels = (np.asarray(part) for part in split_inputs_and_labels(dataset))
    return Examples(iter_array_batches(inputs, labels, name), name)


def read_examples(dataset: Any, name: str = DEFAULT_NAME) -> Examples:
    """Read like `read_once`, but cache the most recent tf.data dataset. Arrays are mutable, so they are not cached."""
    global _last_read
    if isinstance(dataset, Examples):
        return dataset
    if not is_tf_dataset(dataset):
        return read_once(dataset, name)
    if _last_read is None or _last_read[0]() is not dataset:
        _last_read = weakref.ref(dataset), read_once(dataset, name)
    return _last_read[1]
