"""`load_test_set`: its Keras generator, new samples, and conversions to a dataset and a DataFrame."""

import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, ROOT, compute_accuracy, create_linear_weights, make_blobs, read_json
from keras import ops
from scipy.special import ndtri

import pgdl_gan
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.synthesis.generator_model import _decode

STORED = ROOT / "tests/stored"
STORED_SETS = {"format1": "expected", "format2": "expected2", "guided2": "expected_guided2"}


def load_stored_set(name, cache):
    shutil.unpack_archive(STORED / f"{name}.zip", cache)
    return pgdl_gan.load_test_set(
        STORED / "data.npz", recipe=read_json(STORED / f"{STORED_SETS[name]}.json")["request"]
    )


def create_trainer_noise(generator, count, seed):
    """Return the noise that is equivalent to what a trainer's `sample` draws from `seed`."""
    rng = np.random.default_rng(seed)
    if generator.kind == "flow":
        return rng.standard_normal((count, generator.noise_size), "float32")
    (child_rng,) = rng.spawn(1)
    z = rng.standard_normal((count, generator.network.z_size), "float32")
    noise_bytes = child_rng.integers(256, size=(count, generator.network.noise_byte_count), dtype="uint8")
    uniforms = np.column_stack([noise_bytes / 255, child_rng.random(count, "float32")])
    return np.float32(np.column_stack([z, ndtri(uniforms).clip(-6, 6)]))


@pytest.mark.parametrize("name", [*STORED_SETS, "flow"])
def test_generator_matches_its_snapshot_and_reloads(name, cache, tmp_path, request):
    if name != "flow":
        request.getfixturevalue("no_training")
    test_set = pgdl_gan.load_test_set(make_blobs(100), recipe=QUICK) if name == "flow" else load_stored_set(name, cache)
    generator, sampler, class_indices = test_set.generator, test_set._sampler, np.int32([0, 1, 2, 2])
    assert isinstance(test_set, pgdl_gan.SyntheticTestSet) and isinstance(generator, keras.Model)
    assert generator.kind == ("flow" if name == "flow" else "gan")
    inputs = create_trainer_noise(generator, 4, 0), generator.classes[class_indices]
    expected = sampler._trainer.sample(next(iter(sampler.snapshots.values())), class_indices, np.random.default_rng(0))
    samples = np.asarray(generator(inputs))
    tolerance = 0.02 * (test_set.pixels.high[0] - test_set.pixels.low[0])  # the trainer may run in bfloat16
    np.testing.assert_allclose(samples, test_set.pixels.decode(test_set.pixels.quantize(expected)), atol=tolerance)

    generator.save(tmp_path / "generator.keras")
    reloaded = keras.models.load_model(tmp_path / "generator.keras")
    np.testing.assert_array_equal(reloaded(inputs), samples)
    np.testing.assert_allclose(reloaded.predict(inputs, batch_size=3, verbose=0), samples, atol=tolerance)
    assert np.isnan(generator((inputs[0][:1], np.array([2])))).all()  # the labels are 0, 1 and 3


@pytest.mark.parametrize(
    "pixels",
    [
        PixelMap([3, 6, 5], [0, 1, 2], [3, 5, 9], False),
        PixelMap([6, 5], [0], [1], True, True),
        PixelMap([3], [0, -5, 2], [4, 5, 2], False, whole=[True, False, True]),
    ],
    ids=["channels first", "standardized", "integer columns"],
)
def test_generator_output_has_the_range_and_shape_of_the_data(pixels):
    images = np.random.default_rng(0).uniform(-1, 1, (7, *pixels.hwc_shape)).astype("float32")
    expected = pixels.decode(pixels.quantize(images))
    np.testing.assert_allclose(_decode(ops.convert_to_tensor(images), pixels), expected, atol=0.02)


def test_sample_follows_labels_and_seed_and_dataset_evaluates(cache, no_training):
    test_set, data = load_stored_set("format2", cache), np.load(STORED / "data.npz")
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(4)])
    model.set_weights(create_linear_weights(data["images"].astype("float32"), data["labels"], 0))
    requested = np.repeat([0, 1, 3], 50)
    x, labels = test_set.sample(150, requested, seed=1)
    assert np.array_equal(labels, requested) and compute_accuracy(model, x, labels) > 0.7
    assert np.array_equal(test_set.sample(150, requested, seed=1)[0], x)
    assert not np.array_equal(test_set.sample(2, 3)[0], test_set.sample(2, 3)[0])
    assert np.mean(test_set.sample(300, seed=0)[1] == 0) == pytest.approx(np.mean(data["labels"] == 0), abs=0.08)
    for arguments, message in [((0,), "`count`"), ((2, 2), "among 0, 1, 3, got 2"), ((2, [0]), "or 2 labels")]:
        with pytest.raises(pgdl_gan.PgdlError, match=message):
            test_set.sample(*arguments)
    with pytest.raises(pgdl_gan.PgdlError, match="needs a table"):
        test_set.to_dataframe()

    stored = test_set.sources["gan"]
    expected = compute_accuracy(model, test_set.pixels.decode(stored.codes), np.array([0, 1, 3])[stored.labels])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    assert model.evaluate(test_set.to_dataset(), verbose=0)[1] == pytest.approx(expected)
    one_hot = data["images"], np.eye(4)[data["labels"]]
    one_hot_set = pgdl_gan.load_test_set(one_hot, recipe=read_json(STORED / "expected2.json")["request"])
    assert [spec.shape for spec in one_hot_set.to_dataset(None).element_spec] == [(8, 8, 1), (4,)]


def test_table_keeps_its_columns_and_labels():
    x, y = make_blobs(300, shape=(3,))
    table = pd.DataFrame({"mass": x[:, 0], "age": np.int64(x[:, 1]), "city": np.where(x[:, 2] > 5, "Oslo", "Lima")})
    table["species"] = np.array(["cat", "dog", "", "emu"])[y]
    test_set = pgdl_gan.load_test_set(table, label="species", recipe=QUICK)
    frame = test_set.to_dataframe()
    assert frame.dtypes.to_dict() == table.dtypes.to_dict()
    assert set(frame.city) == {"Oslo", "Lima"} and set(frame.species) == {"cat", "dog", "emu"}
    inputs, labels = test_set.sample(5, "emu", seed=0)
    assert list(inputs) == ["mass", "age", "city"] and labels.tolist() == ["emu"] * 5
    batch, batch_labels = next(iter(test_set.to_dataset(7)))
    assert batch["city"].numpy().astype(str).tolist() == frame.city[:7].tolist()
    assert np.array(test_set.class_names)[batch_labels].tolist() == frame.species[:7].tolist()


def test_model_options_are_refused():
    with pytest.raises(TypeError, match="'normalize' describes a model"):
        pgdl_gan.load_test_set(make_blobs(50), normalize="unit")
