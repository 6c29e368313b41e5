"""Datasets that yield one example or one batch at a time: PyTorch, Keras, tf.data, Hugging Face and lists."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pgdl_gan.data.images import convert_pil_image
from pgdl_gan.data.labels import find_label_column
from pgdl_gan.portable.data.examples import MAX_EXAMPLES, Batch
from pgdl_gan.portable.data.readers import INPUT_KEYS, is_batched, is_tf_dataset, split_inputs_and_labels
from pgdl_gan.portable.errors import PgdlError

TOKENIZER_KEYS = ("input_ids", "attention_mask", "token_type_ids")
BATCH_VALUES = 2**20
"""Single examples are stacked into batches of about this many values."""


def has_base_class(value: Any, *class_names: str) -> bool:
    """Return whether `value` is an instance of a class with one of these names, without importing its framework."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def to_numpy(value: Any) -> Any:
    """Convert a tensor, a PIL image or a sequence to an array of the same dtype, and a mapping to a dict of arrays."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, Mapping):
        return {name: to_numpy(item) for name, item in value.items()}
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return convert_pil_image(value) if hasattr(value, "getbands") else np.asarray(value)


def split_element(element: Any, label: str | None) -> Batch:
    """Return the inputs and labels of a tuple or a mapping. `label` is the key of the labels, if the user set one."""
    if not isinstance(element, Mapping):
        if label and isinstance(element, tuple | list) and len(element) > 1 and isinstance(element[1], Mapping):
            return element[0], element[1][find_label_column(element[1], label, "the dataset")]
        return split_inputs_and_labels(element)
    label = label or next((key for key in ("label", "labels") if key in element), None)
    label = find_label_column(element, label, "the dataset")
    inputs = {key: value for key, value in element.items() if key != label}
    if key := next((key for key in INPUT_KEYS if key in inputs), None):
        return inputs[key], element[label]
    return {key: inputs[key] for key in TOKENIZER_KEYS if key in inputs} or inputs, element[label]


def _get_sampled_indices(loader: Any) -> Iterable[int]:
    """Return the indices that a DataLoader can draw, once each, whatever their weights."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    if has_base_class(sampler, "WeightedRandomSampler") and not hasattr(sampler, "indices"):
        return np.flatnonzero(to_numpy(sampler.weights)).tolist()
    if hasattr(sampler, "indices"):
        return sorted(set(map(int, sampler.indices)))
    if not has_base_class(sampler, "SequentialSampler", "RandomSampler", "DistributedSampler"):
        first, second = (set(np.hstack(list(sampler)).tolist()) for _ in range(2))
        if first == second:  # a fixed subset, such as a training split
            return sorted(first)
    return range(len(loader.dataset))


def _rebuild_loader(loader: Any) -> Any:
    """Return a DataLoader that yields each training example of `loader` exactly once."""
    if loader.batch_sampler is None:
        return loader
    sampler = None if has_base_class(loader.dataset, "IterableDataset") else _get_sampled_indices(loader)
    options = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    batch_size = loader.batch_size or len(next(iter(loader.batch_sampler)))
    return sys.modules["torch"].utils.data.DataLoader(loader.dataset, batch_size, sampler=sampler, **options)


def _get_elements(dataset: Any) -> tuple[Iterable[Any], bool | None]:
    """Return the elements of `dataset`, and whether they are batches, or None if its type does not say."""
    if is_tf_dataset(dataset):
        if int(dataset.cardinality()) == -1:
            raise PgdlError("The dataset repeats for ever. Pass it without .repeat().")
        return dataset, None
    if has_base_class(dataset, "DataLoader"):
        return _rebuild_loader(dataset), dataset.batch_sampler is not None or None
    if has_base_class(dataset, "IterableDataset"):
        return dataset, False
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise PgdlError(
            f"`dataset` must be readable more than once, got a {type(dataset).__name__}. Pass arrays, a list of pairs, "
            "or a dataset of tf.data, Keras, PyTorch or Hugging Face."
        )
    if len(dataset) > MAX_EXAMPLES:
        raise PgdlError(f"The dataset has {len(dataset):,} examples. The limit is {MAX_EXAMPLES:,}.")
    return map(dataset.__getitem__, range(len(dataset))), has_base_class(dataset, "PyDataset", "Sequence")


def _get_arrays(inputs: Any) -> list[np.ndarray]:
    return list(inputs.values()) if isinstance(inputs, dict) else [inputs]


def _stack_examples(examples: Iterable[Batch]) -> Iterator[Batch]:
    """Stack consecutive examples of equal shapes into batches."""
    for shapes, group in itertools.groupby(examples, lambda example: [a.shape for a in _get_arrays(example[0])]):
        batch_size = min(BATCH_VALUES // max(sum(int(np.prod(shape)) for shape in shapes), 1) + 1, 4096)
        while chunk := list(itertools.islice(group, batch_size)):
            inputs, labels = zip(*chunk, strict=True)
            if isinstance(inputs[0], dict):
                yield {name: np.array([row[name] for row in inputs]) for name in inputs[0]}, np.array(labels)
            else:
                yield np.array(inputs), np.array(labels)


class BatchStream:
    """An iterable over the batches of `dataset`, as arrays or dicts of arrays. It can be read more than once."""

    def __init__(self, dataset: Any, label: str | None = None) -> None:
        self._dataset, self._label = dataset, label
        self.has_pil_images = False
        """Whether any input read so far was a PIL image."""

    def _convert_element(self, element: Any) -> Batch:
        inputs, labels = split_element(element, self._label)
        self.has_pil_images |= hasattr(inputs, "getbands")
        try:
            return to_numpy(inputs), to_numpy(labels)
        except ValueError as error:
            raise PgdlError(
                "The inputs of an example must be one array or a dict of arrays, got a sequence of mixed shapes. "
                "Pad them to one shape, or give them names."
            ) from error

    def __iter__(self) -> Iterator[Batch]:
        elements, has_batches = _get_elements(self._dataset)
        pairs = map(self._convert_element, elements)
        if (first := next(pairs, None)) is None:
            return iter(())
        if has_batches is None:
            spec = split_element(self._dataset.element_spec, self._label)[1] if is_tf_dataset(self._dataset) else None
            has_batches = is_batched(_get_arrays(first[0])[0], first[1], spec)
        all_pairs = itertools.chain([first], pairs)
        return all_pairs if has_batches else _stack_examples(all_pairs)
