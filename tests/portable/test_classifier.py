"""Batched inference: the graph rewrite, Winograd convolutions and mixed precision give the model's own results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pgdl_gan.portable.inference import mixed_precision, winograd
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.portable.inference.graph_optimizer import is_optimizable, optimize_function

SHAPE = (9, 7, 3)


def create_images(count, shape=SHAPE):
    return np.random.default_rng(0).standard_normal((count, *shape), "float32")


def randomize_weights(model, seed):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        fan_in = np.prod(weight.shape[:-1])
        weight.assign(rng.normal(0, fan_in**-0.5, weight.shape) if fan_in > 1 else rng.uniform(0.5, 1, weight.shape))


@pytest.fixture(scope="module")
def model():
    """A network with foldable operations, and with similar ones that must not be folded."""
    inputs = keras.Input(SHAPE)
    h = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(64, 3, padding="same")(inputs)))
    shortcut = layers.Conv2D(64, 3, padding="same", use_bias=False)(h)  # has two consumers
    h = layers.BatchNormalization()(shortcut) + shortcut
    h = layers.BatchNormalization(axis=1)(layers.Conv2D(9, 3, padding="same")(h))  # scales rows
    h = layers.BatchNormalization()(layers.DepthwiseConv2D(3, depth_multiplier=2)(h))
    h = layers.Concatenate()([layers.Conv2D(4, 1)(h) * 0.5, layers.Conv2D(4, 1)(h) * layers.Conv2D(4, 1)(h)])
    h = layers.MaxPooling2D()(layers.ZeroPadding2D()(layers.LayerNormalization()(h)))
    model = keras.Model(inputs, layers.Dense(5)(layers.Flatten()(layers.Dropout(0.5)(h))))
    randomize_weights(model, 0)
    return model


def trace(function):
    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec((None, *SHAPE)))


def test_optimized_graph_matches_the_model(model):
    graph, x = trace(lambda x: model(x, training=False)), tf.constant(create_images(5))
    optimized = optimize_function(graph)
    np.testing.assert_allclose(optimized(x), graph(x), atol=1e-4)
    original_types, types = ([operation.type for operation in g.graph.get_operations()] for g in (graph, optimized))
    assert types.count("Conv2D") == original_types.count("Conv2D") - 1  # one uses Winograd's algorithm
    (first_relu,) = (operation for operation in optimized.graph.get_operations() if operation.type == "Relu")
    assert first_relu.inputs[0].op.inputs[0].op.type == "Conv2D"  # only a bias lies between them


def test_classifier_reads_current_weights_and_writes_none(model):
    classifier, x = Classifier(model, SHAPE), create_images(150)
    for seed in (1, 0):
        randomize_weights(model, seed)
        weights = model.get_weights()
        np.testing.assert_allclose(classifier.compute_outputs(x), model(x), atol=1e-4)
        assert all(map(np.array_equal, weights, model.get_weights()))


def test_graphs_with_random_operations_are_not_rewritten(model):
    assert not is_optimizable(trace(lambda x: model(x + tf.random.normal(()), training=False)))


@pytest.mark.parametrize("image_size", [(8, 8), (7, 13)])
def test_winograd_matches_direct_convolution(image_size):
    x, kernel = create_images(3, (*image_size, 5)), create_images(3, (3, 5, 6))
    expected = tf.nn.conv2d(x, kernel, 1, "SAME")
    np.testing.assert_allclose(winograd.convolve(tf.constant(x), tf.constant(kernel)), expected, atol=2e-4)


def test_bfloat16_graph_keeps_predictions(model, monkeypatch):
    """On a CPU without bfloat16, TensorFlow emulates it."""
    monkeypatch.setattr(mixed_precision, "has_native_bfloat16", lambda: True)
    classifier, x = Classifier(model, SHAPE), create_images(600)
    exact, mixed = classifier.compute_outputs(x), classifier.compute_scores(x, 4)
    assert np.array_equal(mixed.argmax(1), exact.argmax(1))
    assert 1e-4 < np.median(np.abs(mixed - exact)) < 0.02


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z,
        lambda z: np.exp(z) / np.exp(z).sum(1, keepdims=True),
        lambda z: z[:, :1],
        lambda z: 1 / (1 + np.exp(-z[:, 0])),
        lambda z: np.float32(z == z.max(1, keepdims=True)),
    ],
    ids=["logits", "softmax", "one logit", "sigmoid", "one-hot"],
)
def test_near_ties_are_recomputed(head):
    def predict(scores):
        return Classifier(lambda x: x, scores.shape[1:]).predict_classes(scores, 1)

    def forward_rounded(z):
        return head(z + 0.02 * np.sin(1e4 * z))

    logits = 3 * create_images(5000, (4,))
    assert not np.array_equal(predict(forward_rounded(logits)), predict(head(logits)))
    scores = mixed_precision.compute_mixed_scores(logits, head, forward_rounded)
    assert np.array_equal(predict(scores), predict(head(logits)))


def test_single_output_becomes_two_columns():
    classifier = Classifier(lambda x: x, (1,))
    np.testing.assert_allclose(classifier.compute_scores(np.float32([[0.25]]), 1), [[0.75, 0.25]])
    np.testing.assert_allclose(classifier.compute_scores(np.float32([[-2], [3]]), 1), [[0, -2], [0, 3]])
    np.testing.assert_allclose(classifier.compute_scores(np.float32([[0.25]]), 1), [[0, 0.25]])


def test_on_gpu_follows_a_wrapped_model():
    def wrapper(x):
        return x

    classifier = Classifier(wrapper, (2,))
    assert not classifier.on_gpu
    wrapper.on_gpu = True
    assert classifier.on_gpu
