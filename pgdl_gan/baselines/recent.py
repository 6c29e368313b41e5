"""Measures published after the competition. A larger value means a larger gap."""

from __future__ import annotations

from typing import Any

import numpy as np

from pgdl_gan.baselines.margins import compute_margins
from pgdl_gan.baselines.probing import apply_layers, find_linear_layers, flatten_batch, get_layers
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.portable.neighbors import compute_squared_distances

Rng = np.random.Generator

KV_EXAMPLES_PER_CLASS = 200
MIXUP_EXAMPLE_COUNT = 1000
MIXUP_WEIGHTS = np.linspace(0, 0.5, 11)
CONSTRAINED_EXAMPLE_COUNT = 400
PCA_EXAMPLE_COUNT = 2000
MAX_COMPONENTS = 20
SEARCH_STEPS, SEARCH_RATE = 8, 0.5
GRADIENT_INTERVAL = 3
"""The finite-difference gradients take one pass per component, so they are reused for this many steps."""


def solve_assignment(costs: np.ndarray) -> np.ndarray:
    """Return the row matched to each column of the square matrix `costs`, at the least total cost.

    This is the Hungarian method with shortest augmenting paths. Bundles run where SciPy is not installed.
    """
    size = len(costs)
    row_potentials, column_potentials = np.zeros(size), np.zeros(size)
    matched_rows = np.full(size + 1, -1)  # the extra column is the start of each path
    for new_row in range(size):
        column, matched_rows[size] = size, new_row
        slack, predecessors, visited = np.full(size, np.inf), np.full(size, size), np.zeros(size + 1, bool)
        while (row := matched_rows[column]) >= 0:
            visited[column] = True
            reduced_costs = costs[row] - row_potentials[row] - column_potentials
            improved = ~visited[:size] & (reduced_costs < slack)
            slack[improved], predecessors[improved] = reduced_costs[improved], column
            candidates = np.flatnonzero(~visited[:size])
            column = candidates[slack[candidates].argmin()]
            step = slack[column]
            row_potentials[matched_rows[visited]] += step
            column_potentials[visited[:size]] -= step
            slack -= step
        while column != size:
            matched_rows[column], column = matched_rows[predecessors[column]], predecessors[column]
    return matched_rows[:size]


def compute_wasserstein_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return the mean distance between the rows of `a` and `b`, equal in number, under the optimal matching."""
    distances = np.sqrt(compute_squared_distances(a, b))
    return float(distances[solve_assignment(distances), np.arange(len(distances))].mean())


def compute_kv_margin(model: Any, training: Examples, rng: Rng) -> float:
    """Return minus the median gradient-normalized margin, over the k-variance of the features (Chuang et al. 2021).

    As in their shallow setting, the features are the input of the first convolution or pooling among layers 2 to 5.
    """
    layers = get_layers(model)
    strided_indices = (index for index, layer in enumerate(layers[:6]) if index >= 2 and hasattr(layer, "strides"))
    depth = next(strided_indices, find_linear_layers(model)[0] + 1)
    indices = rng.permutation(len(training))[: KV_EXAMPLES_PER_CLASS * len(training.classes)]
    x, labels = training.get_inputs(indices), training.labels[indices]
    ((distances, _),) = compute_margins(model, x, labels, [depth])
    feature_extractor, k_variance = (
        Classifier(model, training.shape, lambda batch: flatten_batch(apply_layers(layers[:depth], batch))),
        0.0,
    )
    for label, fraction in zip(training.classes, training.class_fractions, strict=True):
        if half_count := int(np.sum(labels == label)) // 2:
            k_variance += fraction * compute_wasserstein_distance(
                *np.split(feature_extractor.compute_outputs(x[labels == label][: 2 * half_count]), 2)
            )
    return float(-np.median(distances) / max(k_variance, 1e-12))


def _compute_accuracy_deficit(model: Any, training: Examples, rng: Rng) -> np.ndarray:
    """Return the integral of the error rate up to each of `MIXUP_WEIGHTS`, on a scale from 0 to 1.

    Each example is mixed with another of its class (Schiff et al. 2021).
    """
    indices = rng.permutation(len(training))[:MIXUP_EXAMPLE_COUNT]
    indices = indices[np.argsort(training.labels[indices], kind="stable")]
    labels, x = training.labels[indices], training.get_inputs(indices)
    partners, classifier = x[np.lexsort((rng.random(len(indices)), labels))], Classifier(model, training.shape)
    mixtures = ((1 - fraction) * x + fraction * partners for fraction in MIXUP_WEIGHTS.astype(np.float32))
    errors = np.array(
        [np.mean(classifier.predict_classes(mixture, int(training.classes[-1])) != labels) for mixture in mixtures]
    )
    return np.concatenate([[0], np.cumsum(errors[1:] + errors[:-1])]) / (2 * (len(MIXUP_WEIGHTS) - 1))


def compute_gi(model: Any, training: Examples, rng: Rng) -> float:
    """Return the Gi score: the area of the accuracy deficit, as a fraction of the area under the ideal line."""
    return float(2 * np.trapezoid(_compute_accuracy_deficit(model, training, rng), dx=1 / (len(MIXUP_WEIGHTS) - 1)))


def compute_pal(model: Any, training: Examples, rng: Rng) -> float:
    """Return the Pal score: the deficit's area for the top 60% of the weights, over that for the bottom 10%.

    The area of one error is added to both, which keeps the ratio finite.
    """
    deficit, one_error = _compute_accuracy_deficit(model, training, rng), 1 / (40 * MIXUP_EXAMPLE_COUNT)
    return float((np.trapezoid(deficit[4:]) + one_error) / (np.trapezoid(deficit[:2]) + one_error))


def compute_leading_components(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes of `x` up to the knee of the log variances, as rows, and their standard deviations."""
    x = x - x.mean(0)
    variances, eigenvectors = (array[..., ::-1] for array in np.linalg.eigh((x @ x.T).astype(np.float64) / len(x)))
    log_variances = np.log(variances[variances > 1e-6 * variances[0]][: 5 * MAX_COMPONENTS])
    count = min(
        int(np.argmax(np.linspace(log_variances[0], log_variances[-1], len(log_variances)) - log_variances)) + 1,
        MAX_COMPONENTS,
    )
    axes = eigenvectors[:, :count].T @ x
    return (axes / np.linalg.norm(axes, axis=1, keepdims=True)).astype(np.float32), np.sqrt(variances[:count])


