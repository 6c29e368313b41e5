"""Cache hits, cache misses and recovery from failures."""

import errno
import json
import math
import os
import signal
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    QUICK,
    assert_fails,
    create_linear_model,
    make_blobs,
    read_json,
    run_cli,
    run_python,
    start_python,
    wait_for_exit,
)

from pgdl_gan import PgdlError, predict_accuracy
from pgdl_gan.cache.entries import Cache, format_entry_name
from pgdl_gan.config.settings import load_settings
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.pixels import standardize
from pgdl_gan.portable.data.readers import read_once
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.synthesis import worker
from pgdl_gan.synthesis.provider import get_or_build_entry

X, Y = make_blobs(400)
MODEL = create_linear_model(X, Y, 1)


def test_hits_and_misses(builds):
    def is_cache_miss(dataset=(X, Y), **options):
        options.setdefault("budget", "5m")
        before = len(builds)
        predict_accuracy(MODEL, dataset, **options)
        return len(builds) > before

    assert is_cache_miss(budget="5m")
    assert not is_cache_miss(tf.data.Dataset.from_tensor_slices((X[::-1], Y[::-1])).batch(7))
    assert not is_cache_miss(budget="1m")
    assert is_cache_miss(budget="6m")
    assert is_cache_miss((X + 1e-3 * (np.arange(X.size) == 99).reshape(X.shape), Y))
    assert is_cache_miss((X, np.where(np.arange(400) == 0, (Y[0] == 0) * 1, Y)))
    assert is_cache_miss(recipe="flow") and not is_cache_miss(recipe="FLOW")
    assert is_cache_miss(recipe={"base": "flow", "flow": {"rate": 0.0031}})
    assert is_cache_miss(recipe={"seed": 1})


def test_the_set_trained_on_more_examples_is_preferred_on_any_hardware(builds, cache):
    training = read_once((X, Y))
    local_entry = get_or_build_entry(training, load_settings(recipe="flow", budget="1m"))
    test_set, gpu_entry = (
        local_entry.load(),
        Cache(cache).get_entry(format_entry_name(training.fingerprint, "f" * 8, 480)),
    )
    local_meta, arrays = archive.load(local_entry.test_set_file)
    archive.save(local_entry.test_set_file, local_meta | {"reports": {"flow": {"steps": 100}}}, arrays)
    for steps, expected_entry in ((1, local_entry), (10**6, gpu_entry)):
        meta = test_set.meta | {
            "device": "gpu",
            "budget": 480,
            "reports": test_set.meta["reports"] | {"flow": {"steps": steps}},
        }
        SyntheticTestSet(meta, test_set.sources).save(gpu_entry.test_set_file)
        assert get_or_build_entry(training, load_settings(recipe="flow")) == expected_entry
    assert len(builds) == 1


SOUND_QUALITY = {"copying": 0.0, "variety": 1.0, "coverage": 0.8, "fidelity": 0.9, "distance": 0.1}
UNDERTRAINED = {"reports": {"gan": {"steps": 5, "quality": SOUND_QUALITY | {"coverage": 0.1}}}}


@pytest.mark.parametrize(
    ("gan_metadata", "is_rebuilt"),
    [
        ({"left_out": {"gan": "the budget is too short for it"}}, True),
        (UNDERTRAINED, True),
        ({"reports": {"gan": {"steps": 5, "quality": SOUND_QUALITY | {"fidelity": 0.3}}}}, True),
        ({"reports": {"gan": {"steps": 5, "quality": SOUND_QUALITY}, "flow": {"steps": 5}}}, True),
        ({"reports": {"gan": {"steps": 5, "quality": SOUND_QUALITY}}}, False),
        ({"reports": {"gan": UNDERTRAINED["reports"]["gan"] | {"steps": 200_000}}}, False),
        ({"reports": {"gan": {"steps": 5, "checks": [{"copying": 0.5}]}}, "left_out": {"gan": "it copies"}}, False),
    ],
)
def test_an_undertrained_set_is_rebuilt_once_for_a_call_with_no_budget(builds, monkeypatch, gan_metadata, is_rebuilt):
    build = worker.build

    def build_with_metadata(data, plan, entry, *arguments):
        build(data, plan, entry, *arguments)
        meta, arrays = archive.load(entry.test_set_file)
        archive.save(entry.test_set_file, meta | {"reports": {}, "left_out": {}} | gan_metadata, arrays)

    monkeypatch.setattr(worker, "build", build_with_metadata)
    training = read_once((X, Y))
    for budget, max_budget in (("45s", math.inf), ("45s", math.inf), (None, 135), (None, 135), *[(None, math.inf)] * 2):
        entry = get_or_build_entry(training, load_settings(budget=budget), max_budget=max_budget)
    assert [plan.budget for plan in builds] == ([45, 135, 1200] if is_rebuilt else [45])
    assert entry.read_metadata()["budget"] == builds[-1].budget


