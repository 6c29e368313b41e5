"""`complexity`, `predict_accuracy`, and the checks and pooling behind them."""

import gc
import json
import time
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    LABELS,
    QUICK,
    TINY,
    TINY_FLOW,
    TINY_GAN,
    create_linear_model,
    create_linear_weights,
    make_blobs,
    read_json,
    run_python,
)

from pgdl_gan import PgdlError, complexity, predict_accuracy
from pgdl_gan.baselines.measures import compute_baseline
from pgdl_gan.cache.entries import Cache
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.data.views import TRAINING, View, ViewReader
from pgdl_gan.portable.inference.predictions import PredictionCollector
from pgdl_gan.portable.inference.time_budget import TimeBudget
from pgdl_gan.portable.measure import compute_gap_within_budget, estimate_accuracy, get_view_counts, run_estimator
from pgdl_gan.synthesis.provider import DEFAULT_BUDGET_SECONDS
from pgdl_gan.synthesis.quality import Quality
from pgdl_gan.synthesis.snapshots import Snapshot, select_best_snapshots, should_stop
from pgdl_gan.tasks.layout import find_tasks
from pgdl_gan.tasks.models import load_model
from pgdl_gan.tasks.shards import create_shard_dataset
from pgdl_gan.training.flow import FlowTrainer
from pgdl_gan.training.gan import GanTrainer

X, Y = make_blobs(400)


def test_estimates_approximate_the_test_accuracies_in_their_order(cached_task, no_training):
    """Any warp destroys these white-noise patterns, so test_hard_cases.py checks the intervals, on real images."""
    test_x, test_y = make_blobs(5000, 1)
    models = [create_linear_model(X, Y, noise) for noise in (0, 1, 3)]
    estimates = [predict_accuracy(model, (X, Y)) for model in models]
    test_accuracies = [np.mean(model(test_x).argmax(1) == test_y) for model in models]
    assert [estimate.accuracy for estimate in estimates] == pytest.approx(test_accuracies, abs=0.15)
    assert estimates[0].accuracy > estimates[1].accuracy > estimates[2].accuracy
    worst = estimates[2]
    assert worst.training_accuracy == np.mean(models[2](X).argmax(1) == Y)
    assert worst.verdict in str(worst) and worst.reasons and worst.by_source.keys() == worst.sources.keys()
    assert sum(np.mean(label == Y) * worst.per_class[label] for label in LABELS) == pytest.approx(
        worst.accuracy, abs=1e-3
    )
    as_probabilities = predict_accuracy(lambda x: tf.nn.softmax(models[2](x)), (X, np.eye(4)[Y]))
    assert as_probabilities.accuracy == pytest.approx(worst.accuracy, abs=1e-3)


def test_augmentation_layers_are_off_and_a_callable_that_keeps_them_on_is_reported(cached_task, no_training):
    inner = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Flatten(), keras.layers.Dense(4)])
    inner.set_weights(create_linear_weights(X, Y, 0))
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.RandomRotation(0.3), inner])
    assert predict_accuracy(model, (X, Y)) == predict_accuracy(inner, (X, Y))
    assert complexity(model, (X, Y)) == complexity(inner, (X, Y))
    assert compute_baseline("r2a", model, read_once((X, Y))) == pytest.approx(
        compute_baseline("r2a", inner, read_once((X, Y)))
    )
    assert compute_baseline("vpm", model, read_once((X, Y))) == compute_baseline("vpm", model, read_once((X, Y)))
    with pytest.raises(PgdlError, match="differently twice"):
        predict_accuracy(lambda x: model(x, training=True), (X, Y))


def test_relabel_false_gives_the_plain_accuracy_on_the_samples(trained):
    test_set, training, model = (
        Cache(trained / "cache").list_entries()[0].load(),
        read_once((X, Y)),
        create_linear_model(X, Y, 1),
    )
    codes, labels = test_set.sources["gan"]
    hits = model(test_set.pixels.decode(codes)).argmax(1) == LABELS[labels]
    expected = sum(fraction * hits[labels == index].mean() for index, fraction in enumerate(training.class_fractions))
    plain = SyntheticTestSet(test_set.meta | {"relabel": False}, test_set.sources)
    assert estimate_accuracy(model, training, plain).accuracy == pytest.approx(expected)


