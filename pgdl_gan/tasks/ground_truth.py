"""A task's model_configs.json: each model's hyperparameters and true accuracies."""

from __future__ import annotations

import itertools
import json
import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json
from pgdl_gan.tasks.layout import MAX_MODEL_COUNT

MAX_HYPERPARAMETERS = 32


def _normalize_model_names(values: Mapping[Any, Any], origin: Any) -> dict[str, Any]:
    """Return `values` with the prefix `model_` added to keys that lack it. DEMOGEN's names are unchanged."""
    values_by_model = {
        key if re.search("model|_wide_", str(key)) else f"model_{key}": value for key, value in values.items()
    }
    if len(values_by_model) < len(values):
        raise PgdlError(f"{origin} names a model twice, with and without 'model_'.")
    return values_by_model


def parse_finite_number(value: Any, description: str) -> float:
    """Return `value`, a number or a numeric string, as a finite float. `description` names it in the error."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(cast(float, value)) <= sys.float_info.max:
        raise PgdlError(f"{description} is {'NaN' if value != value else repr(value)}, not a finite number.")
    return float(value)


def _canonicalize_value(value: Any) -> str:
    """Return a string that is equal for 256, 256.0 and "256"."""
    try:
        return repr(float(value))
    except (TypeError, ValueError):
        return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class GroundTruth:
    """The hyperparameters and accuracies of a task's models, each in the order of `models`."""

    origin: Any
    models: list[str]
    train_accuracy: np.ndarray
    test_accuracy: np.ndarray
    possible: dict[str, list[Any]]
    """Each hyperparameter's values."""
    current: dict[str, list[Any]]
    """For each hyperparameter, each model's value."""

    @property
    def gaps(self) -> np.ndarray:
        return self.train_accuracy - self.test_accuracy

    def compute_grid_indices(self) -> np.ndarray:
        """Return each model's index on each hyperparameter axis. Every grid point must have exactly one model."""
        if not 2 <= len(self.possible) <= MAX_HYPERPARAMETERS:
            raise PgdlError(
                f"{self.origin} has {len(self.possible)} hyperparameters. CMI needs from 2 to {MAX_HYPERPARAMETERS}."
            )
        axes = [{_canonicalize_value(value): i for i, value in enumerate(values)} for values in self.possible.values()]
        models_by_point: dict[tuple[int, ...], str] = {}
        for row, model in enumerate(self.models):
            point = tuple(
                axis.get(_canonicalize_value(values[row]), -1)
                for axis, values in zip(axes, self.current.values(), strict=True)
            )
            if -1 in point:
                name = list(self.current)[point.index(-1)]
                raise PgdlError(
                    f"{self.origin}: {model} has {name} = {self.current[name][row]!r}, "
                    "which is not among its possible_values."
                )
            if models_by_point.setdefault(point, model) != model:
                raise PgdlError(
                    f"{self.origin}: {models_by_point[point]} and {model} are at the same point of the grid."
                )
        if len(models_by_point) < (size := math.prod(len(axis) for axis in axes)):
            missing_point = next(
                point for point in itertools.product(*(axis.values() for axis in axes)) if point not in models_by_point
            )
            missing_values = ", ".join(
                f"{name} = {values[i]}" for (name, values), i in zip(self.possible.items(), missing_point, strict=True)
            )
            raise PgdlError(
                f"{self.origin}: the grid is incomplete, with {len(models_by_point)} of {size} points. "
                f"No model has {missing_values}."
            )
        return np.array(list(models_by_point))

    def align_predictions(self, predictions: Mapping[Any, Any], origin: Any) -> np.ndarray:
        """Return `predictions`, read from `origin`, as finite floats in the order of `models`."""
        values_by_model = _normalize_model_names(predictions, origin)
        if missing := [model for model in self.models if model not in values_by_model]:
            raise PgdlError(
                f"{origin} has no value for {missing[0]} ({len(missing)} of {len(self.models)} models are missing)."
            )
        if extra_models := sorted(values_by_model.keys() - set(self.models)):
            raise PgdlError(f"{origin} has a value for {extra_models[0]}, which {self.origin} does not list.")
        return np.array(
            [parse_finite_number(values_by_model[model], f"{origin}: the value for {model}") for model in self.models]
        )


def parse_ground_truth(configs: Mapping[Any, Any], origin: Any) -> GroundTruth:
    """Validate the content `configs` of a model_configs.json. `origin` names it in error messages."""
    entries = _normalize_model_names(configs, origin)
    if not 0 < len(entries) <= MAX_MODEL_COUNT:
        raise PgdlError(f"{origin} lists {len(entries):,} models. A task has from 1 to {MAX_MODEL_COUNT:,}.")
    model, rows = next(iter(entries)), []
    try:
        possible = {name: list(axis["possible_values"]) for name, axis in entries[model]["hparams"].items()}
        for model, entry in entries.items():
            accuracies = [
                parse_finite_number(entry["metrics"][key], f"{origin}: {key} of {model}")
                for key in ("train_acc", "test_acc")
            ]
            rows.append([*accuracies, *(entry["hparams"][name]["current_value"] for name in possible)])
    except (KeyError, TypeError, AttributeError) as error:
        cause = (
            f"lacks the key {error}" if isinstance(error, KeyError) else "is not an object with 'hparams' and 'metrics'"
        )
        raise PgdlError(f"{origin}: {model} {cause}.") from error
    train, test, *current = map(list, zip(*rows, strict=True))
    return GroundTruth(
        origin, list(entries), np.array(train), np.array(test), possible, dict(zip(possible, current, strict=True))
    )


def read_ground_truth(path: Path) -> GroundTruth:
    """Read and validate the model_configs.json at `path`."""
    return parse_ground_truth(read_json(path), path)
