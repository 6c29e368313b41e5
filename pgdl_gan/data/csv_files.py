"""The reader for CSV and TSV files."""

from __future__ import annotations

import csv
import io
import unicodedata
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from pgdl_gan.data.fields import ALWAYS_ONE_HOT_CATEGORIES
from pgdl_gan.data.labels import find_label_column, is_label_column
from pgdl_gan.portable.errors import PgdlError

MAX_FILE_BYTES = 2**30
MAX_TITLE_ROWS = 50
DELIMITERS = ",;\t|"
MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "?")
MIN_NUMERIC_FRACTION = 0.8
"""In a column with this fraction of numbers, text is an error unless it is a recurring category."""
MAX_MIXED_CATEGORIES = 12
_ASCII_FORMS = {0x2212: ord("-")} | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
"""The minus sign and the full-width characters."""
_SPACES = " \u00a0\u202f"
_FORMATTED_NUMBER = rf"[-+($€£]*\d{{1,3}}([.,'{_SPACES}]?\d{{3}})*([.,]\d+)?[{_SPACES}]?[-%)€]?"


def _check_spelling(column: pd.Series, path: Path) -> None:
    """Raise `PgdlError` for categories such as "cat" and "Cat.", which may or may not be the same."""
    values = pd.Series(column.dropna().unique())
    if len(values) > ALWAYS_ONE_HOT_CATEGORIES or values.str.count(" ").mean() > 2:  # identifiers or sentences
        return
    keys = values.str.translate(_ASCII_FORMS).str.casefold().str.rstrip(".")
    if (is_ambiguous := keys.duplicated(keep=False) & (values.str.len() > 2)).any():
        spellings = " and ".join(map(repr, values[keys == keys[is_ambiguous].iloc[0]][:2]))
        raise PgdlError(
            f"{path}: the column {column.name!r} has {spellings}. Spell them alike if they are one category, or "
            "pass a DataFrame if they are not."
        )


def _parse_numbers(column: pd.Series) -> pd.Series:
    """Convert strings to int64, or else to correctly rounded float64, which `pd.to_numeric` does not give."""
    if column.str.contains("_", regex=False).any():  # Python reads it as a digit separator
        raise ValueError(column.name)
    strings = column.to_numpy(object, na_value=np.nan)
    with suppress(ValueError, OverflowError):
        return pd.Series(strings.astype(np.int64), name=column.name)
    return pd.Series(strings.astype(np.float64), name=column.name)


def _parse_column(column: pd.Series, has_decimal_comma: bool, path: Path) -> pd.Series:
    """Convert a column of strings to numbers or booleans, or return it as it is if it holds text."""
    if not has_decimal_comma:
        with suppress(ValueError):
            return _parse_numbers(column)
    is_present = column.notna() & ~column.isin(MISSING_MARKERS)
    digits = column.where(is_present).str.translate(_ASCII_FORMS)
    if has_decimal_comma:  # a point is then a thousands separator or a typing error, and must not parse
        digits = digits.str.replace(".", " ").str.replace(",", ".")
    numbers = pd.to_numeric(digits, errors="coerce")
    texts = column[numbers.isna() & is_present]
    if texts.empty:
        return _parse_numbers(digits)
    if column.str.lower().isin(["true", "false"]).all():
        return column.str.lower() == "true"
    is_formatted_number = texts.str.fullmatch(_FORMATTED_NUMBER)
    is_category = column.nunique() <= MAX_MIXED_CATEGORIES and texts.value_counts().min() > 2  # as in 1, 2, 3+
    if not is_category and 1 - (~is_formatted_number).sum() / is_present.sum() >= MIN_NUMERIC_FRACTION:
        raise PgdlError(
            f"{path}: the column {column.name!r} has {texts.iloc[0]!r} among numbers, in row {texts.index[0] + 1}. "
            "Write every value as a plain number, without units or thousands separators."
        )
    _check_spelling(column, path)
    return column


def _find_header(text: str, label: str | None) -> tuple[int, str]:
    """Return the index of the first line that names the label column, and the delimiter that splits it most."""
    candidates = [
        (not any(is_label_column(cell, label) for cell in cells), line_index, -len(cells), order)
        for line_index, line in enumerate(io.StringIO(text[: 2**20]).readlines()[:MAX_TITLE_ROWS] or [""])
        for order, delimiter in enumerate(DELIMITERS)
        for cells in csv.reader([line], delimiter=delimiter)
    ]
    _, line_index, _, order = min(candidates)
    return line_index, DELIMITERS[order]


def read_csv(path: Path, label: str | None) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """Return the table in a file, and the other parsings of it on which a model may have been trained.

    The table is in Unicode NFC without padding, and "NA" in a text column is a category. The alternatives have the same
    rows and columns: one is what `pandas.read_csv` returns by default, and in one such markers are missing values.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise PgdlError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**30} GB for a table.")
    try:
        text = path.read_text("utf-8-sig")
        header_index, delimiter = _find_header(text, label)
        body = text.split("\n", header_index)[-1]
        cells = pd.read_csv(
            io.StringIO(unicodedata.normalize("NFC", body)),
            sep=delimiter,
            header=None,
            dtype=str,
            keep_default_na=False,
            skipinitialspace=True,
        )
    except (UnicodeDecodeError, csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise PgdlError(f"{path} is not a table in UTF-8 ({str(error).strip()}). Save it as 'CSV UTF-8'.") from error
    cells = cells.apply(lambda column: column.str.strip())
    # pandas saves its index as a column without a name, and concatenated files repeat their header.
    is_column = (cells.iloc[0] != "").to_numpy()
    header, rows = cells.iloc[0, is_column], cells.iloc[1:, is_column].fillna("")
    is_row = ((rows != "").any(axis=1) & (rows != header).any(axis=1)).to_numpy()
    rows = rows[is_row].set_axis(header.tolist(), axis=1).reset_index(drop=True)
    if rows.columns.has_duplicates:
        raise PgdlError(f"{path} has the column {rows.columns[rows.columns.duplicated()][0]!r} twice. Rename one.")
    find_label_column(rows, label, path)
    if rows.empty:
        raise PgdlError(f"There are no examples in {path}.")
    has_decimal_comma = delimiter != "," and any(rows[name].str.fullmatch(r"-?[\d. ]+,\d+").any() for name in rows)
    table = pd.DataFrame(
        {name: _parse_column(column.where(column != ""), has_decimal_comma, path) for name, column in rows.items()}
    )
    alternatives = [
        table.apply(lambda column: column.mask(column.isin(MISSING_MARKERS)) if column.dtype.kind == "O" else column)
    ]
    with suppress(pd.errors.ParserError, IndexError):  # a quote after a space starts no quoted cell there
        decimal = "," if has_decimal_comma else "."
        default = pd.read_csv(io.StringIO(body), sep=delimiter, decimal=decimal, low_memory=False)
        alternatives.insert(0, default.iloc[is_row, is_column].reset_index(drop=True))
    return table, [alternative for alternative in alternatives if not alternative.equals(table)]
