"""Trainers on random data, and the entry points of tests that run in subprocesses."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from helpers import QUICK, TINY_FLOW, TINY_GAN, compute_accuracy, create_linear_model, create_linear_weights, make_blobs
from keras import ops, tree

from pgdl_gan.config.plan import fit_recipe_to_data
from pgdl_gan.config.presets import get_presets, resolve_recipe
from pgdl_gan.portable import archive
from pgdl_gan.training.backend import create_backend
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.classifier import FeatureExtractorTrainer
from pgdl_gan.training.factory import create_generator_trainer
from pgdl_gan.training.loop import Run, train
from pgdl_gan.training.trainer import GeneratorContext

GENERATOR_OPTIONS = {"anchor": 1.0, "whole_z": True, "grain": True, "fade": 0.9}
SMALL_DEFAULT_RECIPE = {"base": "biggan", "judge": {"widths": [8, 8]}, "gan": TINY_GAN | {"steps": 3, "d_steps": 1}}


def create_float32_backend(distribute=False):
    backend = create_backend(distribute)
    backend.dtype = "float32"
    return backend


def create_eager_backend():
    """Return a backend that compiles nothing. For a few steps, TensorFlow is several times faster without tracing."""
    backend = create_float32_backend()
    backend.compile = lambda function: (
        lambda *arguments: function(*tree.map_structure(ops.convert_to_tensor, arguments))
    )
    return backend


def create_trainer(recipe_request, shape=(8, 8, 3), classes=3, data=None, backend=None, movable=True):
    codes, labels = data or (
        np.random.default_rng(0).integers(256, size=(200, *shape), dtype="uint8"),
        np.arange(200, dtype="int32") % classes,
    )
    pixels = {
        "shape": codes.shape[1:] if codes.shape[1] > 1 else codes.shape[3:],
        "low": [0],
        "high": [1],
        "standardized": False,
    }
    description = {"examples": 0, "classes": [0], "pixels": pixels}
    recipe = fit_recipe_to_data(
        resolve_recipe(recipe_request, get_presets(on_gpu=False, side=min(max(codes.shape[1:3]), 32))), description
    )
    (name,) = recipe.generators
    batches = Batches(codes, labels, backend or create_float32_backend())
    symmetric = np.ones(labels.max() + 1, bool)
    weights = {}
    if recipe.gan and recipe.gan.heads:
        untrained = FeatureExtractorTrainer(recipe.judge, batches, symmetric).initial_state()
        weights = {key: untrained[key] for key in ("judge", "judge.buffers")}
    return create_generator_trainer(recipe, name, batches, GeneratorContext(symmetric, movable, weights))


def create_eager_trainer(*arguments, **options):
    return create_trainer(*arguments, backend=create_eager_backend(), **options)


def run_to_end(trainer):
    run = Run(trainer.initial_state(), 0)
    list(train(trainer, run, lambda: 1e9))
    return run


@contextmanager
def use_fixed_noise(equal_rows=False):
    """Replace the device random generator, which differs among backends and among replicas."""

    def draw_normal(_backend, _seed, shape):
        values = np.random.default_rng(0).standard_normal(shape[equal_rows:], "float32")
        return ops.convert_to_tensor(np.broadcast_to(values, shape))

    with mock.patch.object(type(create_backend()), "draw_normal", draw_normal):
        yield


@use_fixed_noise()
def run_one_step(backend, stored_result=None):
    """Return the states after one step of each trainer, and samples of the new weights or those in `stored_result`."""
    paper_gan = TINY_GAN | {"d_steps": 1, "r1": 1.0, "lecam": 0.1} | GENERATOR_OPTIONS
    rng, result = np.random.default_rng(0), {}
    trainers = {
        "paper": create_trainer({"base": "paper", "gan": paper_gan}, backend=backend),
        "default": create_trainer(SMALL_DEFAULT_RECIPE, (16, 16, 3), backend=backend),
        "flow": create_trainer({"base": "flow", "flow": TINY_FLOW}, backend=backend),
    }
    for name, trainer in trainers.items():
        state = trainer.step(trainer.initial_state(), rng, 0, 0.5)
        result |= {f"{name}.{key}": value for key, value in state.items()}
    weights = {key: (stored_result or result)[f"paper.{key}"] for key in ("g", "g.buffers")}
    return result | {"samples": trainers["paper"].sample(weights, np.arange(3, dtype="int32"), rng)}


def run_on_jax(directory):
    import pgdl_gan
    from pgdl_gan.tasks.models import build_model, define_layer

    archive.save(Path(directory, "update.npz"), {}, run_one_step(create_float32_backend()))
    x, y = make_blobs(300)
    model = build_model([define_layer("Flatten"), define_layer("Dense", units=4)], x.shape[1:], "test")
    model.set_weights(create_linear_weights(x, y, 0))
    estimate = pgdl_gan.predict_accuracy(model, (x, y), recipe=QUICK)
    assert estimate.training_accuracy == compute_accuracy(create_linear_model(x, y), x, y)
    print(estimate.accuracy)


def run_on_two_devices():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    backend = create_float32_backend(distribute=True)
    parts = backend.strategy.experimental_local_results
    gan = create_trainer(SMALL_DEFAULT_RECIPE, backend=backend)
    first, second = parts(backend.shard_batch(gan._select_batch(np.random.default_rng(0), 0))["seeds"])
    assert first.shape[0] == 4 and not np.allclose(first, second)
    state = run_to_end(gan).state
    assert len(parts(state["g"])) == len(parts(state["d"])) == 2
    for value in state.values():
        np.testing.assert_array_equal(parts(value)[0], parts(value)[-1])
    recipe_request = {"base": "flow", "flow": TINY_FLOW | {"steps": 2}}
    with use_fixed_noise(equal_rows=True):
        distributed, single = (
            run_to_end(create_trainer(recipe_request, backend=item)).state["flow.m"] for item in (backend, None)
        )
    np.testing.assert_allclose(parts(distributed)[0], single, atol=1e-5)
    print(backend.replicas)


def run_as_worker():
    """Run the command line, printing a checksum of the weights whenever the training loop yields."""
    from pgdl_gan.cli.main import main
    from pgdl_gan.synthesis import replicas
    from pgdl_gan.training import checkpoints

    def train_and_print(trainer, run, seconds_left):
        for _ in train(trainer, run, seconds_left):
            if "flow" in run.state:
                print("weights", run.step, float(np.abs(run.serialize(trainer)[1]["flow"]).sum()), flush=True)
            yield
            if "flow" in run.state and run.step > 10 and os.environ.get("PREEMPT"):
                os._exit(9)

    checkpoints.train, replicas.train, checkpoints.CHECKPOINT_SECONDS = train_and_print, train_and_print, 0
    main(sys.argv[1:])