def test_a_seed_of_zero_overrides_the_recipes_seed(builds, trained, tmp_path):
    (tmp_path / "recipe.json").write_text('{"seed": 7}')
    for arguments in (["--seed", 0], []):
        assert run_cli("train", trained / "data", "--recipe", tmp_path / "recipe.json", *arguments).exit_code == 0
    assert [plan.recipe.seed for plan in builds] == [0, 7]


def test_an_edited_recipe_is_never_served_as_the_default(builds, cache):
    training = read_once((X, Y))
    default = get_or_build_entry(training, load_settings())
    recipe = json.loads(run_cli("cache", "show", default.name).stdout.partition("Recipe:")[2])
    assert get_or_build_entry(training, load_settings(recipe=recipe)) == default
    edited = get_or_build_entry(training, load_settings(recipe=recipe | {"samples": 7}, budget="1h"))
    assert (
        edited.read_metadata()["recipe"]["name"] == "default-custom"
        and get_or_build_entry(training, load_settings()) == default
    )


def test_a_dataset_augmented_on_each_pass_trains_once_and_is_not_mistaken_for_another(builds):
    def augment_dataset(x):
        noisy = tf.data.Dataset.from_tensor_slices((x, Y)).map(
            lambda a, b: (a + tf.random.normal(tf.shape(a), 0, 0.1), b)
        )
        return noisy.map(lambda a, b: (tf.image.per_image_standardization(a), b))

    for x in (X, X, standardize(X.transpose(0, 2, 1, 3))):
        predict_accuracy(lambda batch: np.ones((len(batch), 4)), augment_dataset(x))
    assert [plan.changes_each_pass for plan in builds] == [True, True]


def test_a_memory_error_is_not_treated_as_corruption(cached_task, cache, monkeypatch, no_training, tmp_path):
    before = sorted(cache.rglob("*"))

    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr(np.lib.format, "read_array", raise_memory_error)
    assert_fails(run_cli("run", cached_task, "--out", tmp_path / "out"), "Out of memory")
    assert sorted(cache.rglob("*")) == before


@pytest.mark.parametrize(
    "position", [None, 0.3, 0.6, 0.9, 0.99], ids=lambda p: f"bit flip at {p}" if p else "truncated"
)
def test_a_corrupt_set_is_quarantined_and_rebuilt(builds, cache, position, capsys):
    expected, (path,) = predict_accuracy(MODEL, (X, Y)), cache.glob("*/evidence.npz")
    content = bytearray(path.read_bytes())
    if position:
        content[int(position * (len(content) - 2000))] ^= 4
    path.write_bytes(content if position else content[:5000])
    assert predict_accuracy(MODEL, (X, Y)) == expected
    assert len(builds) == 2 and len(list(cache.glob("*/evidence.npz.damaged-*"))) == 1
    assert "will be rebuilt" in capsys.readouterr().err


def test_every_bit_flip_in_an_archive_is_detected_or_harmless(tmp_path):
    path = tmp_path / "a.npz"
    archive.save(path, {"a": 1}, {"x": np.arange(3), "y": np.ones(2)})
    content = path.read_bytes()
    for position in range(len(content)):
        path.write_bytes(content[:position] + bytes([content[position] ^ 1 << position % 8]) + content[position + 1 :])
        try:
            meta, arrays = archive.load(path)
        except PgdlError:
            continue
        assert (meta["a"], arrays["x"].tolist(), arrays["y"].tolist()) == (1, [0, 1, 2], [1, 1])


