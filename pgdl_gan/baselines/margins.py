"""Distances to the decision boundary, to first order (Elsayed et al. 2018), and DEMOGEN's signatures of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from pgdl_gan.baselines.probing import apply_layers, find_linear_layers, get_layers
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import PgdlError

BATCH_SIZE = 100
SIGNATURE_EXAMPLE_COUNT = 2000


def compute_margins(
    model: Any, x: np.ndarray, labels: np.ndarray, depths: Sequence[int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return `(margins, variances)` at each of `depths`, which count layers from the input.

    `margins` has the signed margin of each example of `x`, and `variances` the variance of each activation.
    """
    layers = get_layers(model)

    @tf.function(
        autograph=False, input_signature=[tf.TensorSpec((None, *x.shape[1:])), tf.TensorSpec((None,), tf.int32)]
    )
    def evaluate_batch(inputs: tf.Tensor, y: tf.Tensor) -> list[tuple[tf.Tensor, ...]]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = [inputs]
            for layer in layers:
                outputs.append(apply_layers([layer], outputs[-1]))
            label_mask = tf.one_hot(y, outputs[-1].shape[-1], True, False)
            logit_margin = tf.reduce_sum(tf.where(label_mask, outputs[-1], 0), 1) - tf.reduce_max(
                tf.where(label_mask, -np.inf, outputs[-1]), 1
            )
        hidden = [outputs[depth] for depth in depths]
        return [
            (
                logit_margin / (tf.norm(tf.reshape(gradient, (tf.shape(y)[0], -1)), axis=1) + 1e-7),
                tf.reduce_sum(activations, 0),
                tf.reduce_sum(activations * activations, 0),
            )
            for activations, gradient in zip(hidden, tape.gradient(logit_margin, hidden), strict=True)
        ]

    batches = [evaluate_batch(x[i : i + BATCH_SIZE], labels[i : i + BATCH_SIZE]) for i in range(0, len(x), BATCH_SIZE)]
    results = []
    for depth_results in zip(*batches, strict=True):
        distances, sums, squares = zip(*depth_results, strict=True)
        mean, mean_square = (np.sum(total, 0, dtype=np.float64).ravel() / len(x) for total in (sums, squares))
        results.append((np.concatenate(distances), np.maximum(mean_square - mean**2, 0)))
    return results


def _compute_quartiles_and_fences(values: np.ndarray) -> list[float]:
    low, median, high = np.percentile(values, [25, 50, 75])
    inliers = values[(values >= low - 1.5 * (high - low)) & (values <= high + 1.5 * (high - low))]
    return [inliers.min(), low, median, high, inliers.max()]


def compute_signature(name: str, model: Any, training: Examples) -> np.ndarray:
    """Return the 20 logarithms of the signature `name`: five statistics of the positive margins at four depths.

    The depths are the input and three evenly spaced hidden layers. As in DEMOGEN's NiN, a layer with batch
    normalization is read after the normalization.
    """
    is_norm = [type(layer).__name__ == "BatchNormalization" for layer in get_layers(model)]
    hidden = [index + 1 + is_norm[index + 1] for index in find_linear_layers(model)[:-1]] or [0]
    depths = [0, *(hidden[-(-len(hidden) * third // 3) - 1] for third in (1, 2, 3))]
    indices, features = slice(SIGNATURE_EXAMPLE_COUNT), list[float]()
    for distances, variances in compute_margins(model, training.get_inputs(indices), training.labels[indices], depths):
        positive = distances[distances > 0].astype(np.float64) / (
            1 if name.endswith("unnorm") else np.sqrt(variances.sum()) + 1e-12
        )
        if not len(positive):
            raise PgdlError("`model` classifies no training example correctly, so it has no positive margins.")
        features += (
            [np.mean(positive**power) for power in range(1, 6)]
            if name.startswith("moment")
            else _compute_quartiles_and_fences(positive)
        )
    return np.log(features)
