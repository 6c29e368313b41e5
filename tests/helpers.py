"""Small data, tasks and recipes for the tests."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from click.testing import CliRunner

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"

TINY_FLOW = {"widths": [8], "steps": 60, "batch_size": 16, "checks": 1, "sampler_steps": 3}
TINY = {
    "base": "default",
    "judge": {"widths": [8, 16], "steps": 60, "batch_size": 32},
    "references": {"count": 2, "width": 8, "steps": 100},
    "gan": {
        "g_widths": [16],
        "z_chunk": 8,
        "embedding": 4,
        "heads": 4,
        "batch_size": 16,
        "steps": 200,
        "checks": 1,
        "fade": 0,
        "guidance": 1.0,
        "g_rate": 0.004,
    },
    "flow": None,
    "samples": 600,
    "remix": True,
}
QUICK = TINY | {
    "remix": False,
    "judge": TINY["judge"] | {"steps": 5, "muon_rate": 0},
    "references": TINY["references"] | {"steps": 5},
    "gan": None,
    "flow": TINY_FLOW | {"steps": 2},
}
"""For tests that need any new set quickly. The flow passes the quality check untrained."""
TINY_GAN = {
    "g_widths": [8],
    "d_widths": [8, 8],
    "z_chunk": 4,
    "embedding": 4,
    "batch_size": 8,
    "d_steps": 2,
    "checks": 1,
}
LABELS = np.array([0, 1, 3])
"""Not contiguous: 2 is missing."""


def make_blobs(count, seed=0, shape=(8, 8, 1)):
    """Return noisy copies of one horizontally symmetric pattern per class, with a mean of 5, and their labels."""
    patterns = np.random.default_rng(9).normal(size=(3, *shape))
    patterns = (patterns + patterns[:, :, ::-1]) * 0.25 if len(shape) > 1 else patterns * 2
    rng = np.random.default_rng(seed)
    classes = rng.choice(3, count, p=[0.5, 0.3, 0.2])
    return (5 + 2 * (patterns[classes] + rng.normal(size=(count, *shape)))).astype("float32"), LABELS[classes].astype(
        "int32"
    )


def create_linear_weights(x, y, noise, seed=0):
    """Return the weights of the nearest-mean classifier, with Gaussian `noise` added to the means."""
    means = np.stack([x[y == k].mean(0).ravel() - 5 if (y == k).any() else np.zeros(x[0].size) for k in range(4)])
    means = means + noise * np.random.default_rng(seed).normal(size=means.shape)
    return [
        means.T.astype("float32"),
        (-5 * means.sum(1) - (means**2).sum(1) / 2 - 99 * (np.arange(4) == 2)).astype("float32"),
    ]


def create_linear_model(x, y, noise=0.0):
    kernel, bias = create_linear_weights(x, y, noise)
    return lambda batch: batch.reshape(len(batch), -1) @ kernel + bias


def create_grid_configs(sizes, train, test):
    return {
        str(3 * i): {
            "hparams": {
                f"h{a}": {"possible_values": list(range(sizes[a])), "current_value": v} for a, v in enumerate(point)
            },
            "metrics": {"train_acc": float(train[i]), "test_acc": float(test[i])},
        }
        for i, point in enumerate(itertools.product(*map(range, sizes)))
    }


def write_task(root, name, x, y):
    """Write a task of eight linear classifiers with decreasing accuracy, and return its directory."""
    from pgdl_gan.tasks.models import build_model, define_layer, iter_weighted_layers
    from pgdl_gan.tasks.shards import write_split
    from pgdl_gan.tasks.weights import write_weights

    task, (test_x, test_y) = root / "input_data" / name, make_blobs(2000, 1, x.shape[1:])
    write_split(task / "dataset_1" / "train", zip(np.array_split(x, 2), np.array_split(y, 2), strict=True))
    write_split(task / "dataset_1" / "test", [(test_x[:300], test_y[:300])])
    layers, accuracies = [define_layer("Flatten"), define_layer("Dense", units=4.0)], []
    for i in range(8):
        directory, model = task / f"model_{3 * i}", build_model(layers, x.shape[1:], name)
        write_weights(directory / "weights_init.hdf5", iter_weighted_layers(model.layers))
        model.set_weights(create_linear_weights(x, y, 0.3 + 0.25 * i))
        write_weights(directory / "weights.hdf5", iter_weighted_layers(model.layers))
        (directory / "config.json").write_text(json.dumps({"model_config": layers, "input_shape": x.shape[1:]}))
        accuracies.append([np.mean(np.argmax(model(a), 1) == b) for a, b in ((x, y), (test_x, test_y))])
    (root / "reference_data" / name).mkdir(parents=True)
    (root / "reference_data" / name / "model_configs.json").write_text(
        json.dumps(create_grid_configs((2, 2, 2), *zip(*accuracies, strict=True)))
    )
    return task


def load_fashion_mnist():
    """Return the sample task's images, from 0 to 1, and their labels, in random order."""
    from pgdl_gan.tasks.layout import find_tasks
    from pgdl_gan.tasks.shards import read_split

    examples = read_split(*find_tasks(ROOT / "sample_data"))
    return examples.get_inputs(slice(None)), examples.labels


def load_small_fashion_mnist():
    """Return `load_fashion_mnist` at 14x14 pixels, which trains four times as fast."""
    x, y = load_fashion_mnist()
    return x.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)), y


def compute_accuracy(model, x, y):
    return float(np.mean(np.argmax(model(x), 1) == y))


def run_cli(*arguments):
    from pgdl_gan.cli.main import main

    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_fails(result, *words):
    assert result.exit_code == 1, result.output
    assert len(re.findall("^Error:", result.stderr, re.MULTILINE)) == 1
    for word in words:
        assert str(word) in result.stderr, result.stderr


def start_python(*arguments, interpreter=sys.executable, cwd=None, **environment):
    """Start a Python process. A variable set to None is removed."""
    search_path = os.pathsep.join([str(ROOT / "tests"), str(ROOT)])
    env = {k: str(v) for k, v in (os.environ | {"PYTHONPATH": search_path} | environment).items() if v is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([interpreter, *map(str, arguments)], env=env, cwd=cwd, **pipes)


def wait_for_exit(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, stdout + stderr
    return stdout, stderr


def run_python(*arguments, status=0, **options):
    return wait_for_exit(start_python(*arguments, **options), status)


def read_json(path):
    return json.loads(Path(path).read_text())
