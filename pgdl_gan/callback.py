"""A Keras callback that logs the predicted test accuracy."""

from __future__ import annotations

from typing import Any, Unpack

import keras

from pgdl_gan.api import Options
from pgdl_gan.monitor import AccuracyMonitor
from pgdl_gan.portable.estimate import Estimate


class AccuracyCallback(keras.callbacks.Callback):
    """Logs `predicted_accuracy`, `predicted_accuracy_low` and `predicted_accuracy_high` after each epoch.

    List it before the callbacks that monitor these values, and give those `mode="max"`.

    Args:
        dataset: The training set, in any form that `predict_accuracy` takes.
        **options: Those of `predict_accuracy`.

    Attributes:
        estimates: The `Estimate` of each epoch of the last `fit`.
    """

    def __init__(self, dataset: Any, **options: Unpack[Options]) -> None:
        super().__init__()
        self._monitor = AccuracyMonitor(dataset, **options)
        self.estimates: list[Estimate] = []

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self.estimates = []
        if self.model.built:  # calling an unbuilt model would create its weights
            self._monitor.prepare_model(self.model)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        values = [float("nan")] * 3
        # A diverged model is for `TerminateOnNaN` or `EarlyStopping` to handle, so it must not raise here.
        if all(keras.ops.all(keras.ops.isfinite(weight)) for weight in self.model.trainable_weights):
            self.estimates.append(estimate := self._monitor.predict_accuracy(self.model))
            values = [estimate.accuracy, estimate.low, estimate.high]
        if logs is not None:
            names = "predicted_accuracy", "predicted_accuracy_low", "predicted_accuracy_high"
            logs.update(zip(names, map(float, values), strict=True))
