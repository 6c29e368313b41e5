"""Non-image inputs as float32 rows for the generator, and those rows as the user's own data for the model.

An encoded training row decodes to exactly the row that the user passed. Any other row decodes to the nearest values
that occur in each column, in the same container and with the same dtypes.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pgdl_gan.data.fields import CategoricalField, Field, NumericField, create_field
from pgdl_gan.portable.data.disk_array import iter_chunks

MAX_DENSE_COLUMNS, MAX_DENSE_CELLS = 4_096, 2**26
"""A sparse matrix within these limits is encoded as a dense one."""


def _hash_rows(x: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of a float32 matrix."""
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    multipliers = np.random.default_rng(0).integers(2**64, size=x.shape[1], dtype=np.uint64) | np.uint64(1)
    return (bits ^ (bits >> 16)) @ multipliers


class RowEncoding(ABC):
    """The fields of a dataset, side by side. Subclasses rebuild one kind of container."""

    can_generate = True
    """Whether a generator can be trained on the encoded rows."""

    def __init__(self, fields: Sequence[Field], row_count: int) -> None:
        self.fields, self.row_count = fields, row_count
        self.shape: tuple[int, ...] = (sum(field.width for field in fields),)

    def iter_batches(self) -> Iterator[tuple[np.ndarray, slice]]:
        """Yield the encoded rows in chunks, in the original order, each with its slice."""
        for rows in iter_chunks(self.row_count, 4 * int(np.prod(self.shape))):
            parts = [field.encode(rows) for field in self.fields]
            yield (np.concatenate(parts, 1) if parts[1:] else parts[0]).reshape(-1, *self.shape), rows

    @cached_property
    def _hash_index(self) -> tuple[np.ndarray, np.ndarray]:
        hashes = np.concatenate([_hash_rows(x.reshape(len(x), -1)) for x, _ in self.iter_batches()])
        return np.unique(hashes, return_index=True)

    def find_training_rows(self, x: np.ndarray) -> np.ndarray:
        """Return the index of the training row that each row of `x` encodes, or -1."""
        (known_hashes, rows), hashes = self._hash_index, _hash_rows(x.reshape(len(x), -1))
        positions = known_hashes.searchsorted(hashes).clip(max=len(rows) - 1)
        return np.where(known_hashes[positions] == hashes, rows[positions], -1)

    def find_rows(self, x: np.ndarray) -> np.ndarray:
        """Return the training row from which to take each decoded cell, as a matrix that broadcasts to the cells."""
        rows = self.find_training_rows(x)[:, None]
        if not (is_new := rows[:, 0] < 0).any():
            return rows
        boundaries = np.cumsum([field.width for field in self.fields])[:-1]
        parts = np.split(x.reshape(len(x), -1)[is_new], boundaries, 1)
        nearest = np.concatenate([field.find_rows(part) for field, part in zip(self.fields, parts, strict=True)], 1)
        rows = rows.repeat(nearest.shape[1], 1)
        rows[is_new] = nearest
        return rows

    @abstractmethod
    def decode(self, x: np.ndarray) -> Any:
        """Return encoded rows in the container and dtypes of the original."""

    def decode_to_vectors(self, x: np.ndarray, include_categories: bool = True) -> np.ndarray:
        """Return encoded rows as one numeric matrix, for a model that takes no named inputs.

        Text categories are one-hot in alphabetical order. Dates and free text are omitted.
        """
        rows, parts = self.find_rows(x), [np.zeros((len(x), 0), bool)]
        columns = itertools.cycle(rows.T)
        for field in self.fields:
            if isinstance(field, NumericField):
                indices = np.stack(list(itertools.islice(columns, field.values.shape[1])), 1)
                parts.append(np.take_along_axis(field.values, indices, 0))
                continue
            codes = field.codes[next(columns), None]
            if pd.api.types.infer_dtype(field.categories) in ("integer", "floating", "boolean"):
                parts.append(np.append(field.categories.astype(np.float64), np.nan)[codes])
            elif field.is_one_hot and include_categories:
                parts.append(codes == np.arange(len(field.categories)))
        return np.concatenate(parts, 1)


def _create_fields(array: np.ndarray) -> list[Field]:
    matrix = array.reshape(len(array), -1)
    if array.dtype.kind in "biuf":
        return [NumericField(matrix)]
    return [create_field(pd.Series(column)) for column in matrix.T]


