"""Task directories through `run` and the ingestion program."""

import re
import shutil
import sys
import tarfile

import h5py
import numpy as np
import pytest
from helpers import ROOT, assert_fails, make_blobs, read_json, run_cli, run_python

from pgdl_gan import PgdlError
from pgdl_gan.competition import ingestion
from pgdl_gan.evaluation.results import Results
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.tasks.ground_truth import read_ground_truth
from pgdl_gan.tasks.layout import find_tasks
from pgdl_gan.tasks.models import build_model, define_layer, load_model
from pgdl_gan.tasks.shards import read_split, write_split


def assert_accuracies_match(task):
    ground_truth, training = read_ground_truth(task.ground_truth_path), read_split(task)
    accuracies = {
        directory.name: Classifier(load_model(directory), training.shape).compute_accuracy(training)
        for directory in task.list_model_directories()
    }
    np.testing.assert_allclose(
        ground_truth.align_predictions(accuracies, "loaded"), ground_truth.train_accuracy, atol=1e-3
    )


def test_the_sample_task_is_a_complete_grid_of_converged_models():
    (task,) = find_tasks(ROOT / "sample_data")
    ground_truth = read_ground_truth(task.ground_truth_path)
    assert len(ground_truth.compute_grid_indices()) >= 8 and ground_truth.train_accuracy.min() >= 0.98
    assert sum(path.stat().st_size for path in (ROOT / "sample_data").rglob("*")) < 15e6
    assert_accuracies_match(task)


def test_the_organisers_models_load(shared, tmp_path):
    with tarfile.open(shared / "toy_data.tar.xz") as container:
        container.extractall(tmp_path, filter="data")
    assert_accuracies_match(*find_tasks(tmp_path))


def test_run_ends_with_a_table_scores_and_a_report(trained):
    output, scores = (trained / "output.txt").read_text(), read_json(trained / "out/scores.json")
    assert re.search(
        rf"blobs +synthetic \(default-custom\) +8 +{scores['task_average_score']:.2f} +\S+ +0\.0\d+", output
    )
    page, table = (trained / "out/report.html").read_text(), (trained / "out/blobs.csv").read_text()
    assert table.startswith("model,accuracy,low,high,training_accuracy,verdict,") and "Reliability." in page
    assert page.count('src="data:image/png') == page.count("src=") >= 4 and "h0 and h1" in page


def test_run_needs_no_ground_truth_and_escapes_names(cached_task, tmp_path, no_training):
    task = (cached_task / "input_data/blobs").rename(tmp_path / "<script>$x^$")
    shutil.rmtree(task / "dataset_1/test")
    (task / "model_0").rename(task / "model_<img src=x>")
    (task / ".DS_Store").touch()
    output = run_cli("run", task, "--out", tmp_path / "out").stdout
    assert re.search(r"model_21 +0\.\d+ +0\.\d+ to 0\.\d+", output) and "The best is" in output
    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page and "<img src=x>" not in page and "model_&lt;img" in page
    assert not (tmp_path / "out/scores.txt").exists()


def test_a_nested_task_with_keras_3_weights_and_quoted_numbers_gives_equal_results(
    cached_task, trained, tmp_path, no_training
):
    directory = cached_task / "input_data/blobs/model_3"
    load_model(directory).save_weights(directory / "model.weights.h5")
    (directory / "weights.hdf5").unlink()
    replace_text(directory / "config.json", "4.0", '"4"')
    reference = cached_task / "reference_data/blobs/model_configs.json"
    reference.write_text(re.sub(r'(_acc": )([\d.]+)', r'\1"\2"', reference.read_text()))
    (tmp_path / "unpacked").mkdir()
    cached_task.rename(tmp_path / "unpacked/data")
    assert run_cli("run", tmp_path / "unpacked", "--out", tmp_path / "res/inner").exit_code == 0
    assert read_json(tmp_path / "res/inner/blobs.predict") == read_json(trained / "out/blobs.predict")
    assert run_cli("score", tmp_path / "unpacked", tmp_path / "res", tmp_path / "scores").exit_code == 0
    assert (
        read_json(tmp_path / "scores/scores.json")["task_blobs_score"]
        == read_json(trained / "out/scores.json")["task_blobs_score"]
    )


