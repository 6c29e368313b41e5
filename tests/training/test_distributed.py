import json
import shutil
import socket

import numpy as np
import pytest
from helpers import QUICK, TINY_FLOW, make_blobs, read_json, run_python, start_python, wait_for_exit


def create_cluster_configs():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
    return [json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": i}}) for i in (0, 1)]


def test_virtual_devices_draw_different_noise_and_keep_equal_weights():
    assert run_python("-c", "import learners; learners.run_on_two_devices()")[0].strip() == "2"


def test_two_workers_agree_only_the_chief_writes_and_a_restart_resumes(tmp_path):
    x, y = make_blobs(200)
    np.savez(tmp_path / "data.npz", images=x, labels=y)
    (tmp_path / "recipe.json").write_text(json.dumps(QUICK | {"flow": TINY_FLOW}))

    def start_cluster(**environment):
        command = [
            "-c",
            "import learners; learners.run_as_worker()",
            "train",
            tmp_path / "data.npz",
            "--recipe",
            tmp_path / "recipe.json",
        ]
        configs = create_cluster_configs()
        return [
            start_python(*command, "--cache", tmp_path / f"cache{i}", TF_CONFIG=configs[i], **environment)
            for i in (0, 1)
        ]

    def get_weight_lines(stdout):
        return [line for line in stdout.splitlines() if line.startswith("weights")]

    chief, worker = start_cluster(PREEMPT=1)
    try:
        before = get_weight_lines(wait_for_exit(chief, 9)[0])
    finally:
        worker.kill()
        worker.communicate()
    (chief_stdout, chief_stderr), (worker_stdout, _) = map(wait_for_exit, start_cluster())
    assert "Resuming" in chief_stderr
    assert get_weight_lines(chief_stdout) == get_weight_lines(worker_stdout)
    assert int(get_weight_lines(chief_stdout)[0].split()[1]) == int(before[-1].split()[1]) + 1
    assert len(list(tmp_path.glob("cache0/*/evidence.npz"))) == 1
    assert not (tmp_path / "cache1").exists()


EVALUATING_WORKER = """
import os, sys
from pgdl_gan.cli.main import main
from pgdl_gan.evaluation.task_evaluator import TaskEvaluator

evaluate = TaskEvaluator.measure_model

def evaluate_and_log(evaluator, measure, directory):
    if evaluator.task.name == os.environ["EXIT_AT_TASK"]:
        os._exit(9)
    os.write(1, f"evaluating {evaluator.task.name}\\n".encode())  # one write, because threads share stdout
    return evaluate(evaluator, measure, directory)

TaskEvaluator.measure_model = evaluate_and_log
main(sys.argv[1:])
"""


def test_models_are_sharded_and_the_chief_takes_over_from_a_killed_worker(cached_task, trained, cache, tmp_path):
    shutil.copytree(cached_task / "input_data/blobs", cached_task / "input_data/second")
    command = "-c", EVALUATING_WORKER, "run", cached_task, "--out"
    chief_config, worker_config = create_cluster_configs()
    chief = start_python(*command, tmp_path / "out", TF_CONFIG=chief_config, EXIT_AT_TASK="")
    unused = tmp_path / "unused"
    worker = start_python(*command, unused, "--cache", unused, TF_CONFIG=worker_config, EXIT_AT_TASK="second")
    worker_stdout, chief_stdout = wait_for_exit(worker, 9)[0], wait_for_exit(chief)[0]
    assert worker_stdout.count("evaluating blobs") == chief_stdout.count("evaluating blobs") == 4
    assert chief_stdout.count("evaluating second") == 8
    for name in ("blobs", "second"):
        assert read_json(tmp_path / f"out/{name}.predict") == pytest.approx(read_json(trained / "out/blobs.predict"))
    assert not unused.exists()
