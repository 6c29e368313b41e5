"""Datasets of Hugging Face's `datasets` library."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pgdl_gan.data.labels import find_label_column, is_label_column
from pgdl_gan.data.streams import has_base_class
from pgdl_gan.portable.errors import PgdlError


def is_hugging_face_dataset(dataset: Any) -> bool:
    return has_base_class(dataset, "DatasetInfoMixin", "DatasetDict", "IterableDatasetDict")


def select_training_split(dataset: Any) -> Any:
    """Return the split "train" of a `DatasetDict`, or its only split. A single split is returned as it is."""
    if not isinstance(dataset, Mapping):
        return dataset
    if "train" not in dataset and len(dataset) != 1:
        raise PgdlError(
            f"The DatasetDict has no split named 'train', only {', '.join(map(str, dataset))}. Pass the training split."
        )
    return dataset["train"] if "train" in dataset else next(iter(dataset.values()))


def find_label_feature(features: Mapping[str, Any], label: str | None) -> str | None:
    """Return the name of the label feature, or None if only the examples show it, as after a transform."""
    candidates = [name for name in features if is_label_column(name, label)]
    if not candidates and label is None:
        candidates = [name for name, feature in features.items() if has_base_class(feature, "ClassLabel")]
    if len(candidates) > 1:
        return find_label_column(features, label, "the dataset")
    return candidates[0] if candidates else None


def unwrap_split(dataset: Any) -> Any:
    """Return a split as a DataFrame if its columns are scalars, and otherwise as a stream of examples."""
    if has_base_class(dataset, "IterableDataset") or dataset.format["type"] == "custom":
        return dataset
    features = [dataset.features[name] for name in dataset.format["columns"]]
    if all(has_base_class(feature, "Value", "ClassLabel") for feature in features):
        return dataset.select_columns(dataset.format["columns"]).with_format("pandas")[:]
    if any(has_base_class(feature, "Image") for feature in features) or dataset.format["type"] in ("pandas", "arrow"):
        # The array formats return a palette image's indices instead of its colours.
        return dataset.with_format(None, dataset.format["columns"])
    return dataset
