"""The PGDL competition's best measures, with the signs of their released code."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from pgdl_gan.baselines.margins import compute_margins
from pgdl_gan.baselines.probing import (
    apply_layers,
    compute_last_features,
    find_linear_layers,
    flatten_batch,
    get_layers,
)
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.portable.neighbors import compute_squared_distances, find_nearest

Rng = np.random.Generator

VPM_DRAW_COUNT = 4
"""With a single draw, the ranking of models is too noisy to reproduce."""


def _sample_examples(training: Examples, rng: Rng, count: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.resize(rng.permutation(len(training)), count)
    return training.get_inputs(indices), training.labels[indices]


def _require_images(training: Examples) -> None:
    if len(training.shape) != 3:
        raise PgdlError(f"This measure augments images: expected inputs of 3 dimensions, got shape {training.shape}.")


def _transform_colors(x: Any, transform: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Apply `transform` to the first three channels of `x`. Grayscale images are returned unchanged."""
    return tf.concat([transform(x[..., :3]), x[..., 3:]], -1) if x.shape[-1] >= 3 else x


def compute_davies_bouldin_index(features: np.ndarray, labels: np.ndarray) -> float:
    """Return the Davies-Bouldin index of `features`, of shape (examples, dimensions), clustered by `labels`."""
    groups = [features[labels == label].astype(np.float64) for label in np.unique(labels)]
    centers = np.stack([group.mean(0) for group in groups])
    scatters = np.array(
        [np.linalg.norm(group - center, axis=1).mean() for group, center in zip(groups, centers, strict=True)]
    )
    center_distances = np.sqrt(compute_squared_distances(centers, centers))
    np.fill_diagonal(center_distances, 0)
    return float(
        ((scatters[:, None] + scatters) / np.where(center_distances > 0, center_distances, np.inf)).max(1).mean()
    )


def compute_dbi_mixup(model: Any, training: Examples, rng: Rng) -> float:
    """Return the first layer's Davies-Bouldin index, times the error on midpoints within a class.

    This is the measure of Natekar and Sharma 2020.
    """
    first_layers = get_layers(model)[: find_linear_layers(model)[0] + 1]

    def compute_pooled_features(x: tf.Tensor) -> tf.Tensor:
        activations = apply_layers(first_layers, x)
        return flatten_batch(
            tf.nn.max_pool2d(activations, 4, 4, "VALID")
            if len(activations.shape) == 4 and min(activations.shape[1:3]) >= 4
            else activations
        )

    x, labels = _sample_examples(training, rng, 1200)
    features = Classifier(model, training.shape, compute_pooled_features).compute_outputs(x)
    cluster_index = np.mean(
        [compute_davies_bouldin_index(*draw) for draw in zip(np.split(features, 10), np.split(labels, 10), strict=True)]
    )

    classifier, accuracies = Classifier(model, training.shape), []
    indices = np.resize(rng.permutation(len(training)), (10, 10 * len(training.classes)))
    for label in training.classes:
        groups = [batch[training.labels[batch] == label] for batch in indices]
        pairs = [group[np.stack(np.triu_indices(len(group), 1))] for group in groups if len(group) > 1]
        if pairs:
            weights = np.concatenate(
                [np.full(pair_indices.shape[1], 1 / pair_indices.shape[1]) for pair_indices in pairs]
            )
            left, right = np.concatenate(pairs, axis=1)
            subset = slice(None, None, math.ceil(len(left) / 2000))  # a dominant class has far more pairs than it needs
            midpoints = (training.get_inputs(left[subset]) + training.get_inputs(right[subset])) / 2
            accuracies.append(
                np.average(
                    classifier.predict_classes(midpoints, int(training.classes[-1])) == label, weights=weights[subset]
                )
            )
    return float(cluster_index * (1 - np.mean(accuracies)))


def _compute_margin_score(model: Any, x: np.ndarray, labels: np.ndarray) -> float:
    ((distances, variances),) = compute_margins(model, x, labels, [find_linear_layers(model)[0] + 1])
    trim_count = int(0.05 * len(variances))
    return float(
        -distances.mean() / (np.sqrt(np.sort(variances)[trim_count : len(variances) - trim_count].mean()) + 1e-7)
    )


