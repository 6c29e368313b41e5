"""Access to the layers of a sequential classifier, as the competition's models are."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import Classifier, bind_inference_mode


def get_layers(model: Any) -> list[Any]:
    """Return the layers of `model`, and raise `PgdlError` unless it is a Sequential model."""
    if not any(base_class.__name__ == "Sequential" for base_class in type(model).__mro__):
        raise PgdlError(
            f"This measure reads hidden layers, so `model` must be Sequential, got a {type(model).__name__}."
        )
    return list(model.layers)


def apply_layers(layers: Sequence[Any], x: Any) -> Any:
    """Return the output of `layers` for the batch `x`, in inference mode."""
    return functools.reduce(lambda activations, layer: bind_inference_mode(layer)(activations), layers, x)


def flatten_batch(x: Any) -> Any:
    return ops.reshape(x, (-1, math.prod(x.shape[1:])))


def find_linear_layers(model: Any) -> list[int]:
    """Return the indices of the convolutional and dense layers of `model`, and of blocks that contain some."""
    indices = [i for i, layer in enumerate(get_layers(model)) if any(len(weight.shape) > 1 for weight in layer.weights)]
    if not indices:
        raise PgdlError("Expected a convolutional or dense layer in `model`, found none.")
    return indices


def compute_last_features(model: Any, x: np.ndarray) -> np.ndarray:
    """Return the flattened input of the last linear layer of `model`, for the batch `x`."""
    layers = get_layers(model)[: find_linear_layers(model)[-1]]
    return Classifier(model, x.shape[1:], lambda batch: flatten_batch(apply_layers(layers, batch))).compute_outputs(x)