@pytest.mark.parametrize(
    ("example_count", "error_period", "expected_count"),
    [(9000, 10**6, 9000), (12_000, 10**6, 2048), (12_000, 5, 10_000)],
)
def test_the_training_accuracy_gets_the_examples_that_it_needs(example_count, error_period, expected_count, trained):
    x, model = make_blobs(example_count)[0], create_linear_model(X, Y)
    labels = model(x).argmax(1)
    labels[error_period::error_period] = np.where(labels[error_period::error_period] == 0, 1, 0)
    collector = PredictionCollector(model, read_once((x, labels)), Cache(trained / "cache").list_entries()[0].load())
    estimate = run_estimator(collector)
    assert len(collector.margins[View(TRAINING)]) == expected_count
    assert estimate.training_accuracy == pytest.approx(1 - 1 / error_period, abs=0.005)


def test_plain_vectors_and_a_binary_model_with_one_output(no_training):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    x = rng.normal(size=(600, 3)) * [1, 100, 0.01] + np.outer(2 * y - 1, [1, 0, 0])
    estimate = predict_accuracy(lambda batch: batch[:, :1], (x, y), recipe=TINY)
    assert estimate.accuracy == pytest.approx(0.841, abs=0.07)
    assert complexity(lambda batch: batch[:, :1], (x, y)) == pytest.approx(estimate.gap, abs=0.01)


def test_complexity_equals_the_command_and_releases_the_model(cached_task, trained, no_training):
    (task,) = find_tasks(cached_task)
    dataset, expected = create_shard_dataset(task.list_shards()[::-1]), read_json(trained / "out/blobs.predict")
    for directory in task.list_model_directories()[:2]:
        keras.backend.clear_session()
        model = load_model(directory)
        model(inputs := X[:2])
        weights, value = model.get_weights(), complexity(model, dataset)
        assert type(value) is float and value == expected[directory.name]
        np.testing.assert_array_equal(model.layers[0]._last_seen_input, inputs)
        np.testing.assert_array_equal(model.get_weights()[0], weights[0])
    kernel = weakref.ref(model.weights[0].value)
    del model
    keras.backend.clear_session()
    gc.collect()
    assert kernel() is None


CALLER = """
import os, random, keras, numpy as np, tensorflow as tf, helpers, pgdl_gan
keras.utils.set_random_seed(1)
keras.mixed_precision.set_global_policy("mixed_float16")
def get_state():
    return (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], dict(os.environ),
            keras.mixed_precision.global_policy().name, tf.compat.v1.get_seed(1))
x, y = helpers.make_blobs(400)
before = get_state()
print(pgdl_gan.complexity(helpers.create_linear_model(x, y), (x, y)))
assert get_state() == before and keras.layers.Dense(1).name == "dense"
"""


@pytest.mark.parametrize("onednn", [None, "1"], ids=["in a child", "in the caller's process"])
def test_training_leaves_the_callers_state_alone_and_another_process_reuses_it(
    onednn, tmp_path, monkeypatch, no_training
):
    (tmp_path / "r.json").write_text(json.dumps(QUICK))
    monkeypatch.setenv("PGDL_GAN_RECIPE", str(tmp_path / "r.json"))
    stdout, _ = run_python("-c", CALLER, TF_ENABLE_ONEDNN_OPTS=onednn)
    assert complexity(create_linear_model(X, Y), (X, Y)) == float(stdout)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: np.full((len(x), 4), np.nan), "NaN"),
        (lambda x: np.zeros((len(x), 2)), "labels go up to 3"),
        (lambda x: x @ np.zeros(5), "failed on a float32 batch"),
        ("model.keras", "callable"),
    ],
)
def test_a_bad_model_is_refused_before_any_training(model, message, no_training):
    with pytest.raises(PgdlError, match=message):
        complexity(model, (X, Y))


