"""Readers for .npz files and TFDS splits."""

from __future__ import annotations

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan.data.library_errors import summarize_error
from pgdl_gan.data.streams import split_element
from pgdl_gan.portable.data.examples import Batch
from pgdl_gan.portable.errors import PgdlError

TFDS_PREFIX = "tfds:"
MAX_NPZ_BYTES = 8 * 2**30
_TFDS_NAME = re.compile(r"(?P<name>.+?(:[\d*]+\.[\d*]+\.[\d*]+)?)(:(?P<split>[a-zA-Z][^/\\]*))?")


def _list_npz_keys(split: str) -> list[tuple[str, str]]:
    split_keys = [(f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]
    return [("images", "labels"), ("x", "y"), *split_keys] if split == "train" else split_keys


def read_npz(path: Path, split: str) -> Batch | None:
    """Return the inputs and labels of `split`, "train" or "test", or None if the file has no test split."""
    try:
        with zipfile.ZipFile(path) as container:
            if sum(member.file_size for member in container.infolist()) > MAX_NPZ_BYTES:
                raise PgdlError(f"{path} unpacks to more than the limit of {MAX_NPZ_BYTES // 2**30} GB.")
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file}
            for input_key, label_key in _list_npz_keys(split):
                if input_key in keys and label_key in keys:
                    return file[keys[input_key]], file[keys[label_key]]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise PgdlError(f"Cannot read {path} as an .npz file of plain arrays: {error}.") from error
    if split == "train":
        raise PgdlError(
            f"Expected arrays named images and labels, or x_train and y_train, in {path}; found: {', '.join(keys)}."
        )
    return None


@dataclass(frozen=True)
class _MappedSource:
    """A random-access source with `function` applied to each element."""

    source: Any
    function: Any

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Batch:
        return self.function(self.source[index])


def load_tfds(source: str, split: str, label: str | None) -> tuple[Any, list[str] | None] | None:
    """Return a dataset of (input, label) pairs and its class names, or None if there is no such split.

    `source` is NAME[:VERSION][:SPLIT], or the directory of a prepared dataset. `label` names the label feature.
    """
    import tensorflow_datasets as tfds

    match = _TFDS_NAME.fullmatch(source.removeprefix(TFDS_PREFIX))
    name, requested_split = (match["name"], match["split"]) if match else ("", None)
    try:
        builder = tfds.builder_from_directory(name) if Path(name, "dataset_info.json").exists() else tfds.builder(name)
        if not builder.is_prepared():
            builder.download_and_prepare()
        if split != "train" and split not in builder.info.splits:
            return None
        split = requested_split or split if split == "train" else split
        input_key, label_key = (builder.info.supervised_keys or (None, None))[:2]

        def select_pair(element: Any) -> Batch:
            inputs, labels = split_element(element, label or label_key)
            return element[input_key] if isinstance(input_key, str) else inputs, labels

        class_names = getattr(select_pair(dict(builder.info.features))[1], "names", None)
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            return _MappedSource(builder.as_data_source(split), select_pair), class_names
        return builder.as_dataset(split).map(select_pair), class_names
    except PgdlError:
        raise
    except Exception as error:
        raise PgdlError(f"Cannot load the TFDS dataset {name!r}: {summarize_error(error)}") from error
