"""Compares the epoch that `AccuracyCallback` selects with the one that a 10% validation split selects.

python benchmarks/epoch_selection.py DATA.npz... [--budget 3m]

Each file has 8-bit images in x_train and x_test, and labels in y_train and y_test. A small network is trained on a
subset with noisy labels, where it overfits. The table has test accuracies on clean labels, averaged over the seeds.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan.runtime import start_backend

start_backend()

import keras

import pgdl_gan
from pgdl_gan.portable.inference.classifier import Classifier

TRAINING_COUNT, TEST_COUNT = 4000, 5000
LABEL_NOISE_FRACTION = 0.2
EPOCH_COUNT = 10
SEEDS = (0, 1)

Split = tuple[np.ndarray, np.ndarray]


def load_splits(path: Path) -> tuple[Split, Split]:
    """Return a random training subset in which some labels are random, and a clean test subset."""
    arrays, rng, splits = np.load(path), np.random.default_rng(0), []
    for name, count in (("train", TRAINING_COUNT), ("test", TEST_COUNT)):
        x, y = arrays[f"x_{name}"], arrays[f"y_{name}"].ravel()
        indices = rng.permutation(len(y))[:count]
        splits.append((np.float32(x[indices]).reshape(len(indices), *x.shape[1:3], -1), y[indices]))
    (x, y), test_split = splits
    return (x, np.where(rng.random(len(y)) < LABEL_NOISE_FRACTION, rng.permutation(y), y)), test_split


def train_model(training: Split, test: Split, seed: int, callbacks: list[Any], **options: Any) -> dict[str, Any]:
    """Return the history of one training run, with `test_accuracy` for each epoch."""
    keras.utils.set_random_seed(seed)
    layers, shape = keras.layers, training[0].shape[1:]
    model = keras.Sequential([keras.Input(shape), layers.Rescaling(1 / 64, -2)])
    for filter_count in (16, 32):
        model.add(layers.Conv2D(filter_count, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in (layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(int(training[1].max()) + 1)):
        model.add(layer)
    model.compile(keras.optimizers.Adam(2e-3), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    classifier = Classifier(model, shape)

    def log_test_accuracy(epoch: int, logs: dict[str, float]) -> None:
        logs["test_accuracy"] = float(np.mean(classifier.compute_scores(test[0], 1).argmax(1) == test[1]))

    callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_epoch_end=log_test_accuracy)]
    return model.fit(*training, epochs=EPOCH_COUNT, callbacks=callbacks, verbose=0, **options).history


def compare_selections(path: Path, budget: str) -> np.ndarray:
    training, test = load_splits(path)
    callback, rows = pgdl_gan.AccuracyCallback(training, budget=budget), []
    for seed in SEEDS:
        full_run = train_model(training, test, seed, [callback])
        split_run = train_model(training, test, seed, [], validation_split=0.1)
        accuracies = full_run["test_accuracy"]
        callback_accuracy = accuracies[np.argmax(full_run["predicted_accuracy"])]
        split_accuracy = split_run["test_accuracy"][np.argmax(split_run["val_accuracy"])]
        rows.append([callback_accuracy, split_accuracy, max(accuracies), accuracies[-1]])
        print(f"{path.stem}, seed {seed}: {np.round(rows[-1], 3).tolist()}")
        for name in ("predicted_accuracy", "test_accuracy"):
            print(f"{path.stem}, seed {seed}, {name}: {np.round(full_run[name], 3).tolist()}", flush=True)
    return np.mean(rows, 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--budget", default="3m")
    arguments = parser.parse_args()
    results = {path.stem: compare_selections(path, arguments.budget) for path in arguments.paths}
    print("| Training set | Callback | Validation split | Best epoch | Last epoch |\n|---|---|---|---|---|")
    for dataset_name, row in results.items():
        print(f"| {dataset_name} | {' | '.join(f'{accuracy:.3f}' for accuracy in row)} |")