def test_a_newer_format_is_refused_and_not_modified(cached_task, cache, monkeypatch, no_training):
    (path,) = cache.glob("*/evidence.npz")
    with monkeypatch.context() as patch:
        content = archive.load(path)
        patch.setattr("pgdl_gan.portable.schema.FORMAT_VERSION", 99)
        archive.save(path, *content)
    before = path.read_bytes()
    with pytest.raises(PgdlError, match="format 99"):
        predict_accuracy(MODEL, (X, Y))
    assert path.read_bytes() == before and "newer format" in run_cli("cache", "list").output


def test_a_full_disk_or_an_unwritable_cache_is_reported_and_leaves_no_partial_file(
    builds, cache, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    with pytest.raises(PgdlError, match=r"cache directory.*PGDL_GAN_CACHE"):
        predict_accuracy(MODEL, (X, Y), cache=tmp_path / "file" / "cache")

    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(PgdlError, match=r"plan\.json: No space left"):
        predict_accuracy(MODEL, (X, Y))
    assert not list(cache.glob("*/*"))


READ_ONLY_SCRIPT = """
import sys, helpers, pgdl_gan
x, y = helpers.make_blobs(400)
print(pgdl_gan.predict_accuracy(helpers.create_linear_model(x, y), (x, y)).sources)
try:
    pgdl_gan.predict_accuracy(helpers.create_linear_model(x, y), (x[1:], y[1:]))
except pgdl_gan.PgdlError as error:
    print(error)
"""


def test_a_read_only_cache_serves_its_sets_and_is_named_on_a_miss(cached_task, cache):
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)
    # Root ignores permissions unless it gives up that capability.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    program, *arguments = *prefix, sys.executable, "-c", READ_ONLY_SCRIPT
    hit, miss = run_python(*arguments, interpreter=program)[0].splitlines()
    assert "gan" in hit and f"Cannot write to the cache directory {cache}: Permission denied" in miss


KILL_SCRIPT = """
import os, signal, sys
from pathlib import Path
from pgdl_gan.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
replace = Path.replace
def replace_or_kill(self, target):
    if target.name == os.environ["KILL_AT"]:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return replace(self, target)
Path.replace = replace_or_kill
main(sys.argv[1:])
"""


def test_killed_while_training_sampling_and_writing_it_resumes_to_the_same_set(trained, recipe_file, cache):
    command = ["train", trained / "data", "--recipe", recipe_file]
    for name, signal_number, status in (
        ("gan.checkpoint.npz", signal.SIGKILL, -9),
        ("gan.answered-0.npz", signal.SIGINT, 130),
        ("evidence.npz", signal.SIGKILL, -9),
    ):
        _, stderr = wait_for_exit(
            start_python("-c", KILL_SCRIPT, *command, KILL_AT=name, SIGNAL=int(signal_number)), status
        )
        assert "Traceback" not in stderr and not list(cache.glob("*/evidence.npz"))
    assert "unfinished" in run_cli("cache", "list").output
    assert "Resuming" in run_cli(*command).stderr
    resumed, uninterrupted = (
        Cache(directory).list_entries()[0].load().to_arrays() for directory in (cache, trained / "cache")
    )
    for key, value in uninterrupted.items():
        np.testing.assert_allclose(resumed[key].astype(float), value.astype(float), atol=1e-2, err_msg=key)
    assert sorted(path.name for path in cache.glob("*/*")) == ["evidence.npz", "gan-1.npz", "judge.npz", "plan.json"]


LOCK_SCRIPT = """
import pathlib, sys, time
from pgdl_gan.cache.entries import CacheEntry
with CacheEntry(pathlib.Path(sys.argv[1])).acquire_lock():
    print(flush=True)
    time.sleep(300)
"""


