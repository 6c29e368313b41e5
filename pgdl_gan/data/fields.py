"""Float32 encodings of single fields of a table.

A field is decoded by reference: `find_rows` returns the indices of training rows that hold the nearest values. Decoded
values therefore always have the original's dtype, precision and spelling.
"""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

MAX_ONE_HOT_CATEGORIES = 1_000
ALWAYS_ONE_HOT_CATEGORIES = 200
"""With more categories than this, a field is one-hot only if each occurs twice on average."""
MAX_MERGED_FRACTION = 0.01
"""A column is encoded by rank if the cast to float32 merges a larger fraction of its distinct values."""
MAX_CANDIDATE_VALUES = 8_192
"""The number of distinct values per column among which `find_rows` searches."""
CONTINUITY_SAMPLE_SIZE = 1_024
_DATE_PATTERN = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}")
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


def _cast_to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _is_lossy(distinct_values: np.ndarray) -> bool:
    """Return whether float32 cannot represent a column with these sorted distinct values."""
    cast = _cast_to_float32(distinct_values)
    return bool(np.isinf(cast).any() or (cast[1:] == cast[:-1]).sum() > MAX_MERGED_FRACTION * len(cast))


class NumericField:
    """Numbers of shape (row_count, column_count).

    A missing value is encoded as its column's median, with a 1 in an indicator column after the others.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        is_finite = np.isfinite(values.min(0)) & np.isfinite(values.max(0))
        self._ranked_values: dict[int, np.ndarray] = {}
        for column in np.flatnonzero(~is_finite | (not np.can_cast(values.dtype, np.float32))).tolist():
            distinct_values = np.unique(values[:, column])
            if _is_lossy(distinct_values := distinct_values[~np.isnan(distinct_values)]):
                self._ranked_values[column] = distinct_values
        self._medians: dict[int, float] = {}
        for column in np.flatnonzero(~is_finite).tolist():
            if not (is_present := ~np.isnan(values[:, column])).all():
                self._medians[column] = np.median(self._encode_column(column, is_present)) if is_present.any() else 0.0
        self.width = values.shape[1] + len(self._medians)

    def _encode_column(self, column: int, rows: Any) -> np.ndarray:
        values = self.values[rows, column]
        return _cast_to_float32(
            np.searchsorted(self._ranked_values[column], values) if column in self._ranked_values else values
        )

    def encode(self, rows: slice) -> np.ndarray:
        """Return the float32 encoding of `rows`, with `width` columns."""
        x, indicators = _cast_to_float32(self.values[rows]), []
        for column in self._ranked_values:
            x[:, column] = self._encode_column(column, rows)
        for column, median in self._medians.items():
            indicators.append(np.isnan(self.values[rows, column]))
            x[indicators[-1], column] = median
        return np.column_stack([x, *indicators]) if indicators else x

    @cached_property
    def is_continuous(self) -> bool:
        """Whether every column holds floats that rarely repeat, so that a cast decodes any value."""
        if self.values.dtype.kind != "f" or self._ranked_values or self._medians:
            return False
        sample = np.sort(self.values[:: max(len(self.values) // CONTINUITY_SAMPLE_SIZE, 1)], 0)
        return bool((sample[1:] == sample[:-1]).mean(0).max(initial=0) < 0.1)

    @cached_property
    def _search_tables(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each column, the midpoints between its sorted values, and the index of a row with each value."""
        tables = []
        for column in range(self.values.shape[1]):
            distinct_values, rows = np.unique(self.values[:, column], return_index=True)
            rows = rows[: max(np.count_nonzero(~np.isnan(distinct_values)), 1)]  # NaN sorts last
            rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_CANDIDATE_VALUES)).round().astype(int)]
            encoded = self._encode_column(column, rows).astype(np.float64)
            tables.append(((encoded[1:] + encoded[:-1]) / 2, rows))
        return tables

    def find_rows(self, x: np.ndarray) -> np.ndarray:
        """Return indices of shape (len(x), column_count): for each value, a training row with the nearest one."""
        indices = np.stack(
            [
                rows[midpoints.searchsorted(x[:, column])]
                for column, (midpoints, rows) in enumerate(self._search_tables)
            ],
            1,
        )
        for indicator, column in enumerate(self._medians, self.values.shape[1]):
            indices[x[:, indicator] > 0.5, column] = np.isnan(self.values[:, column]).argmax()
        return indices


class CategoricalField:
    """One column of arbitrary values. A missing value is one more category.

    Categories are one-hot in sorted order. Dates, identifiers and free text are encoded by rank, in one column.
    """

    def __init__(self, values: np.ndarray, allow_one_hot: bool = True) -> None:
        try:
            codes, self.categories = pd.factorize(values, sort=True)
        except TypeError:  # lists and dicts are not hashable
            keys = np.array([repr(np.asarray(value).tolist()) for value in values], object)
            codes, self.categories = pd.factorize(keys, sort=True)
        self.codes = np.where(codes < 0, len(self.categories), codes)
        self._first_rows = np.unique(self.codes, return_index=True)[1]
        count = len(self._first_rows)
        self.is_one_hot = (
            allow_one_hot
            and count <= np.clip(len(values) // 2, ALWAYS_ONE_HOT_CATEGORIES, MAX_ONE_HOT_CATEGORIES)
            and not all(_DATE_PATTERN.match(str(category)) for category in self.categories)
        )
        self.width = count if self.is_one_hot else 1

    def encode(self, rows: slice) -> np.ndarray:
        """Return the float32 encoding of `rows`, with `width` columns."""
        codes = self.codes[rows, None]
        return (codes == np.arange(self.width) if self.is_one_hot else codes).astype(np.float32)

    def find_rows(self, x: np.ndarray) -> np.ndarray:
        """Return indices of shape (len(x), 1): for each row of `x`, a training row of the nearest category."""
        codes = x.argmax(1) if self.is_one_hot else np.rint(x[:, 0]).clip(0, len(self._first_rows) - 1).astype(int)
        return self._first_rows[codes, None]


Field = NumericField | CategoricalField


def create_field(column: pd.Series) -> Field:
    """Return the encoding that suits the dtype and the values of `column`."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return NumericField(column.to_numpy()[:, None])
    if pd.api.types.infer_dtype(column) in _NUMERIC_TYPES:  # nullable and object dtypes
        return NumericField(column.to_numpy(np.float64, na_value=np.nan)[:, None])
    return CategoricalField(column.to_numpy(object), allow_one_hot=column.dtype.kind not in "mM")
