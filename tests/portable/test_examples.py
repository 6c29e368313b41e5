import numpy as np
import pytest
import tensorflow as tf
from helpers import make_blobs
from hypothesis import given
from hypothesis import strategies as st

from pgdl_gan.config.settings import parse_budget
from pgdl_gan.portable.data.pixels import fit_pixel_map, standardize
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.errors import PgdlError

SEEDS = st.integers(0, 2**16)
Dataset = tf.data.Dataset


@given(SEEDS)
def test_the_fingerprint_ignores_order_and_depends_on_every_pixel_and_label(seed):
    rng, (x, y) = np.random.default_rng(seed), make_blobs(30, seed)
    original, order, row = read_once((x, y)), rng.permutation(30), rng.integers(30)
    shuffled = read_once((x[order], y[order]))
    assert shuffled.fingerprint == original.fingerprint
    np.testing.assert_array_equal(shuffled.get_inputs(slice(None)), original.get_inputs(slice(None)))
    perturbed = x.copy()
    perturbed[row, 1, 2] = np.nextafter(perturbed[row, 1, 2], np.float32(99))
    variants = [
        (perturbed, y),
        (x, y + (np.arange(30) == row)),
        (x.reshape(30, 4, 16, 1), y),
        (x[[row, *order]], y[[row, *order]]),
    ]
    assert original.fingerprint not in [read_once(variant).fingerprint for variant in variants]


@given(
    SEEDS,
    st.sampled_from([(5, 7, 1), (6, 6, 3), (4, 9, 4), (3, 6, 8), (6, 5), (3,)]),
    st.floats(-100, 100),
    st.floats(0.5, 300),
)
def test_decoding_restores_the_range_and_shape(seed, shape, offset, scale):
    x = (offset + scale * np.random.default_rng(seed).random((20, *shape)) * np.arange(1, shape[-1] + 1)).astype(
        "float32"
    )
    pixels = fit_pixel_map(read_once((x, np.arange(20) % 2)))
    codes = pixels.encode(x)
    assert (codes.min((0, 1, 2)) == 0).all() and (codes.max((0, 1, 2)) == np.iinfo(codes.dtype).max).all()
    assert pixels.is_image == (len(shape) > 1)
    np.testing.assert_allclose(pixels.decode(codes), x, atol=np.ptp(x) / 500)
    np.testing.assert_array_equal(pixels.from_hwc(pixels.to_hwc(x)), x)


def test_constant_channels_outliers_and_standardized_images():
    x, y = make_blobs(500, shape=(8, 8, 4))
    x[..., 3], x[0, 0, 0, 0] = 1, 1e6
    pixels = fit_pixel_map(read_once((x, y)))
    np.testing.assert_allclose(pixels.decode(pixels.encode(x))[1:], x[1:], atol=0.1)
    pixels = fit_pixel_map(read_once((standardize(x[1:]), y[1:])))
    decoded = pixels.decode(np.random.default_rng(0).integers(256, size=(5, 8, 8, 4), dtype="uint8"))
    np.testing.assert_allclose(decoded.std((1, 2, 3)), 1, atol=1e-4)


@pytest.mark.parametrize("shape", [(8, 8, 1), (4,)])
def test_all_containers_of_a_dataset_have_one_fingerprint(shape):
    x, y = make_blobs(40, shape=shape)
    one_hot, load = np.eye(4)[y], Dataset.from_tensor_slices
    sources = [
        (x.astype("float64"), y[:, None]), (x, one_hot), load((x, y)), load((x, y)).shuffle(40).batch(7),
        load((x, y)).batch(4), load((x, one_hot)), load((x, one_hot)).batch(4), load((x, y[:, None])),
        load({"image": x, "label": y}), {"image": x, "label": y},
    ]  # fmt: skip
    assert {read_once(source).fingerprint for source in sources} == {read_once((x, y)).fingerprint}


X, Y = make_blobs(40)


@pytest.mark.parametrize(
    ("create_dataset", "message"),
    [
        (lambda: (X[:0], Y[:0]), "no examples"),
        (lambda: Dataset.from_tensor_slices((X, Y)).take(0), "no examples"),
        (lambda: (X * np.nan, Y), "NaN"),
        (lambda: (X, Y - 1), "label -1"),
        (lambda: (X, Y + 0.5), "whole numbers"),
        (lambda: (X, Y.astype(str)), "class indices"),
        (lambda: (X, Y[1:]), "counts differ"),
        (lambda: Dataset.from_tensor_slices(X), "pair"),
        (lambda: Dataset.from_tensor_slices((X, Y)).repeat(), "repeats for ever"),
        (lambda: Dataset.from_tensor_slices((X, Y)).repeat().filter(lambda x, y: True), "repeat for ever"),
        (lambda: Dataset.from_tensor_slices((X, Y)).repeat(10**6), "limit of 2,000,000"),
        (lambda: (np.zeros((2, 600, 600, 3)), [0, 1]), "256x256x4"),
        (lambda: (np.zeros((1001, 2)), np.arange(1001)), "1,001 classes"),
    ],
)
def test_an_invalid_dataset_is_refused_with_its_cause(create_dataset, message):
    with pytest.raises(PgdlError, match=message):
        read_once(create_dataset())


def test_a_prefix_of_a_table_with_many_duplicates_is_a_random_sample():
    rng = np.random.default_rng(0)
    examples = read_once((rng.integers(2, size=(20_000, 3)), rng.integers(2, size=20_000)))
    assert len(np.unique(examples.get_inputs(slice(200)), axis=0)) == 8 and np.sum(~examples.is_repeat) == 16


def test_budgets_are_parsed_to_seconds():
    assert [parse_budget(text) for text in ("90", "20m", " 1H 30min ", "1.5h", 45)] == [90, 1200, 5400, 5400, 45]
    for text in ("soon", "-5m", "0", "1,5h", "nan", "20ms"):
        with pytest.raises(PgdlError, match="budget"):
            parse_budget(text)
