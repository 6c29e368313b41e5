"""Writes a task's dataset, then trains each classifier that is not there yet."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from pgdl_gan.data.datasets import DatasetOptions, read_dataset, read_split
from pgdl_gan.data.images import ResizeOptions
from pgdl_gan.portable import console
from pgdl_gan.portable.data.disk_array import iter_chunks
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.pixels import fit_ranges, standardize
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json, remove_partial_files, write_json
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.tasks.layout import GROUND_TRUTH_FILE
from pgdl_gan.tasks.models import build_model, iter_weighted_layers
from pgdl_gan.tasks.shards import write_split
from pgdl_gan.tasks.weights import write_weights
from pgdl_gan.tasks.zoo.families import build_layer_list
from pgdl_gan.tasks.zoo.fitting import fit_classifier
from pgdl_gan.tasks.zoo.grid import Grid, Point, SharedOptions

TEST_FRACTION = 0.2
"""The fraction held out from a source that has no test split."""


def _read_splits(source: str, shared_options: SharedOptions) -> tuple[Examples, Examples]:
    size = (shared_options.image_size, shared_options.image_size) if shared_options.image_size else None
    dataset_options = DatasetOptions(ResizeOptions(size, resize="crop", antialias=True))
    dataset = read_dataset(source, dataset_options)
    train, held_out = dataset.examples, read_split(source, "test", dataset_options, dataset.class_names)
    test = held_out.examples if held_out else None
    test_count = shared_options.test_size or (len(test) if test else math.ceil(TEST_FRACTION * len(train)))
    available = len(train) - (0 if test else test_count)
    train_count = shared_options.train_size or available
    if not 0 < train_count <= available or test_count > len(test or train):
        raise PgdlError(
            f"{source} has too few examples for {max(train_count, 1):,} to train on and {test_count:,} to test on."
        )
    pixels = fit_ranges(train)
    if not pixels.is_image:
        raise PgdlError(f"The zoo trains on images, and {source} has inputs of shape {train.shape}.")
    low, span = np.float32(min(pixels.low)), np.float32(max(pixels.high) - min(pixels.low))

    def select_examples(examples: Examples, indices: np.ndarray) -> Examples:
        def read_batch(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x = pixels.to_hwc(examples.get_inputs(part))
            x = {"unit": lambda: (x - low) / span, "standardized": lambda: standardize(x), "raw": lambda: x}[
                shared_options.pixels
            ]()
            return x, examples.labels[part]

        return Examples(
            (read_batch(indices[part]) for part in iter_chunks(len(indices), 4 * math.prod(train.shape))), source
        )

    return select_examples(train, np.arange(train_count)), select_examples(
        test or train, np.arange(len(test or train))[-test_count:]
    )


def _get_staging_directory(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}.unfinished")


def _train_run(
    task: Path, run: dict[int, Point], shared_options: SharedOptions, train: Examples, test: Examples
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Train the models of `run`, which differ only in their epoch. Stage each, and yield its number and metrics."""
    first, point = next(iter(run.items()))
    keras.backend.clear_session()
    keras.utils.set_random_seed(point.seed + first)
    layers = build_layer_list(point, int(max(train.classes[-1], test.classes[-1])) + 1)
    model = build_model(layers, train.shape, task / f"model_{first}")
    pending = [
        number
        for number in sorted(run, key=lambda number: run[number].epoch)
        if not (task / f"model_{number}").exists()
    ]
    for staging in (_get_staging_directory(task / f"model_{number}") for number in pending):
        remove_partial_files(staging)
        write_weights(staging / "weights_init.hdf5", iter_weighted_layers(model.layers))
    checkpoint_epochs = [run[number].epoch for number in pending if run[number].epoch]
    try:
        for number, (accuracy, epochs) in zip(
            pending,
            fit_classifier(model, point, shared_options, train, f"model_{first}", checkpoint_epochs),
            strict=True,
        ):
            staging = _get_staging_directory(task / f"model_{number}")
            write_weights(staging / "weights.hdf5", iter_weighted_layers(model.layers))
            write_json(staging / "config.json", {"model_config": layers, "input_shape": list(train.shape)})
            yield (
                number,
                {
                    "train_acc": accuracy,
                    "test_acc": Classifier(model, test.shape).compute_accuracy(test),
                    "epochs": epochs,
                },
            )
    except PgdlError as error:
        raise PgdlError(f"model_{first} diverged: {error} Lower its learning_rate.") from error


def build_task(source: str, grid: Grid, output_directory: Path, name: str) -> None:
    """Write input_data/<name> and reference_data/<name>. Repeating the call keeps the finished models."""
    task, reference = output_directory / "input_data" / name, output_directory / "reference_data" / name
    train, test = _read_splits(source, grid.shared_options)
    names = {name for point in grid.points for name in point.augmentation_names}
    if (color_names := names & {"randaugment", "color_jitter"}) and train.shape[-1] != 3:
        raise PgdlError(f"The augmentation {min(color_names)} needs 3 channels, and {source} has {train.shape[-1]}.")
    journal_file = reference / "zoo.json"
    recipe = json.loads(
        json.dumps([train.fingerprint, test.fingerprint, vars(grid.shared_options), list(grid.axes.items())])
    )
    journal = read_json(journal_file) if journal_file.exists() else {"made_from": recipe, "metrics": {}}
    if journal.get("made_from") != recipe or not journal_file.exists() and (task.exists() or reference.exists()):
        raise PgdlError(f"{task} already holds another dataset or grid. Choose another --name or --out.")
    write_json(journal_file, journal)
    for split, examples in {"train": train, **({"test": test} if grid.shared_options.test_shards else {})}.items():
        if not (task / "dataset_1" / split).exists():
            write_split(
                task / "dataset_1" / split,
                ((examples.get_inputs(r), examples.labels[r]) for r in examples.iter_slices()),
            )
    runs: dict[Point, dict[int, Point]] = {}
    for number, point in enumerate(grid.points):
        runs.setdefault(replace(point, epoch=0), {})[number] = point
    for run in runs.values():
        if all((task / f"model_{number}").exists() for number in run):
            continue
        for number, metrics in _train_run(task, run, grid.shared_options, train, test):
            journal["metrics"][str(number)] = metrics
            write_json(journal_file, journal)
            _get_staging_directory(task / f"model_{number}").rename(task / f"model_{number}")
            is_underfitted = not run[number].epoch and metrics["train_acc"] < grid.shared_options.fit_accuracy
            console.log_message(
                f"model_{number} ({number + 1} of {len(grid.points)}): training accuracy {metrics['train_acc']:.3f}, "
                f"test accuracy {metrics['test_acc']:.3f}, {metrics['epochs']} epochs"
                + "; it did not fit, so raise max_epochs or its width"
                * is_underfitted
            )
    configs = {
        str(number): {
            "hparams": {
                key: {"possible_values": values, "current_value": getattr(point, key)}
                for key, values in grid.axes.items()
            },
            "metrics": journal["metrics"][str(number)],
        }
        for number, point in enumerate(grid.points)
    }
    write_json(reference / GROUND_TRUTH_FILE, configs)