def compute_mixup_margin(model: Any, training: Examples, rng: Rng) -> float:
    """Return the first layer's margin score on averages of two examples of a class, paired within batches of 50."""
    x, labels = _sample_examples(training, rng, 500)
    groups = labels + (labels.max() + 1) * (np.arange(len(x)) // 50)
    order, partners = np.argsort(groups, kind="stable"), np.lexsort((rng.random(len(x)), groups))
    return _compute_margin_score(model, (x[order] + x[partners]) / 2, labels[order])


def compute_augment_margin(model: Any, training: Examples, rng: Rng) -> float:
    """Return the first layer's margin score on flipped, color-shifted and cropped images.

    The authors give every transform the same seed, so one uniform number determines all of an image's transforms: it is
    either flipped and desaturated, or cropped. Independent draws rank models differently.
    """
    _require_images(training)
    x, labels = _sample_examples(training, rng, 500)
    uniform = rng.random((len(x), 1, 1, 1), np.float32)

    def shift_colors(rgb: tf.Tensor) -> tf.Tensor:
        hue, saturation, value = tf.split(tf.image.rgb_to_hsv(rgb), 3, -1)
        hue, saturation = (hue + 0.1 * uniform - 0.05) % 1, tf.clip_by_value(saturation * (0.6 + 0.6 * uniform), 0, 1)
        return tf.image.hsv_to_rgb(tf.concat([hue, saturation, value], -1))

    x = np.asarray(_transform_colors(np.where(uniform < 0.5, x[:, :, ::-1], x), shift_colors)) + 0.1 * uniform - 0.05
    x += (0.3 * uniform - 0.3) * (x - x.mean((1, 2), keepdims=True))
    borders = np.where(uniform.ravel() < 0.5, 0, (1 - rng.uniform(0.85, 1, len(x))) / 2).astype(np.float32)
    boxes = np.stack([borders, borders, 1 - borders, 1 - borders], 1)
    cropped = tf.image.crop_and_resize(x, boxes, np.arange(len(x), dtype=np.int32), training.shape[:2])
    return _compute_margin_score(model, cropped.numpy(), labels)


def _erase_rectangles(x: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply random erasing to `x`, with sides from areas of 2% to 40% and aspect ratios down to 0.3."""
    area, masks = x.shape[1] * x.shape[2], []
    for size in x.shape[1:3]:
        max_length = min(round(math.sqrt(0.4 * area / 0.3)), size)
        length = rng.integers(min(round(math.sqrt(0.02 * area * 0.3)), max_length - 1), max_length, (len(x), 1))
        start = rng.integers(0, size - length)
        masks.append((np.arange(size) >= start) & (np.arange(size) < start + length))
    return x * ~(masks[0][:, :, None, None] & masks[1][:, None, :, None])


def compute_r2a(model: Any, training: Examples, rng: Rng, get_seconds_left: Callable[[], float]) -> float:
    """Return minus the penalties for the predictions that seven augmentations change (Aithal et al. 2021)."""
    _require_images(training)
    classifier, count = Classifier(model, training.shape), min(len(training), 12_864)

    def predict_top_class(x: Any) -> tuple[np.ndarray, np.ndarray]:
        probabilities = tf.nn.softmax(classifier.compute_outputs(np.asarray(x))).numpy()
        return probabilities.argmax(1), probabilities.max(1)

    def adjust_saturation(x: np.ndarray) -> np.ndarray:
        factors = rng.uniform(0.6, 1.6, len(x))
        return np.concatenate(
            [
                _transform_colors(x[i : i + 64], partial(tf.image.adjust_saturation, saturation_factor=factors[i]))
                for i in range(0, len(x), 64)
            ]
        )

    total, evaluated_count, batch_seconds = 0.0, 0, 0.0
    while evaluated_count < count and (not evaluated_count or get_seconds_left() > 1.5 * batch_seconds):
        x, start = training.get_inputs(slice(evaluated_count, min(evaluated_count + 256, count))), time.monotonic()
        (classes, confidence), flipped, is_grayscale = (
            predict_top_class(x),
            predict_top_class(x[:, :, ::-1]),
            x.shape[-1] < 3,
        )
        cropped = tf.image.resize_with_pad(tf.image.central_crop(x, 0.9), *training.shape[:2])
        for penalty, (new_classes, new_confidence) in (
            (6, flipped),
            (1, (classes, confidence) if is_grayscale else predict_top_class(adjust_saturation(x))),
            (2, predict_top_class(cropped)),
            (3, predict_top_class(tf.image.sobel_edges(tf.constant(x))[..., 1] / 4 + 0.5)),
            (1, predict_top_class(x + 0.5)),
            (12, flipped if is_grayscale else predict_top_class(adjust_saturation(x[:, :, ::-1]))),
            (2, predict_top_class(_erase_rectangles(x, rng))),
        ):
            total += float(np.where(new_classes == classes, np.abs(confidence - new_confidence), penalty).sum())
        evaluated_count, batch_seconds = evaluated_count + len(x), time.monotonic() - start
    return -total * count / evaluated_count


def _sample_mixup_examples(training: Examples, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Return 500 class-balanced examples, each mixed with a random partner, and their mixed one-hot labels."""
    count_per_class = max(500 // len(training.classes), 1)
    indices = np.concatenate(
        [
            np.resize(rng.permutation(np.flatnonzero(training.labels == label)), count_per_class)
            for label in training.classes
        ]
    )
    x, one_hot = training.get_inputs(indices), np.eye(len(training.classes))[np.arange(len(indices)) // count_per_class]
    partners, mixup_weights = rng.permutation(len(indices)), rng.beta(2, 2, len(indices)).astype(np.float32)
    x, one_hot = ((mixup_weights * values.T + (1 - mixup_weights) * values[partners].T).T for values in (x, one_hot))
    return x, one_hot


def _compute_label_variation(features: np.ndarray, one_hot: np.ndarray) -> float:
    features = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
    nearest_two = find_nearest(features, features, 2)[1]
    neighbors = np.where(nearest_two[:, 0] == np.arange(len(features)), nearest_two[:, 1], nearest_two[:, 0])
    # Each node has one outgoing edge, so the normalized Laplacian is the identity minus that edge.
    return max(float((one_hot * (one_hot - one_hot[neighbors])).sum()) / 2000, 0.0)


def compute_vpm(model: Any, training: Examples, rng: Rng) -> float:
    """Return the variation of mixed labels over the last layer's nearest-neighbor graph (Lassance et al. 2020)."""
    inputs, labels = zip(*(_sample_mixup_examples(training, rng) for _ in range(VPM_DRAW_COUNT)), strict=True)
    features = np.split(compute_last_features(model, np.ascontiguousarray(np.concatenate(inputs))), VPM_DRAW_COUNT)
    return float(np.mean(list(map(_compute_label_variation, features, labels))))
