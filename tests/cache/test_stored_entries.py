"""Entries of format 2 (releases 0.4.0 and 0.5.0) and of format 3 (0.7.0 and 0.9.0). They are never regenerated."""

import shutil

import numpy as np
import pytest
from helpers import ROOT, compute_accuracy, create_linear_model, make_blobs, read_json, run_cli

from pgdl_gan import predict_accuracy
from pgdl_gan.cache.entries import Cache
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.pixels import PixelMap

STORED = ROOT / "tests/stored"
FORMAT2, GUIDED2, FORMAT3, BALANCED3 = (
    read_json(STORED / f"expected{name}.json") for name in ("2", "_guided2", "3", "_balanced3")
)
DATA = np.load(STORED / "data.npz")
MODEL = create_linear_model(DATA["images"].astype("float32"), DATA["labels"], 1)
TEST_ACCURACY = compute_accuracy(MODEL, *make_blobs(5000, 1))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [("format2.zip", FORMAT2), ("guided2.zip", GUIDED2), ("format3.zip", FORMAT3), ("balanced3.zip", BALANCED3)],
)
def test_a_finished_set_serves_its_request_and_its_whole_recipe_and_its_generator_samples(
    stored, expected, cache, tmp_path, no_training
):
    shutil.unpack_archive(STORED / stored, cache)
    meta, arrays = archive.load(cache / expected["entry"] / "evidence.npz")
    sample_labels = np.array(meta["classes"])[arrays["gan.labels"]]
    sample_accuracy = compute_accuracy(MODEL, PixelMap(**meta["pixels"]).decode(arrays["gan.codes"]), sample_labels)
    for recipe in (expected["request"], Cache(cache).get_entry(expected["entry"]).read_metadata()["recipe"]):
        estimate = predict_accuracy(MODEL, STORED / "data.npz", recipe=recipe)
        assert estimate.accuracy == pytest.approx(TEST_ACCURACY, abs=0.12)
        assert estimate.by_source["gan"] == pytest.approx(sample_accuracy, abs=0.01)
    assert run_cli("cache", "sample", expected["entry"], "--out", tmp_path / "s.npz", "--count", 4).exit_code == 0
    means = np.load(tmp_path / "s.npz")["images"].mean((1, 2, 3))
    np.testing.assert_allclose(means, expected["sample_means"], atol=0.03)


@pytest.mark.parametrize(
    ("stored", "expected", "subclass_count"),
    [("unfinished2.zip", FORMAT2, 0), ("unfinished3.zip", FORMAT3, 4), ("unfinished_balanced3.zip", BALANCED3, 4)],
)
def test_an_unfinished_run_is_resumed_with_the_recipe_that_it_began(
    stored, expected, subclass_count, cache, monkeypatch
):
    from pgdl_gan.training.gan import GanTrainer

    steps, step = [], GanTrainer.step
    monkeypatch.setattr(GanTrainer, "step", lambda *arguments: steps.append(arguments[3]) or step(*arguments))
    shutil.unpack_archive(STORED / stored, cache)
    estimate = predict_accuracy(MODEL, STORED / "data.npz", recipe=expected["request"])
    assert 0 < steps[0] < steps[-1] == 419
    assert estimate.accuracy == pytest.approx(TEST_ACCURACY, abs=0.12)
    (entry,) = Cache(cache).list_entries()
    assert entry.name == expected["entry"] and entry.read_metadata()["recipe"]["gan"]["subclasses"] == subclass_count
