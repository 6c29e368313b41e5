"""Measures the GAN: step time, start-up time, quality against the budget, and the CMI of its samples alone.

    KERAS_BACKEND=jax PYTHONPATH=. python benchmarks/gpu.py --public ../shared/public --training cifar10_train.npz \\
        --tasks ../shared/tasks/{fashion_vgg,cifar_vgg,cifar_few}.npz

The default budgets add up to 5.5 minutes and suit a GPU. On a CPU, pass larger ones and `--paper-steps 0`. Models are
scored against the samples' own labels, with no correction by the estimator. Each run starts from an empty cache.
"""

from __future__ import annotations

import argparse
import math
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan.runtime import start_backend

start_backend()

from packed import Split
from pools import Pool, read_pool

from pgdl_gan.cli.tables import print_table
from pgdl_gan.config.presets import get_presets
from pgdl_gan.config.settings import load_settings
from pgdl_gan.data.datasets import read_training_examples
from pgdl_gan.evaluation.cmi import compute_cmi, compute_kendall_tau
from pgdl_gan.models.network import move_to_device
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.files import read_json
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.synthesis.provider import get_or_build_entry
from pgdl_gan.training.backend import create_backend
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.factory import create_generator_trainer
from pgdl_gan.training.trainer import GeneratorContext

RUN_HEADER = ["Budget", "First GAN step", "GAN steps", "Feature extractor"]
ERROR_HEADER = ["Wrong class", "Ambiguous", "Unrecognizable"]
BEST_MODEL_COUNT = 4
"""The error rate of this many of the most accurate models is split by cause."""


def build_test_set(pool: Pool, recipe: str, budget: str) -> SyntheticTestSet | None:
    """Return None if the GAN is rejected, so that later runs proceed.

    On a GPU, a run that spends its whole budget compiling is repeated once, with the cached compilations.
    """
    for _ in range(2 if create_backend().on_gpu else 1):
        with tempfile.TemporaryDirectory() as cache_directory:
            test_set = get_or_build_entry(pool.training, load_settings(cache_directory, recipe, budget)).load()
        if test_set.meta["reports"].get("gan", {}).get("first_step_seconds", math.inf) < test_set.meta["budget"]:
            break
    if "gan" not in test_set.sources:
        print(f"With a budget of {budget} the GAN was rejected: {test_set.meta['left_out']['gan']}.")
        return None
    return test_set


def format_run(budget: str, test_set: SyntheticTestSet) -> list[str]:
    gan_report, accuracy = test_set.meta["reports"]["gan"], test_set.meta["reports"]["judge"]["accuracy"]
    return [budget, f"{gan_report['first_step_seconds']:.0f} s", f"{gan_report['steps']:,}", f"{accuracy:.3f}"]


def read_samples(test_set: SyntheticTestSet, count: int) -> Split:
    samples = test_set.sources["gan"].select(slice(count))
    return test_set.pixels.decode(samples.codes), np.array(test_set.meta["classes"])[samples.labels]


def predict_classes(pool: Pool, splits: list[Split]) -> list[np.ndarray]:
    """Return, for each of `splits`, the predictions of the pool's models, of shape (model_count, example_count)."""

    def predict_splits(model: Any) -> list[np.ndarray]:
        classifier = Classifier(model, pool.training.shape)
        return [classifier.predict_classes(x, int(pool.training.classes[-1])) for x, _ in splits]

    with ThreadPoolExecutor(os.cpu_count()) as executor:  # on a GPU, compilation takes longer than inference
        by_model = list(executor.map(predict_splits, pool.models()))
    return [np.array(predictions) for predictions in zip(*by_model, strict=True)]


def split_error_rate(predictions: np.ndarray, labels: np.ndarray) -> list[float]:
    """Return the parts of the models' mean error rate that `ERROR_HEADER` names.

    An example is of the wrong class if all models agree on another one, ambiguous if any model is correct, and
    otherwise unrecognizable.
    """
    error_rates, is_unanimous = (predictions != labels).mean(0), (predictions == predictions[0]).all(0)
    masks = is_unanimous, ~is_unanimous & (error_rates < 1), ~is_unanimous & (error_rates == 1)
    return [float(np.mean(error_rates * mask)) for mask in masks]