def test_parallel_evaluation_gives_equal_results(cached_task, trained, tmp_path, monkeypatch, no_training):
    monkeypatch.setattr("pgdl_gan.evaluation.task_evaluator.get_thread_count", lambda _: 4)
    assert run_cli("run", cached_task, "--out", tmp_path / "out").exit_code == 0
    assert (tmp_path / "out/blobs.predict").read_text() == (trained / "out/blobs.predict").read_text()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-50])


def replace_training_set(task, x, y):
    shutil.rmtree(task / "dataset_1/train")
    write_split(task / "dataset_1/train", [(x, y)])


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def link_weights(task):
    with h5py.File(task / "model_3/weights.hdf5", "a") as file:
        del file["dense_0"]
        file["dense_0"] = h5py.ExternalLink(task / "model_0/weights.hdf5", "dense_0")


def insert_nan_weight(task):
    with h5py.File(task / "model_3/weights.hdf5", "a") as file:
        file["dense_0/dense_0/bias:0"][0] = np.nan


def link_outside_task(task):
    outside = (task / "model_3/weights.hdf5").rename(task.parents[2] / "outside.hdf5")
    (task / "model_3/weights.hdf5").symlink_to(outside)


X, Y = make_blobs(50)


@pytest.mark.parametrize(
    ("corrupt_task", "expected_words", "saved_count"),
    [
        (lambda t: shutil.rmtree(t.parents[1]), ["data does not exist"], 0),
        (lambda t: shutil.rmtree(t / "dataset_1"), ["dataset_1/train is missing"], 0),
        (lambda t: truncate_file(t / "dataset_1/train/shard_1.tfrecord"), ["shard_1.tfrecord", "truncated"], 0),
        (lambda t: replace_training_set(t, X[:0], Y[:0]), ["no examples", "dataset_1/train"], 0),
        (lambda t: replace_training_set(t, X * np.nan, Y), ["shard_0.tfrecord", "NaN"], 0),
        (link_outside_task, ["weights.hdf5", "outside its task"], 0),
        (
            lambda t: replace_text(t / "model_3/config.json", "4.0", "5"),
            ["model_3/weights.hdf5", "(64, 4)", "(64, 5)"],
            7,
        ),
        (lambda t: replace_text(t / "model_3/config.json", "Flatten", "Lambda"), ["model_3/config.json", "Lambda"], 7),
        (lambda t: truncate_file(t / "model_3/weights.hdf5"), ["model_3/weights.hdf5"], 7),
        (link_weights, ["model_3/weights.hdf5", "link"], 7),
        (insert_nan_weight, ["model_3", "NaN"], 7),
    ],
)
def test_invalid_input_gives_one_error_and_other_results_are_saved(
    cached_task, tmp_path, no_training, corrupt_task, expected_words, saved_count
):
    corrupt_task(cached_task / "input_data/blobs")
    assert_fails(run_cli("run", cached_task, "--out", tmp_path / "out"), *expected_words)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [len(read_json(path)["models"]) for path in files] == [saved_count] * bool(saved_count)


@pytest.mark.parametrize(
    "definition",
    [
        define_layer("StringLookup", vocabulary="words"),
        define_layer("Activation", activation={"class_name": "f"}),
        define_layer("Activation", activation="os.getcwd"),
    ],
)
def test_a_config_cannot_name_code_or_files(definition):
    with pytest.raises(PgdlError, match=r"may use|not a number, a word"):
        build_model([definition], (3,), "config.json")


