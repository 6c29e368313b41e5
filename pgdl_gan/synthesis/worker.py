"""Runs a build, in a child process if the caller's process cannot train or would be slow.

TensorFlow selects its CPU kernels at import. Without oneDNN, the same budget gives less than half the training steps.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pgdl_gan.cache.entries import CacheEntry
from pgdl_gan.config.plan import Plan
from pgdl_gan.data.training_set import TrainingSet
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.disk_array import DiskArray, iter_chunks
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.runtime import start_backend

if TYPE_CHECKING:
    from pgdl_gan.training.backend_base import Backend


def _build_in_process(
    data: TrainingSet, plan: Plan, entry: CacheEntry, elapsed_seconds: float, backend: Backend
) -> None:
    from pgdl_gan.synthesis import builder

    builder.build(data, plan, entry, elapsed_seconds, backend)


def build(data: TrainingSet, plan: Plan, entry: CacheEntry, elapsed_seconds: float, backend: Backend) -> None:
    """Execute `plan` in `entry`, whose lock the caller holds. `elapsed_seconds` count against the budget."""
    has_fast_kernels = "TF_ENABLE_ONEDNN_OPTS" in os.environ or "tensorflow" not in sys.modules
    if backend.can_train and (backend.on_gpu or backend.replicas > 1 or has_fast_kernels):
        return _build_in_process(data, plan, entry, elapsed_seconds, backend)
    job = {"plan": plan.to_json(), "entry": str(entry.directory), "started": time.time() - elapsed_seconds}
    with tempfile.TemporaryDirectory() as directory:
        chunks = list(iter_chunks(len(data.labels), data.codes.nbytes // len(data.labels)))
        for index, chunk in enumerate(chunks):
            archive.save(Path(directory, f"{index}.npz"), {}, {"codes": data.codes[chunk]})
        arrays = {"labels": data.labels, "is_repeat": data.is_repeat}
        archive.save(Path(directory, "job.npz"), job | {"files": len(chunks)}, arrays)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment |= {"CUDA_VISIBLE_DEVICES": "-1"} if backend.can_train else {"KERAS_BACKEND": "tensorflow"}
        command = [sys.executable, "-m", __name__, directory]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        ) as child:
            assert child.stdout
            message = child.stdout.read()
            status = child.wait()
    if status:
        raise PgdlError(message.strip() or f"Training ended with status {status}. Repeat the call to resume it.")
    return None


def _exit_with_parent() -> None:
    """Exit when standard input closes. The parent holds the entry's lock, so the child must not outlive it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(directory: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    start_backend()
    from pgdl_gan.training.backend import create_backend

    try:
        job, arrays = archive.load(directory / "job.npz")
        codes = DiskArray(archive.load(directory / f"{index}.npz")[1]["codes"] for index in range(job["files"]))
        plan = Plan.from_json(job["plan"])
        data = TrainingSet(plan.training_set, codes, np.asarray(arrays["labels"]), arrays["is_repeat"])
        _build_in_process(data, plan, CacheEntry(Path(job["entry"])), time.time() - job["started"], create_backend())
    except PgdlError as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
