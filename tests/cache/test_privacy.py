"""No training example is stored in a new set, an export or a bundle."""

import io
import shutil
import zipfile

import numpy as np
import pytest
from helpers import ROOT, create_linear_model, make_blobs, read_json, run_cli

from pgdl_gan import predict_accuracy
from pgdl_gan.cache.entries import Cache
from pgdl_gan.cache.transfer import strip_private_samples
from pgdl_gan.competition.bundle import get_shareable_test_set
from pgdl_gan.data.training_set import describe_training_set
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet

STORED = ROOT / "tests/stored"


def create_test_set(training, inputs, labels):
    meta = describe_training_set(training, training.fingerprint)
    samples = Samples(PixelMap(**meta["pixels"]).encode(inputs), np.searchsorted(training.classes, labels))
    return SyntheticTestSet(meta, {"gan": samples})


def test_a_new_set_holds_only_generated_samples(trained):
    assert archive.load(Cache(trained / "cache").list_entries()[0].file)[1].keys() == {"gan.codes", "gan.labels"}


@pytest.mark.parametrize(("stored", "expected"), [("format1.zip", "expected.json"), ("format2.zip", "expected2.json")])
def test_an_export_of_an_older_entry_holds_only_generated_samples_and_gives_the_same_estimate(
    stored, expected, cache, tmp_path, no_training
):
    shutil.unpack_archive(STORED / stored, cache)
    data, expected = np.load(STORED / "data.npz"), read_json(STORED / expected)
    model = create_linear_model(data["images"].astype("float32"), data["labels"], 1)
    assert run_cli("cache", "export", expected["entry"], "--out", tmp_path / "export.zip").exit_code == 0
    with zipfile.ZipFile(tmp_path / "export.zip") as export:
        names = {name.split("/")[1] for name in export.namelist()}
        arrays = archive.load(io.BytesIO(export.read(f"{expected['entry']}/evidence.npz")))[1]
    assert names == {"evidence.npz", "judge.npz", "gan-1.npz", "gan-2.npz"}
    assert arrays.keys() == {"gan.codes", "gan.labels"}
    assert run_cli("cache", "import", tmp_path / "export.zip", "--cache", tmp_path / "other").exit_code == 0
    original, imported = (
        predict_accuracy(model, STORED / "data.npz", recipe=expected["request"], cache=directory)
        for directory in (cache, tmp_path / "other")
    )
    assert original == imported


@pytest.mark.parametrize("shape", [(8, 8, 1), (6,)])
def test_exact_and_near_copies_are_removed_and_fresh_samples_are_kept(shape):
    (x, y), (fresh_x, fresh_y) = make_blobs(300, 0, shape), make_blobs(200, 1, shape)
    copies = np.concatenate([x[:10], x[10:20, :, ::-1] + 0.05]) if len(shape) > 1 else x[:20]
    training = read_once((x, y))
    test_set = create_test_set(training, np.concatenate([copies, fresh_x]), np.concatenate([y[:20], fresh_y]))
    kept = get_shareable_test_set(test_set, training).sources["gan"]
    np.testing.assert_array_equal(kept.codes, test_set.sources["gan"].codes[20:])


def test_samples_of_a_table_with_few_possible_rows_are_not_exported():
    rng = np.random.default_rng(0)
    rows, labels = rng.integers(3, size=(600, 4)).astype("float32"), rng.integers(2, size=600)
    test_set = create_test_set(read_once((rows[:300], labels[:300])), rows[300:], labels[300:])
    assert test_set.sources and not strip_private_samples(test_set).sources
