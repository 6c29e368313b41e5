"""The `train` command, and the distributed training that `run` also uses."""

from __future__ import annotations

import os
from collections.abc import Iterable

from pgdl_gan.config.settings import Settings
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.synthesis.provider import get_or_build_entry, load_and_log_test_set
from pgdl_gan.synthesis.replicas import join_training_runs
from pgdl_gan.training.backend import create_backend
from pgdl_gan.training.backend_base import Backend


def select_backend(distribute: bool) -> Backend:
    return create_backend(distribute or bool(os.environ.get("TF_CONFIG")))


def build_test_sets(training_sets: Iterable[Examples], settings: Settings, backend: Backend) -> None:
    """Build and cache a synthetic test set for each training set. Every worker passes the same `training_sets`."""
    for training in training_sets:
        if not backend.is_chief:
            join_training_runs(training, backend)
            continue
        entry = get_or_build_entry(training, settings, backend=backend)
        backend.share({})  # ends the other workers' training loop
        load_and_log_test_set(entry)
        print(f"The synthetic test set for {training.name} is in {entry.directory}.")
