"""A least-squares fit from a predictor to test accuracy, as in the paper's DEMOGEN experiment."""

from __future__ import annotations

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan import outputs
from pgdl_gan.evaluation.cmi import compute_kendall_tau
from pgdl_gan.portable.errors import PgdlError, UnsupportedFormatError
from pgdl_gan.portable.estimate import ESTIMATOR_VERSION, SYNTHETIC
from pgdl_gan.portable.files import read_json

FORMAT = 2
FOLD_COUNT = 10


def _build_design_matrix(features: Any) -> np.ndarray:
    matrix = np.asarray(features, np.float64)
    matrix = matrix.reshape(len(matrix), -1) if matrix.ndim else matrix.reshape(1, 1)
    if not np.isfinite(matrix).all():
        raise PgdlError("A calibration needs finite numbers, but some are NaN or infinite.")
    return np.column_stack([matrix, np.ones(len(matrix))])


def _solve_least_squares(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(design, target, rcond=None)[0]


def _compute_r_squared(predicted: np.ndarray, target: np.ndarray) -> float:
    return float(1 - ((target - predicted) ** 2).sum() / ((target - target.mean()) ** 2).sum())


def describe_refit(path: Path) -> str:
    """Return a sentence with the command that replaces the calibration file `path`."""
    return (
        f"Refit it with `pgdl-gan calibrate DATA --out {shlex.quote(str(path.parent))}`, where DATA is the task "
        "directory that it was fitted on, or a CSV file with recomputed synthetic accuracies."
    )


@dataclass(frozen=True)
class Calibration:
    """A linear map from synthetic accuracy to test accuracy, or from a 20-feature margin signature to the gap.

    The field names are the keys of the saved file.
    """

    measure: str
    slopes: list[float]
    intercept: float
    models: int
    """The number of models in the fit."""
    adjusted_r2: float
    ten_fold_r2: float
    """The R² of cross-validated predictions."""
    identity_r2: float | None
    """The R² of the line y = x, if there is one feature."""
    kendall_tau: float
    relabel: bool | None = None
    """The `relabel` value of the recipe behind the features, if known. False selects the paper's plain accuracy."""

    @classmethod
    def fit(cls, features: Any, target: Any, measure: str = SYNTHETIC) -> Calibration:
        """Fit `target`, of shape (models,), to `features`, of shape (models,) or (models, features)."""
        design, y = _build_design_matrix(features), _build_design_matrix(target)[:, 0]
        model_count, weight_count = design.shape
        if model_count != len(y) or model_count <= weight_count:
            raise PgdlError(
                f"Fitting {weight_count - 1} feature(s) needs more than {weight_count} models, each with a target. "
                f"Received {model_count} models and {len(y)} targets."
            )
        if not np.ptp(y) or not np.ptp(design, axis=0).any():
            raise PgdlError("`features` and `target` must both vary between models, but one is constant.")
        weights, cross_validated = _solve_least_squares(design, y), np.empty(model_count)
        for fold in np.array_split(np.random.default_rng(0).permutation(model_count), min(FOLD_COUNT, model_count)):
            cross_validated[fold] = design[fold] @ _solve_least_squares(np.delete(design, fold, 0), np.delete(y, fold))
        unexplained_fraction, is_univariate = 1 - _compute_r_squared(design @ weights, y), weight_count == 2
        return cls(
            measure=measure,
            slopes=weights[:-1].tolist(),
            intercept=float(weights[-1]),
            models=model_count,
            adjusted_r2=1 - unexplained_fraction * (model_count - 1) / (model_count - weight_count),
            ten_fold_r2=_compute_r_squared(cross_validated, y),
            identity_r2=_compute_r_squared(design[:, 0], y) if is_univariate else None,
            kendall_tau=compute_kendall_tau(design[:, 0] if is_univariate else design @ weights, y),
        )

    def __call__(self, features: Any) -> np.ndarray:
        """Return predictions of shape (models,) for `features` of shape (models,) or (models, features)."""
        design = _build_design_matrix(features)
        if design.shape[1] - 1 != len(self.slopes):
            raise PgdlError(f"Expected {len(self.slopes)} feature(s) per model, received {design.shape[1] - 1}.")
        return design @ [*self.slopes, self.intercept]

    def save(self, path: str | Path) -> None:
        """Write a JSON file. Raise `PgdlError` if `path` holds anything but a saved calibration."""
        outputs.CALIBRATION.save_json(Path(path), {"format": FORMAT, **asdict(self), "estimator": ESTIMATOR_VERSION})

    @classmethod
    def load(cls, path: str | Path) -> Calibration:
        """Read a file that `save` wrote. Raise `PgdlError` if it was fitted under another estimator."""
        content = read_json(Path(path))
        estimator = content.pop("estimator", "0.6.0 or earlier")
        try:
            if content.pop("format") > FORMAT:
                raise UnsupportedFormatError(f"{path} was written by a later release. Upgrade pgdl-gan.")
            calibration = cls(**content)
            _build_design_matrix([*calibration.slopes, calibration.intercept])
        except (KeyError, TypeError, ValueError) as error:
            raise PgdlError(f"{path} is not a calibration file: {error!r}.") from error
        if calibration.measure == SYNTHETIC and estimator != ESTIMATOR_VERSION:
            raise PgdlError(
                f"{path} was fitted under another estimator ({estimator}), and this release has {ESTIMATOR_VERSION}. "
                + describe_refit(Path(path))
            )
        return calibration
