"""Training sets on which plain synthetic accuracy is far off. The estimate must be close, and inside its interval."""

import keras
import numpy as np
import pytest
from helpers import TINY, TINY_FLOW, compute_accuracy, load_fashion_mnist, load_small_fashion_mnist
from sklearn.linear_model import LogisticRegression
from table_data import make_table

from pgdl_gan import predict_accuracy
from pgdl_gan.cache.entries import Cache
from pgdl_gan.data.training_set import describe_training_set, encode_training_set
from pgdl_gan.portable.data.pixels import fit_pixel_map, standardize
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.training.references.duplicates import find_groups

SHORT_RECIPE = {
    "judge": {"widths": [8, 16, 32], "steps": 100, "batch_size": 64},
    "references": {"width": 12, "steps": 150},
    "gan": {"g_widths": [32, 16, 8], "heads": 8, "steps": 400, "checks": 2, "pose": 0},
    "flow": None,
    "samples": 2000,
}
"""The default recipe's stages, limited by steps so that machine load does not affect the result."""
FLOW_RECIPE = SHORT_RECIPE | {"references": {"width": 8, "steps": 40}, "gan": None, "flow": TINY_FLOW}
"""For cases that do not depend on the kind of generator. A flow is traced several times as fast as the GAN."""


@pytest.fixture(scope="module")
def images():
    return load_small_fashion_mnist()


def assert_accurate(model, train, test, tolerance, **options):
    estimate = predict_accuracy(model, train, **options)
    test_accuracy = compute_accuracy(model, *test)
    test_noise = 2 * np.sqrt(test_accuracy * (1 - test_accuracy) / len(test[1]))
    assert abs(estimate.accuracy - test_accuracy) < tolerance, (test_accuracy, estimate)
    assert estimate.low - test_noise < test_accuracy < estimate.high + test_noise, (test_accuracy, estimate)
    return estimate


def train_small_cnn(x, y, epochs):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv2D(16, 3, 2, activation="relu"), keras.layers.Flatten(), keras.layers.Dense(64, "relu")
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, steps_per_execution=100)
    indices = np.tile(np.arange(len(y)), epochs)  # one long epoch is twice as fast
    model.fit(x[indices], y[indices], batch_size=64, verbose=0)
    return model


def test_plain_recipe_trains_a_generator_of_valid_table_rows(cache):
    train = make_table(400)
    estimate = predict_accuracy(LogisticRegression().fit(*train), train, recipe=TINY | {"relabel": False})
    assert estimate.accuracy == pytest.approx(estimate.by_source["gan"])
    test_set = Cache(cache).list_entries()[0].load()
    rows = test_set.pixels.decode(test_set.sources["gan"].codes)
    assert (rows[:, :4].sum(1) == 1).all() and (rows[:, :6] == rows[:, :6].round()).all()


def test_default_recipe_on_an_underfitted_and_a_fitted_cnn(images, cache):
    (x, y), train_size = images, len(images[1]) // 2
    train, test = (x[:train_size], y[:train_size]), (x[train_size:], y[train_size:])
    underfitted = assert_accurate(train_small_cnn(*train, 2), train, test, 0.05, recipe=SHORT_RECIPE)
    assert underfitted.accuracy < underfitted.training_accuracy + 0.005
    fitted = assert_accurate(train_small_cnn(*train, 50), train, test, 0.07, recipe=SHORT_RECIPE)
    assert "gan" in fitted.by_source
    # A reference that the GAN was not trained against classifies its samples, and they are not copies.
    quality = Cache(cache).list_entries()[0].read_metadata()["reports"]["gan"]["quality"]
    assert quality["fidelity"] > 0.6 and quality["copying"] < 0.05 and quality["variety"] > 0.4


def test_rotated_images_with_a_barely_trained_feature_extractor(images):
    """As after a budget of seconds, it reports symmetry for classes that a flip turns upside down."""
    x, y = np.rot90(images[0], axes=(1, 2)), images[1]
    train, test = (x[:1200], y[:1200]), (x[1200:], y[1200:])
    recipe = FLOW_RECIPE | {"judge": SHORT_RECIPE["judge"] | {"steps": 10}}
    assert assert_accurate(train_small_cnn(*train, 30), train, test, 0.1, recipe=recipe).verdict != "reliable"


def test_noisy_labels(images):
    (x, y), rng = images, np.random.default_rng(0)
    y = np.where(rng.random(len(y)) < 0.2, rng.integers(10, size=len(y)), y)
    train, test = (x[:1200], y[:1200]), (x[1200:], y[1200:])
    assert_accurate(train_small_cnn(*train, 60), train, test, 0.06, recipe=FLOW_RECIPE)


def add_copies(x, y):
    return np.concatenate([x, x[:, :, ::-1], np.roll(x, (1, -1), (1, 2))]), np.tile(y, 3)


def test_flipped_and_shifted_copies_are_held_out_together():
    x, y = load_fashion_mnist()
    examples = read_once(add_copies(x[:500], y[:500]))
    group_sizes = np.bincount(find_groups(encode_training_set(examples, describe_training_set(examples, "")), 1500))
    assert np.sum(group_sizes == 3) > 400 and np.sum(group_sizes == 1) < 30


def test_training_set_with_augmented_copies(images):
    """The originals cannot be identified, so the test set has such copies too."""
    x, y = images
    train, test = add_copies(x[:1200], y[:1200]), add_copies(x[1200:], y[1200:])
    model = train_small_cnn(*train, 20)
    estimate = predict_accuracy(model, train, recipe=FLOW_RECIPE)
    assert estimate.accuracy == pytest.approx(compute_accuracy(model, *test), abs=0.1)  # a limit: see docs/results.md


def test_raw_and_standardized_images_give_similar_estimates(images):
    x, y = images[0][:1500], images[1][:1500]
    model = train_small_cnn(standardize(x), y, 20)
    raw = predict_accuracy(lambda batch: model(standardize(batch)), (x, y), recipe=FLOW_RECIPE)
    standardized = predict_accuracy(model, (standardize(x), y), recipe=FLOW_RECIPE)
    assert raw.accuracy == pytest.approx(standardized.accuracy, abs=0.04)
    assert raw.low < standardized.accuracy < raw.high and standardized.low < raw.accuracy < standardized.high


def test_standardized_images_are_quantized_at_full_contrast(images):
    raw, standardized = (
        fit_pixel_map(read_once((x, images[1]))).encode(x) for x in (images[0], standardize(images[0]))
    )
    assert raw.std() < standardized.std() < 1.3 * raw.std()
