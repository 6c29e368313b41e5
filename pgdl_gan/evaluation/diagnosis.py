"""Detects, before any training, a model whose inputs or class order differ from those it was trained with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pgdl_gan.data.images import NORMALIZATIONS, get_image_layout
from pgdl_gan.evaluation.preprocessed_model import PreprocessedModel
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import Classifier

MIN_EXAMPLE_COUNT = 200
EXAMPLES_PER_CLASS = 10
MIN_ACCURACY_GAIN = 0.08
"""An alternative must gain this much training accuracy, and at least four standard errors."""

Model = Callable[[np.ndarray], np.ndarray]


def _call_with_scaled_pixels(model: Model, x: np.ndarray) -> np.ndarray:
    return model(255 * x)


def _iter_alternative_ranges(model: PreprocessedModel, x: np.ndarray) -> Iterator[tuple[str, Model]]:
    """Yield each other pixel range as a remedy for the message, and the model with that remedy applied."""
    if not get_image_layout(x.shape[1:]).is_image or x.min() < 0 or x.max() > 255:
        return
    for name in (None, *NORMALIZATIONS):
        alternative = PreprocessedModel(model.adapter, model.dataset, replace(model.model_options, normalize=name))
        remedy = f"normalize={name!r} (--normalize {name})" if name else "no normalize option"
        if x.max() <= 1:
            yield f"pixels from 0 to 255 and {remedy}", partial(_call_with_scaled_pixels, alternative)
        if name != model.model_options.normalize and (x.max() > 1 or name is None):
            yield remedy, alternative


def _match_classes(predictions: np.ndarray, labels: np.ndarray) -> dict[int, int]:
    """Return a one-to-one mapping from labels to predicted classes, chosen greedily by frequency."""
    pairs, counts = np.unique(np.stack([labels, predictions], 1), axis=0, return_counts=True)
    mapping: dict[int, int] = {}
    for label, prediction in pairs[np.argsort(-counts, kind="stable")].tolist():
        if label not in mapping and prediction not in mapping.values():
            mapping[label] = prediction
    return mapping


def _is_significantly_better(is_correct: np.ndarray, baseline_is_correct: np.ndarray) -> bool:
    gains = is_correct * 1.0 - baseline_is_correct
    return bool(gains.mean() > max(MIN_ACCURACY_GAIN, 4 * gains.std() / np.sqrt(len(gains))))


def check_preprocessing(model: PreprocessedModel) -> None:
    """Raise `PgdlError` if another pixel range or class order gives the model a far higher training accuracy."""
    examples = model.dataset.examples
    rows = slice(max(MIN_EXAMPLE_COUNT, EXAMPLES_PER_CLASS * len(examples.classes)))
    x, labels, highest_label = examples.get_inputs(rows), examples.labels[rows], int(examples.classes[-1])
    predictions = Classifier(model, examples.shape).predict_classes(x, highest_label)
    is_correct = predictions == labels
    if is_correct.mean() > 1 - MIN_ACCURACY_GAIN:
        return
    alternatives = {}
    for remedy, alternative in _iter_alternative_ranges(model, x):
        with suppress(PgdlError):  # such as the means of three channels for grayscale images
            alternatives[f"It was probably trained on another range of pixels: try {remedy}"] = (
                Classifier(alternative, examples.shape).predict_classes(x, highest_label) == labels
            )
    mapping, class_names = _match_classes(predictions, labels), model.dataset.class_names
    if (moved_label := next((label for label in mapping if mapping[label] != label), None)) is not None:
        name = repr(class_names[moved_label]) if class_names else moved_label
        alternatives[
            f"Its classes are probably in another order: it gives the class {name} the index {mapping[moved_label]}. "
            "List them in its order with `classes` (--classes)"
        ] = np.array([mapping.get(label, -1) for label in labels.tolist()]) == predictions
    best = max(alternatives, key=lambda message: alternatives[message].mean(), default=None)
    # An untrained model also improves under some alternative, but not far beyond the majority class's frequency.
    min_accuracy = (2 * examples.class_fractions.max() + 1) / 3
    if best and _is_significantly_better(alternatives[best], is_correct) and alternatives[best].mean() > min_accuracy:
        raise PgdlError(
            f"The model's training accuracy is {is_correct.mean():.0%}, and could be {alternatives[best].mean():.0%}. "
            f"{best}."
        )
