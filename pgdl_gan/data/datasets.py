"""Reads any supported dataset into `Examples`, with what is needed to restore its original form."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pgdl_gan.data import hugging_face
from pgdl_gan.data.image_directories import ImageDirectory
from pgdl_gan.data.images import ResizeOptions, get_image_layout
from pgdl_gan.data.labels import enumerate_labels, find_label_column, format_label
from pgdl_gan.data.named_datasets import TFDS_PREFIX, load_tfds, read_npz
from pgdl_gan.data.streams import BatchStream, has_base_class, split_element, to_numpy
from pgdl_gan.portable.data.disk_array import DiskArray
from pgdl_gan.portable.data.examples import Batch, Examples, LabelRangeError, MixedShapesError, check_size
from pgdl_gan.portable.data.readers import (
    DEFAULT_NAME,
    is_tf_dataset,
    iter_array_batches,
    iter_stream_batches,
    read_examples,
    read_once,
    split_inputs_and_labels,
)
from pgdl_gan.portable.errors import PgdlError

if TYPE_CHECKING:
    import pandas as pd

    from pgdl_gan.data.encoding import RowEncoding

TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class DatasetOptions:
    """The user's options for reading a dataset."""

    resize_options: ResizeOptions = field(default_factory=ResizeOptions)
    label: str | None = None
    """The name of the label column or feature."""


@dataclass(frozen=True)
class Dataset:
    """A training set as float32 examples, and the information that maps those back to the user's data."""

    examples: Examples
    class_names: list[str] | None = None
    """The name of each class index, if the labels are not plain indices or the dataset names them."""
    label_values: np.ndarray | None = None
    """The user's label for each class index, if the two differ."""
    label_name: Any = None
    """The name of a table's label column."""
    encoding: RowEncoding | None = None
    """For inputs other than images."""
    image_dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float32))
    image_key: str | None = None
    """The key of the images, if the inputs were a dict."""
    is_from_files: bool = False
    """Whether the inputs are decoded image files, whose layout says nothing about the model's."""
    reread: Callable[[], Examples] | None = None
    """Reads another pass, for sources that may yield other examples each time."""

    @property
    def can_generate(self) -> bool:
        """False for inputs that no generator can be trained on, such as raw text. `examples` then holds row keys."""
        return self.encoding is None or self.encoding.can_generate

    @property
    def one_hot_width(self) -> int | None:
        """The width of the user's label rows, if they were one-hot."""
        return self.examples.one_hot_width

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the user's label values for values of `examples.labels`."""
        return labels if self.label_values is None else self.label_values[labels]


def _is_image_batch(inputs: Any) -> bool:
    if isinstance(inputs, dict):
        return len(inputs) == 1 and _is_image_batch(*inputs.values())
    is_numeric = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
    return is_numeric and inputs.ndim > 2 and get_image_layout(inputs.shape[1:]).is_image


