import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from pgdl_gan.config.presets import get_presets
from pgdl_gan.models import layers
from pgdl_gan.models.biggan import Discriminator, Generator
from pgdl_gan.models.network import DataShape
from pgdl_gan.training import augment

RNG = np.random.default_rng(0)


def draw_images(*shape):
    return tf.constant(RNG.uniform(-1, 1, shape), "float32")


def test_the_paper_recipe_has_the_papers_parameter_counts():
    arguments = get_presets(on_gpu=False)["paper"].gan, DataShape(32, 32, 3, 10), RNG, "float32"
    networks = Generator(*arguments, movable=True), Discriminator(*arguments)
    counts = [sum(np.prod(w.shape) for w in network.trainable_weights) for network in networks]
    assert counts == [9_416_196, 2_415_170]
    assert get_presets(on_gpu=True)["paper"].gan == arguments[0]


def test_spectral_norm_agrees_with_an_svd_and_preserves_the_weight():
    kernel = layers.Kernel(layers.LayerConfig(RNG, spectral=True), (3, 3, 4, 6))
    raw = RNG.normal(size=(3, 3, 4, 6)).astype("float32")
    kernel.raw.assign(raw)
    for _ in range(300):
        kernel.get_weight(training=True)
    with tf.GradientTape() as tape:
        normalized = kernel.get_weight(training=False)
        loss = tf.reduce_sum(normalized * draw_images(3, 3, 4, 6))
    np.testing.assert_allclose(normalized, raw / np.linalg.svd(raw.reshape(-1, 6), compute_uv=False)[0], rtol=1e-3)
    np.testing.assert_array_equal(kernel.raw, raw)
    # Scaling the weight changes nothing, so a gradient that passes through sigma is orthogonal to it.
    assert abs(np.sum(tape.gradient(loss, kernel.raw) * raw)) < 1e-4


def test_a_spectral_embedding_stays_float32_under_a_mixed_policy():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        dense = layers.Dense(layers.LayerConfig(RNG, spectral=True), 5, 7, bias=False)
        before = dense.kernel.raw.numpy()
        embedded = dense(tf.eye(5), training=True)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert embedded.dtype == "float32"
    np.testing.assert_allclose(np.linalg.norm(embedded, 2), 1, rtol=1e-4)
    np.testing.assert_array_equal(dense.kernel.raw, before)


@pytest.mark.parametrize("resample", ["up", "down"])
def test_fused_resampling_equals_the_two_steps(resample):
    x, conv = draw_images(2, 6, 4, 3), layers.Conv(layers.LayerConfig(RNG), 3, 5, resample)
    if resample == "up":
        np.testing.assert_array_equal(layers.upsample(x), x.numpy().repeat(2, 1).repeat(2, 2))
        expected = ops.conv(layers.upsample(x), conv.kernel.raw, padding="same")
    else:
        expected = layers.average_pool(ops.conv(x, conv.kernel.raw, padding="same"))
    np.testing.assert_allclose(conv(x), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (2, 7), (1, 4)])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (4, 2)])
def test_inputs_smaller_than_the_kernel_get_same_padding(shape, size, stride):
    x, kernel = draw_images(2, *shape, 3), draw_images(size, size, 3, 5)
    np.testing.assert_allclose(layers._convolve(x, kernel, stride), ops.conv(x, kernel, stride, "same"), atol=1e-5)


def test_patches_hold_square_blocks():
    x = draw_images(2, 4, 6, 3)
    np.testing.assert_array_equal(layers.to_patches(x, 2), tf.nn.space_to_depth(x, 2))
    np.testing.assert_array_equal(layers.from_patches(layers.to_patches(x, 2), 2), x)


@pytest.mark.parametrize("name", ["jitter_colour", "random_shift", "random_cutout", "diff_augment", "ada_augment"])
def test_gradients_reach_the_generator_through_each_augmentation_under_xla(name):
    generator, uniforms = (
        layers.Dense(layers.LayerConfig(RNG), 2, 3),
        tf.constant(RNG.random((4, augment.UNIFORM_COUNT)), "float32"),
    )

    @tf.function(jit_compile=True, autograph=False)
    def run(z):
        with tf.GradientTape() as tape:
            x = generator(z)
            y = getattr(augment, name)(x, uniforms, *[0.9] * (name == "ada_augment"))
            loss = tf.reduce_sum(y * y)
        return x, y, tape.gradient(loss, generator.kernel.raw)

    x, y, gradient = run(draw_images(4, 8, 12, 2))
    assert y.shape == x.shape and not np.allclose(x, y)
    assert np.isfinite(gradient).all() and np.abs(gradient).min() > 0


def test_diffaugment_has_the_papers_strengths():
    ones, uniforms = tf.ones((400, 32, 32, 3)), tf.constant(RNG.random((400, 3)), "float32")
    assert set((augment.random_shift(ones, uniforms).numpy()[..., 0].max(2) == 0).sum(1)) == {0, 1, 2, 3, 4}
    assert (augment.random_cutout(ones, uniforms).numpy()[..., 0] == 0).sum((1, 2)).max() == 16 * 16
    x, u = draw_images(400, 4, 4, 3).numpy(), uniforms.numpy()[:, :, None, None, None]
    y = x + u[:, 0] - 0.5
    y = (y - y.mean(3, keepdims=True)) * 2 * u[:, 1] + y.mean(3, keepdims=True)
    y = (y - y.mean((1, 2, 3), keepdims=True)) * (u[:, 2] + 0.5) + y.mean((1, 2, 3), keepdims=True)
    np.testing.assert_allclose(augment.jitter_colour(tf.constant(x), uniforms), y, atol=1e-5)


def test_the_affine_transform_translates_and_zooms_about_the_centre():
    ramp = np.tile(np.arange(10, dtype="float32")[:, None, None], (3, 1, 6, 1))
    normals = np.float32([[0, 0, 1], [0, 1, 0], [-7 * np.log(2), 0, 0]])
    horizontal, vertical, zoomed = np.asarray(layers.apply_affine(ramp, normals, 1 / 7))[:, :, 0, 0]
    np.testing.assert_allclose(horizontal, np.arange(10), atol=1e-5)
    np.testing.assert_allclose(vertical, [*range(1, 10), 9], atol=1e-5)
    np.testing.assert_allclose(zoomed, 2.25 + np.arange(10) / 2, atol=1e-5)


def test_ada_at_probability_zero_changes_nothing():
    x = draw_images(3, 8, 6, 3)
    np.testing.assert_allclose(
        augment.ada_augment(x, tf.constant(RNG.random((3, augment.UNIFORM_COUNT)), "float32"), 0.0), x, atol=1e-5
    )
