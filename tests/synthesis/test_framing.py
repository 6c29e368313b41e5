"""The calibration of the generator's affine transform, and the detection of copies that the transform hides."""

import numpy as np
import pytest
from helpers import QUICK, TINY, load_small_fashion_mnist
from keras import ops

from pgdl_gan import PgdlError, load_test_set
from pgdl_gan.cache.entries import Cache
from pgdl_gan.data.training_set import describe_training_set, encode_training_set
from pgdl_gan.models.layers import apply_affine
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.synthesis.framing import LinearProbe, calibrate_affine_std, find_root_near
from pgdl_gan.synthesis.sampling import SnapshotSampler
from pgdl_gan.training.gan import GanTrainer

TRAINING_COUNT = 1500
GAN_RECIPE = QUICK | {"gan": TINY["gan"] | {"steps": 1, "subclasses": 0}, "flow": None, "samples": 4000}


@pytest.fixture(scope="module")
def images():
    return load_small_fashion_mnist()


def transform_images(x, std, rng):
    normals = np.float32(rng.uniform(-1, 1, (len(x), 3)) * np.sqrt(3))
    return ops.convert_to_numpy(apply_affine(x, normals, np.float32(std)))


def create_training_set(x, y):
    examples = read_once((x, y))
    return encode_training_set(examples, describe_training_set(examples, ""))


def draw_images(x, y, labels, rng):
    indices = np.zeros(len(labels), int)
    for label in np.unique(labels):
        indices[labels == label] = rng.choice(np.flatnonzero(y == label), np.sum(labels == label))
    return x[indices]


@pytest.mark.parametrize(("real_std", "trained_std"), [(0, 0), (0.06, 0), (0.1, 0.16), (0.2, 0.16)])
def test_calibration_recovers_the_framing_of_the_training_set(real_std, trained_std, images):
    x, y = images
    data = create_training_set(
        transform_images(x[:TRAINING_COUNT], real_std, np.random.default_rng(1)), y[:TRAINING_COUNT]
    )

    def sample(labels, rng, std):
        fresh = draw_images(x[TRAINING_COUNT:], y[TRAINING_COUNT:], labels, rng)
        return data.pixels.encode(transform_images(fresh, std, rng))

    assert calibrate_affine_std(data, sample, 20_000, trained_std, 0.16) == pytest.approx(real_std, abs=0.015)


def test_the_held_out_margin_is_that_of_fresh_images_although_the_probe_overfits(images):
    x, y = images
    data = create_training_set(x[:300], y[:300])
    probe = LinearProbe(data)
    assert probe.held_out_margin == pytest.approx(
        probe.compute_mean_margin(data.pixels.encode(x[300:]), y[300:]), abs=0.03
    )
    assert probe.compute_mean_margin(data.codes[:], data.labels) > probe.held_out_margin + 0.1


@pytest.mark.parametrize("shape", [(15, 15, 200), (4, 90, 3), (130, 97, 1)])
def test_the_probe_separates_classes_of_any_shape_with_a_bounded_feature_count(shape):
    labels = np.arange(60) % 2
    x = np.random.default_rng(0).random((60, *shape), "float32") + labels[:, None, None, None]
    probe = LinearProbe(create_training_set(x, labels))
    assert probe.beats_chance and len(probe._weights) < 1500


def test_a_probe_at_chance_keeps_the_trained_value(images):
    data = create_training_set(images[0][:500], np.random.default_rng(0).integers(10, size=500))
    assert calibrate_affine_std(data, lambda *_: pytest.fail("sampled"), 20_000, 0.16, 0.16) == 0.16


@pytest.mark.parametrize(("root", "expected"), [(0.1, 0.1), (0.23, 0.23), (0.01, 0.01), (0.4, 0.1), (-0.02, 0.1)])
def test_a_root_out_of_range_keeps_the_start(root, expected):
    assert find_root_near(lambda point: root - point, 0.1, 0.16) == pytest.approx(expected)


def build_with_fake_gan(monkeypatch, images, copy_fraction):
    """Build a set with a GAN that returns fresh images, and copies whose first pixel is not 0."""
    x, y = images
    training = transform_images(x[:TRAINING_COUNT], 0.08, np.random.default_rng(1)), y[:TRAINING_COUNT]
    export_weights = GanTrainer.export_weights

    def export_with_affine(trainer, state, rng):
        return trainer.replace_affine_std(export_weights(trainer, state, rng), 0.16)

    def sample(trainer, weights, labels, rng):
        fresh = draw_images(x[TRAINING_COUNT:], y[TRAINING_COUNT:], labels, rng)
        is_copy = rng.random(len(labels)) < copy_fraction
        fresh[is_copy] = draw_images(*training, labels[is_copy], rng)
        outputs = transform_images(fresh, trainer.get_affine_std(weights), rng).copy()
        outputs[:, 0, 0, 0] = 0.02 * is_copy
        return 2 * outputs - 1

    monkeypatch.setattr(GanTrainer, "export_weights", export_with_affine)
    monkeypatch.setattr(GanTrainer, "sample", sample)
    monkeypatch.setattr(GanTrainer, "step", lambda _trainer, state, *_: state)
    load_test_set(training, recipe=GAN_RECIPE)


def test_a_set_and_its_stored_generator_are_calibrated_and_hold_no_transformed_copy(images, cache, monkeypatch):
    build_with_fake_gan(monkeypatch, images, 0.04)
    sampler = SnapshotSampler(Cache(cache).list_entries()[0])
    codes, report = sampler.test_set.sources["gan"].codes, sampler.test_set.meta["reports"]["gan"]
    assert report["affine_std"] == pytest.approx(0.08, abs=0.02)
    assert sampler._trainer.get_affine_std(sampler.snapshots["gan-1"]) == pytest.approx(report["affine_std"])
    assert len(codes) > 3600 and not codes[:, 0, 0, 0].any()


def test_a_generator_is_rejected_although_the_transform_hides_its_copies(images, monkeypatch):
    with pytest.raises(PgdlError, match="copies training examples"):
        build_with_fake_gan(monkeypatch, images, 0.3)