@dataclass(frozen=True)
class _DatasetReader:
    """Reads one dataset. `name` is for messages, and `known_classes` are the class names of its training split."""

    name: str
    options: DatasetOptions
    known_classes: list[str] | None = None

    def _collect(self, get_batches: Callable[[], Iterable[Batch]], has_numeric_labels: bool) -> Dataset:
        """Store encoded batches. Labels that are not class indices are enumerated."""
        if has_numeric_labels:
            with suppress(LabelRangeError):
                return Dataset(Examples(get_batches(), self.name))
        label_batches = []

        def iter_inputs() -> Iterator[np.ndarray]:
            shapes = set()
            for x, labels in get_batches():
                label_batches.append(labels)
                shapes.add(x.shape[1:])
                if len(shapes) > 1:
                    raise MixedShapesError(self.name, *shapes)
                yield np.asarray(x, np.float32)

        # Labels can be enumerated only when all are known, so the inputs are buffered on disk.
        inputs = DiskArray(iter_inputs())
        labels, values = enumerate_labels(np.concatenate(label_batches), self.name, self.known_classes)
        examples = Examples(iter_array_batches(inputs, labels, self.name), self.name)
        return Dataset(examples, [format_label(value) for value in values], values)

    def _read_images(self, get_batches: Callable[[], Iterable[Batch]], first_batch: Batch) -> Dataset:
        images, labels = first_batch
        key = next(iter(images)) if isinstance(images, dict) else None

        def collect_resized(resize_options: ResizeOptions) -> Dataset:
            return self._collect(
                lambda: ((resize_options.apply(x if key is None else x[key]), y) for x, y in get_batches()),
                labels.dtype.kind in "biuf",
            )

        try:
            dataset = collect_resized(self.options.resize_options)
        except MixedShapesError as error:
            channel_counts = {get_image_layout(shape).hwc_shape[-1] for shape in error.shapes}
            if len(channel_counts) == 1 or max(channel_counts) > 4:
                raise
            dataset = collect_resized(replace(self.options.resize_options, channels=3))
        return replace(dataset, image_key=key, image_dtype=(images if key is None else images[key]).dtype)

    def _read_rows(self, inputs: Any, labels: np.ndarray, alternatives: Sequence[pd.DataFrame] = ()) -> Dataset:
        from pgdl_gan.data.encoding import TableEncoding, create_encoding

        if not labels.size:
            raise PgdlError(f"There are no examples in {self.name}.")
        for part in inputs.values() if isinstance(inputs, dict) else [inputs]:
            shape = part.shape if hasattr(part, "shape") else (len(part),)
            if shape[:1] != labels.shape[:1]:
                raise PgdlError(
                    f"{self.name} has inputs of shape {shape} and labels of shape {labels.shape}: counts differ."
                )
            if 0 in shape or part is inputs and len(shape) == 1 and np.asarray(part[:1]).dtype.kind in "biuf":
                raise PgdlError(
                    f"Expected a vector or an image per example in {self.name}, got inputs of shape {shape}."
                )
        encoding = TableEncoding(inputs, alternatives) if alternatives else create_encoding(inputs)
        check_size(len(labels), int(np.prod(encoding.shape)), self.name)
        dataset = self._collect(
            lambda: ((x, labels[rows]) for x, rows in encoding.iter_batches()),
            labels.dtype.kind in "biu" or labels.dtype.kind == "f" and not np.isnan(labels).any(),
        )
        return replace(dataset, encoding=encoding)

    def read_pair(self, inputs: Any, labels: Any) -> Dataset:
        labels = _convert_labels(labels)
        if has_base_class(inputs, "DataFrame"):
            return self._read_rows(_convert_to_pandas(inputs), labels)
        if isinstance(inputs, list | tuple) or has_base_class(inputs, "Series"):
            if isinstance(next(iter(inputs), ""), str | bytes | Mapping):
                return self._read_rows(inputs, labels)
            if labels.shape[:1] != (len(inputs),):
                raise PgdlError(
                    f"{self.name} has {len(inputs):,} inputs and labels of shape {labels.shape}: counts differ. "
                    "For a model with several inputs, pass a dict of arrays."
                )
            return replace(self.read_stream(list(zip(inputs, labels, strict=True))), reread=None)
        if hasattr(inputs, "tocsr"):
            return self._read_rows(inputs.tocsr() if inputs.format == "dok" else inputs, labels)  # DOK is a dict
        inputs = to_numpy(inputs)
        if not _is_image_batch(inputs):
            return self._read_rows(inputs, labels)
        key = next(iter(inputs)) if isinstance(inputs, dict) else None
        images = inputs if key is None else inputs[key]
        return replace(
            self._read_images(lambda: iter_array_batches(images, labels, self.name), (images, labels)), image_key=key
        )

    def read_table(self, table: pd.DataFrame, alternatives: Sequence[pd.DataFrame] = ()) -> Dataset:
        label_name = find_label_column(table, self.options.label, self.name)
        is_input = table.columns != label_name
        alternatives = [alternative.loc[:, is_input] for alternative in alternatives]
        dataset = self._read_rows(table.loc[:, is_input], _convert_labels(table[label_name]), alternatives)
        return replace(dataset, label_name=label_name)

    def _read_batches(self, get_batches: Callable[[], Iterable[Batch]]) -> Dataset:
        batches = iter(get_batches())
        if (first_batch := next(batches, None)) is None:
            raise PgdlError(f"There are no examples in {self.name}.")
        first_pass = itertools.chain([first_batch], batches)
        if not _is_image_batch(first_batch[0]):
            return self._read_rows(*_concatenate_batches(first_pass, self.name))
        passes = iter([first_pass])
        return self._read_images(lambda: next(passes, None) or get_batches(), first_batch)

    def _read_tf_images(self, stream: Any) -> Dataset:
        """Read a tf.data dataset of images and class indices, once for all calls that pass the same object."""
        resize_options = self.options.resize_options

        def resize(examples: Examples) -> Examples:
            if not resize_options.changes_shape(examples.shape):
                return examples
            batches = (
                (resize_options.apply(examples.get_inputs(rows)), examples.labels[rows])
                for rows in examples.iter_slices()
            )
            resized = Examples(batches, self.name)
            resized.one_hot_width = examples.one_hot_width
            return resized

        return Dataset(
            resize(read_examples(stream, self.name)),
            image_dtype=np.dtype(split_inputs_and_labels(stream.element_spec)[0].dtype.as_numpy_dtype),
            reread=lambda: resize(read_once(stream, self.name)),
        )

    def read_stream(self, stream: Any) -> Dataset:
        if is_tf_dataset(stream) and _has_uniform_tensors(stream, self.options):
            if _is_image_batch(next(iter_stream_batches(stream, self.name), [None])[0]):
                with suppress(LabelRangeError):
                    return self._read_tf_images(stream)
            dataset = self._read_batches(lambda: iter_stream_batches(stream, self.name))
            return replace(dataset, reread=lambda: self.read_stream(stream).examples)
        batches = BatchStream(stream, self.options.label)
        dataset = self._read_batches(lambda: batches)
        return replace(dataset, reread=lambda: self.read_stream(stream).examples, is_from_files=batches.has_pil_images)


