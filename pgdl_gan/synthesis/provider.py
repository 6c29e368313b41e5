"""Provides the synthetic test set for a training set: the best matching cache entry, or else a new one."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pgdl_gan.cache import format1
from pgdl_gan.cache.entries import Cache, CacheEntry, format_entry_name
from pgdl_gan.cache.lookup import find_entries
from pgdl_gan.cache.stochastic_datasets import resolve_fingerprint
from pgdl_gan.cache.workspace import WORK_DIRECTORY, Workspace
from pgdl_gan.config.format1 import get_effective_format1_recipe, resolve_format1_request
from pgdl_gan.config.plan import Plan, get_effective_recipe, normalize_request
from pgdl_gan.config.presets import get_presets, resolve_recipe
from pgdl_gan.config.settings import DEFAULT_BUDGET_SECONDS, Settings
from pgdl_gan.data.images import get_image_layout
from pgdl_gan.data.training_set import (
    check_trainable,
    describe_training_set,
    describe_untrained_set,
    encode_training_set,
)
from pgdl_gan.portable.console import format_duration, log_message
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.pixels import fit_ranges
from pgdl_gan.portable.data.readers import is_tf_dataset, read_once
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import check_model
from pgdl_gan.portable.metadata import SetMetadata
from pgdl_gan.synthesis import worker
from pgdl_gan.synthesis.quality import MAX_COPY_RATE
from pgdl_gan.synthesis.snapshots import MIN_COVERAGE
from pgdl_gan.synthesis.summary import WEAK_FIDELITY, format_summary_lines
from pgdl_gan.training.backend import create_backend
from pgdl_gan.training.backend_base import Backend


def _find_unfinished_entry(cache: Cache, requested: Plan, training: Examples) -> tuple[CacheEntry, Plan] | None:
    """Return a build that the same request started, possibly under an earlier release with other presets."""
    fingerprint = requested.training_set["fingerprint"]
    request_key = normalize_request(requested.request), requested.budget, requested.device
    for entry in cache.list_entries(fingerprint[:16]):
        plan = None if entry.file.exists() else entry.load_plan()
        if plan and (normalize_request(plan.request), plan.budget, plan.device) == request_key:
            return entry, plan
    try:
        recipe, digest = resolve_format1_request(requested.request, requested.device)
    except PgdlError:  # format 1 would have refused it
        return None
    entry = cache.get_entry(format_entry_name(fingerprint, digest, requested.budget))
    if entry.file.exists() or entry.load_plan() or not (entry.directory / WORK_DIRECTORY).is_dir():
        return None
    training_set = describe_training_set(training, fingerprint, fit_ranges(training))
    plan = replace(
        requested,
        training_set=training_set,
        recipe=get_effective_format1_recipe(recipe, requested.device, training_set),
    )
    with entry.acquire_lock():
        if not entry.load_plan():
            format1.migrate_checkpoints(
                Workspace(entry.directory, plan.budget, plan.shares), training.labels, training.is_repeat
            )
            entry.save_plan(plan)
    return entry, plan


def is_undertrained(meta: SetMetadata) -> bool:
    """Return whether the GAN of the set that `meta` describes ran out of time, and was rejected or stayed weak."""
    config, report = meta["recipe"].get("gan"), meta["reports"].get("gan", {})
    if not config:
        return False
    epoch_steps = config.get("epochs", 0) * meta["examples"] // config["batch_size"]
    is_finished = report.get("steps", 0) >= min(config["steps"], epoch_steps or math.inf)
    is_memorizing = any(check["copying"] > MAX_COPY_RATE for check in report.get("checks", [])[-1:])
    if is_finished or is_memorizing:  # more time would not help
        return False
    quality = report.get("quality", {})
    used_fallback = "flow" in meta["reports"] and (meta["recipe"].get("flow") or {}).get("reserve", False)
    is_weak = quality.get("coverage", 1) < MIN_COVERAGE or quality.get("fidelity", 1) < WEAK_FIDELITY
    return "gan" in meta["left_out"] or used_fallback or is_weak


def get_or_build_entry(
    training: Examples,
    settings: Settings,
    reread: Callable[[], Examples] | None = None,
    max_budget: float = math.inf,
    backend: Backend | None = None,
) -> CacheEntry:
    """Return the best cached entry for `training` and `settings`, building one if there is none.

    Args:
        training: The training set.
        settings: The cache, recipe and budget. With no budget, an undertrained set from a smaller one is skipped.
        reread: Called before any training. It returns a second pass over the dataset, which reveals random
            augmentation, and may raise to cancel the training.
        max_budget: An upper limit on the budget, in seconds.
        backend: The training backend. The default uses one device.
    """
    start, backend, cache = time.monotonic(), backend or create_backend(), Cache(settings.cache)
    budget = min(settings.budget or DEFAULT_BUDGET_SECONDS, max_budget)
    skipped_names = set()

    def find_entry() -> CacheEntry | None:
        fingerprint = training.cache_alias or training.fingerprint
        for entry in find_entries(cache, fingerprint, settings.recipe, settings.budget and budget, backend.device):
            meta = entry.load().meta
            # A set that had this call's whole budget is final, however weak: another build would repeat it.
            if meta["budget"] >= budget or not is_undertrained(meta):
                return entry
            skipped_names.add(entry.name)
        return None

    cached_entry = find_entry()
    if not cached_entry and reread and not training.cache_alias:
        second_pass = reread()
        if second_pass.fingerprint != training.fingerprint:
            training.cache_alias = resolve_fingerprint(cache, training, second_pass)
            if not (cached_entry := find_entry()):
                log_message("The dataset changes on each pass, so one pass is used. Pass it unaugmented if you can.")
    if cached_entry:
        return cached_entry
    check_trainable(training)
    training_set = describe_training_set(training, training.cache_alias or training.fingerprint)
    recipe = get_effective_recipe(settings.recipe, backend.device, training_set)
    plan = Plan(training_set, settings.recipe, recipe, budget, backend.device, bool(training.cache_alias))
    plan.require_enough_time()
    new_entry = cache.get_entry(format_entry_name(training_set["fingerprint"], plan.digest, budget))
    entry, plan = _find_unfinished_entry(cache, plan, training) or (new_entry, plan)
    elapsed_seconds = time.monotonic() - start
    with entry.acquire_lock():
        if not (cached_entry := find_entry()):
            entry.save_plan(plan)
            for name in sorted(skipped_names):
                log_message(f"Skipping {name}: its budget was too short for the GAN. Pass that budget to use it.")
            log_message(
                f"Building a synthetic test set for {training.name} ({len(training):,} examples, "
                f"{len(training.classes)} classes): recipe {plan.recipe.name} on the {plan.device.upper()}, "
                f"up to {format_duration(budget)}."
            )
            start = time.monotonic()
            data = encode_training_set(training, plan.training_set)
            worker.build(data, plan, entry, elapsed_seconds + time.monotonic() - start, backend)
    return cached_entry or entry


@functools.lru_cache(maxsize=1)
def _log_summary_once(entry: CacheEntry) -> None:
    log_message("\n".join(format_summary_lines(entry.name, entry.load())))


def load_and_log_test_set(entry: CacheEntry) -> SyntheticTestSet:
    """Return the test set of `entry`, and log its summary unless the previous call did."""
    _log_summary_once(entry)
    return entry.load()


def get_test_set_for_estimates(
    training: Examples, settings: Settings, reread: Callable[[], Examples], max_budget: float = math.inf
) -> SyntheticTestSet:
    """Return the set that estimates for `training` need. For a table it is empty, since that estimator uses no GAN."""
    recipe = resolve_recipe(settings.recipe, get_presets(False, 1))
    if not recipe.relabel or get_image_layout(training.shape).is_image:
        return load_and_log_test_set(get_or_build_entry(training, settings, reread, max_budget))
    check_trainable(training)
    training_set = describe_training_set(training, training.fingerprint)
    return SyntheticTestSet(describe_untrained_set(training_set, recipe.to_json(), "cpu"), {})


def get_test_set_for_model(
    model: Any, dataset: Any, training: Examples, settings: Settings, max_budget: float
) -> SyntheticTestSet:
    """Return a test set under the competition's rules. Before any training, check that `model` accepts the data."""

    def check_and_reread() -> Examples:
        check_model(model, training)
        return read_once(dataset) if is_tf_dataset(dataset) else training

    return get_test_set_for_estimates(training, settings.remove_backbone(), check_and_reread, max_budget)
