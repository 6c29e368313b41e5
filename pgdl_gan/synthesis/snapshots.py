"""Snapshots of a generator during training: which ones are sampled, and when training stops early."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pgdl_gan.synthesis.quality import MAX_COPY_RATE, Quality

if TYPE_CHECKING:
    from pgdl_gan.models.network import State

MAX_DISTANCE_RATIO = 2.0
"""Only snapshots whose Fréchet distance is within this factor of the best are sampled, latest first. The distance
ignores labels, so it detects a degraded snapshot but does not rank good ones."""
EARLY_STOPPING_CHECKS = 4
"""Training stops after this many consecutive snapshots outside `MAX_DISTANCE_RATIO`."""
MIN_COVERAGE = 0.4
"""A GAN with a lower coverage is supplemented by the fallback generator."""


class Snapshot(NamedTuple):
    name: str
    step: int
    quality: Quality
    weights: State


def select_best_snapshots(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return the fault-free snapshots within `MAX_DISTANCE_RATIO` of the best distance, best first."""
    usable = sorted(select_latest_snapshots(snapshots), key=lambda snapshot: snapshot.quality.distance)
    return [item for item in usable if item.quality.distance <= MAX_DISTANCE_RATIO * usable[0].quality.distance]


def select_latest_snapshots(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return the fault-free snapshots, latest first."""
    return sorted((item for item in snapshots if not item.quality.fault), key=lambda snapshot: -snapshot.step)


def should_stop(snapshots: list[Snapshot]) -> bool:
    """Return whether the generator memorizes or has degraded. Further training rarely reverses either."""
    if snapshots and snapshots[-1].quality.copying > MAX_COPY_RATE:
        return True
    best_names = {snapshot.name for snapshot in select_best_snapshots(snapshots)}
    return bool(best_names) and not any(snapshot.name in best_names for snapshot in snapshots[-EARLY_STOPPING_CHECKS:])


def has_low_coverage(snapshots: list[Snapshot]) -> bool:
    return all(snapshot.quality.coverage < MIN_COVERAGE for snapshot in select_best_snapshots(snapshots))