@pytest.mark.parametrize("fault", ["copies", "collapsed"])
def test_a_copying_or_collapsed_generator_is_never_cached(fault, monkeypatch, cache):
    def sample(self, weights, labels, rng):
        real = (X[np.arange(len(labels)) % 400] - X.min()) / np.ptp(X) * 2 - 1
        return (real[:, :, ::-1] if fault == "copies" else 0 * real) + 0.01 * rng.normal(size=real.shape)

    monkeypatch.setattr(FlowTrainer, "sample", sample)
    with pytest.raises(PgdlError, match=fault):
        predict_accuracy(create_linear_model(X, Y), (X, Y), recipe=QUICK)
    assert not list(cache.glob("*/evidence.npz"))


@pytest.mark.parametrize("fault", [None, "collapsed", "poor"])
def test_the_fallback_generator_gets_real_time_only_if_the_gan_fails(fault, monkeypatch, cache):
    def sample(self, weights, labels, rng):
        x, y = make_blobs(8 * len(labels) + 50, rng.integers(1000))
        fresh = np.stack([x[y == LABELS[label]][i] for i, label in enumerate(labels)])
        fresh = (fresh - X.min()) / np.ptp(X) * 2 - 1
        return {"collapsed": 0 * fresh, "poor": fresh / 2 + 0.6}.get(fault, fresh)

    now = [0.0]

    def step(self, get_state, *_):
        now[0] += 1  # so the GAN could fill any budget
        return get_state

    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + now[0])
    monkeypatch.setattr(GanTrainer, "sample", sample)
    monkeypatch.setattr(GanTrainer, "step", step)
    recipe = TINY | {"remix": False, "gan": TINY_GAN | {"epochs": 0}, "flow": TINY_FLOW}
    predict_accuracy(create_linear_model(X, Y), (X, Y), recipe=recipe, budget="20m")
    sources = Cache(cache).list_entries()[0].load().sources
    assert sources.keys() == {None: {"gan"}, "collapsed": {"flow"}, "poor": {"gan", "flow"}}[fault]
    meta = Cache(cache).list_entries()[0].read_metadata()
    assert not fault or meta["reports"]["flow"]["steps"] == 60 and meta["reports"]["gan"]["steps"] < 900


def test_the_best_snapshots_are_kept_and_a_late_collapse_stops_training():
    def create_snapshots(*distances, copying=0.0):
        return [Snapshot(str(i), i, Quality(copying, 1, 1, 1, d), {}) for i, d in enumerate(distances)]

    assert [snapshot.step for snapshot in select_best_snapshots(create_snapshots(0.5, 0.11, 0.1, 0.9))] == [2, 1]
    assert not should_stop(create_snapshots(0.5, 0.1, 0.9, 0.9, 0.9))
    assert should_stop(create_snapshots(0.5, 0.1, 0.9, 0.9, 0.9, 0.9))
    assert should_stop(create_snapshots(0.1, copying=0.5)) and not select_best_snapshots(
        create_snapshots(0.1, copying=0.5)
    )


@pytest.mark.parametrize(
    ("models", "num_models", "budget"),
    [(32, None, DEFAULT_BUDGET_SECONDS), (32, None, 1e9), (96, None, 1e9), (4, 4, 1e9)],
)
def test_the_competition_time_limit_is_never_overrun(models, num_models, budget, trained, monkeypatch):
    """A 19M-parameter VGG needs about 2 GFLOP an image: 100,000 images take 2,000 s on two cores."""
    now, synthetic = [0.0], Cache(trained / "cache").list_entries()[0].load()
    training, model = read_once((X, Y)), create_linear_model(X, Y)
    seconds_per_image = 2000 / sum(get_view_counts(ViewReader(training, synthetic), True).values())
    monkeypatch.setattr("pgdl_gan.portable.inference.predictions.time.monotonic", lambda: now[0])
    monkeypatch.setattr("pgdl_gan.portable.inference.predictions.MAX_ROUND_EXAMPLES", 32)

    def slow_model(x):
        now[0] += seconds_per_image * len(x)
        return model(x)

    def get_set(_training, max_budget):
        now[0] += 0 if gaps else min(budget, max_budget)
        return synthetic

    clock, gaps = TimeBudget(lambda: now[0]), []
    for _ in range(models):
        now[0] += 10  # the kit loads the model
        gaps.append(compute_gap_within_budget(slow_model, training, num_models, clock, get_set))
    assert 0.7 * 300 * models < now[0] < 300 * models
    assert np.abs(gaps).max() < 0.25
