"""Reads DEMOGEN (Jiang et al. 2018) as tasks. The name of a model's directory encodes its hyperparameters."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import list_visible_files, read_json
from pgdl_gan.tasks.ground_truth import GroundTruth, parse_ground_truth
from pgdl_gan.tasks.layout import Task

_MODEL_PREFIX = re.compile(r"(nin|resnet)_wide_")
_MODEL_NAME = re.compile(
    r"(nin|resnet)_wide_(?P<width>[\d.]+)x_(?P<normalization>bn|batchnorm|groupnorm|)(_dropout_(?P<dropout>[\d.]+))?"
    r"_(?P<augment>aug|)_decay_(?P<weight_decay>[\d.]+)(_lr_(?P<learning_rate>[\d.]+))?_(?P<copy>\d+)"
)
_DEFAULT_HYPERPARAMETERS = {"normalization": "none", "dropout": "0.0", "augment": "no", "learning_rate": "0.01"}


def _parse_hyperparameters(directory: Path) -> dict[str, str]:
    if not (name_match := _MODEL_NAME.fullmatch(directory.name)):
        raise PgdlError(
            f"{directory} is not named as DEMOGEN's models are, such as nin_wide_1.0x_bn_dropout_0.0_aug_decay_0.0_1."
        )
    return {name: value or _DEFAULT_HYPERPARAMETERS[name] for name, value in name_match.groupdict().items()}


@dataclass(frozen=True)
class DemogenTask(Task):
    """One of the directories NIN_CIFAR10, RESNET_CIFAR10 and RESNET_CIFAR100."""

    dataset: str | None = None

    @property
    def source(self) -> str:
        """The name of the dataset that the models were trained on."""
        return self.dataset or ("tfds:cifar100" if self.name.upper().endswith("100") else "tfds:cifar10")

    def list_model_directories(self) -> list[Path]:
        directories = [
            path for path in list_visible_files(self.directory) if _MODEL_PREFIX.match(path.name) and path.is_dir()
        ]
        for directory in directories:
            for path in directory.iterdir():
                self.check_within_task(path)
        return directories

    def list_shards(self, split: str = "train") -> list[Path]:
        return []

    def load_ground_truth(self) -> GroundTruth:
        """Return the hyperparameters from the directory names, and the accuracies from train.json and eval.json."""
        points = {directory: _parse_hyperparameters(directory) for directory in self.list_model_directories()}
        axes = {name: sorted({point[name] for point in points.values()}) for name in _MODEL_NAME.groupindex}
        configs = {
            directory.name: {
                "hparams": {
                    name: {"possible_values": values, "current_value": point[name]}
                    for name, values in axes.items()
                    if len(values) > 1
                },
                "metrics": {
                    key: read_json(directory / file).get("Accuracy")
                    for key, file in (("train_acc", "train.json"), ("test_acc", "eval.json"))
                },
            }
            for directory, point in points.items()
        }
        return parse_ground_truth(configs, self.directory)


def find_demogen_tasks(root: Path, dataset: str | None) -> list[DemogenTask]:
    """Return the tasks at any depth under `root`, because DEMOGEN's archive has several levels of directories."""
    tasks = []
    for parent, directories, _ in os.walk(root):
        if any(map(_MODEL_PREFIX.match, directories)):
            tasks.append(DemogenTask(Path(parent), dataset))
        directories[:] = sorted(
            name for name in directories if not _MODEL_PREFIX.match(name) and not name.startswith((".", "__MACOSX"))
        )
    return tasks
