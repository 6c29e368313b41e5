"""Predicts a model's test accuracy repeatedly during its training, in any framework."""

from __future__ import annotations

from typing import Any, Unpack

from pgdl_gan.api import Options, create_model_evaluator
from pgdl_gan.portable.estimate import Estimate
from pgdl_gan.random_state import detach_shuffle_state, preserve_random_state


class AccuracyMonitor:
    """Like `predict_accuracy`, for a model whose weights change between calls.

    The dataset is read once and the model is traced once. Every call uses the same samples, so that differences between
    epochs have little sampling noise, and leaves the training's random state unchanged.

    Args:
        dataset: The training set, in any form that `predict_accuracy` takes.
        **options: Those of `predict_accuracy`.
    """

    def __init__(self, dataset: Any, **options: Unpack[Options]) -> None:
        self._dataset = dataset
        self._evaluator = create_model_evaluator(detach_shuffle_state(dataset), options)
        self._model: Any = None

    def prepare_model(self, model: Any) -> None:
        """Read the dataset and check that `model` fits it, unless that is already done."""
        if model is self._model:
            return
        with preserve_random_state(self._dataset):
            self._prepared_model = self._evaluator.prepare_model(model, is_trained=False)
        self._model = model

    def predict_accuracy(self, model: Any) -> Estimate:
        """Return the estimate for the current weights of `model`."""
        self.prepare_model(model)
        with preserve_random_state(self._dataset):
            return self._evaluator.create_estimator(self._prepared_model)(True)  # at the precision for ranking