def compute_constrained_margin(model: Any, training: Examples, rng: Rng) -> float:
    """Return minus the mean distance to the decision boundary along the leading components (Mouton et al. 2023).

    As in DeepFool, each step covers part of the distance to the nearest linearized boundary. The last covers all of it.
    """
    sample = training.get_inputs(slice(PCA_EXAMPLE_COUNT))
    axes, deviations = compute_leading_components(sample.reshape(len(sample), -1))
    indices, classifier = rng.permutation(len(training))[:CONSTRAINED_EXAMPLE_COUNT], Classifier(model, training.shape)
    indices = indices[
        classifier.predict_classes(training.get_inputs(indices), int(training.classes[-1])) == training.labels[indices]
    ]
    if not len(indices):
        raise PgdlError("`model` classifies no training example correctly, so it has no positive margins.")
    x, labels, batch_indices = training.get_inputs(indices), training.labels[indices], np.arange(len(indices))

    def compute_logit_margins(offsets: np.ndarray) -> np.ndarray:
        scores = classifier.compute_outputs(x + (offsets.astype(np.float32) @ axes).reshape(x.shape))
        return scores[batch_indices, labels][:, None] - scores

    displacements, perturbations = np.zeros((len(indices), len(axes))), np.diag(0.02 * deviations)
    for step in range(1, SEARCH_STEPS + 1):
        logit_margins = compute_logit_margins(displacements)
        if (step - 1) % GRADIENT_INTERVAL == 0:
            gradients = np.stack(
                [
                    (compute_logit_margins(displacements + perturbation) - logit_margins) / perturbation.max()
                    for perturbation in perturbations
                ],
                -1,
            )
        gradient_norms = np.linalg.norm(gradients, axis=-1) + 1e-12
        distances = np.where(
            np.arange(logit_margins.shape[1]) == labels[:, None], np.inf, logit_margins / gradient_norms
        )
        nearest = distances.argmin(1)
        step_lengths = distances[batch_indices, nearest].clip(-deviations[0], 4 * deviations[0]) * (
            SEARCH_RATE if step < SEARCH_STEPS else 1
        )
        displacements -= (step_lengths / gradient_norms[batch_indices, nearest])[:, None] * gradients[
            batch_indices, nearest
        ]
    return -float(np.linalg.norm(displacements, axis=1).mean())
