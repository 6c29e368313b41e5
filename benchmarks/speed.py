"""Measures the speed figures in the docs. Set TF_NUM_INTRAOP_THREADS=1 and OMP_NUM_THREADS=1 for one core.

python benchmarks/speed.py forward DATA MODEL...  Keras files against a plain graph and ONNX Runtime (needs tf2onnx)
python benchmarks/speed.py paths                  a warm `predict_accuracy` for each framework and dataset size
python benchmarks/speed.py command OTHER ARGS...  `pgdl-gan ARGS` in this checkout and in the checkout OTHER
python benchmarks/speed.py budget                 the duration of a first call on large images, against its budget
python benchmarks/speed.py scale                  reading, training and evaluating large random datasets
python benchmarks/speed.py zoo                    training a zoo classifier against Keras's `fit`
python benchmarks/speed.py scoring                the score of 96 and of 1,000 models
"""

from __future__ import annotations

import argparse
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan.runtime import start_backend

start_backend()

import keras
import tensorflow as tf

import pgdl_gan
from pgdl_gan.config.settings import load_settings
from pgdl_gan.portable.data.readers import read_examples
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.synthesis.provider import get_or_build_entry
from pgdl_gan.tasks.models import build_model, define_layer, load_model

FORWARD_IMAGE_COUNT = 1024
MINIMAL_RECIPE = {
    "judge": {"widths": [8, 16], "steps": 10},
    "gan": None,
    "flow": {"widths": [8], "steps": 2, "checks": 1, "sampler_steps": 2},
    "samples": 10_000,
}


