"""CSV files of models, as spreadsheets save and open them."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path

import pandas as pd

from pgdl_gan.outputs import OutputFormat
from pgdl_gan.portable.errors import PgdlError

MAX_BYTES = 16 * 2**20
MAX_ROWS = 5_000
MAX_TITLE_ROWS = 50
_COLUMN_PATTERNS = {
    "model": r"(model|name|id|modelid|modelname)",
    "synthetic_accuracy": r"(synthetic|synth|gan)(acc|accuracy)?",
    "test_accuracy": r"test(acc|accuracy)?",
}


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def write_csv(path: Path, table: pd.DataFrame, output_format: OutputFormat) -> None:
    """Write `table`. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    escaped = table.map(_escape_formula).rename(columns=_escape_formula)
    output_format.save_text(path, escaped.to_csv(index=False, lineterminator="\n"))


def _parse_header(row: list[str]) -> list[str | None]:
    """Return the canonical column name of each cell, or None for an unknown column."""
    words = (re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in row)
    return [
        next((name for name, pattern in _COLUMN_PATTERNS.items() if re.fullmatch(pattern, word)), None)
        for word in words
    ]


def _parse_accuracy(cell: str, location: str) -> float:
    """Parse a fraction or a percentage. An accuracy has no thousands separator, so a comma is a decimal point."""
    try:
        value = float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        raise PgdlError(f"{location} is {cell!r}, not a number.") from None
    if not 0 <= value <= 1:
        raise PgdlError(f"{location} is {cell!r}. Write an accuracy as a fraction from 0 to 1, or with a % sign.")
    return value


def _split_table(path: Path, text: str) -> tuple[list[str | None], list[tuple[int, list[str]]]]:
    """Return the header and the numbered rows below it, using the delimiter that yields the most known columns."""
    candidates = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        for index, (_, row) in enumerate(rows[:MAX_TITLE_ROWS]):
            if "synthetic_accuracy" in (header := _parse_header(row)):
                candidates.append((header, rows[index + 1 :]))
    if not candidates:
        raise PgdlError(f"{path} has no header row with a synthetic_accuracy column.")
    return max(candidates, key=lambda candidate: sum(map(bool, candidate[0])))


def read_model_table(path: Path, require_test_accuracy: bool) -> pd.DataFrame:
    """Return the columns model, synthetic_accuracy and, if required, test_accuracy."""
    if path.stat().st_size > MAX_BYTES:
        raise PgdlError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MB for a CSV file.")
    try:
        header, rows = _split_table(path, path.read_text("utf-8-sig"))
    except (UnicodeDecodeError, csv.Error) as error:
        raise PgdlError(f"{path} is not CSV in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    required_columns = ["synthetic_accuracy", *["test_accuracy"] * require_test_accuracy]
    for name in required_columns:
        if header.count(name) != 1:
            raise PgdlError(f"Expected 1 {name} column in {path}, found {header.count(name)}.")
    records: list[dict[str, object]] = []
    for line_number, row in rows:
        if not any(row) or _parse_header(row) == header:
            continue
        location = f"{path}, line {line_number}"
        if any(row[len(header) :]):
            raise PgdlError(f"{location} has more cells than the header. Quote numbers that contain commas.")
        cells = dict(zip(reversed(header), reversed((row + [""] * len(header))[: len(header)]), strict=True))
        if cells.get("model", "").lower() in ("total", "sum", "mean", "average"):
            raise PgdlError(f"{location} looks like a summary row, {cells['model']!r}. Remove it, or rename the model.")
        values = {name: _parse_accuracy(cells[name], f"{location}: {name}") for name in required_columns}
        records.append({"model": cells.get("model", str(len(records) + 1)), **values})
    if not 0 < len(records) <= MAX_ROWS:
        raise PgdlError(f"Expected 1 to {MAX_ROWS:,} models in {path}, found {len(records):,}.")
    return pd.DataFrame(records)
