"""Small models in DEMOGEN's format, written with Keras 2's copy of the TensorFlow 1 layers that made the real ones."""

import itertools
import json

import numpy as np
import pytest
import tensorflow as tf
from helpers import QUICK, compute_accuracy, make_blobs, read_json, run_cli
from tf_keras.src.legacy_tf_layers.convolutional import conv2d
from tf_keras.src.legacy_tf_layers.core import dense
from tf_keras.src.legacy_tf_layers.normalization import batch_normalization

from pgdl_gan.portable.data.pixels import standardize
from pgdl_gan.tasks.demogen_nets import CHECKPOINT_NAME, load_checkpoint

v1 = tf.compat.v1
X, Y = make_blobs(100, shape=(32, 32, 3))


def build_nin(x, name):
    for _ in range(3):
        for size, stride in ((3, 2), (1, 1), (1, 1)):
            x = conv2d(x, 4, size, stride, "same")
            x = tf.nn.relu(batch_normalization(x) if "_bn_" in name else x)
    return tf.reshape(conv2d(x, 10, 4), (-1, 10))


def build_resnet(x, name):
    def convolve(h, filters, size, stride=1):
        return conv2d(
            tf.pad(h, [[0, 0], [size // 2] * 2, [size // 2] * 2, [0, 0]]), filters, size, stride, use_bias=False
        )

    def activate(h):
        if "batchnorm" in name:
            return tf.nn.relu(batch_normalization(h, epsilon=1e-5))
        with v1.variable_scope(None, "group_norm"):  # fewer than 32 channels, so each is a group
            gamma, beta = (tf.reshape(v1.get_variable(key, (1, h.shape[-1], 1, 1)), (-1,)) for key in ("gamma", "beta"))
        mean, variance = tf.nn.moments(h, (1, 2), keepdims=True)
        return tf.nn.relu((h - mean) / tf.sqrt(variance + 1e-6) * gamma + beta)

    x = convolve(x, 2, 3)
    for block in range(15):
        filters, stride, h = 2 << block // 5, 2 if block in (5, 10) else 1, activate(x)
        shortcut = x if block % 5 else convolve(h, filters, 1, stride)
        x = shortcut + convolve(activate(convolve(h, filters, 3, stride)), filters, 3)
    return dense(tf.reduce_mean(activate(x), (1, 2)), 10)


def write_model(directory, seed=0):
    """Write a checkpoint with random weights, and return its logits for the first three images."""
    family, rng = directory.name.split("_")[0], np.random.default_rng(seed)
    directory.mkdir(parents=True)
    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope(family):
            logits = {"nin": build_nin, "resnet": build_resnet}[family](tf.constant(X[:3]), directory.name)
        initial_values = {
            v.initializer.inputs[1]: rng.normal(0, 0.3, v.shape) if "kernel" in v.name else rng.uniform(0.2, 1, v.shape)
            for v in v1.global_variables()
        }
        session.run(v1.global_variables_initializer(), initial_values)
        v1.train.Saver().save(session, str(directory / CHECKPOINT_NAME), write_meta_graph=False)
        return session.run(logits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "nin_wide_1.0x_bn_dropout_0.0__decay_0.0_1",
        "resnet_wide_1.0x_batchnorm_aug_decay_0.0_1",
        "resnet_wide_1.0x_groupnorm__decay_0.02_lr_0.001_2",
    ],
)
def test_loaded_checkpoint_matches_the_original_graph(name, tmp_path):
    expected = write_model(tmp_path / name)
    np.testing.assert_allclose(load_checkpoint(tmp_path / name)(X[:3]), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_commands_evaluate_demogen_with_the_cached_test_set_of_its_dataset(tmp_path, cache, monkeypatch):
    task_directory = tmp_path / "demogen/home/results/NIN_CIFAR10"
    for index, (norm, augment, copy) in enumerate(itertools.product(("bn", ""), ("aug", ""), (1, 2))):
        directory = task_directory / f"nin_wide_1.0x_{norm}_dropout_0.0_{augment}_decay_0.0_{copy}"
        write_model(directory, index)
        for name, accuracy in (("train", 1.0), ("eval", 0.8 + index / 100)):
            (directory / f"{name}.json").write_text(json.dumps({"Accuracy": accuracy, "CrossEntropy": 0.1}))
    labels = np.sqrt(np.arange(100)).astype(int)  # uneven, so that models that predict one class differ in accuracy
    np.savez(tmp_path / "d.npz", x_train=X, y_train=labels, x_test=X[::-1] + 1, y_test=labels)
    (tmp_path / "r.json").write_text(json.dumps(QUICK))
    assert run_cli("train", tmp_path / "d.npz", "--recipe", tmp_path / "r.json").exit_code == 0
    monkeypatch.setattr("pgdl_gan.synthesis.worker.build", lambda *_: pytest.fail("the cached test set was not used"))
    monkeypatch.setattr("pgdl_gan.portable.measure.RANKING_COUNT", 128)
    options = (
        tmp_path / "demogen",
        "--out",
        tmp_path / "out",
        "--dataset",
        tmp_path / "d.npz",
        "--recipe",
        tmp_path / "r.json",
    )
    for command in (["report", "--frechet"], ["calibrate"], ["compare", "--measure", "synthetic"]):
        result = run_cli(*command, *options)
        assert result.exit_code == 0, result.output
    model_result = read_json(tmp_path / "out/results/NIN_CIFAR10.synthetic.json")["models"][directory.name]
    assert model_result["training_accuracy"] == compute_accuracy(load_checkpoint(directory), standardize(X), labels)
    assert read_json(tmp_path / "out/NIN_CIFAR10.synthetic.calibration.json")["models"] == 8
    assert "task_NIN_CIFAR10_score" in read_json(tmp_path / "out/scores.json")
    assert "normalization and augment" in (tmp_path / "out/report.html").read_text()
    figures = {path.stem.partition(".")[2] for path in (tmp_path / "out/figures").glob("*.pdf")}
    assert figures == {"truth", "ranking", "frechet-all", "frechet-well-trained", "synthetic.calibration"}
