"""JSON input and atomic file output. For a path that a user chose, write through `pgdl_gan.outputs` instead."""

import contextlib
import json
import os
import re
import tempfile
import uuid
from pathlib import Path
from typing import IO, Any, Iterator, List, Tuple

from pgdl_gan.portable.errors import PgdlError

MAX_JSON_BYTES = 64 * 2**20
PARTIAL_FILE_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a hidden file that replaces `path` only once it is complete and flushed to disk."""
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise PgdlError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


def remove_partial_files(directory: Path) -> None:
    """Delete what killed calls of `open_atomic` left in `directory`, which must have no other writer."""
    for path in directory.glob(".*.partial"):
        if PARTIAL_FILE_NAME.fullmatch(path.name):
            path.unlink()


def list_visible_files(directory: Path) -> List[Path]:
    """Return the sorted children of `directory`, without hidden files and macOS metadata."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def encode_json(value: Any) -> bytes:
    return encode_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_json(path: Path, value: Any) -> None:
    with open_atomic(path) as file:
        file.write(encode_json(value))


def reject_duplicate_keys(pairs: List[Tuple[str, Any]]) -> Any:
    """Return `pairs` as a dict, or raise `ValueError` if a key is repeated."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in mapping if keys.count(key) > 1)!r} appears twice")
    return mapping


def read_json(path: Path) -> Any:
    """Return the JSON object in `path`, which may be UTF-8, UTF-16 or UTF-32."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise PgdlError(f"{path} is larger than the limit of {MAX_JSON_BYTES // 2**20} MB for a JSON file.")
        value = json.loads(path.read_bytes(), object_pairs_hook=reject_duplicate_keys)
    except OSError as error:
        raise PgdlError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise PgdlError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise PgdlError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def check_directory_writable(directory: Path) -> None:
    """Raise `PgdlError` unless files can be created in `directory`, or in its nearest existing ancestor."""
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise PgdlError(f"Cannot write to the directory {existing}: {error.strerror}.") from error
