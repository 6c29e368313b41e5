"""Projects a generator's output onto the valid rows of a table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pgdl_gan.portable.data.table_rows import find_fields


@dataclass(frozen=True)
class Table:
    """The column structure of quantized rows, of shape (rows, columns)."""

    values: dict[int, np.ndarray]
    """The sorted values of each column that has few distinct ones, by column index."""
    categories: list[np.ndarray]
    """The column indices of each one-hot field."""
    fields: np.ndarray
    """The field index of each column."""
    has_blank: list[bool]
    """For each one-hot field, whether a row may have none of its columns set."""

    def project_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the valid rows that are nearest to `rows`."""
        projected = rows.copy()
        for column, values in self.values.items():
            projected[:, column] = values[np.searchsorted(values[:-1] / 2 + values[1:] / 2, rows[:, column])]
        max_code = np.iinfo(rows.dtype).max
        for columns, has_blank in zip(self.categories, self.has_blank, strict=True):
            scores = rows[:, columns] / max_code
            is_set = scores.max(1) > 1 - scores.sum(1) if has_blank else np.ones(len(rows), bool)
            projected[:, columns] = max_code * np.eye(len(columns))[scores.argmax(1)] * is_set[:, None]
        return projected


def fit_table(rows: np.ndarray) -> Table:
    """Infer the column structure of the quantized `rows`."""
    column_values = enumerate(map(np.unique, rows.T))
    values = {column: distinct for column, distinct in column_values if len(distinct) <= max(len(rows) // 4, 2)}
    fields = find_fields(rows)
    categories = [np.flatnonzero(fields == field) for field in np.flatnonzero(np.bincount(fields) > 1)]
    return Table(values, categories, fields, [not rows[:, columns].any(1).all() for columns in categories])
