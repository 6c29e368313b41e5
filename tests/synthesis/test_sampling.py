"""Sampling from stored generators: snapshot selection, the sample grid and the Keras model."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, read_json

from pgdl_gan import PgdlError
from pgdl_gan.cache.entries import Cache
from pgdl_gan.synthesis.sampling import SnapshotSampler, draw_sample_grid, draw_samples, select_snapshots

STORED = ROOT / "tests/stored"


def unpack_entry(archive_name, cache_directory):
    shutil.unpack_archive(STORED / archive_name, cache_directory)
    return Cache(cache_directory).list_entries()[0]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            {"gan": ["gan-1", "gan-9", "gan-2", "gan-10", "gan-6", "gan-7"], "flow": ["flow-4"]},
            ("gan", ["gan-9", "gan-10", "gan-6"]),
        ),
        ({"gan": ["gan-1"]}, ("gan", ["gan-1"])),
        ({"gan": [], "flow": ["flow-4"]}, ("flow", ["flow-4"])),
    ],
)
def test_early_snapshots_and_the_flow_are_used_only_without_alternatives(stored, expected, tmp_path):
    for name in (name for names in stored.values() for name in names):
        (tmp_path / f"{name}.npz").touch()
    reports = {kind: {"snapshots": names} for kind, names in stored.items()}
    assert select_snapshots(SimpleNamespace(directory=tmp_path, read_metadata=lambda: {"reports": reports})) == expected


def test_samples_of_a_format_1_generator_are_unchanged(cache):
    entry = unpack_entry("format1.zip", cache)
    images, labels = draw_samples(entry, 4, 0)
    np.testing.assert_allclose(images.mean((1, 2, 3)), read_json(STORED / "expected.json")["sample_means"], atol=0.03)
    assert labels.tolist() == [0, 1, 3, 0]
    for path in entry.directory.glob("gan-*.npz"):
        path.unlink()
    with pytest.raises(PgdlError, match="holds no generator"):
        draw_samples(entry, 4, 0)


def test_grid_has_a_row_for_each_class(cache, monkeypatch):
    def draw_class_indices(_, class_indices, rng):
        return np.broadcast_to(np.uint8(class_indices)[:, None, None, None], (len(class_indices), 8, 8, 1))

    monkeypatch.setattr(SnapshotSampler, "draw_codes", draw_class_indices)
    grid = np.asarray(draw_sample_grid(unpack_entry("format2.zip", cache), 13, 0))
    assert grid.shape == (3 * 10 - 2, 5 * 10 - 2)
    assert grid[::10, ::10].tolist() == [[0] * 5, [1] * 5, [2] * 5]