def test_only_changed_models_are_reevaluated(cached_task, tmp_path, no_training):
    def run_and_read_results():
        assert run_cli("run", cached_task, "--out", tmp_path / "out").exit_code == 0
        return read_json(tmp_path / "out/results/blobs.synthetic.json")["models"]

    first = run_and_read_results()
    shutil.copy(cached_task / "input_data/blobs/model_0/weights.hdf5", cached_task / "input_data/blobs/model_21")
    second = run_and_read_results()
    assert [name for name in first if first[name] != second[name]] == ["model_21"]
    assert second["model_21"]["value"] == first["model_0"]["value"]


def test_results_of_another_estimator_are_not_reused(cached_task, tmp_path, monkeypatch):
    (task,) = find_tasks(cached_task)
    Results(tmp_path / "r.json", task, ["key"]).complete(lambda _: {"value": 1})
    assert len(Results(tmp_path / "r.json", task, ["key"]).models) == 8
    monkeypatch.setattr("pgdl_gan.evaluation.results.ESTIMATOR_VERSION", "another")
    assert not Results(tmp_path / "r.json", task, ["key"]).models


SUBMISSION = """
import os, numpy as np, tensorflow as tf

def complexity(model, dataset, program_dir, num_models):
    assert num_models == 8 and dataset.element_spec[0].shape.rank is None
    with open(os.path.join(program_dir, "calls"), "a+") as calls:
        calls.write("x")
        calls.flush()
        if calls.tell() == 4:
            os.kill(os.getpid(), 9)
    x, _ = next(iter(dataset.batch(4)))
    with tf.GradientTape() as tape:
        out = model(x, tape=tape)
    jacobian = tape.batch_jacobian(out, model.layers[-1]._last_seen_input)[0]
    np.testing.assert_allclose(tf.transpose(jacobian), model.get_weights()[0], atol=1e-5)
    return np.linalg.norm(model.get_weights()[0] - model.initial_weights[0])
"""


def test_ingestion_provides_the_kits_interface_and_resumes_after_a_kill(trained, tmp_path):
    (tmp_path / "complexity.py").write_text(SUBMISSION)
    command = [
        ROOT / "ingestion_program/ingestion.py",
        trained / "data",
        tmp_path / "out",
        ROOT / "ingestion_program",
        tmp_path,
    ]
    run_python(*command, status=-9)
    assert not (tmp_path / "out/blobs.predict").exists()
    run_python(*command)
    values = read_json(tmp_path / "out/blobs.predict")
    assert list(values) == [f"model_{3 * i}" for i in range(8)] and 0 < values["model_0"] < values["model_21"]
    assert len((tmp_path / "calls").read_text()) == 9
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["blobs.predict"]


@pytest.fixture
def ingest_submission(trained, tmp_path, monkeypatch):
    def run_submission(body):
        (tmp_path / "complexity.py").write_text(f"def complexity(model, dataset):\n    {body}")
        monkeypatch.setattr(sys, "path", sys.path[:])
        try:
            ingestion.run_ingestion(trained / "data", tmp_path / "out", tmp_path, tmp_path)
        finally:
            del sys.modules["complexity"]
        return read_json(tmp_path / "out/blobs.predict")

    return run_submission


def test_an_exceeded_budget_is_recorded_as_in_the_kit(ingest_submission, monkeypatch):
    monkeypatch.setattr(ingestion, "SECONDS_PER_MODEL", 1e-9)
    assert list(ingest_submission("return 1").values()) == [1.0] + ["EXCEEDED"] * 7


@pytest.mark.parametrize(
    ("body", "message"), [("return float('nan')", "is NaN"), ("1 / 0", r"ZeroDivisionError.*line 2")]
)
def test_a_submissions_failure_is_named(ingest_submission, tmp_path, body, message):
    with pytest.raises(PgdlError, match=f"model_0.*{message}"):
        ingest_submission(body)
    assert not (tmp_path / "out/blobs.predict").exists()