def _convert_labels(labels: Any) -> np.ndarray:
    """Return labels as an array, with a numeric dtype if they are numbers."""
    labels = to_numpy(labels)
    if labels.dtype == object and all(isinstance(label, int | float | np.number) for label in labels.flat):
        return np.array(labels.tolist())
    return labels


def _convert_to_pandas(table: Any) -> pd.DataFrame:
    return table if hasattr(table, "iloc") else table.to_pandas()


def _concatenate_batches(batches: Iterable[Batch], name: str) -> Batch:
    """Concatenate batches of arrays, or of dicts of arrays, in memory."""
    columns, label_batches, row_count = dict[str | None, list[np.ndarray]](), [], 0
    for inputs, labels in batches:
        label_batches.append(labels)
        row_count += len(labels)
        for key, array in inputs.items() if isinstance(inputs, dict) else [(None, inputs)]:
            columns.setdefault(key, []).append(array)
            if array.shape[1:] != columns[key][0].shape[1:]:
                raise MixedShapesError(name, columns[key][0].shape[1:], array.shape[1:])
            check_size(row_count, array[:1].size, name)
    arrays = {key: np.concatenate(parts) for key, parts in columns.items()}
    return arrays.get(None, arrays), np.concatenate(label_batches)


def _has_uniform_tensors(stream: Any, options: DatasetOptions) -> bool:
    """Return whether a tf.data dataset has one input tensor and numeric labels, and can be read in large batches."""
    inputs, labels = split_element(stream.element_spec, options.label)
    try:
        if isinstance(inputs, Mapping) or split_inputs_and_labels(stream.element_spec)[1] is not labels:
            return False
    except PgdlError:  # only `split_element` knows these keys
        return False
    if isinstance(inputs, tuple):
        return True  # `iter_stream_batches` reports the error
    shape = inputs.shape[1:] if labels.shape.rank and labels.shape[0] is None else inputs.shape
    has_one_shape = inputs.shape.rank is None or shape.is_fully_defined() or not options.resize_options.size
    return has_one_shape and (labels.dtype.is_numeric or labels.dtype.is_bool)


def _attach_class_names(dataset: Dataset, class_names: Any) -> Dataset:
    """Return `dataset` with the names that its source declares for its integer labels."""
    if not isinstance(class_names, list) or not all(isinstance(name, str) for name in class_names):
        return dataset
    if dataset.class_names and dataset.class_names[0] == "-1":
        raise PgdlError(
            f"{dataset.examples.name} has unlabelled examples (label -1). Pass the labelled training split."
        )
    if dataset.class_names or dataset.examples.classes[-1] >= len(class_names):
        return dataset
    return replace(dataset, class_names=class_names)


