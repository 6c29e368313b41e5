"""Label columns, and the conversion of label values to class indices."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from pgdl_gan.portable.errors import PgdlError

LABEL_COLUMN_NAMES = ("label", "labels", "class", "target", "y")


def is_label_column(column_name: Any, label: str | None) -> bool:
    """Return whether `column_name` equals `label` or, without one, a conventional name. Case is ignored."""

    def normalize_name(name: Any) -> str:
        return unicodedata.normalize("NFC", str(name)).strip().lower()

    return normalize_name(column_name) in (LABEL_COLUMN_NAMES if label is None else [normalize_name(label)])


def find_label_column(column_names: Iterable[Any], label: str | None, dataset_name: Any) -> Any:
    """Return the only one of `column_names` that holds the labels. `label` is the user's option."""
    column_names = list(column_names)
    matches = [label] if label in column_names else [name for name in column_names if is_label_column(name, label)]
    if len(matches) != 1:
        expected = f"one of {', '.join(LABEL_COLUMN_NAMES)}" if label is None else repr(label)
        raise PgdlError(
            f"Expected 1 column named {expected} in {dataset_name}, found {len(matches)}. Set `label` (--label) to "
            f"say which column holds the labels: {', '.join(map(str, column_names[:30]))}."
        )
    return matches[0]


def format_label(label: Any) -> str:
    """Return the name of a label value. The values 1, 1.0, True, "1" and b"1" have the same name."""
    if isinstance(label, bytes):
        return label.decode()
    is_integer = isinstance(label, int | float | np.number | np.bool_) and float(label).is_integer()
    return str(int(label)) if is_integer else str(label)


def enumerate_labels(
    labels: np.ndarray, dataset_name: str, known_names: list[str] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's class index, and the label value of each class.

    Text is sorted alphabetically and numbers by value. `known_names` fixes the classes to those of another split.
    """
    import pandas as pd

    if labels.size != len(labels):
        raise PgdlError(f"Expected 1 label per example in {dataset_name}, got labels of shape {labels.shape}.")
    indices, values = pd.factorize(labels.reshape(-1), sort=True)
    if indices.min() < 0:
        raise PgdlError(f"{dataset_name} has no label in row {indices.argmin() + 1}. Remove the unlabelled rows.")
    if known_names is None:
        return indices, values
    names = [format_label(value) for value in values]
    if unknown_names := set(names) - set(known_names):
        raise PgdlError(f"{dataset_name} has the class {min(unknown_names)!r}, which its training split lacks.")
    return np.array([known_names.index(name) for name in names])[indices], np.array(known_names)
