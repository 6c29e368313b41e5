"""Formatting for the terminal."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text


def replace_control_characters(text: str) -> str:
    """Return `text` without the control characters that a user's names may contain."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print columns that are never truncated or wrapped. Markup in the cells stays plain text."""
    table = Table(box=None, pad_edge=False)
    for cell in header:
        table.add_column(Text(replace_control_characters(cell)), no_wrap=True)
    for row in rows:
        table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    Console(width=10_000).print(table)


def format_file_size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.1f} MB"
