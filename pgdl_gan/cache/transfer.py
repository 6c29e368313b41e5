"""Export and import of cache entries."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pgdl_gan.cache.entries import ENTRY_NAME, Cache, CacheEntry
from pgdl_gan.portable import archive, schema
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import open_atomic

_NETWORK_FILE = r"(judge|(gan|flow)-\d{1,3})\.npz"
_TEST_SET_FILES = (schema.TEST_SET_FILE, schema.FORMAT1_TEST_SET_FILE)
_MEMBER = re.compile(rf"{ENTRY_NAME.pattern}/({_NETWORK_FILE}|{'|'.join(map(re.escape, _TEST_SET_FILES))})")
MAX_MEMBERS = 10_000

Check = Callable[[str, SyntheticTestSet], object]
"""Uses an entry's name and test set as a run would, and so raises on metadata that only appears valid."""


def strip_private_samples(test_set: SyntheticTestSet) -> SyntheticTestSet:
    """Return `test_set` without the sources that may contain training rows.

    Generated rows of a table that repeat each other come from so few possible rows that they repeat training rows too.
    """
    if test_set.pixels.is_image:
        return test_set
    sources = {
        name: samples
        for name, samples in test_set.sources.items()
        if len({row.tobytes() for row in samples.codes}) == len(samples.codes)
    }
    return SyntheticTestSet(test_set.meta, sources)


def collect_export_files(entries: Sequence[CacheEntry]) -> dict[str, bytes | Path]:
    """Return the files of an export by name. Sets are rewritten, since formats 1 and 2 hold training examples."""
    files: dict[str, bytes | Path] = {}
    for entry in entries:
        files[f"{entry.name}/{schema.TEST_SET_FILE}"] = strip_private_samples(
            entry.require_finished().load()
        ).to_bytes()
        for path in (path for path in entry.directory.iterdir() if re.fullmatch(_NETWORK_FILE, path.name)):
            archive.load(path)
            files[f"{entry.name}/{path.name}"] = path
    if not files:
        raise PgdlError("The cache has no finished set to export.")
    return files


def _unpack(file: Path, staging: Path, check: Check) -> Iterator[CacheEntry]:
    """Extract and validate `file`. Only the names of entry files are accepted, so none can escape `staging`."""
    with zipfile.ZipFile(file) as container:
        members = [member for member in container.infolist() if not member.is_dir()]
        if not 0 < len(members) <= MAX_MEMBERS:
            raise ValueError(f"it has {len(members):,} files")
        for member in members:
            if not _MEMBER.fullmatch(member.filename):
                raise ValueError(f"it holds {member.filename!r}")
            if member.file_size > archive.MAX_BYTES or member.file_size > 1000 * member.compress_size + 2**20:
                raise ValueError(f"{member.filename} is too large")
        for member in members:
            archive.load(Path(container.extract(member, staging)))
    for entry in Cache(staging).list_entries():
        test_set = entry.load()
        check(entry.name, test_set)
        if not entry.name.startswith(test_set.meta["fingerprint"][:16]):
            raise ValueError(f"{entry.name} holds another training set's samples")
        yield entry


def import_entries(cache: Cache, file: Path, check: Check) -> Iterator[tuple[CacheEntry, bool]]:
    """Yield each entry, and whether it is new. Nothing is added unless all is valid, and nothing is replaced."""
    with tempfile.TemporaryDirectory() as staging:
        try:
            incoming = list(_unpack(file, Path(staging), check))
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
            ValueError,
            KeyError,
            TypeError,
            FileNotFoundError,
        ) as error:
            raise PgdlError(f"{file} is not a complete export of a pgdl-gan cache: {error}.") from error
        except PgdlError as error:
            raise type(error)(str(error).replace(staging, str(file))) from error
        for source in incoming:
            target = cache.get_entry(source.name)
            with target.acquire_lock():
                is_new = not target.has_valid_test_set()
                test_set_last = sorted(source.directory.iterdir(), key=lambda path: path.name in _TEST_SET_FILES)
                for path in test_set_last if is_new else ():
                    with path.open("rb") as content, open_atomic(target.directory / path.name) as copy:
                        shutil.copyfileobj(content, copy)
            yield target, is_new
