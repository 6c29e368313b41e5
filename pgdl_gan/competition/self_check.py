"""Tests a submission: unpacks it in a temporary directory, and runs it in a process that imports the zip's code."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from pgdl_gan.portable.errors import PgdlError, exit_on_error
from pgdl_gan.portable.schema import TEST_SET_FILE
from pgdl_gan.runtime import start_backend
from pgdl_gan.tasks.layout import Task

UNAVAILABLE_MODULES = ("click", "jax", "jinja2", "matplotlib", "pandas", "PIL", "scipy", "sklearn", "torch", "yaml")
"""Modules that may be installed here, but are neither in a bundle nor dependencies of TensorFlow."""


def check_submission(file: IO[bytes], tasks: Sequence[Task]) -> None:
    """Evaluate each task's smallest model. With no task, train briefly on random data and evaluate a random model."""
    with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(file) as container:
        container.extractall(directory)
        cache_directory = Path(directory, "cache")
        command = [sys.executable, "-m", __name__, *(str(task.directory) for task in tasks)]
        environment = os.environ | {
            "PGDL_GAN_CACHE": str(cache_directory),
            "PGDL_GAN_RECIPE": "flow",
            "PGDL_GAN_BUDGET": "2s",
            "PYTHONSAFEPATH": "",
            "CUDA_VISIBLE_DEVICES": "-1",
            "KERAS_BACKEND": "tensorflow",
        }
        child = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
        if child.returncode:
            cause = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1].removeprefix("Error: ")
            raise PgdlError(f"The bundle failed its self-check, and was not written: {cause}")
        if tasks and any(cache_directory.glob(f"*/{TEST_SET_FILE}")):
            raise PgdlError("The bundle did not match its synthetic test set to the training set, and was not written.")


def _generate_cases(tasks: Sequence[Task]) -> Iterator[tuple[Any, Any]]:
    """Yield the arguments of `complexity`."""
    import numpy as np

    from pgdl_gan.tasks.models import build_model, define_layer, load_model
    from pgdl_gan.tasks.shards import create_shard_dataset

    for task in tasks:
        smallest = min(
            task.list_model_directories(),
            key=lambda directory: sum(path.stat().st_size for path in directory.iterdir()),
        )
        yield load_model(smallest), create_shard_dataset(task.list_shards())
    if not tasks:
        layers = [
            define_layer("Conv2D", filters=4, kernel_size=3),
            define_layer("Flatten"),
            define_layer("Dense", units=2),
        ]
        dataset = np.random.default_rng(0).random((200, 4, 4, 3)), np.arange(200) % 2
        yield build_model(layers, (4, 4, 3), "the self-check"), dataset


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(UNAVAILABLE_MODULES))  # type: ignore[arg-type]  # None makes an import fail
    start_backend()
    with exit_on_error():
        from complexity import complexity

        for case in _generate_cases([Task(Path(argument)) for argument in sys.argv[1:]]):
            if not math.isfinite(value := complexity(*case)):
                raise PgdlError(f"complexity returned {value}.")
