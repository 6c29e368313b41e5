"""The public functions that take a model and its training set."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict, Unpack

from pgdl_gan.config.settings import load_settings
from pgdl_gan.data.datasets import DatasetOptions
from pgdl_gan.data.images import Normalization, ResizeOptions
from pgdl_gan.evaluation.model_evaluator import ModelEvaluator, evaluate_models
from pgdl_gan.evaluation.preprocessed_model import ModelOptions
from pgdl_gan.evaluation.ranking import create_ranking_table
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import Estimate
from pgdl_gan.portable.inference.time_budget import TimeBudget
from pgdl_gan.portable.measure import compute_gap_within_budget

if TYPE_CHECKING:
    import pandas as pd

_time_budget = TimeBudget()


class Options(TypedDict, total=False):
    """The keyword arguments of `predict_accuracy` and `rank`, which docs/python.md describes."""

    recipe: str | dict[str, Any] | None
    budget: str | float | None
    cache: str | Path | None
    backbone: str | Path | None
    size: int | tuple[int, int] | None
    resize: str
    antialias: bool | None
    label: str | None
    normalize: Normalization | None
    output: str | int | None
    classes: Sequence[Any] | None


def create_model_evaluator(dataset: Any, options: Mapping[str, Any]) -> ModelEvaluator:
    """Return an evaluator for `dataset`. Raises `TypeError` if `options` has a key that `Options` lacks."""
    if unknown_names := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"Unknown option {min(unknown_names)!r}. Expected one of: {', '.join(Options.__annotations__)}."
        )
    get_option, size = options.get, options.get("size")
    image_size = (size, size) if isinstance(size, int) else size and (*size,)
    return ModelEvaluator(
        dataset,
        DatasetOptions(
            ResizeOptions(image_size, None, get_option("resize", "stretch"), get_option("antialias")),
            get_option("label"),
        ),
        ModelOptions(get_option("normalize"), get_option("output"), get_option("classes")),
        load_settings(get_option("cache"), get_option("recipe"), get_option("budget"), backbone=get_option("backbone")),
    )


def complexity(model: Any, dataset: Any, num_models: int | None = None) -> float:
    """Return the predicted generalization gap of `model`: training accuracy minus predicted test accuracy.

    The first call for a training set trains a generator and caches its samples; later calls only evaluate.
    PGDL_GAN_CACHE, PGDL_GAN_RECIPE and PGDL_GAN_BUDGET set the cache directory, the recipe and the training time. The
    competition's time limit applies for a task of `num_models` models, or of 32 if that is None and no budget is set.
    """
    from pgdl_gan.synthesis.provider import get_test_set_for_model  # imports TensorFlow

    settings = load_settings()

    def get_test_set(training: Examples, max_budget: float) -> SyntheticTestSet:
        is_unlimited = settings.budget and not num_models
        return get_test_set_for_model(model, dataset, training, settings, math.inf if is_unlimited else max_budget)

    return compute_gap_within_budget(model, dataset, num_models, _time_budget, get_test_set)


def predict_accuracy(model: Any, dataset: Any, **options: Unpack[Options]) -> Estimate:
    """Predict the test accuracy of `model` from its training set.

    `model` is from Keras, PyTorch, ONNX Runtime or scikit-learn, or is the path of a model file, or a callable from a
    batch to class scores. `dataset` is a pair of inputs and labels, a tf.data, Keras or PyTorch dataset, a DataFrame,
    the path of an image directory or of a CSV or .npz file, or a TFDS split such as "tfds:mnist:train".
    A scikit-learn estimator is cross-validated on clones, and is not modified.
    """
    return create_model_evaluator(dataset, options).estimate_accuracy(model)


def rank(models: Mapping[str, Any], dataset: Any, **options: Unpack[Options]) -> pd.DataFrame:
    """Predict the test accuracy of each of `models`, a dict by name, and return one row per model, best first.

    The column `tied_with_best` marks the models whose difference from the best is not significant at 95%.
    """

    def raise_error(error: PgdlError) -> NoReturn:
        raise error

    if not isinstance(models, Mapping) or not models:
        raise PgdlError(f"Expected `models` as a non-empty dict from names to models, got {reprlib.repr(models)}.")
    return create_ranking_table(evaluate_models(models, create_model_evaluator(dataset, options), raise_error))
