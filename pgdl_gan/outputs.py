"""Writes to paths that users choose. A file is replaced only if pgdl-gan wrote it, and only by a complete file.

Our files are recognized by their content, so that copied directories and the output of earlier releases count too. A
command calls `check_writable` for all of its outputs before it starts any work, and each write checks again.
"""

from __future__ import annotations

import mmap
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pgdl_gan.portable.archive import create_zip_member
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import check_directory_writable, encode_json, encode_text, open_atomic


@dataclass(frozen=True)
class OutputFormat:
    description: str
    matches: Callable[[Path], bool]
    """Whether a non-empty regular file has the content that pgdl-gan writes in this format."""

    def check_writable(self, *paths: Path) -> None:
        """Raise `PgdlError` unless each of `paths` is absent, empty or our own file, in a writable directory."""
        for path in paths:
            if os.path.lexists(path) and not self._is_replaceable(path):
                raise PgdlError(
                    f"Refusing to overwrite {path}: it is not {self.description} as pgdl-gan writes it. "
                    "Move it, or choose another output path."
                )
            check_directory_writable(path.parent)

    def _is_replaceable(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and (not path.stat().st_size or self.matches(path))

    @contextmanager
    def open_file(self, path: Path) -> Iterator[IO[bytes]]:
        """Open a temporary file that replaces `path` when the block succeeds."""
        self.check_writable(path)
        with open_atomic(path) as file:
            yield file
            self.check_writable(path)

    def save_text(self, path: Path, text: str) -> None:
        with self.open_file(path) as file:
            file.write(encode_text(text))

    def save_json(self, path: Path, value: Any) -> None:
        with self.open_file(path) as file:
            file.write(encode_json(value))

    def remove_file(self, path: Path) -> None:
        """Delete `path` if it is our own file."""
        if self._is_replaceable(path):
            path.unlink()


def match_content(pattern: str) -> Callable[[Path], bool]:
    """Return a predicate for files whose entire content matches `pattern`. Any line ending but LF is a mismatch."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.fullmatch(pattern.encode(), content, re.DOTALL) is not None

    return matches


def match_zip(has_expected_members: Callable[[zipfile.ZipFile], bool]) -> Callable[[Path], bool]:
    """Return a predicate for zip files that satisfy `has_expected_members`."""

    def matches(path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as container:
                return has_expected_members(container)
        except (zipfile.BadZipFile, ValueError):
            return False

    return matches


def _match_reproducible_zip(names_pattern: str) -> Callable[[Path], bool]:
    """Match zip files with a name like `names_pattern`, whose members are all from `create_zip_member`."""
    expected = create_zip_member("")
    return match_zip(
        lambda container: (
            any(re.fullmatch(names_pattern, name) for name in container.namelist())
            and {(member.date_time, member.external_attr) for member in container.infolist()}
            == {(expected.date_time, expected.external_attr)}
        )
    )


_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
_JSON_KEY = r'  "(?:[^"\\]|\\.)*": '
_CELL = r'(?:"(?:[^"]|"")*+"|[^,"\n]*+)'
_NUMBER_CELLS = rf"(?:,(?:{_NUMBER})?)*+\n"


def _match_csv(header: str, text_cells: str) -> Callable[[Path], bool]:
    """Match tables with this header, whose rows are `text_cells` followed by numeric cells."""
    return match_content(rf"(?:{header})\n(?:{text_cells}{_NUMBER_CELLS})++")


PREDICTIONS = OutputFormat(
    "a predictions file", match_content(rf'\{{\n(?:{_JSON_KEY}(?:{_NUMBER}|"EXCEEDED"),?\n)++\}}\n')
)
RESULTS = OutputFormat("a results file", match_content(r'\{\n  "key": \[\n    \[\n.*'))
CALIBRATION = OutputFormat(
    "a calibration", match_content(r'\{\n  "format": \d+,\n  "measure": [^\n]*\n  "slopes": \[\n.*\n\}\n')
)
SCORES_TEXT = OutputFormat(
    "a scores file", match_content(r"(?:task_[^\n:]*: -?\d+\.\d{12}\n)++Duration: \d+\.\d{12}\n")
)
SCORES_JSON = OutputFormat(
    "a scores file",
    match_content(rf'(?=.*\n  "task_average_score": .*\n  "Duration": )\{{\n(?:{_JSON_KEY}{_NUMBER},?\n)++\}}\n'),
)
SCORES_PAGE = OutputFormat(
    "a scores page", match_content(r"<!doctype html>\n<html[^\n]*<title>PGDL scores</title>\n.*</table></html>\n")
)
REPORT = OutputFormat(
    "a report", match_content(r"<!doctype html>\n(?:<[^\n]*\n){3}<title>pgdl-gan report</title>\n.*</html>")
)
RANKING_TABLE = OutputFormat(
    "a table of estimates",
    _match_csv(
        r"model,accuracy,low,high,training_accuracy,verdict,tied_with_best,reasons(?:,by_[^,\n]+)*",
        rf"{_CELL}(?:,{_NUMBER}){{4}},[a-z]+,(?:True|False),{_CELL}",
    ),
)
CALIBRATION_TABLE = OutputFormat(
    "a table of calibrated predictions",
    _match_csv("model,(?:synthetic_accuracy,predicted_test_accuracy(?:,test_accuracy)?|predicted_gap(?:,gap)?)", _CELL),
)
COMPARISON_TABLE = OutputFormat(
    "a comparison of measures",
    _match_csv("task,measure,cmi,cmi_low,cmi_high,kendall_tau,seconds_a_model", f"{_CELL},{_CELL}"),
)
AUGMENTATION_TABLE = OutputFormat(
    "a comparison of augmentations",
    _match_csv(
        "task,gan_augmentation,classifier_augmented,bias,mean_absolute_error,kendall_tau", f"{_CELL},{_CELL},{_CELL}"
    ),
)
# Matplotlib adds a creation date unless it is told not to, as `reporting.figures` does.
SVG_FIGURE = OutputFormat(
    "a figure", match_content(r"<\?xml(?!.{0,900}<dc:date>).{0,900}<dc:title>Matplotlib v.*</svg>\n")
)
PDF_FIGURE = OutputFormat(
    "a figure", match_content(r"%PDF.*<< /Creator \(Matplotlib v[^)]*\)\s/Producer \(Matplotlib[^)]*\) >>.*%%EOF\n")
)
BUNDLE = OutputFormat("a bundle", _match_reproducible_zip(r"(?:scoring_program/)?pgdl_gan/__init__\.py"))
CACHE_EXPORT = OutputFormat("a cache export", _match_reproducible_zip(r"[0-9a-f]{16}-[0-9a-f]{8}-\d+s/.*\.npz"))
