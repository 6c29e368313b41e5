import io
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import yaml
from helpers import ROOT, TINY, assert_fails, create_linear_model, make_blobs, read_json, run_cli, run_python

from pgdl_gan import PgdlError, complexity, outputs
from pgdl_gan.cache.entries import Cache
from pgdl_gan.competition.bundle import allocate_fractions, write_submission
from pgdl_gan.competition.hosting import INGESTION_METADATA, SCORING_METADATA
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet
from pgdl_gan.tasks.layout import find_tasks
from pgdl_gan.tasks.models import load_model
from pgdl_gan.tasks.shards import create_shard_dataset

OLD_PYTHON = os.environ.get("PGDL_TEST_PYTHON36")
BUNDLE_OPTIONS = {"measure": "synthetic", "recipe": {}, "budget": None}


@pytest.fixture(scope="module")
def bundle(trained, recipe_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "submission.zip"
    result = run_cli("bundle", trained / "data", "--out", path, "--recipe", recipe_file, "--cache", trained / "cache")
    assert result.exit_code == 0, result.output
    return path


def run_in_kit(zip_file, trained, tmp_path, with_test_sets=True, **options):
    """Unpack into a read-only directory, run from another, and check that the first is unchanged."""
    directory = tmp_path / "submission"
    with zipfile.ZipFile(zip_file) as container:
        container.extractall(
            directory, [name for name in container.namelist() if with_test_sets or not name.startswith("sets/")]
        )
    files = set(directory.rglob("*"))
    for path in (directory, *files):
        path.chmod(0o555)
    arguments = ROOT / "tests/old_kit.py", trained / "data/input_data/blobs", directory
    try:
        stdout, stderr = run_python(*arguments, cwd="/", PYTHONPATH=None, PYTHONDONTWRITEBYTECODE=1, **options)
    finally:
        for path in (directory, *files):
            path.chmod(0o755)
    assert set(directory.rglob("*")) == files
    return json.loads(stdout) if stdout else stderr


def assert_same_gaps(result, trained):
    expected = read_json(trained / "out/blobs.predict")
    assert result["values"] == pytest.approx({name: expected[name] for name in ("model_0", "model_21")}, abs=1e-4)


def test_the_zip_is_reproducible_and_holds_only_code_and_samples(
    bundle, cached_task, tmp_path, monkeypatch, no_training
):
    monkeypatch.setattr("pgdl_gan.cli.bundle.check_submission", lambda *_: None)
    for _ in range(2):
        assert run_cli("bundle", cached_task, "--out", tmp_path / "again.zip").exit_code == 0
    assert (tmp_path / "again.zip").read_bytes() == bundle.read_bytes()
    with zipfile.ZipFile(bundle) as container:
        assert {name for name in container.namelist() if "/" not in name} == {
            "complexity.py",
            "metadata",
            "bundle.json",
        }
        assert yaml.safe_load(container.read("metadata")).keys() == {"description"}
        for name in container.namelist():
            assert not zipfile.is_zipfile(io.BytesIO(container.read(name)))
            assert name.endswith(".py") or not any(word in container.read(name) for word in (b"test_acc", b"blobs"))


def test_bundled_test_sets_give_the_packages_gaps_with_keras_3_models(bundle, trained, tmp_path, cache):
    assert_same_gaps(run_in_kit(bundle, trained, tmp_path), trained)
    assert not cache.exists()


def test_complexity_trains_a_biggan_and_agrees_with_the_bundle(bundle, trained, recipe_file, cache, monkeypatch):
    monkeypatch.setenv("PGDL_GAN_RECIPE", str(recipe_file))
    (task,) = find_tasks(trained / "data")
    gap = complexity(load_model(task.directory / "model_21"), create_shard_dataset(task.list_shards()))
    assert gap == pytest.approx(read_json(trained / "out/blobs.predict")["model_21"], abs=1e-4)
    test_set = Cache(cache).list_entries()[0].load()
    assert list(test_set.sources) == ["gan"] and test_set.meta["reports"]["gan"]["steps"] == TINY["gan"]["steps"]
    with zipfile.ZipFile(bundle) as container:
        samples = np.load(io.BytesIO(container.read(f"sets/{test_set.meta['fingerprint']}/gan.codes.npy")))
    np.testing.assert_array_equal(samples, test_set.sources["gan"].codes)


def test_a_bundle_without_a_test_set_trains_with_tf_keras_models_and_an_unwritable_cache(bundle, trained, tmp_path):
    (tmp_path / "file").touch()
    options = {"TF_USE_LEGACY_KERAS": 1, "TF_ENABLE_ONEDNN_OPTS": None, "PGDL_GAN_CACHE": tmp_path / "file/cache"}
    result = run_in_kit(bundle, trained, tmp_path, with_test_sets=False, **options)
    assert result["model"].startswith("tf_keras")
    assert_same_gaps(result, trained)


@pytest.mark.skipif(not OLD_PYTHON, reason="set PGDL_TEST_PYTHON36 to a Python 3.6 that has TensorFlow 2.2")
def test_the_competitions_image(bundle, trained, tmp_path):
    result = run_in_kit(bundle, trained, tmp_path / "with", interpreter=OLD_PYTHON)
    assert_same_gaps(result, trained)
    assert "pgdl-gan bundle DATA" in run_in_kit(
        bundle, trained, tmp_path / "without", False, interpreter=OLD_PYTHON, status=1
    )


def test_a_baseline_bundles_without_data_and_runs_without_scipy(trained, tmp_path):
    assert run_cli("bundle", "--out", tmp_path / "r.zip", "--measure", "kv-margin").exit_code == 0
    assert run_cli("run", trained / "data", "--out", tmp_path / "out", "--measure", "kv-margin").exit_code == 0
    assert run_in_kit(tmp_path / "r.zip", trained, tmp_path)["values"]["model_0"] == pytest.approx(
        read_json(tmp_path / "out/blobs.predict")["model_0"]
    )


def test_a_bundle_that_does_not_run_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("pgdl_gan.competition.bundle.ENTRY_POINT", "raise ValueError('broken')")
    assert_fails(run_cli("bundle", "--out", tmp_path / "out/b.zip"), "self-check", "broken")
    assert not list((tmp_path / "out").iterdir())


def test_test_sets_are_subsampled_to_fit(trained):
    small = Cache(trained / "cache").list_entries()[0].load()
    samples = Samples._make(np.concatenate([array] * 10) for array in small.sources["gan"])
    noise = np.random.default_rng(0).integers(256, size=samples.codes.shape, dtype="uint8")
    large = SyntheticTestSet(small.meta, {"gan": samples._replace(codes=noise)})
    small = small.subsample(0.3)
    sets, file = {"small": small, **{f"large{i}": large for i in range(5)}}, io.BytesIO()
    fractions = write_submission(file, BUNDLE_OPTIONS, sets, 1_500_000)
    assert 1_350_000 < len(file.getvalue()) <= 1_500_000
    assert fractions["small"] == 1 and 0.2 < fractions["large0"] < 0.9
    assert allocate_fractions({"a": 10, "b": 100, "c": 200}, 110) == {"a": 1, "b": 0.5, "c": 0.25}
    with pytest.raises(PgdlError, match="do not fit"):
        write_submission(file, BUNDLE_OPTIONS, sets, 100_000)


def test_a_hosted_competition_runs_and_hides_the_ground_truth(cached_task, tmp_path, monkeypatch):
    (cached_task / "reference_data/blobs/model_configs.json").rename(
        cached_task / "input_data/blobs/model_configs.json"
    )
    long_name = "a_task_whose_name_is_longer_than_any_column"
    shutil.copytree(cached_task / "input_data/blobs", cached_task / "input_data" / long_name)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.21.3")
    assert "queue of your own" in run_cli("bundle", cached_task, "--competition", "--out", tmp_path / "c.zip").stdout
    outputs.BUNDLE.check_writable(tmp_path / "c.zip")
    platform_directory = tmp_path / "platform"
    with zipfile.ZipFile(tmp_path / "c.zip") as container:
        container.extractall(platform_directory)
        assert not [name for name in container.namelist() if "/test/" in name]
        assert [name for name in container.namelist() if "model_configs" in name] == [
            f"reference_data/{name}/model_configs.json" for name in (long_name, "blobs")
        ]
    description = yaml.safe_load((platform_directory / "competition.yaml").read_text())
    assert description["docker_image"] == "tensorflow/tensorflow:2.21.0"
    with zipfile.ZipFile(platform_directory / description["phases"][0]["starting_kit"]) as container:
        container.extractall(tmp_path / "entry")
    (tmp_path / "entry/pgdl_gan").mkdir()  # a submission's own copy must run, not the host's
    (tmp_path / "entry/pgdl_gan/__init__.py").write_text("OWN = True")
    with (tmp_path / "entry/complexity.py").open("a") as file:
        file.write("from pgdl_gan import OWN")
    (platform_directory / "reference_data").rename(tmp_path / "ref")
    program = platform_directory / "ingestion_program"
    run_python(
        program / "ingestion.py",
        platform_directory / "input_data",
        tmp_path / "res",
        program,
        tmp_path / "entry",
        cwd="/",
    )
    (tmp_path / "res/blobs.predict").unlink()  # Codabench publishes nothing after a non-zero status
    run_python(platform_directory / "scoring_program/score.py", tmp_path, tmp_path / "scores", cwd="/")
    columns, scores = description["leaderboards"][0]["columns"], read_json(tmp_path / "scores/scores.json")
    assert all(column["key"] in scores and max(len(column["key"]), len(column["title"])) <= 36 for column in columns)
    assert scores["task_blobs_score"] < 0 <= scores[columns[1]["key"]] == scores[f"task_{long_name}_score"]
    assert [(ROOT / f"{name}_program/metadata").read_text() for name in ("ingestion", "scoring")] == [
        INGESTION_METADATA,
        SCORING_METADATA,
    ]


def test_a_submission_never_has_a_backbone(cached_task, tmp_path, monkeypatch, no_training):
    assert_fails(run_cli("bundle", cached_task, "--out", tmp_path / "b.zip", "--backbone", "any"), "training set alone")
    (tmp_path / "r.json").write_text(json.dumps(TINY | {"backbone": "any"}))
    x, y = make_blobs(400)
    expected = complexity(create_linear_model(x, y), (x, y))
    monkeypatch.setenv("PGDL_GAN_RECIPE", str(tmp_path / "r.json"))
    assert complexity(create_linear_model(x, y), (x, y)) == expected
