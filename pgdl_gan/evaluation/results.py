"""The results of a task's models, saved as each one finishes."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pgdl_gan import outputs
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import ESTIMATOR_VERSION
from pgdl_gan.portable.files import read_json
from pgdl_gan.progress import get_eta_tracker, show_progress
from pgdl_gan.tasks.layout import Task, compute_file_signature

Result = dict[str, Any]
"""A model's "value", and any other fields that its measure reports."""

MAX_UNTHROTTLED_SAVES = 100
SAVE_INTERVAL_SECONDS = 2
"""The file is rewritten after each of the first models, and then at most this often."""


def get_results_path(output_directory: Path, task_name: str, results_name: str) -> Path:
    return output_directory / "results" / f"{task_name}.{results_name}.json"


def check_results_writable(output_directory: Path, tasks: Iterable[Task], *results_names: str) -> None:
    for task in tasks:
        outputs.RESULTS.check_writable(*(get_results_path(output_directory, task.name, name) for name in results_names))


def evaluate_timed(evaluate_model: Callable[[Path], Result], model_directory: Path) -> Result:
    start = time.monotonic()
    return evaluate_model(model_directory) | {"seconds": time.monotonic() - start}


class Results:
    """A JSON file of results. Each is valid while `key`, the estimator, the shards and its model are unchanged."""

    def __init__(self, path: Path, task: Task, key: list[Any]) -> None:
        outputs.RESULTS.check_writable(path)
        self.path, self.task, self.directories = path, task, task.list_model_directories()
        self.key = [key, compute_file_signature(task.list_shards()), ESTIMATOR_VERSION]
        self._signatures = {
            directory.name: compute_file_signature(sorted(directory.iterdir())) for directory in self.directories
        }
        self.models = self._load_valid_results()
        self.failures: dict[str, str] = {}
        self._lock, self._eta_tracker = threading.Lock(), get_eta_tracker()
        self._saved_count = len(self.models)
        self._last_save_time = self._last_result_time = time.monotonic()

    def _load_valid_results(self) -> dict[str, Result]:
        try:
            content = read_json(self.path)
            stored = content["models"] if content["key"] == self.key else {}
            return {
                name: stored[name]
                for name, signature in self._signatures.items()
                if name in stored and stored[name]["stamp"] == signature
            }
        except (PgdlError, KeyError, TypeError):
            return {}

    @property
    def pending_directories(self) -> list[Path]:
        """The directories of the models that have neither a result nor a failure."""
        return [path for path in self.directories if path.name not in self.models and path.name not in self.failures]

    @property
    def seconds(self) -> float:
        return sum(result["seconds"] for result in self.models.values())

    def get_values(self, field: str = "value") -> dict[str, Any]:
        return {name: result[field] for name, result in self.models.items()}

    def record(self, directory: Path, result: Result) -> None:
        """Add the `result` of the model in `directory`. Thread-safe."""
        with self._lock:
            models = self.models | {directory.name: result | {"stamp": self._signatures[directory.name]}}
            self.models = {name: models[name] for name in self._signatures if name in models}
            now = time.monotonic()
            self._eta_tracker.record_model(now - self._last_result_time)
            self._last_result_time = now
        if len(self.models) <= MAX_UNTHROTTLED_SAVES or now - self._last_save_time > SAVE_INTERVAL_SECONDS:
            self.save()

    def complete(
        self,
        evaluate_model: Callable[[Path], Result],
        stop: Callable[[], bool] = lambda: False,
        thread_count: int = 1,
        directories: Iterable[Path] | None = None,
    ) -> None:
        """Evaluate the models in `directories`, by default all pending ones, in parallel threads until `stop()`.

        A model that raises `PgdlError` is added to `failures`, and the others continue.
        """
        queue = deque(self.pending_directories if directories is None else directories)
        self._eta_tracker.model_count = max(self._eta_tracker.model_count - len(self.models), 0)

        def get_next_directory() -> Path | None:
            with self._lock:
                return queue.popleft() if queue else None

        def process_queue() -> None:
            try:
                while not stop() and (directory := get_next_directory()):
                    update_progress(len(self.models) / len(self.directories), directory.name)
                    try:
                        result = evaluate_timed(evaluate_model, directory)
                    except PgdlError as error:
                        self.failures[directory.name] = str(error)
                    else:
                        self.record(directory, result)
            finally:  # after an interruption, the other threads start no new model
                with self._lock:
                    queue.clear()

        try:
            with (
                show_progress(f"{self.task.name} models") as update_progress,
                ThreadPoolExecutor(thread_count) as executor,
            ):
                futures = [executor.submit(process_queue) for _ in range(thread_count - 1)]
                process_queue()
                for future in futures:
                    future.result()
        finally:
            self.save()

    def save(self) -> None:
        """Write the file if there are unsaved results."""
        with self._lock:
            if len(self.models) > self._saved_count:
                outputs.RESULTS.save_json(self.path, {"key": self.key, "models": self.models})
                self._saved_count, self._last_save_time = len(self.models), time.monotonic()

    def raise_failures(self) -> None:
        """Raise one `PgdlError` that lists each distinct failure with its models, if any model failed."""
        models_by_cause: dict[str, list[str]] = {}
        for name in (name for name in self._signatures if name in self.failures):
            models_by_cause.setdefault(self.failures[name], []).append(name)
        lines = [f"{self.task.name}/{', '.join(names)}: {cause}" for cause, names in models_by_cause.items()]
        if lines and self.models:
            lines.append(f"The other {len(self.models)} results are saved in {self.path}. Fix this and run again.")
        if lines:
            raise PgdlError("\n".join(lines))
