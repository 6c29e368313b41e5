"""`AccuracyCallback` and `AccuracyMonitor` report each epoch and leave the training unchanged."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import compute_accuracy, make_blobs

import pgdl_gan
from pgdl_gan.portable.inference import classifier

X, Y = make_blobs(400)
pytestmark = pytest.mark.usefixtures("cached_task", "no_training")


def fit_model(create_callbacks, learning_rate=0.01, is_built=True, epochs=3):
    """Train from a fixed seed on a shuffled dataset, and return the model, its history and the next random numbers."""
    keras.utils.set_random_seed(0)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(400).batch(50)
    layers = [
        keras.layers.Rescaling(0.5, -2.5),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(4),
    ]
    model = keras.Sequential([keras.Input(X.shape[1:])] * is_built + layers)
    model.compile(keras.optimizers.Adam(learning_rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(dataset, epochs=epochs, callbacks=create_callbacks(dataset), shuffle=False, verbose=0).history
    return model, history, [random.random(), np.random.random(), float(tf.random.uniform(())), keras.random.uniform(())]


@pytest.mark.parametrize("is_built", [True, False])
def test_callback_changes_nothing_and_traces_once(is_built, monkeypatch):
    traces, compile_tensorflow = [], classifier._compile_tensorflow
    monkeypatch.setattr(classifier, "_compile_tensorflow", lambda *args: traces.append(1) or compile_tensorflow(*args))
    expected_model, _, expected_random = fit_model(lambda _: [], is_built=is_built)
    model, history, next_random = fit_model(lambda dataset: [pgdl_gan.AccuracyCallback(dataset)], is_built=is_built)
    np.testing.assert_equal(model.get_weights(), expected_model.get_weights())
    assert next_random == expected_random and len(traces) == 1
    low, accuracy, high = (np.array(history[f"predicted_accuracy{suffix}"]) for suffix in ("_low", "", "_high"))
    assert (low < accuracy).all() and (accuracy < high).all() and accuracy[0] < accuracy[-1]
    assert accuracy[-1] == pytest.approx(compute_accuracy(model, *make_blobs(3000, 1)), abs=0.1)


def test_other_callbacks_monitor_it_and_constant_weights_give_a_constant_value(tmp_path):
    options = {"monitor": "predicted_accuracy", "mode": "max"}
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_best_only=True, **options)
    monitors = [keras.callbacks.EarlyStopping(patience=2, **options), checkpoint]
    _, history, _ = fit_model(lambda _: [pgdl_gan.AccuracyCallback((X, Y)), *monitors], learning_rate=0.0, epochs=9)
    assert history["predicted_accuracy"] == [history["predicted_accuracy"][0]] * 3
    assert [path.name for path in tmp_path.glob("*.keras")] == ["1.keras"]


def test_diverged_model_logs_nan():
    _, history, _ = fit_model(lambda _: [pgdl_gan.AccuracyCallback((X, Y))], learning_rate=float("inf"), epochs=1)
    assert np.isnan(history["predicted_accuracy"]).all()


def test_monitor_leaves_pytorch_state_unchanged():
    import torch

    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(dataset, batch_size=50, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(64, 4))
    monitor, state = pgdl_gan.AccuracyMonitor(loader), torch.get_rng_state()
    assert monitor.predict_accuracy(model) == monitor.predict_accuracy(model)
    assert torch.equal(torch.get_rng_state(), state) and model.training