def _take_cells(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if rows.shape[1] == 1:
        return array[rows[:, 0]]
    return np.take_along_axis(array.reshape(len(array), -1), rows, 0).reshape(-1, *array.shape[1:])


def _is_free_text(fields: Sequence[Field]) -> bool:
    """Return whether every field has too many distinct values to be a category."""
    return all(
        isinstance(field, CategoricalField) and (not field.is_one_hot or 2 * field.width > len(field.codes))
        for field in fields
    )


class ArrayEncoding(RowEncoding):
    """A NumPy array of any dtype."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(_create_fields(array), len(array))
        self.array, self.can_generate = array, not _is_free_text(self.fields)
        if self.shape == (array[0].size,):
            self.shape = array.shape[1:]

    def decode(self, x: np.ndarray) -> Any:
        field = self.fields[0]
        if self.array.dtype.kind != "f" or not (isinstance(field, NumericField) and field.is_continuous):
            return _take_cells(self.array, self.find_rows(x))
        decoded = x.astype(self.array.dtype)
        if self.array.dtype.itemsize > x.dtype.itemsize:
            rows = self.find_training_rows(x)
            decoded[rows >= 0] = self.array[rows[rows >= 0]]
        return decoded


class SparseEncoding(ArrayEncoding):
    """A SciPy sparse matrix that is small enough to be dense."""

    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix.toarray())
        self._matrix_type = type(matrix)

    def decode(self, x: np.ndarray) -> Any:
        return self._matrix_type(super().decode(x))


class DictEncoding(RowEncoding):
    """A dict of arrays with one row per example."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        fields = [field for array in arrays.values() for field in _create_fields(array)]
        super().__init__(fields, len(next(iter(arrays.values()))))
        self.arrays, self.can_generate = arrays, not _is_free_text(fields)

    def decode(self, x: np.ndarray) -> dict[str, np.ndarray]:
        sizes = [array[:1].size for array in self.arrays.values()]
        parts = np.split(np.broadcast_to(self.find_rows(x), (len(x), sum(sizes))), np.cumsum(sizes)[:-1], 1)
        return {name: _take_cells(array, rows) for (name, array), rows in zip(self.arrays.items(), parts, strict=True)}


class TableEncoding(RowEncoding):
    """A DataFrame. `alternatives` are other parsings of the same file, with the same rows and columns."""

    def __init__(self, table: pd.DataFrame, alternatives: Sequence[pd.DataFrame] = ()) -> None:
        super().__init__([create_field(column) for _, column in table.items()], len(table))
        self.table, self.alternatives, self.can_generate = table, alternatives, not _is_free_text(self.fields)

    def decode(self, x: np.ndarray, table: pd.DataFrame | None = None) -> pd.DataFrame:
        """Return encoded rows as a DataFrame. The cells are taken from `table`, by default the original."""
        rows, table = self.find_rows(x), self.table if table is None else table
        if rows.shape[1] == 1:
            return table.take(rows[:, 0]).reset_index(drop=True)
        columns = (
            column.take(indices).reset_index(drop=True)
            for (_, column), indices in zip(table.items(), rows.T, strict=True)
        )
        return pd.concat(columns, axis=1).set_axis(table.columns, axis=1)


class OpaqueEncoding(RowEncoding):
    """Rows that no generator can produce, such as documents. Each is encoded as the rank of its key in `keys`."""

    can_generate = False

    def __init__(self, data: Any, keys: Sequence[Any]) -> None:
        super().__init__([CategoricalField(np.fromiter(keys, object), allow_one_hot=False)], len(keys))
        self._data = data

    def decode(self, x: np.ndarray) -> Any:
        rows = self.fields[0].find_rows(x)[:, 0]
        if isinstance(self._data, list | tuple):
            return [self._data[row] for row in rows]
        return self._data.take(rows) if hasattr(self._data, "take") else self._data[rows]


def create_encoding(inputs: Any) -> RowEncoding:
    """Return the encoding for a DataFrame, a dict of arrays, an array, a sparse matrix or a sequence of documents."""
    if isinstance(inputs, pd.DataFrame):
        return TableEncoding(inputs)
    if isinstance(inputs, Mapping):
        return DictEncoding(inputs)
    if isinstance(inputs, np.ndarray) and inputs.ndim > 1:
        return ArrayEncoding(inputs)
    if not hasattr(inputs, "tocsr"):
        return OpaqueEncoding(inputs, inputs)
    if inputs.shape[1] <= MAX_DENSE_COLUMNS and inputs.shape[0] * inputs.shape[1] <= MAX_DENSE_CELLS:
        return SparseEncoding(inputs)
    matrix = inputs.tocsr().sorted_indices()
    spans = itertools.starmap(slice, itertools.pairwise(matrix.indptr))
    return OpaqueEncoding(matrix, [matrix.indices[span].tobytes() + matrix.data[span].tobytes() for span in spans])
