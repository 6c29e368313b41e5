"""Commands overwrite or delete only files that pgdl-gan wrote, and only once the replacement is complete."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_fails, make_blobs, run_cli
from PIL import Image

from pgdl_gan import Calibration, PgdlError, outputs
from pgdl_gan.cache.entries import Cache
from pgdl_gan.cache.sample_files import get_sample_format
from pgdl_gan.competition.ingestion import run_ingestion
from pgdl_gan.evaluation.ranking import create_ranking_table
from pgdl_gan.portable.files import remove_partial_files
from pgdl_gan.reporting.tables import write_csv

OLD_OUTPUT = Path(__file__).with_name("release_0_6_0_output.zip")
"""What release 0.6.0 wrote for the test task, with only one of the figures and without the report's embedded images."""
USER_TEXT = "model,accuracy\nmine,0.9\n"
CALIBRATION = Calibration.fit([0.5, 0.6, 0.7, 0.8], [0.6, 0.7, 0.85, 0.9])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def no_evaluation(monkeypatch, no_training):
    monkeypatch.setattr("pgdl_gan.evaluation.results.Results.complete", lambda *_, **__: pytest.fail("it evaluated"))
    monkeypatch.setattr("pgdl_gan.cli.rank.evaluate_models", lambda *_: pytest.fail("it evaluated"))


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run {data} --out {out}", "blobs.csv blobs.predict report.html scores.txt scores.json scores.html"),
        ("run {data} --out {out}", "figures/blobs.truth.svg figures/blobs.ranking.pdf results/blobs.synthetic.json"),
        ("run {data} --out {out}", "figures results"),
        ("report {data} --frechet --out {out}", "figures/blobs.frechet-all.svg results/blobs.frechet.json"),
        ("rank {data} {model} --out {out}", "ranking.csv report.html figures/data.ranking.svg"),
        ("compare {data} --out {out}", "compare.csv results/blobs.vpm.json"),
        ("augmentation {data} --out {out}", "augmentation.csv figures/blobs.augmentation.pdf"),
        ("calibrate {data} --out {out}", "blobs.synthetic.calibration.json blobs.synthetic.fitted.csv"),
        ("calibrate {data} --out {out}", "figures/blobs.synthetic.calibration.svg results/blobs.synthetic.json"),
        ("calibrate {data} --apply {fit} --out {out}", "blobs.synthetic.applied.csv"),
        ("score {data} {data} {out}", "scores.txt detailed_results.html"),
        ("bundle {data} --out {out}/mine.zip", "mine.zip"),
        ("bundle {data} --competition --out {out}/mine.zip", "mine.zip"),
        ("cache export --out {out}/mine.zip", "mine.zip"),
    ],
)
def test_a_users_file_is_refused_before_any_work(trained, tmp_path, no_evaluation, command, names):
    CALIBRATION.save(tmp_path / "fit.json")
    (tmp_path / "model.onnx").touch()
    paths = {"data": trained / "data", "model": tmp_path / "model.onnx", "fit": tmp_path / "fit.json"}
    for index, name in enumerate(names.split()):
        output_directory = tmp_path / f"out{index}"
        (path := output_directory / name).parent.mkdir(parents=True)
        path.write_text(USER_TEXT)
        assert_fails(run_cli(*(word.format(out=output_directory, **paths) for word in command.split())), path)
        assert read_files(output_directory) == {path: USER_TEXT.encode()}


@pytest.mark.parametrize("name", ["blobs.predict", "blobs.progress.json"])
def test_ingestion_refuses_a_users_file(trained, tmp_path, no_evaluation, name):
    (tmp_path / name).write_text('{"model_0": 0.5}')
    with pytest.raises(PgdlError, match=f"Refusing to overwrite .*{name}"):
        run_ingestion(trained / "data", tmp_path, tmp_path, tmp_path)


def test_output_of_release_0_6_0_and_of_this_release_is_replaced(cached_task, tmp_path, no_training):
    shutil.unpack_archive(OLD_OUTPUT, output_directory := tmp_path / "out")
    for _ in range(2):
        for command in (["run"], ["calibrate"], ["compare", "--measure", "synthetic"]):
            result = run_cli(*command, cached_task, "--out", output_directory)
            assert result.exit_code == 0, result.output
    with zipfile.ZipFile(OLD_OUTPUT) as container:
        for name in ("report.html", "blobs.synthetic.calibration.json", "results/blobs.synthetic.json"):
            assert (output_directory / name).read_bytes() != container.read(name)


def test_a_failed_run_keeps_the_previous_output(cached_task, trained, tmp_path, no_training):
    output_directory = shutil.copytree(trained / "out", tmp_path / "out", ignore=shutil.ignore_patterns("results"))
    previous_files = read_files(output_directory)
    (cached_task / "input_data/blobs/model_3/weights.hdf5").write_text("truncated")
    assert_fails(run_cli("run", cached_task, "--out", output_directory), "model_3", "from an earlier run")
    assert read_files(output_directory).items() >= previous_files.items()


