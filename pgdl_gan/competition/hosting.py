"""A Codabench version 2 competition that hosts PGDL on a directory of tasks."""

from __future__ import annotations

import importlib.metadata
import io
import json
from collections.abc import Sequence
from pathlib import Path

import yaml
from PIL import Image, ImageDraw

from pgdl_gan.competition.packing import VENDORED_LIBRARIES, Files, collect_package_files, prefix_paths, write_zip
from pgdl_gan.competition.scoring import MAX_KEY_LENGTH, get_column_key
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json
from pgdl_gan.portable.inference.time_budget import SECONDS_PER_MODEL
from pgdl_gan.tasks.ground_truth import read_ground_truth
from pgdl_gan.tasks.layout import GROUND_TRUTH_FILE, Task, get_weights_path

INGESTION_METADATA = (
    "command: python3 $ingestion_program/ingestion.py $input $output $ingestion_program $submission_program\n"
)
SCORING_METADATA = "command: python3 $program/score.py $input $output\n"
DEFAULT_QUEUE_SECONDS = 600

_PROGRAM = """import sys
from pathlib import Path

PROGRAM_DIRECTORY = Path(__file__).resolve().parent
sys.path.append(str(PROGRAM_DIRECTORY / "vendor"))

from pgdl_gan.competition.{module} import main
from pgdl_gan.portable.errors import exit_on_error

with exit_on_error():
    main(sys.argv[1:], PROGRAM_DIRECTORY.parent)
"""
_OVERVIEW = f"""# Predicting generalization in deep learning

Write a function that predicts a trained classifier's generalization gap, its training accuracy minus its test accuracy,
from the classifier and its training set alone.

Upload a zip with `complexity.py` at its root. It defines `complexity(model, dataset)`, which gets a Keras model and an
unbatched tf.data dataset of (input, label) pairs, and returns a float. The starting kit is such a zip.

Each task's score is the conditional mutual information between the order of your values and the order of the true gaps.
A task's time budget is {SECONDS_PER_MODEL} seconds times its number of models. A submission that overruns it scores 0.
"""
_TERMS = "A submission may use the model and the training set that it is given, and no test data.\n"
_STARTER_CODE = '''"""A starting point: the squared norm of the weights."""


def complexity(model, dataset):
    return sum(float((weight**2).sum()) for weight in model.get_weights())
'''


def _render_logo() -> bytes:
    image = Image.new("RGB", (128, 128), "#0072b2")
    ImageDraw.Draw(image).text((64, 64), "PGDL", anchor="mm", font_size=40)
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def _collect_public_files(task: Task) -> Files:
    """Return the files that participants' code may read: no test shard, and no other file of a model's directory."""
    files: Files = {f"dataset_1/train/{shard.name}": shard for shard in task.list_shards()}
    for directory in task.list_model_directories():
        config = read_json(directory / "config.json")
        files[f"{directory.name}/config.json"] = json.dumps(
            {key: config.get(key) for key in ("model_config", "input_shape")}
        ).encode()
        files[f"{directory.name}/weights.hdf5"] = get_weights_path(directory)
        if (directory / "weights_init.hdf5").exists():
            files[f"{directory.name}/weights_init.hdf5"] = directory / "weights_init.hdf5"
    return files


def _validate_ground_truth(task: Task) -> Path:
    if not task.ground_truth_path:
        raise PgdlError(f"{task.directory} has no {GROUND_TRUTH_FILE}, so a competition could not score it.")
    ground_truth = read_ground_truth(task.ground_truth_path)
    ground_truth.compute_grid_indices()
    ground_truth.align_predictions(
        dict.fromkeys((directory.name for directory in task.list_model_directories()), 0), task.directory
    )
    return task.ground_truth_path


def compute_time_limit(tasks: Sequence[Task]) -> int:
    """Return the seconds that the platform must allow for a run."""
    return SECONDS_PER_MODEL * (sum(len(task.list_model_directories()) for task in tasks) + 2)


def _get_docker_image() -> str:
    """Return the image of the installed minor release of TensorFlow. Many patch releases have no image."""
    distribution = importlib.metadata.packages_distributions()["tensorflow"][0]  # or tensorflow-cpu, for example
    major, minor, *_ = importlib.metadata.version(distribution).split(".")
    return f"tensorflow/tensorflow:{major}.{minor}.0"


def _render_config(tasks: Sequence[Task]) -> bytes:
    columns = [
        ("Average CMI", "task_average_score", "desc"),
        *((task.name[:MAX_KEY_LENGTH], get_column_key(task.name), "desc") for task in tasks),
        ("Seconds", "Duration", "asc"),
    ]
    directories = ("ingestion_program", "scoring_program", "input_data", "reference_data")
    config = {
        "version": 2,
        "title": "Predicting generalization in deep learning",
        "description": "Predict a classifier's generalization gap with no test data.",
        "image": "logo.png",
        "terms": "terms.md",
        "docker_image": _get_docker_image(),
        "enable_detailed_results": True,
        "pages": [{"title": "Overview", "file": "overview.md"}],
        "tasks": [{"index": 0, "name": "PGDL", "description": "All tasks", **{name: name for name in directories}}],
        "phases": [
            {
                "index": 0,
                "name": "Open",
                "description": "All tasks",
                "start": "2020-01-01 00:00:00",
                "execution_time_limit": compute_time_limit(tasks),
                "starting_kit": "starting_kit.zip",
                "tasks": [0],
            }
        ],
        "leaderboards": [
            {
                "index": 0,
                "title": "Results",
                "key": "results",
                "columns": [
                    {"index": index, "title": title, "key": key, "sorting": order, "precision": 4}
                    for index, (title, key, order) in enumerate(columns)
                ],
            }
        ],
    }
    return yaml.safe_dump(config, sort_keys=False).encode()


def collect_competition_files(tasks: Sequence[Task]) -> Files:
    write_zip(
        starting_kit := io.BytesIO(),
        {"complexity.py": _STARTER_CODE.encode(), "metadata": b"description: The squared norm of the weights\n"},
    )
    files: Files = {
        "overview.md": _OVERVIEW.encode(),
        "terms.md": _TERMS.encode(),
        "logo.png": _render_logo(),
        "starting_kit.zip": starting_kit.getvalue(),
    }
    for task in tasks:
        files[f"reference_data/{task.name}/{GROUND_TRUTH_FILE}"] = _validate_ground_truth(task)
        files |= prefix_paths(f"input_data/{task.name}", _collect_public_files(task))
    code_files = collect_package_files([*VENDORED_LIBRARIES, "yaml"])
    for module, script, metadata in (
        ("ingestion", "ingestion.py", INGESTION_METADATA),
        ("scoring", "score.py", SCORING_METADATA),
    ):
        files |= prefix_paths(
            f"{module}_program",
            code_files | {script: _PROGRAM.format(module=module).encode(), "metadata": metadata.encode()},
        )
    return files | {"competition.yaml": _render_config(tasks)}
