"""`load_test_set`: a cached synthetic test set with its generator, in the forms that Keras and pandas take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from pgdl_gan.api import Options, create_model_evaluator
from pgdl_gan.cache.entries import CacheEntry
from pgdl_gan.data.datasets import Dataset, read_dataset
from pgdl_gan.data.labels import format_label
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.synthesis.generator_model import Generator, create_generator
from pgdl_gan.synthesis.provider import get_or_build_entry, load_and_log_test_set
from pgdl_gan.synthesis.sampling import GENERATOR_KINDS, SnapshotSampler

if TYPE_CHECKING:
    import tensorflow as tf

MODEL_OPTIONS = ("normalize", "output", "classes")


class LoadedTestSet(SyntheticTestSet):
    """A synthetic test set that knows its cache entry and the form of its training set."""

    def __init__(self, entry: CacheEntry, dataset: Dataset) -> None:
        vars(self).update(vars(load_and_log_test_set(entry)))
        self._entry, self._dataset = entry, dataset

    @cached_property
    def _sampler(self) -> SnapshotSampler:
        return SnapshotSampler(self._entry)

    @cached_property
    def generator(self) -> Generator:
        """The best snapshot of the BigGAN, or of the flow if the set has no GAN, as a `keras.Model`."""
        return create_generator(self._sampler)

    @property
    def class_names(self) -> list[str] | None:
        """The name of each integer label, if the dataset names its classes."""
        return self._dataset.class_names

    def _get_samples(self, source: str | None) -> Samples:
        names = list(self.sources)
        source = source or next((name for name in GENERATOR_KINDS if name in names), names[0])
        if source not in names:
            raise PgdlError(f"`source` must be one of {', '.join(names)}, got {source!r}.")
        return self.sources[source]

    def _decode_inputs(self, codes: np.ndarray) -> Any:
        """Return quantized samples in the form of the training set's inputs."""
        x, dataset = self.pixels.decode(codes), self._dataset
        if dataset.encoding:
            return dataset.encoding.decode(x)
        return {dataset.image_key: x} if dataset.image_key else x

    def _find_class_indices(self, labels: Any, count: int) -> np.ndarray:
        """Return `count` indices into the training set's classes, for one label or for `count` labels."""
        if np.shape(labels) not in ((), (count,)):
            raise PgdlError(f"`labels` must be one label or {count} labels, got shape {np.shape(labels)}.")
        classes, class_names = self._dataset.examples.classes, self.class_names
        names = [class_names[label] if class_names else str(label) for label in classes]
        indices = {name: index for index, name in enumerate(names)}
        # Integer labels are accepted too, unless the names are numbers themselves.
        if not any(name.lstrip("-").isdigit() for name in names):
            indices |= {str(label): index for index, label in enumerate(classes)}
        try:
            return np.array([indices[format_label(label)] for label in np.broadcast_to(labels, count)])
        except KeyError as error:
            raise PgdlError(f"`labels` must be among {', '.join(names[:30])}, got {error.args[0]}.") from None

    def sample(self, count: int, labels: Any = None, seed: int | None = None) -> tuple[Any, np.ndarray]:
        """Draw new samples from the generator's good snapshots.

        Args:
            count: The number of samples.
            labels: One label, or `count` labels. By default they are drawn in the training set's proportions.
            seed: The same seed gives the same samples. None gives different ones on each call.

        Returns:
            The inputs and the labels, each in the form that the training set has.
        """
        self._sampler.check_count(count)
        rng, examples = np.random.default_rng(seed), self._dataset.examples
        if labels is None:
            class_indices = np.searchsorted(examples.classes, rng.choice(examples.labels, count))
        else:
            class_indices = self._find_class_indices(labels, count)
        order = rng.permutation(count)  # sorted labels would otherwise give each class a snapshot of its own
        codes = self._sampler.draw_codes(class_indices[order], rng)[np.argsort(order)]
        return self._decode_inputs(codes), self._dataset.decode_labels(examples.classes[class_indices])

    def to_dataframe(self, source: str | None = None) -> pd.DataFrame:
        """Return the stored samples of a table, with its columns and its label column.

        `source` is "gan", "flow" or "imported". By default it is the first of these that the set has.
        """
        samples, dataset = self._get_samples(source), self._dataset
        inputs: Any = self._decode_inputs(samples.codes) if dataset.encoding else None
        if not isinstance(inputs, pd.DataFrame):
            inputs = inputs.toarray() if hasattr(inputs, "toarray") else inputs
            is_dict_of_columns = isinstance(inputs, dict) and all(column.ndim == 1 for column in inputs.values())
            if not is_dict_of_columns and np.ndim(inputs) != 2:
                raise PgdlError(
                    f"`to_dataframe` needs a table, but the examples have shape {dataset.examples.shape}. "
                    "Use `to_dataset`."
                )
            inputs = pd.DataFrame(inputs)
        label_name = "label" if dataset.label_name is None else dataset.label_name
        labels = dataset.decode_labels(dataset.examples.classes[samples.labels])
        inputs.insert(inputs.shape[1], label_name, labels, allow_duplicates=True)
        return inputs

    def to_dataset(self, batch_size: int | None = 64, source: str | None = None) -> tf.data.Dataset:
        """Return the stored samples as a dataset of `(inputs, labels)` that `model.evaluate` takes.

        Labels are int32, or one-hot rows if the training set's were. A table's inputs are a float32 matrix if all its
        columns are numeric, and otherwise a dict of columns.

        Args:
            batch_size: The number of samples in a batch, or None for single samples.
            source: "gan", "flow" or "imported". By default it is the first of these that the set has.
        """
        import tensorflow as tf

        if batch_size is None:
            return self.to_dataset(source=source).unbatch()
        if not isinstance(batch_size, int) or batch_size < 1:
            raise PgdlError(f"`batch_size` must be a positive integer or None, got {batch_size!r}.")
        samples = self._get_samples(source)
        labels = self._dataset.examples.classes[samples.labels].astype(np.int32)
        if one_hot_width := self._dataset.one_hot_width:
            labels = np.float32(labels[:, None] == np.arange(one_hot_width))

        def iter_batches() -> Iterator[tuple[Any, np.ndarray]]:
            for start in range(0, len(labels), batch_size):
                indices = slice(start, start + batch_size)
                yield _to_arrays(self._decode_inputs(samples.codes[indices])), labels[indices]

        def get_tensor_spec(array: np.ndarray) -> tf.TensorSpec:
            return tf.TensorSpec((None, *array.shape[1:]), tf.string if array.dtype.kind in "OSU" else array.dtype)

        signature = tf.nest.map_structure(get_tensor_spec, next(iter_batches()))
        dataset = tf.data.Dataset.from_generator(iter_batches, output_signature=signature)
        return dataset.apply(tf.data.experimental.assert_cardinality(math.ceil(len(labels) / batch_size)))


