"""tests/stored holds what release 0.3.0 wrote: a finished entry, and an unfinished one. It is never regenerated."""

import shutil

import numpy as np
import pytest
from helpers import ROOT, compute_accuracy, create_linear_model, make_blobs, read_json, run_cli

from pgdl_gan import predict_accuracy
from pgdl_gan.cache.entries import Cache
from pgdl_gan.config.format1 import resolve_format1_request
from pgdl_gan.portable import archive

STORED = ROOT / "tests/stored"
EXPECTED, DATA = read_json(STORED / "expected.json"), np.load(STORED / "data.npz")
MODEL = create_linear_model(DATA["images"].astype("float32"), DATA["labels"], 1)


def assert_accurate():
    estimate = predict_accuracy(MODEL, STORED / "data.npz", recipe=EXPECTED["request"])
    assert estimate.accuracy == pytest.approx(compute_accuracy(MODEL, *make_blobs(5000, 1)), abs=0.12)
    assert "gan" in estimate.by_source


def test_a_finished_set_keeps_its_samples_and_its_generator_and_needs_no_training(cache, tmp_path, no_training):
    assert run_cli("cache", "import", STORED / "format1.zip").exit_code == 0
    entry = Cache(cache).get_entry(EXPECTED["entry"])
    before = (entry.directory / "set.npz").read_bytes()
    assert run_cli("cache", "sample", entry.name, "--out", tmp_path / "s.npz", "--count", 4).exit_code == 0
    means = np.load(tmp_path / "s.npz")["images"].mean((1, 2, 3))
    np.testing.assert_allclose(means, EXPECTED["sample_means"], atol=0.03)
    assert_accurate()
    test_set, old = entry.load(), archive.load(entry.directory / "set.npz")[1]
    np.testing.assert_array_equal(test_set.sources["gan"].codes, old["gan.content"])
    assert test_set.meta["recipe"]["gan"]["d_rate"] == 0.003
    assert (entry.directory / "set.npz").read_bytes() == before and len(Cache(cache).list_entries()) == 1


def test_an_unfinished_run_is_resumed_from_its_checkpoints(cache, capsys, monkeypatch):
    from pgdl_gan.training.gan import GanTrainer

    steps, step = [], GanTrainer.step
    monkeypatch.setattr(GanTrainer, "step", lambda *arguments: steps.append(arguments[3]) or step(*arguments))
    shutil.unpack_archive(STORED / "unfinished.zip", cache)
    assert_accurate()
    assert "Resuming" in capsys.readouterr().err and 250 < steps[0] < steps[-1] == 419
    assert [entry.name for entry in Cache(cache).list_entries()] == [EXPECTED["entry"]]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_every_preset_finds_the_entry_that_it_began(device):
    digests = EXPECTED["digests"][device]
    assert {name: resolve_format1_request({"base": name}, device)[1][:8] for name in digests} == digests
