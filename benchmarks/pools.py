"""A pool is a training set and classifiers whose test accuracies are known. This module reads each kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from packed import PackedTask

from pgdl_gan.data.datasets import read_training_examples
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.files import read_json
from pgdl_gan.tasks.ground_truth import GroundTruth, read_ground_truth
from pgdl_gan.tasks.layout import Task
from pgdl_gan.tasks.models import load_model


class Pool(NamedTuple):
    training: Examples
    models: Callable[[], Iterator[Any]]
    truth: dict[str, np.ndarray]
    """`test_accuracy` and, for a task, `gaps` and `grid`."""


def _get_truth_arrays(truth: GroundTruth) -> dict[str, np.ndarray]:
    return {"test_accuracy": truth.test_accuracy, "gaps": truth.gaps, "grid": truth.compute_grid_indices()}


def read_pool(path: Path, training_file: Path | None) -> Pool:
    """Read a packed task, a task's directory, or .keras files with test_accuracy.json and perhaps training.npz."""
    if path.is_file():
        packed = PackedTask(path)
        training = read_once(packed.read_split("train"), path.stem)
        return Pool(training, lambda: packed.iter_models(training.shape), _get_truth_arrays(packed.reference))
    task = Task(path.absolute())
    if task.ground_truth_path:
        from pgdl_gan.tasks.shards import read_split

        truth = read_ground_truth(task.ground_truth_path)
        return Pool(
            read_split(task), lambda: (load_model(path / name) for name in truth.models), _get_truth_arrays(truth)
        )
    accuracies, pool_training_file = read_json(path / "test_accuracy.json"), path / "training.npz"
    return Pool(
        read_training_examples(
            pool_training_file if pool_training_file.exists() else training_file or pool_training_file
        ),
        lambda: (keras.models.load_model(path / f"{name}.keras", compile=False) for name in accuracies),
        {"test_accuracy": np.array(list(accuracies.values()))},
    )
