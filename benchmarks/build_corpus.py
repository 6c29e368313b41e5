"""Trains the corpus's classifiers and GANs, and keeps each model's predictions in benchmarks/corpus.

    python benchmarks/build_corpus.py DATA WORK --shared ../shared [--pools NAME...] [--budget 20m]

DATA holds the files that corpus_pools.py names. WORK keeps the weights, and a cache for each training set. Whatever
exists there or in the output directory is reused.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan.runtime import start_backend

start_backend()

import keras
from corpus_pools import POOLS, TRAINING_SETS, get_or_train_model, load_splits
from corpus_records import RECORDS_DIRECTORY, PoolRecord
from packed import PackedTask, Split
from pools import read_pool

from pgdl_gan.cache.entries import Cache
from pgdl_gan.config.settings import load_settings
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.files import read_json
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.portable.inference.predictions import PredictionCollector
from pgdl_gan.portable.measure import collect_predictions, get_view_counts
from pgdl_gan.synthesis.provider import get_or_build_entry

PACKED_DATASETS = {"fashion_vgg": "fashion_mnist", "cifar_vgg": "cifar10", "cifar_few": "cifar10"}
HELD_OUT_TASKS = ("cifar_vgg",)
PUBLIC = "public"
PUBLIC_TRAINING_SET = "cifar10"
MAX_TEST_COUNT = 8000


def get_training_set_name(pool: str) -> str:
    return POOLS[pool].training_set if pool in POOLS else PUBLIC_TRAINING_SET if pool == PUBLIC else pool


def read_splits(name: str, options: argparse.Namespace) -> tuple[Split, Split]:
    if name in TRAINING_SETS:
        train, (images, labels) = load_splits(options.data, name)
        return train, (images[:MAX_TEST_COUNT], labels[:MAX_TEST_COUNT])
    task = PackedTask(options.shared / "tasks" / f"{name}.npz")
    return task.read_split("train"), task.read_split("test", MAX_TEST_COUNT)


def load_models(
    pool: str, train: Split, options: argparse.Namespace
) -> tuple[Iterable[Any], list[str], dict[str, Any]]:
    """Return the models of `pool`, their families, and as much of the ground truth as is known without a test set."""
    if pool in POOLS:
        points = POOLS[pool].points
        models = (
            get_or_train_model(point, train, options.work / "models" / pool / f"{index}.npz", options.data)
            for index, point in enumerate(points)
        )
        return models, [point.family for point in points], {"grid": POOLS[pool].grid}
    if pool == PUBLIC:
        accuracies = read_json(options.shared / PUBLIC / "test_accuracy.json")
        inner_models = (keras.models.load_model(options.shared / PUBLIC / f"{name}.keras") for name in accuracies)
        models = (
            keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Rescaling(255), inner]) for inner in inner_models
        )
        families = ["resnet" if "resnet" in name else "vgg" for name in accuracies]
        return models, families, {"test_accuracy": np.array(list(accuracies.values()))}
    packed = read_pool(options.shared / "tasks" / f"{pool}.npz", None)
    return packed.models(), ["vgg"] * len(packed.truth["gaps"]), packed.truth


def record_pool(pool: str, options: argparse.Namespace) -> PoolRecord:
    name = get_training_set_name(pool)
    train, test = read_splits(name, options)
    training, test_examples = read_once(train, name), read_once(test, name)
    settings = load_settings(options.work / "cache" / name, options.recipe, options.budget)
    finished = [entry for entry in Cache(settings.cache).list_entries(training.fingerprint[:16]) if entry.file.exists()]
    test_set = (finished[0] if finished else get_or_build_entry(training, settings)).load()
    models, families, truth = load_models(pool, train, options)
    predictions, test_accuracies = [], []
    for model in models:
        collector = PredictionCollector(model, training, test_set)
        collect_predictions(collector, for_ranking=True)
        # A record stacks the models' margins, so each model gets the maximum training count.
        predictions.append(collector.collect(get_view_counts(collector.reader, is_paired=True, for_ranking=True)))
        if pool in POOLS:
            test_accuracies.append(Classifier(model, training.shape).compute_accuracy(test_examples))
        print(f"{pool}: {len(predictions)} of {len(families)} models", flush=True)
    meta = {
        "dataset": TRAINING_SETS[name].dataset if name in TRAINING_SETS else PACKED_DATASETS[name],
        "is_held_out": POOLS[pool].is_held_out if pool in POOLS else pool in HELD_OUT_TASKS,
        "families": families,
        "gan_steps": test_set.meta["reports"]["gan"]["steps"],
    }
    truth = {"test_accuracy": np.array(test_accuracies)} | truth
    return PoolRecord(pool, meta | test_set.get_estimator_metadata(), predictions, truth)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--shared", type=Path, required=True, help="holds tasks/ and public/")
    names = [*POOLS, *PACKED_DATASETS, PUBLIC]
    parser.add_argument("--pools", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--out", type=Path, default=RECORDS_DIRECTORY)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--budget", default="20m")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    for pool in options.pools:
        if not (options.out / f"{pool}.npz").exists():
            record_pool(pool, options).save(options.out)


if __name__ == "__main__":
    main()