def _to_arrays(inputs: Any) -> Any:
    """Return decoded inputs as an array or a dict of arrays."""
    if not isinstance(inputs, pd.DataFrame):
        return inputs.toarray() if hasattr(inputs, "toarray") else inputs
    is_numeric = {name: pd.api.types.is_numeric_dtype(dtype) for name, dtype in inputs.dtypes.items()}
    if all(is_numeric.values()):
        return inputs.to_numpy(np.float32, na_value=np.nan)
    return {
        str(name): column.to_numpy(np.float32, na_value=np.nan)
        if is_numeric[name]
        else column.astype("string").to_numpy(object, na_value="")
        for name, column in inputs.items()
    }


def load_test_set(dataset: Any, **options: Unpack[Options]) -> LoadedTestSet:
    """Return the cached synthetic test set of a training set, and train it first if there is none.

    `dataset` and `options` are those of `predict_accuracy`, without the options that describe a model.
    """
    if model_options := [name for name in MODEL_OPTIONS if options.get(name) is not None]:
        raise TypeError(f"The option {model_options[0]!r} describes a model, so `load_test_set` does not take it.")
    evaluator = create_model_evaluator(dataset, options)
    training_set = read_dataset(dataset, evaluator.dataset_options)
    if not training_set.can_generate:
        raise PgdlError("No generator can be trained on raw text or a very large sparse matrix. Pass dense embeddings.")
    entry = get_or_build_entry(training_set.examples, evaluator.settings, training_set.reread)
    return LoadedTestSet(entry, training_set)
