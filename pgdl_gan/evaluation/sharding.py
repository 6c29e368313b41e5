"""Shards a task's models among the workers of a `tf.distribute` cluster.

The chief broadcasts the names of the pending models and the synthetic test set. Each worker evaluates the shards of its
own replicas, and an all-gather returns the results to the chief, which alone writes files.
"""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from pgdl_gan.config.settings import Settings
from pgdl_gan.evaluation.results import Result, evaluate_timed
from pgdl_gan.evaluation.task_evaluator import TaskEvaluator, create_task_evaluator, get_thread_count
from pgdl_gan.portable import archive
from pgdl_gan.portable.console import log_message
from pgdl_gan.portable.data.test_set import parse_test_set
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.tasks.layout import Task
from pgdl_gan.training.backend_tensorflow import DistributedBackend


class ShardedEvaluation:
    def __init__(self, backend: DistributedBackend, measure: str) -> None:
        self.backend, self.strategy, self.measure = backend, backend.strategy, measure
        self._is_connected = True

    def _select_local_shard(self, model_names: Sequence[str]) -> list[str]:
        replica_ids = self.strategy.experimental_local_results(
            self.strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        )
        return [name for index, name in enumerate(model_names) if index % self.backend.replicas in replica_ids]

    def _gather_results(self, local_results: dict[str, Result]) -> dict[str, Result]:
        """Return the results of all workers. Each replica contributes one line of JSON, as 32-bit code points."""
        code_points = np.frombuffer(f"{json.dumps(local_results)}\n".encode("utf-32-le"), "<i4")
        values = self.strategy.experimental_distribute_values_from_function(lambda _: tf.constant(code_points))
        lines = self.strategy.gather(values, axis=0).numpy().tobytes().decode("utf-32-le").splitlines()
        return {name: result for line in lines for name, result in json.loads(line).items()}

    def evaluate_task(self, evaluator: TaskEvaluator, output_directory: Path) -> None:
        """On the chief, save the results that the cluster computes. Models that failed anywhere stay pending."""
        task, uses_test_set = evaluator.task, self.measure == SYNTHETIC
        results = evaluator.load_results(output_directory, self.measure, uses_test_set)
        model_names = [directory.name for directory in results.pending_directories]
        if not model_names or not self._is_connected:
            return
        job: dict[str, Any] = {"task": task.name, "models": model_names}
        if uses_test_set:
            job["test_set"] = np.frombuffer(evaluator.test_set.to_bytes(), np.uint8)
        try:
            self.backend.share(job)
            shard = [task.directory / name for name in self._select_local_shard(model_names)]
            try:
                results.complete(
                    partial(evaluator.measure_model, self.measure),
                    thread_count=get_thread_count(task),
                    directories=shard,
                )
            finally:  # the workers wait in this collective, even if the chief cannot save its results
                remote_results = self._gather_results({})
        except tf.errors.OpError:
            log_message("The connection to a worker was lost. The chief evaluates the remaining models.")
            self._is_connected = False
            return
        for name, result in remote_results.items():
            results.record(task.directory / name, result)
        results.save()

    def stop_workers(self) -> None:
        """On the chief, end `run_worker` on the other workers."""
        if self._is_connected:
            with suppress(tf.errors.OpError):
                self.backend.share({})

    def run_worker(self, tasks: Sequence[Task], settings: Settings) -> None:
        """On a worker other than the chief, evaluate this worker's shard of each task that the chief broadcasts."""
        tasks_by_name = {task.name: task for task in tasks}
        while job := self.backend.share(dict[str, Any]()):
            task = tasks_by_name.get(job["task"])
            self._gather_results(self._evaluate_shard(create_task_evaluator(task, settings), job) if task else {})

    def _evaluate_shard(self, evaluator: TaskEvaluator, job: dict[str, Any]) -> dict[str, Result]:
        """Return the results of the models that succeed. The chief retries the others, and reports their errors."""
        task, results = evaluator.task, {}
        if "test_set" in job:
            evaluator.test_set = parse_test_set(*archive.load(io.BytesIO(job["test_set"].tobytes())), "the chief")

        def evaluate_model(name: str) -> None:
            with suppress(PgdlError):
                results[name] = evaluate_timed(partial(evaluator.measure_model, self.measure), task.directory / name)
                log_message(f"Evaluated {task.name}/{name} for the chief.")

        with suppress(PgdlError), ThreadPoolExecutor(get_thread_count(task)) as executor:
            _ = evaluator.training  # read once, before the threads start
            list(executor.map(evaluate_model, self._select_local_shard(job["models"])))
        return results
