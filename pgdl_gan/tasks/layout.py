"""Finds tasks, models and ground truth files in the competition's directory layout."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import list_visible_files

MAX_MODEL_COUNT = 5_000
GROUND_TRUTH_FILE = "model_configs.json"


def compute_file_signature(paths: Iterable[Path]) -> str:
    """Return a hash of the names, sizes and timestamps of `paths`, which changes whenever one of the files does."""
    statuses = [(path.name, path.stat()) for path in paths if path.exists()]
    return hashlib.sha256(
        repr([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]).encode()
    ).hexdigest()[:16]


def get_weights_path(model_directory: Path) -> Path:
    """Return the path of weights.hdf5 or, if that is missing, of the only *.weights.h5 file, which Keras 3 writes."""
    default_path, keras_3_paths = model_directory / "weights.hdf5", list(model_directory.glob("*.weights.h5"))
    return keras_3_paths[0] if len(keras_3_paths) == 1 and not default_path.exists() else default_path


@dataclass(frozen=True)
class Task:
    """A directory with a training set in dataset_1/ and classifiers in model_*/."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    def check_within_task(self, path: Path) -> Path:
        """Return `path`, or raise `PgdlError` if it is a symbolic link to a target outside the task."""
        task_root, parent_root = self.directory.resolve(), self.directory.parent.resolve()
        target = path.resolve()
        # A link into a sibling task is how two tasks share a dataset.
        if not target.is_relative_to(task_root) and not (
            target.is_relative_to(parent_root) and "dataset_1" in target.parts
        ):
            raise PgdlError(f"{path} links to {target}, outside its task. Copy it into the task instead.")
        return path

    def list_shards(self, split: str = "train") -> list[Path]:
        """Return the sorted TFRecord files of `split`."""
        directory = self.directory / "dataset_1" / split
        shards = [self.check_within_task(path) for path in sorted(directory.glob("shard_*.tfrecord"))]
        if not shards:
            raise PgdlError(
                f"{directory} has no shard_*.tfrecord files."
                if directory.is_dir()
                else f"The directory {directory} is missing."
            )
        return shards

    @property
    def has_test_set(self) -> bool:
        return any((self.directory / "dataset_1" / "test").glob("shard_*.tfrecord"))

    def list_model_directories(self) -> list[Path]:
        """Return the model directories, in numeric order."""
        directories = [
            path for path in list_visible_files(self.directory) if path.name.startswith("model") and path.is_dir()
        ]
        if not 0 < len(directories) <= MAX_MODEL_COUNT:
            raise PgdlError(
                f"{self.directory} has {len(directories):,} model_* directories, expected 1 to {MAX_MODEL_COUNT:,}."
            )
        for directory in directories:
            for path in (directory / "config.json", get_weights_path(directory), directory / "weights_init.hdf5"):
                self.check_within_task(path)
        return sorted(directories, key=lambda path: (len(path.name), path.name))

    @property
    def ground_truth_path(self) -> Path | None:
        """The path of model_configs.json: in the task, or in reference_data/ beside the task or its parent."""
        if (self.directory / GROUND_TRUTH_FILE).exists():
            return self.check_within_task(self.directory / GROUND_TRUTH_FILE)
        candidates = (
            parent / "reference_data" / self.name / GROUND_TRUTH_FILE for parent in self.directory.parents[:2]
        )
        return next((path for path in candidates if path.exists()), None)


def require_directory(path: Path) -> Path:
    """Return the absolute form of `path`, or raise `PgdlError` if it is not a directory."""
    if not path.is_dir():
        raise PgdlError(
            f"{path} is not a directory. Unpack it first." if path.exists() else f"The directory {path} does not exist."
        )
    return Path(os.path.abspath(path))


def _is_task(directory: Path) -> bool:
    return (directory / "dataset_1").is_dir() or any(directory.glob("model_*/config.json"))


def unwrap_directory(directory: Path, is_match: Callable[[Path], object]) -> Path:
    """Descend through single subdirectories, as archives create, until `is_match`. Default to `directory`."""
    candidate = directory
    while not is_match(candidate):
        directories = [path for path in list_visible_files(candidate) if path.is_dir() and not path.is_symlink()]
        if len(directories) != 1:
            return directory
        candidate = directories[0]
    return candidate


def _list_task_directories(data: Path) -> list[Path]:
    root = data / "input_data" if (data / "input_data").is_dir() else data
    return [root] if _is_task(root) else [path for path in list_visible_files(root) if path.is_dir() and _is_task(path)]


def list_tasks(data: Path) -> list[Task]:
    """Return the tasks in the directory `data` or in its input_data/, or `data` itself if it is a task."""
    return list(map(Task, _list_task_directories(unwrap_directory(data, _list_task_directories))))


def select_tasks(available_tasks: Sequence[Task], names: Iterable[str], data: Path) -> list[Task]:
    """Return the tasks, found in `data`, that have these `names`, or all of them if `names` is empty."""
    if not available_tasks:
        raise PgdlError(
            f"{data} holds no task: no directory with dataset_1/train/shard_*.tfrecord and model_*/ in it. "
            "For a dataset and model files, use `pgdl-gan rank`."
        )
    tasks = {task.name: task for task in available_tasks}
    if unknown_names := [name for name in names if name not in tasks]:
        raise PgdlError(f"{data} has no task {unknown_names[0]!r}. It has: {', '.join(tasks)}.")
    return [tasks[name] for name in dict.fromkeys(names) or tasks]


def find_tasks(data: Path, names: Iterable[str] = ()) -> list[Task]:
    """Return the tasks in the directory `data` that have these `names`, or all of them."""
    return select_tasks(list_tasks(require_directory(data)), names, data)


def _list_ground_truth_files(directory: Path) -> dict[str, Path]:
    root = next(
        (directory / name for name in ("reference_data", "input_data") if (directory / name).is_dir()), directory
    )
    directories = [root] if (root / GROUND_TRUTH_FILE).exists() else list_visible_files(root)
    return {
        path.name: Task(path).check_within_task(path / GROUND_TRUTH_FILE)
        for path in directories
        if (path / GROUND_TRUTH_FILE).exists()
    }


def find_ground_truth_files(directory: Path) -> dict[str, Path]:
    """Return the path of each model_configs.json under `directory`, by task name."""
    paths = _list_ground_truth_files(unwrap_directory(require_directory(directory), _list_ground_truth_files))
    if not paths:
        raise PgdlError(f"{directory} holds no <task>/{GROUND_TRUTH_FILE}.")
    return paths
