"""Finds the finished entries that satisfy a request."""

from __future__ import annotations

from collections.abc import Iterator

from pgdl_gan.cache.entries import Cache, CacheEntry
from pgdl_gan.cache.workspace import quarantine_file
from pgdl_gan.config.plan import get_effective_recipe, normalize_request
from pgdl_gan.config.presets import Request, from_json
from pgdl_gan.portable.errors import CorruptFileError, PgdlError
from pgdl_gan.portable.metadata import SetMetadata
from pgdl_gan.portable.schema import IMPORTED


def _satisfies_request(meta: SetMetadata, request: Request, min_budget: float | None, device: str) -> bool:
    """Match the request itself or the recipe's values. The recipe's name is ignored."""
    if meta["recipe"]["name"] == IMPORTED:
        return not request
    if min_budget and meta["budget"] < min_budget:
        return False
    if normalize_request(meta["request"]) == normalize_request(request) and meta["device"] in (device, "gpu"):
        return True
    requested_recipe = get_effective_recipe(request, device, meta)
    try:
        return from_json(meta["recipe"]) == requested_recipe  # fields that a stored recipe lacks have their defaults
    except PgdlError:
        return False


def _get_priority(meta: SetMetadata) -> tuple[float, ...]:
    """Prefer the latest import, and then the set whose generators trained on the most examples, on any hardware."""
    trained_example_count = sum(
        meta["reports"].get(name, {}).get("steps", 0) * meta["recipe"][name]["batch_size"]
        for name in ("gan", "flow")
        if meta["recipe"].get(name)
    )
    return meta.get("imported_at", 0), trained_example_count, meta["budget"]


def _read_metadata(entry: CacheEntry) -> SetMetadata | None:
    try:
        return entry.read_metadata()
    except FileNotFoundError:
        return None
    except CorruptFileError as error:
        quarantine_file(entry.file, error)
        return _read_metadata(entry)  # it may also have a set in format 1


def find_entries(
    cache: Cache, fingerprint: str, request: Request, min_budget: float | None, device: str
) -> Iterator[CacheEntry]:
    """Yield the valid entries for this training set and request, best first. Corrupt files are quarantined."""
    priorities = {
        entry: _get_priority(meta)
        for entry in cache.list_entries(fingerprint[:16])
        if (meta := _read_metadata(entry))
        and meta["fingerprint"] == fingerprint
        and _satisfies_request(meta, request, min_budget, device)
    }
    return (
        entry for entry in sorted(priorities, key=priorities.__getitem__, reverse=True) if entry.has_valid_test_set()
    )
