import gc
import json
import os
import shutil

import pytest
from filelock import FileLock
from hypothesis import settings

from pgdl_gan.runtime import start_backend

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers and their children share the cores, which threads would fight for
    os.environ |= dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # XLA's programs run only a few steps here
start_backend()

from helpers import SHARED, TINY, make_blobs, run_cli, write_task  # noqa: E402

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Exclude the imported frameworks from garbage collection, which tracing would trigger many times in each test."""
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has its own empty cache, and none of the user's choices."""
    for name in [name for name in os.environ if name.startswith("PGDL_GAN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PGDL_GAN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def recipe_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "tiny.json"
    path.write_text(json.dumps(TINY))
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, recipe_file):
    """A directory with a task in data/, its set in cache/, and the output of `run` in out/. Tests only read it."""
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "trained"
    with FileLock(root.with_suffix(".lock")):  # the workers share one
        if not (root / "output.txt").exists():
            write_task(root / "data", "blobs", *make_blobs(400))
            options = "--out", root / "out", "--recipe", recipe_file, "--cache", root / "cache"
            result = run_cli("run", root / "data", *options)
            assert result.exit_code == 0, result.output
            (root / "output.txt").write_text(result.output)
    return root


@pytest.fixture
def cached_task(trained, cache, recipe_file, tmp_path, monkeypatch):
    """A copy of that task to change, with its set in this test's cache."""
    shutil.copytree(trained / "cache", cache)
    monkeypatch.setenv("PGDL_GAN_RECIPE", str(recipe_file))
    return shutil.copytree(trained / "data", tmp_path / "data")


@pytest.fixture
def builds(trained, monkeypatch):
    """Records each plan, and replaces its training with a finished set's samples."""
    from pgdl_gan.cache.entries import Cache
    from pgdl_gan.portable.data.test_set import SyntheticTestSet

    plans, finished = [], Cache(trained / "cache").list_entries()[0].load()

    def build(_data, plan, entry, *_):
        plans.append(plan)
        requested = {key: plan.to_json()[key] for key in ("recipe", "request", "budget", "device")}
        meta = finished.meta | requested | {"fingerprint": plan.training_set["fingerprint"]}
        SyntheticTestSet(meta, finished.sources).save(entry.test_set_file)

    monkeypatch.setattr("pgdl_gan.synthesis.worker.build", build)
    return plans


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr("pgdl_gan.synthesis.worker.build", lambda *_: pytest.fail("the set was trained again"))


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED
