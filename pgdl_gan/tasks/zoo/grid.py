"""Parses the grid file, which specifies the classifiers and the dataset's size."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from pgdl_gan.config.validation import apply_overrides, bounded_field, choice_field
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json, reject_duplicate_keys
from pgdl_gan.tasks.layout import MAX_MODEL_COUNT

MAX_BYTES = 2**20
AUGMENTATIONS = ("flip", "crop", "randaugment", "color_jitter", "mixup", "cutmix")
"""In the order in which they are applied."""


@dataclass(frozen=True)
class Point:
    """One classifier. A list of values in the grid file makes any of these an axis."""

    family: str = choice_field(
        "vgg", "nin", "allconv", "resnet", "densenet", "mobilenet", "shufflenet", "pnasnet", "mlp"
    )
    width: int = bounded_field(16, 1, 2048)
    depth: int = bounded_field(2, 1, 8)
    batch_norm: bool = False
    dropout: float = bounded_field(0.0, 0, 0.95)
    weight_decay: float = bounded_field(0.0, 0, 10)
    batch_size: int = bounded_field(64, 1, 65536)
    learning_rate: float = bounded_field(2e-3, 1e-9, 10)
    optimizer: str = choice_field("adam", "sgd")
    momentum: float = bounded_field(0.9, 0, 0.999)
    schedule: str = choice_field("linear", "cosine", "steps", "constant")
    epoch: int = bounded_field(0, 0)
    """Above 0, the classifier is its run's checkpoint after that many epochs."""
    augment: bool = False
    """Adds "flip+crop" to `augmentation`."""
    augmentation: str = "none"
    """Names from `AUGMENTATIONS`, joined by "+"."""
    label_smoothing: float = bounded_field(0.0, 0, 1)
    seed: int = bounded_field(0, 0, 2**31)

    @property
    def augmentation_names(self) -> list[str]:
        names = {name.strip() for name in self.augmentation.split("+")} | ({"flip", "crop"} if self.augment else set())
        if unknown := names - {"none", *AUGMENTATIONS}:
            raise PgdlError(
                f"augmentation must be none, or names from {', '.join(AUGMENTATIONS)} joined by '+', "
                f"not {min(unknown)!r}."
            )
        return [name for name in AUGMENTATIONS if name in names]


@dataclass(frozen=True)
class SharedOptions:
    """The options that take one value for all classifiers. A size of 0 means all, or as stored."""

    train_size: int = bounded_field(0, 0)
    test_size: int = bounded_field(0, 0)
    image_size: int = bounded_field(0, 0, 256)
    pixels: str = choice_field("unit", "standardized", "raw")
    fit_accuracy: float = bounded_field(0.99, 0, 1)
    max_epochs: int = bounded_field(200, 1)
    test_shards: bool = True


@dataclass(frozen=True)
class Grid:
    shared_options: SharedOptions
    axes: dict[str, list[Any]]
    points: list[Point]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return reject_duplicate_keys([(key, value) for key, value in self.construct_pairs(node, deep=True)])


def _parse_scalar(value: Any) -> Any:
    """Convert numeric strings, since YAML 1.1 reads 1e-3 as a string, and lowercase the others."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value.strip().lower()


def _read_mapping(path: Path) -> dict[Any, Any]:
    if path.suffix.lower() == ".json":
        return read_json(path)
    if path.stat().st_size > MAX_BYTES:
        raise PgdlError(f"{path} is larger than the limit of 1 MB for a grid file.")
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise PgdlError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(content, dict):
        raise PgdlError(f"{path} must hold lines such as 'width: [16, 32]'.")
    return content


def read_grid(path: Path) -> Grid:
    shared_keys, axis_keys = ([field.name for field in fields(record)] for record in (SharedOptions, Point))
    content: dict[str, Any] = {}
    for raw_key, value in _read_mapping(path).items():
        key = str(raw_key).strip().lower()
        if key in content or key not in shared_keys + axis_keys:
            problem = "twice" if key in content else f"which is none of: {', '.join(axis_keys + shared_keys)}"
            raise PgdlError(f"{path} has the key {raw_key!r}, {problem}.")
        content[key] = value
    error_prefix = f"{path}: "
    shared_options = apply_overrides(
        SharedOptions(), {key: _parse_scalar(content[key]) for key in shared_keys if key in content}, error_prefix
    )
    axes = {}
    for key in (key for key in content if key in axis_keys):
        values = content[key] if isinstance(content[key], list) else [content[key]]
        axes[key] = [
            getattr(apply_overrides(Point(), {key: _parse_scalar(value)}, error_prefix), key) for value in values
        ]
        if not values or len(set(axes[key])) < len(values):
            raise PgdlError(f"{error_prefix}{key} needs at least one value, and each only once.")
    if max(epochs := axes.get("epoch", [0])) > shared_options.max_epochs or 0 in epochs and len(epochs) > 1:
        raise PgdlError(f"{error_prefix}each epoch must be from 1 to max_epochs, which is {shared_options.max_epochs}.")
    if (count := math.prod(map(len, axes.values()))) > MAX_MODEL_COUNT or not axes:
        raise PgdlError(
            f"{path} describes {count * bool(axes):,} classifiers. A task has from 1 to {MAX_MODEL_COUNT:,}."
        )
    return Grid(
        shared_options,
        axes,
        [Point(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())],
    )