def test_two_processes_train_once_and_a_killed_lock_holder_blocks_nobody(trained, builds, cache, tmp_path):
    recipe_file = tmp_path / "recipe.json"
    recipe_file.write_text(json.dumps(QUICK))
    run_cli("train", trained / "data", "--recipe", recipe_file, "--cache", tmp_path / "other")  # only for the name
    name = Cache(tmp_path / "other").list_entries()[0].name
    holder = start_python("-c", LOCK_SCRIPT, cache / name)
    holder.stdout.readline()
    processes = [
        start_python("-m", "pgdl_gan", "train", trained / "data", "--recipe", recipe_file, TF_CPP_MIN_LOG_LEVEL=None)
        for _ in range(2)
    ]
    assert all(process.stderr.readline().startswith("Waiting") for process in processes), "or TensorFlow was noisy"
    holder.kill()
    holder.communicate()
    assert sum("Building a synthetic test set" in wait_for_exit(process)[1] for process in processes) == 1


def test_list_show_export_import_sample_and_remove(cached_task, cache, tmp_path, no_training):
    (entry,), other = Cache(cache).list_entries(), tmp_path / "laptop"
    (cache / "notes").mkdir()
    assert "400 of 8x8x1, 3 classes" in run_cli("cache", "list").output
    assert "copying" in run_cli("cache", "show", entry.name[:6]).output
    assert run_cli("cache", "export", "--out", tmp_path / "sets.zip").exit_code == 0
    assert "Imported" in run_cli("cache", "import", tmp_path / "sets.zip", "--cache", other).output
    assert "already exists" in run_cli("cache", "import", tmp_path / "sets.zip", "--cache", other).output
    assert predict_accuracy(MODEL, (X, Y), cache=other) == predict_accuracy(MODEL, (X, Y))
    assert (
        run_cli("cache", "sample", entry.name, "--out", tmp_path / "s.npz", "--count", 300, "--cache", other).exit_code
        == 0
    )
    samples = np.load(tmp_path / "s.npz")
    assert np.mean(create_linear_model(X, Y)(samples["images"]).argmax(1) == samples["labels"]) > 0.6
    assert_fails(run_cli("cache", "remove", "../laptop"), "found 0")
    assert run_cli("cache", "remove", "--all").exit_code == 0
    assert [path.name for path in cache.glob("[!.]*")] == ["notes"]


def test_an_untrusted_export_is_validated(trained, cache, tmp_path):
    (entry,) = Cache(trained / "cache").list_entries()
    meta, arrays = archive.load(entry.test_set_file)
    archive.save(tmp_path / "labels.npz", meta, arrays | {"gan.labels": arrays["gan.labels"] + 50})
    np.savez(tmp_path / "pickle.npz", meta=np.array([{}], object))
    for name, source, message in (
        ("../escaped.npz", entry.test_set_file, "escaped"),
        (f"{entry.name}/evidence.npz", tmp_path / "labels.npz", "gan labels"),
        (f"{entry.name}/evidence.npz", tmp_path / "pickle.npz", "allow_pickle"),
    ):
        with zipfile.ZipFile(tmp_path / "bad.zip", "w") as container:
            container.writestr(name, source.read_bytes())
        assert_fails(run_cli("cache", "import", tmp_path / "bad.zip"), "bad.zip", message)
    assert not Cache(cache).list_entries()


def test_imported_samples_are_validated_and_a_later_import_invalidates_results(trained, tmp_path):
    def import_samples(images, labels):
        np.savez(tmp_path / "mine.npz", images=images, labels=labels)
        return run_cli("cache", "import", tmp_path / "mine.npz", "--data", trained / "data")

    def run_and_read_result():
        assert run_cli("run", trained / "data", "--out", tmp_path / "out", "--budget", "10s").exit_code == 0
        return read_json(tmp_path / "out/results/blobs.synthetic.json")["models"]["model_21"]

    x, y = make_blobs(3000, 5)
    assert_fails(import_samples(x * 255, y), "mine.npz", "range")
    assert_fails(import_samples(x[:, :4], y), "shape")
    assert_fails(import_samples(x, y + 1), "classes")
    assert_fails(import_samples(X, Y), "copies")
    assert import_samples(x[..., 0], y).exit_code == 0
    first, test_accuracy = (
        run_and_read_result(),
        read_json(trained / "data/reference_data/blobs/model_configs.json")["21"]["metrics"]["test_acc"],
    )
    assert first["low"] < test_accuracy < first["high"] and "imported" in first["by_source"]
    assert import_samples(*make_blobs(3000, 6)).exit_code == 0
    assert run_and_read_result()["by_source"]["imported"] != first["by_source"]["imported"]