def measure_seconds(function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    function()
    return clock() - start


def format_peak_memory() -> str:
    return f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB"


def create_onnx_session(function: Any, shape: tuple[int, ...]) -> Any:
    """Return a single-threaded ONNX Runtime session for the `tf.function` of a batch of examples of `shape`."""
    import onnxruntime
    import tf2onnx

    proto, _ = tf2onnx.convert.from_function(function, [tf.TensorSpec((None, *shape), name="x")])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def compare_forward_passes(model: Any, x: np.ndarray) -> str:
    graph = tf.function(lambda x: model(x, training=False), autograph=False)
    session, classifier = create_onnx_session(graph, x.shape[1:]), Classifier(model, x.shape[1:])
    batches = np.split(x, len(x) // 64)
    passes = {
        "ours": lambda: classifier.compute_scores(x, 1),
        "plain graph": lambda: np.concatenate([graph(batch) for batch in batches]),
        "ONNX Runtime": lambda: np.concatenate([session.run(None, {"x": batch})[0] for batch in batches]),
    }
    predictions = {name: run_pass().argmax(1) for name, run_pass in passes.items()}
    rates = {name: len(x) / measure_seconds(run_pass, time.process_time) for name, run_pass in passes.items()}
    difference_count = np.sum(predictions["ours"] != predictions["plain graph"])
    return ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()) + f"; {difference_count} predictions differ"


def benchmark_forward(data_path: str, *model_paths: str) -> None:
    """Print images per CPU second. A model is a Keras file or a task's model directory."""
    x = next(iter(np.load(data_path).values()))[:FORWARD_IMAGE_COUNT].astype("float32")
    for path in map(Path, model_paths):
        model = load_model(path) if path.is_dir() else keras.models.load_model(path, compile=False)
        print(f"{path.name}: {compare_forward_passes(model, x)}")


def benchmark_paths() -> None:
    """Use tiny models, so that the CPU seconds are the overhead of reading, checking and estimating."""
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression

    rng, shape = np.random.default_rng(0), (16, 16, 3)
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(3)])
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16 * 16 * 3, 3))
    kernel = np.tile(np.eye(3, dtype="float32"), (16 * 16, 1))  # the brightest channel is the class
    model.set_weights([kernel, np.zeros(3)])
    module[1].load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.zeros(3)})
    session = create_onnx_session(tf.function(lambda x: model(x), autograph=False), shape)
    for count in (1_000, 100_000):
        labels = np.arange(count) % 3
        x = rng.integers(200, size=(count, *shape), dtype="uint8") + 10 * np.eye(3, dtype="uint8")[labels, None, None]
        rows = x.mean(1).reshape(count, -1)
        with tempfile.TemporaryDirectory() as root:
            for index, (image, label) in enumerate(zip(x, labels, strict=True)):
                Path(root, "images", str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(Path(root, "images", str(label), f"{index}.png"), compress_level=0)
            cases = {
                "Keras, arrays": (model, (x, labels)),
                "Keras, image directory": (model, Path(root, "images")),
                "ONNX, arrays": (session, (x, labels)),
                "PyTorch, TensorDataset": (module, torch.utils.data.TensorDataset(*map(torch.tensor, (x, labels)))),
                "scikit-learn, 48 features": (LogisticRegression().fit(rows / 255, labels), (rows / 255, labels)),
            }
            options = {"cache": Path(root, "cache"), "recipe": MINIMAL_RECIPE}
            pgdl_gan.predict_accuracy(model, (x, labels), **options)  # type: ignore[arg-type]
            for name, arguments in cases.items():
                predict = partial(pgdl_gan.predict_accuracy, *arguments, **options)  # type: ignore[arg-type]
                print(f"{count:,} examples, {name}: {measure_seconds(predict, time.process_time):.1f} CPU s")


def benchmark_command(other_checkout: str, *arguments: str) -> None:
    """Each run gets a new --out directory. The cache must hold a test set that both checkouts can use."""
    for checkout in (Path(other_checkout).resolve(), Path(__file__).resolve().parents[1]):
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, "-P", "-m", "pgdl_gan", *arguments, "--out", output_directory]
            run_command = partial(subprocess.run, command, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
            cpu_seconds = measure_seconds(run_command, lambda: os.times().children_user + os.times().children_system)
        print(f"{checkout}: {cpu_seconds:.1f} CPU s")


def benchmark_budget() -> None:
    rng = np.random.default_rng(0)
    for count, side, budget_seconds in ((300, 224, 30), (1000, 96, 60)):
        labels, low_resolution = np.arange(count) % 3, rng.random((count, 8, 8, 3), "float32")
        low_resolution[np.arange(count), ..., labels] += 0.3
        x = low_resolution.repeat(side // 8, 1).repeat(side // 8, 2)
        with tempfile.TemporaryDirectory() as cache:
            elapsed_seconds = measure_seconds(
                partial(get_or_build_entry, read_examples((x, labels)), load_settings(cache, budget=budget_seconds))
            )
        print(f"{count:,} images of {side} pixels: {elapsed_seconds:.0f} s of a budget of {budget_seconds} s")


def benchmark_scale() -> None:
    def create_example(i: Any, shape: tuple[int, ...], class_count: int) -> tuple[Any, Any]:
        return tf.random.stateless_uniform(shape, [i, 0]) + tf.cast(
            i % class_count, tf.float32
        ) / class_count, i % class_count

    for count, side, class_count in ((50_000, 32, 10), (500_000, 32, 10), (100_000, 64, 200)):
        shape = side, side, 3
        dataset = tf.data.Dataset.range(count).map(partial(create_example, shape=shape, class_count=class_count))
        layers = [
            define_layer("Conv2D", filters=8, kernel_size=4, strides=4),
            define_layer("Flatten"),
            define_layer("Dense", units=class_count),
        ]
        with tempfile.TemporaryDirectory() as cache:

            def predict() -> None:
                keras.backend.clear_session()
                pgdl_gan.predict_accuracy(build_model(layers, shape, "a model"), dataset, budget="30s", cache=cache)  # noqa: B023

            durations = [measure_seconds(function) for function in (partial(read_examples, dataset), predict, predict)]
            print(
                f"{count:,} of {shape}: " + "read {:.1f} s, first call {:.1f} s, next {:.1f} s;".format(*durations),
                format_peak_memory(),
            )
            for model_count in range(1, 101) if count == 50_000 else ():
                predict()
                if model_count in (10, 100):
                    pages = int(Path("/proc/self/statm").read_text().split()[1])
                    print(f"  memory after {model_count} more models: {pages * resource.getpagesize() / 2**30:.2f} GB")


def benchmark_zoo() -> None:
    from pgdl_gan.tasks.zoo.families import build_layer_list
    from pgdl_gan.tasks.zoo.fitting import fit_classifier
    from pgdl_gan.tasks.zoo.grid import Point, SharedOptions

    for count, width in ((2500, 8), (5000, 32)):
        x, y = np.random.default_rng(0).random((count, 28, 28, 1), "float32"), np.arange(count) % 10
        point = Point(width=width)
        ours, plain = (build_model(build_layer_list(point, 10), x.shape[1:], "a model") for _ in range(2))
        plain.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        durations = (
            measure_seconds(
                partial(
                    list, fit_classifier(ours, point, SharedOptions(max_epochs=3), read_examples((x, y)), "zoo", [])
                )
            ),
            measure_seconds(partial(plain.fit, x, y, point.batch_size, epochs=3, verbose=0))
            + measure_seconds(partial(plain.predict, x, 64, verbose=0)),
        )
        print(f"3 epochs of {count:,} images at width {width}: " + "zoo {:.1f} s, Keras {:.1f} s".format(*durations))


def benchmark_scoring() -> None:
    rng = np.random.default_rng(0)
    for sizes in ((2, 2, 2, 3, 2, 2, 1), (10, 5, 5, 2, 2)):
        configs = {
            str(i): {
                "hparams": {
                    str(a): {"possible_values": list(range(sizes[a])), "current_value": v} for a, v in enumerate(point)
                },
                "metrics": {"train_acc": 1.0, "test_acc": rng.random()},
            }
            for i, point in enumerate(itertools.product(*map(range, sizes)))
        }
        score = partial(pgdl_gan.conditional_mutual_information, {name: rng.random() for name in configs}, configs)
        print(f"{len(configs)} models: {min(measure_seconds(score) for _ in range(5)):.4f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=("forward", "paths", "command", "budget", "scale", "zoo", "scoring"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    globals()[f"benchmark_{options.benchmark}"](*options.arguments)
