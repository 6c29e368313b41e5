"""The walk-throughs in the docs, and a pretrained backbone, on a directory of small images."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from helpers import QUICK, ROOT, TINY_GAN, load_fashion_mnist, run_cli, run_python
from PIL import Image

from pgdl_gan.cache.entries import Cache

WALKTHROUGHS = (ROOT / "docs/walkthroughs.md").read_text()
KERAS_CODE, COMMAND, TORCH_CODE = re.findall(r"```\w+\n(.*?)```", WALKTHROUGHS, re.DOTALL)


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PGDL_GAN_RECIPE", "quick.json")
    Path("quick.json").write_text(json.dumps(QUICK))
    for index, (image, label) in enumerate(zip(*(part[:700] for part in load_fashion_mnist()), strict=True)):
        if name := {0: "shirt", 1: "trousers", 8: "bag"}.get(label):
            Path("photos", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[..., 0]).astype("uint8")).save(f"photos/{name}/{index}.jpg")


def test_keras_walkthrough():
    exec(KERAS_CODE, namespace := {})
    assert len(namespace["history"].history["predicted_accuracy"]) == 3
    result = run_cli(*COMMAND.split()[1:])
    assert result.exit_code == 0, result.output
    table = pd.read_csv("ranking/ranking.csv")
    assert sorted(table.model) == ["epoch_1", "epoch_2", "epoch_3"] and table.training_accuracy.max() > 0.8


def test_pytorch_walkthrough(capsys):
    exec(TORCH_CODE, namespace := {})
    assert len(namespace["ranking"]) == 3 and namespace["ranking"].training_accuracy.max() > 0.8
    assert capsys.readouterr().out.count("Predicted test accuracy") == 3


@pytest.mark.skipif(not (ROOT / ".venv/for-backbone").exists(), reason="`make test` installs what KerasHub needs")
def test_gan_trains_on_a_pretrained_backbone(cache):
    gan = TINY_GAN | {"steps": 2, "d_steps": 1, "z_chunk": 32, "g_widths": [16], "heads": 4}
    Path("quick.json").write_text(json.dumps(QUICK | {"gan": gan, "flow": None, "samples": 100}))
    command = "-m", "pgdl_gan", "train", "photos", "--size", "16", "--backbone", "timm/resnet18.a1_in1k"
    run_python(*command, PYTHONPATH=ROOT / ".venv/for-backbone")
    (entry,) = Cache(cache).list_entries()
    assert entry.read_metadata()["recipe"]["backbone"] == "timm/resnet18.a1_in1k" and list(entry.load().sources) == [
        "gan"
    ]
    assert run_cli("cache", "sample", entry.name, "--out", "s.npz", "--count", 3).exit_code == 0, (
        "sampling needs no backbone"
    )