def print_public_scores(pool: Pool, model_names: list[str], row_cells: list[list[str]], splits: list[Split]) -> None:
    best_indices, rows = np.argsort(pool.truth["test_accuracy"])[-BEST_MODEL_COUNT:], []
    for cells, (_, labels), predictions in zip(row_cells, splits, predict_classes(pool, splits), strict=True):
        scores = [*(predictions == labels).mean(1), *split_error_rate(predictions[best_indices], labels)]
        rows.append([*cells, *(f"{score:.3f}" for score in scores)])
    test_cells = [f"{accuracy:.3f}" for accuracy in pool.truth["test_accuracy"]]
    test_row = ["Test accuracy", "", "", "", *test_cells, "", "", ""]
    print_table([*RUN_HEADER, *model_names, *ERROR_HEADER], [*rows, test_row])


def measure_public_pool(options: argparse.Namespace) -> None:
    pool = read_pool(options.public, options.training)
    row_cells, splits = [], []
    for budget in options.budgets:
        if (test_set := build_test_set(pool, options.recipe, budget)) is not None:
            row_cells.append(format_run(budget, test_set))
            splits.append(read_samples(test_set, options.samples))
    if options.test:
        test = read_training_examples(options.test)
        row_cells.append(["Test images", "", "", ""])
        splits.append((test.get_inputs(slice(options.samples)), test.labels[: options.samples]))
    print_public_scores(pool, list(read_json(options.public / "test_accuracy.json")), row_cells, splits)


def measure_tasks(options: argparse.Namespace) -> None:
    rows = []
    for path in options.tasks:
        pool = read_pool(path, None)
        test_set = build_test_set(pool, options.recipe, options.task_budget)
        if test_set is None:
            continue
        x, labels = read_samples(test_set, options.samples)
        errors = (predict_classes(pool, [(x, labels)])[0] == labels).mean(1) - pool.truth["test_accuracy"]
        true_gaps = pool.truth["gaps"]
        score, tau = (
            compute_cmi(true_gaps - errors, true_gaps, pool.truth["grid"]),
            compute_kendall_tau(true_gaps - errors, true_gaps),
        )
        scores = [f"{100 * score:.1f}", f"{tau:.2f}", f"{errors.mean():+.3f}"]
        rows.append([path.stem, *format_run(options.task_budget, test_set), *scores])
    print_table(["Task", *RUN_HEADER, "CMI", "Tau", "Bias"], rows)


def measure_paper_step(step_count: int) -> None:
    rng, backend = np.random.default_rng(0), create_backend()
    codes, labels = rng.integers(256, size=(1000, 32, 32, 3), dtype="uint8"), np.arange(1000, dtype="int32") % 10
    context = GeneratorContext(np.ones(10, bool), False, {})
    trainer = create_generator_trainer(
        get_presets(backend.on_gpu)["paper"], "gan", Batches(codes, labels, backend), context
    )
    state = move_to_device(trainer.initial_state())
    for count in (1, step_count):  # the first pass compiles
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        state = trainer.run_steps(state, [(rng, step, 0.0) for step in range(count)])
        float(state["metric.g_loss"])  # waits for the device
    wall_ms = 1000 * (time.perf_counter() - start_time) / step_count
    host_ms = 1000 * (time.thread_time() - start_cpu_time) / step_count
    print(f"A step of `paper` on the {backend.device}: {wall_ms:.1f} ms, with {host_ms:.1f} ms on the host thread.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--public", type=Path, help="a directory of .keras files with test_accuracy.json")
    parser.add_argument("--training", type=Path, help="the training set of --public")
    parser.add_argument("--test", type=Path, help="real test images, which are scored like the samples")
    parser.add_argument("--budgets", nargs="+", default=["150s"], help="for --public, one run each")
    parser.add_argument("--tasks", type=Path, nargs="*", default=[], help="packed tasks or task directories")
    parser.add_argument("--task-budget", default="60s")
    parser.add_argument("--paper-steps", type=int, default=128, help="the number of timed steps; 0 skips them")
    parser.add_argument("--samples", type=int, default=20_000, help="the most samples that a classifier is scored on")
    parser.add_argument("--recipe", default="default")
    options = parser.parse_args()
    if options.public:
        measure_public_pool(options)
    if options.tasks:
        measure_tasks(options)
    if options.paper_steps:
        measure_paper_step(options.paper_steps)


if __name__ == "__main__":
    main()