def test_our_file_is_refused_once_a_user_has_extended_it(trained, tmp_path):
    for name, output_format in {
        "blobs.csv": outputs.RANKING_TABLE,
        "blobs.predict": outputs.PREDICTIONS,
        "report.html": outputs.REPORT,
        "scores.txt": outputs.SCORES_TEXT,
    }.items():
        output_format.check_writable(path := Path(shutil.copy(trained / "out" / name, tmp_path)))
        path.write_bytes(path.read_bytes() + b"My notes\n")
        with pytest.raises(PgdlError, match=name):
            output_format.check_writable(path)


def test_a_table_with_unusual_model_names_is_recognized(tmp_path):
    estimate = {"accuracy": 1e-05, "low": 0.0, "high": 1.0, "training_accuracy": 1.0, "verdict": "rough"}
    estimate |= {"reasons": ['A "reason", quoted.'], "sources": {}, "standard_error": 0.1, "folds": [0.1]}
    names = ["=a", 'b,"c"', "modèle\n2", "d\re"]
    table = create_ranking_table({name: estimate | {"by_source": {f"s{i}": 0.5}} for i, name in enumerate(names)})
    for _ in range(2):
        write_csv(tmp_path / "ranking.csv", table, outputs.RANKING_TABLE)
    assert "modèle\n2" in set(pd.read_csv(tmp_path / "ranking.csv")["model"])


def test_a_users_matplotlib_figure_and_zip_file_are_refused(tmp_path):
    from matplotlib.figure import Figure

    for name, output_format in (("a.svg", outputs.SVG_FIGURE), ("a.pdf", outputs.PDF_FIGURE)):
        Figure().savefig(tmp_path / name)
        with pytest.raises(PgdlError, match=name):
            output_format.check_writable(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as container:
        container.writestr("pgdl_gan/__init__.py", "")
    assert_fails(run_cli("bundle", "--out", tmp_path / "a.zip"), "Refusing", "a.zip")


def test_calibration_save_replaces_only_a_calibration_or_an_empty_file(tmp_path):
    (path := tmp_path / "fit.json").touch()
    for _ in range(2):
        CALIBRATION.save(path)
    (tmp_path / "link.json").symlink_to(path)
    (tmp_path / "config.json").write_text('{"format": 1}')
    for other in ("link.json", "config.json", "."):
        with pytest.raises(PgdlError, match="Refusing to overwrite"):
            CALIBRATION.save(tmp_path / other)
    assert Calibration.load(path) == CALIBRATION


def test_a_file_that_appears_during_a_write_is_kept(tmp_path):
    with pytest.raises(PgdlError, match="Refusing"), outputs.BUNDLE.open_file(tmp_path / "a.zip"):
        (tmp_path / "a.zip").write_text(USER_TEXT)
    assert read_files(tmp_path) == {tmp_path / "a.zip": USER_TEXT.encode()}


def test_cache_sample_replaces_samples_but_no_dataset_or_image(cached_task, cache, tmp_path):
    (entry,) = Cache(cache).list_entries()
    images, labels = make_blobs(400)
    pixels, cyclic_labels = entry.load().pixels, np.resize([0, 1, 3], 400)
    on_grid = pixels.decode(pixels.encode(images))
    np.savez(tmp_path / "train.npz", images=images, labels=labels)
    np.savez(tmp_path / "cyclic.npz", images=images[:30], labels=cyclic_labels[:30])
    np.savez(tmp_path / "on_grid.npz", images=on_grid, labels=cyclic_labels)
    Image.new("L", (4, 4)).save(tmp_path / "photo.png")
    for path in (*tmp_path.glob("*.npz"), tmp_path / "photo.png", entry.test_set_file):
        assert_fails(run_cli("cache", "sample", entry.name, "--out", path), "Refusing", path)
    shutil.unpack_archive(OLD_OUTPUT, tmp_path / "old")
    shutil.copy(tmp_path / "old/samples.npz", tmp_path / "old/grid.png")  # 0.6.0 wrote an .npz under any name
    for path in (tmp_path / "old/samples.npz", tmp_path / "old/grid.png"):
        assert run_cli("cache", "sample", entry.name, "--out", path, "--count", 400).exit_code == 0
        get_sample_format(entry).check_writable(path)
    assert len(np.load(tmp_path / "old/samples.npz")["images"]) == 400
    assert Image.open(tmp_path / "old/grid.png").format == "PNG"
    assert_fails(run_cli("cache", "sample", entry.name, "--out", tmp_path / "grid.jpg"), ".png")


def test_cache_remove_and_the_cleanup_of_partial_files_keep_a_users_files(cached_task, cache, tmp_path):
    (entry,) = Cache(cache).list_entries()
    (entry.directory / "notes.txt").write_text(USER_TEXT)
    assert_fails(run_cli("cache", "remove", "--all"), "notes.txt")
    assert entry.test_set_file.exists()
    for name in (".thesis.partial", ".a.csv.0123abcd.partial"):
        (tmp_path / name).touch()
    remove_partial_files(tmp_path)
    assert [path.name for path in tmp_path.glob(".*.partial")] == [".thesis.partial"]
