"""The cache directory: one entry for each training set, recipe and budget."""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import filelock

from pgdl_gan.cache import format1
from pgdl_gan.cache.workspace import WORK_DIRECTORY, quarantine_file
from pgdl_gan.config.plan import Plan
from pgdl_gan.portable import archive, console
from pgdl_gan.portable.data.test_set import SyntheticTestSet, parse_test_set
from pgdl_gan.portable.errors import CorruptFileError, PgdlError
from pgdl_gan.portable.files import PARTIAL_FILE_NAME, read_json, write_json
from pgdl_gan.portable.metadata import SetMetadata
from pgdl_gan.portable.schema import TEST_SET_FILE

PLAN_FILE = "plan.json"
ENTRY_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}-\d{1,9}s")
_ENTRY_FILE_NAME = re.compile(
    r"(plan\.json|(evidence|set|judge|(gan|flow)-\d+)\.npz)(\.damaged-[0-9a-f]{6})?"
    rf"|{WORK_DIRECTORY}|{PARTIAL_FILE_NAME.pattern}|\.DS_Store"
)


def format_entry_name(fingerprint: str, digest: str, budget: float) -> str:
    return f"{fingerprint[:16]}-{digest[:8]}-{round(budget)}s"


@functools.lru_cache(maxsize=1)
def _load_test_set(path: Path, *_file_signature: int) -> SyntheticTestSet:
    """Load a test set, memoized because `complexity` looks it up again for each model of a task."""
    test_set = (
        format1.load_test_set(path) if path.name == format1.SET_FILE else parse_test_set(*archive.load(path), path)
    )
    _validate_metadata(test_set.meta, path)
    return test_set


@dataclass(frozen=True)
class CacheEntry:
    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def test_set_file(self) -> Path:
        return self.directory / TEST_SET_FILE

    @property
    def file(self) -> Path:
        """The file with the samples, in either format. It exists once the entry is finished."""
        format1_file = self.directory / format1.SET_FILE
        return format1_file if format1_file.exists() and not self.test_set_file.exists() else self.test_set_file

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())

    def read_metadata(self) -> SetMetadata:
        path = self.file
        meta = archive.load(path, meta_only=True)[0]
        meta = format1.convert_metadata(meta, path) if path.name == format1.SET_FILE else meta
        return _validate_metadata(meta, path)

    def load(self) -> SyntheticTestSet:
        path = self.file
        status = path.stat()
        return _load_test_set(path, status.st_ino, status.st_ctime_ns, status.st_size)

    def load_plan(self) -> Plan | None:
        """Return the saved plan, or None if there is none that this release can execute."""
        try:
            return Plan.from_json(read_json(self.directory / PLAN_FILE))
        except (PgdlError, KeyError, TypeError):
            return None

    def save_plan(self, plan: Plan) -> None:
        write_json(self.directory / PLAN_FILE, plan.to_json())

    def require_finished(self) -> CacheEntry:
        """Return this entry, or raise `PgdlError` if it is unfinished."""
        if not self.file.exists():
            raise PgdlError(f"{self.name} is unfinished. Repeat the command that started it.")
        return self

    def has_valid_test_set(self) -> bool:
        """Return whether the entry has a valid test set. A corrupt one is quarantined."""
        try:
            self.load()
        except FileNotFoundError:
            return False
        except CorruptFileError as error:
            quarantine_file(self.file, error)
            return self.has_valid_test_set()
        return True

    @contextmanager
    def acquire_lock(self, wait: bool = True) -> Iterator[None]:
        """Hold the entry's file lock, which the operating system releases if the process dies."""
        lock = filelock.FileLock(self.directory.with_name(f".{self.name}.lock"))
        try:
            self.directory.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            if not wait:
                raise PgdlError(f"Another process is working on {self.name}.") from None
            console.log_message(f"Waiting for another process that is building {self.name}.")
            lock.acquire(poll_interval=0.2)
        except OSError as error:
            raise PgdlError(
                f"Cannot write to the cache directory {self.directory.parent}: {error.strerror}. "
                "Set PGDL_GAN_CACHE to another one."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def check_removable(self) -> None:
        """Raise `PgdlError` if the directory has a file that is not part of an entry."""
        for path in self.directory.iterdir():
            if not _ENTRY_FILE_NAME.fullmatch(path.name):
                raise PgdlError(f"Refusing to delete {path}: it is not part of the cache entry. Move it elsewhere.")

    def remove(self) -> None:
        with self.acquire_lock(wait=False):
            self.check_removable()
            for name in (format1.SET_FILE, TEST_SET_FILE):
                (self.directory / name).unlink(missing_ok=True)
            shutil.rmtree(self.directory)


def _validate_metadata(meta: Mapping[str, Any], origin: Any) -> SetMetadata:
    expected_types: dict[str, Any] = {
        "fingerprint": str,
        "examples": int,
        "classes": list,
        "device": str,
        "budget": int | float,
        "seconds": int | float,
    }
    expected_types |= dict.fromkeys(("recipe", "request", "reports", "left_out", "pixels"), dict)
    invalid_keys = [
        key for key, expected_type in expected_types.items() if not isinstance(meta.get(key), expected_type)
    ]
    if invalid_keys or not isinstance(meta["recipe"].get("name"), str):
        raise CorruptFileError(f"{origin} has invalid metadata: it lacks {', '.join(invalid_keys) or 'a recipe name'}.")
    return cast(SetMetadata, meta)


class Cache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_entry(self, name: str) -> CacheEntry:
        return CacheEntry(self.directory / name)

    def list_entries(self, prefix: str = "") -> list[CacheEntry]:
        """Return the finished and unfinished entries whose names start with `prefix`. Other files are ignored."""
        paths = sorted(self.directory.glob("*")) if self.directory.is_dir() else []
        return [
            CacheEntry(path)
            for path in paths
            if ENTRY_NAME.fullmatch(path.name)
            and path.name.startswith(prefix)
            and path.is_dir()
            and not path.is_symlink()
        ]

    def get_entry_by_prefix(self, prefix: str) -> CacheEntry:
        """Return the entry named `prefix`, or else the only one whose name starts with it."""
        matches = self.list_entries(prefix) if prefix else []
        matches = [entry for entry in matches if entry.name == prefix] or matches
        if len(matches) != 1:
            raise PgdlError(
                f"Expected 1 entry with prefix {prefix!r} in {self.directory}, found {len(matches)}. "
                "Run `pgdl-gan cache list` for the names."
            )
        return matches[0]
