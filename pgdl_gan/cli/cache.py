"""The `cache` subcommands. Only `import` and `sample` may import a deep learning framework."""

from __future__ import annotations

import json
import mimetypes
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pgdl_gan import outputs
from pgdl_gan.cache import transfer
from pgdl_gan.cache.entries import Cache, CacheEntry
from pgdl_gan.cache.sample_files import get_sample_format, write_sample_arrays, write_sample_image
from pgdl_gan.cli.tables import format_file_size, print_table
from pgdl_gan.competition.packing import write_zip
from pgdl_gan.portable.console import format_duration
from pgdl_gan.portable.errors import CorruptFileError, PgdlError, UnsupportedFormatError
from pgdl_gan.runtime import start_backend

if TYPE_CHECKING:
    from pgdl_gan.data.datasets import DatasetOptions

DEFAULT_SAMPLE_COUNT = 1000
_STATUS_BY_ERROR = {
    FileNotFoundError: "(unfinished)",
    CorruptFileError: "(corrupt)",
    UnsupportedFormatError: "(newer format)",
}


def _describe_entry(entry: CacheEntry) -> list[str]:
    try:
        meta = entry.read_metadata()
    except (FileNotFoundError, CorruptFileError, UnsupportedFormatError) as error:
        return [_STATUS_BY_ERROR[type(error)], "", "", ""]
    data = f"{meta['examples']:,} of {'x'.join(map(str, meta['pixels']['shape']))}, {len(meta['classes'])} classes"
    return [meta["recipe"]["name"], format_duration(meta["budget"]), meta["device"], data]


def print_entries(cache: Cache) -> None:
    rows = [[entry.name, *_describe_entry(entry), f"{entry.size_bytes / 1e6:.1f} MB"] for entry in cache.list_entries()]
    if rows:
        print_table(["Entry", "Recipe", "Budget", "Device", "Training set", "Size"], rows)
    print(f"{len(rows)} in {cache.directory}")


def print_entry(entry: CacheEntry) -> None:
    from pgdl_gan.synthesis.summary import format_summary_lines

    test_set = entry.require_finished().load()
    print(*format_summary_lines(entry.name, test_set), f"Directory: {entry.directory}", "Recipe:", sep="\n")
    print(json.dumps(test_set.meta["recipe"], indent=2))


def remove_entries(entries: Sequence[CacheEntry]) -> None:
    for entry in entries:
        entry.check_removable()
    for entry in entries:
        entry.remove()
        print(f"Removed {entry.name}.")


def export_entries(entries: Sequence[CacheEntry], output_path: Path) -> None:
    with outputs.CACHE_EXPORT.open_file(output_path) as file:
        write_zip(file, transfer.collect_export_files(entries), compress=False)
    print(f"Wrote {output_path} ({format_file_size(output_path)}): {', '.join(entry.name for entry in entries)}.")


def import_export_file(cache: Cache, path: Path) -> None:
    from pgdl_gan.synthesis.summary import format_summary_lines

    if path.suffix.lower() == ".npz":
        raise PgdlError(f"Pass --data with the training set that the samples in {path} were generated for.")
    for entry, is_new in transfer.import_entries(cache, path, format_summary_lines):
        print(f"Imported {entry.name}." if is_new else f"{entry.name} already exists, and was not changed.")


def import_sample_file(
    cache: Cache, path: Path, data: str, task_names: Sequence[str], dataset_options: DatasetOptions
) -> None:
    start_backend()
    from pgdl_gan.cli.data import find_training_sets
    from pgdl_gan.data.datasets import read_training_examples
    from pgdl_gan.synthesis.imported import import_samples

    if len(readers := find_training_sets(data, task_names, dataset_options)) > 1:
        raise PgdlError(f"{data} has several tasks. Choose one with --task: {', '.join(readers)}.")
    (read_training_set,) = readers.values()
    entry = import_samples(cache, read_training_examples(path), read_training_set())
    print(f"Imported {entry.name}. It is used for this training set whenever no recipe is specified.")


def write_samples(entry: CacheEntry, output_path: Path, count: int | None, seed: int) -> None:
    """Write a .png with a row for each class, or else an .npz of `images` and `labels`."""
    is_image = output_path.suffix.lower() == ".png"
    if not is_image and re.match("image/|application/pdf", mimetypes.guess_type(output_path)[0] or ""):
        raise PgdlError(f"--out must be an .npz or a .png file, not {output_path}.")
    with get_sample_format(entry.require_finished()).open_file(output_path) as file:
        start_backend()
        from pgdl_gan.synthesis.sampling import draw_sample_grid, draw_samples

        if is_image:
            write_sample_image(file, draw_sample_grid(entry, count, seed))
        else:
            write_sample_arrays(file, *draw_samples(entry, count or DEFAULT_SAMPLE_COUNT, seed))
    print(f"Wrote {output_path} ({format_file_size(output_path)}).")