def _find_class_names(source: Any, label: str | None) -> Any:
    """Return the class names that a dataset object declares, looking inside loaders and subsets."""
    if hugging_face.is_hugging_face_dataset(source):
        features = source.features or {}
        return getattr(features.get(hugging_face.find_label_feature(features, label)), "names", None)
    if has_base_class(source, "DataLoader", "Subset"):
        return _find_class_names(source.dataset, label)
    if isinstance(indices := getattr(source, "class_indices", None), dict):  # Keras 2 iterators
        return sorted(indices, key=indices.__getitem__)
    return getattr(source, "class_names", getattr(source, "classes", None))


def read_split(
    source: str | Path, split: str, options: DatasetOptions, known_classes: list[str] | None = None
) -> Dataset | None:
    """Read the "train" or "test" split of a file, a directory or a TFDS dataset, or return None if it has none.

    `known_classes` are the class names of the training split.
    """
    path, name = Path(source).expanduser(), str(source)
    reader = _DatasetReader(name, options, known_classes)
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        from pgdl_gan.data.csv_files import read_csv

        return reader.read_table(*read_csv(path, options.label)) if split == "train" else None
    if path.is_file():
        pair = read_npz(path, split)
        return pair and reader.read_pair(*pair)
    if path.is_dir() and not (path / "dataset_info.json").exists():
        directory = ImageDirectory(path)
        if split not in directory.files:
            return None
        examples = Examples(directory.iter_batches(split, options.resize_options), str(directory.directories[split]))
        return Dataset(examples, directory.class_names, np.array(directory.class_names), is_from_files=True)
    is_path = path.suffix.lower() in (".npz", *TABLE_SUFFIXES) or path.is_absolute() or name.startswith(".")
    if not path.exists() and not name.startswith(TFDS_PREFIX) and is_path:
        raise PgdlError(f"There is no file or directory {path}.")
    if not (loaded := load_tfds(name, split, options.label)):
        return None
    reader = _DatasetReader(f"the TFDS dataset {name.removeprefix(TFDS_PREFIX)}", replace(options, label=None))
    return _attach_class_names(replace(reader.read_stream(loaded[0]), is_from_files=True, reread=None), loaded[1])


def _is_pair(source: Any) -> bool:
    """Return whether `source` holds all inputs and all labels, as opposed to a list of examples."""
    if isinstance(source, list):
        return len(source) in (2, 3) and not any(isinstance(item, tuple | Mapping) for item in source[1:])
    return isinstance(source, tuple | Mapping)


def read_dataset(source: Any, options: DatasetOptions | None = None) -> Dataset:
    """Read a training set of any kind that docs/inputs.md lists."""
    options = options or DatasetOptions()
    if isinstance(source, str | Path):
        dataset = read_split(source, "train", options)
        assert dataset
        return dataset
    if hugging_face.is_hugging_face_dataset(source):
        source = hugging_face.select_training_split(source)
        label = hugging_face.find_label_feature(source.features or {}, options.label) or options.label
        reader, data = _DatasetReader(DEFAULT_NAME, replace(options, label=label)), hugging_face.unwrap_split(source)
    else:
        reader, data = _DatasetReader(DEFAULT_NAME, options), source
    if has_base_class(data, "DataFrame"):
        dataset = replace(reader, name="the table").read_table(_convert_to_pandas(data))
    elif _is_pair(data):
        dataset = reader.read_pair(*split_element(data, options.label))
    else:
        dataset = reader.read_stream(data)
    if has_base_class(source, "DataFrame"):
        return dataset
    return _attach_class_names(dataset, _find_class_names(source, options.label))


def read_training_examples(source: str | Path, options: DatasetOptions | None = None) -> Examples:
    """Read the training examples of a file, a directory or a TFDS dataset, to train a generator on them."""
    dataset = read_dataset(source, options)
    if not dataset.can_generate:
        raise PgdlError(f"No generator can be trained on the raw text in {source}. Pass embeddings of it instead.")
    return dataset.examples
