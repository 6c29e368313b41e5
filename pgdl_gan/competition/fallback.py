"""Bundle features that need a current TensorFlow: building a missing synthetic test set, and the baselines."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from pgdl_gan.baselines.measures import compute_baseline
from pgdl_gan.config.settings import load_settings
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import check_directory_writable
from pgdl_gan.synthesis.provider import get_test_set_for_model

_get_temporary_cache = functools.cache(tempfile.TemporaryDirectory)
"""One directory for the life of the process, so that each task trains once."""


def build_test_set(
    model: Any, dataset: Any, training: Examples, bundle_options: Mapping[str, Any], max_budget: float
) -> SyntheticTestSet:
    """Build or load a test set with the recipe and budget of the environment, or else of `bundle_options`."""
    recipe, budget = (os.environ.get(f"PGDL_GAN_{key.upper()}") or bundle_options[key] for key in ("recipe", "budget"))
    cache = None
    try:
        check_directory_writable(load_settings().cache)
    except PgdlError:  # a platform's home directory may be read-only
        cache = _get_temporary_cache().name
    return get_test_set_for_model(model, dataset, training, load_settings(cache, recipe, budget), max_budget)


def measure_baseline(name: str, model: Any, training: Examples, get_seconds_left: Callable[[], float]) -> float:
    return compute_baseline(name, model, training, get_seconds_left=get_seconds_left)
