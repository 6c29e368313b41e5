"""Runs a baseline measure by its name."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pgdl_gan.baselines import recent, winners
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import check_model


def compute_baseline(
    name: str, model: Any, training: Examples, seed: int = 0, get_seconds_left: Callable[[], float] = lambda: math.inf
) -> float:
    """Return the value of the baseline `name` for `model`, which was trained on `training`.

    The same `seed` gives every model of a task the same draws, which keeps sampling noise out of their differences.
    `get_seconds_left` returns the remaining seconds; only `r2a` can stop early.
    """
    measures: dict[str, Callable[..., float]] = {
        "dbi-mixup": winners.compute_dbi_mixup,
        "mixup-margin": winners.compute_mixup_margin,
        "augment-margin": winners.compute_augment_margin,
        "r2a": partial(winners.compute_r2a, get_seconds_left=get_seconds_left),
        "vpm": winners.compute_vpm,
        "kv-margin": recent.compute_kv_margin,
        "gi": recent.compute_gi,
        "pal": recent.compute_pal,
        "constrained-margin": recent.compute_constrained_margin,
    }
    check_model(model, training)
    value = measures[name](model, training, np.random.default_rng(seed))
    if not math.isfinite(value):
        raise PgdlError(f"Expected a finite value of the measure {name} for this model, got {value}.")
    return value
