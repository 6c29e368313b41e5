"""Converts a model's outputs to one score per class of the dataset."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pgdl_gan.data.datasets import Dataset
from pgdl_gan.data.labels import format_label
from pgdl_gan.evaluation.adapters import ModelAdapter, ModelOutputError, ScikitLearnAdapter
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.mixed_precision import expand_binary_scores, is_probability

ABSENT_CLASS_SCORE = -1e30

OutputDecoder = Callable[[np.ndarray], np.ndarray]


def _simplify_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _list_class_namings(dataset: Dataset) -> list[list[str]]:
    """Return the ways in which a model may refer to each class index: by the dataset's name, or by the index."""
    indices = [str(label) for label in range(dataset.examples.classes[-1] + 1)]
    return [dataset.class_names, indices] if dataset.class_names else [indices]


def match_output_names(adapter: ModelAdapter, dataset: Dataset, classes: Sequence[Any] | None) -> np.ndarray | None:
    """Return the output index of each class index, or -1 for none, if `classes` or the model names every class."""
    output_names = [format_label(label) for label in classes] if classes is not None else adapter.classes or []
    labels, namings = dataset.examples.classes, _list_class_namings(dataset)
    if output_names == namings[0]:  # names need not be unique
        return np.arange(labels[-1] + 1)
    for names in namings:
        for get_key in (str, _simplify_name):
            output_indices = {get_key(name): index for index, name in enumerate(output_names)}
            order = np.array([output_indices.get(get_key(name), -1) for name in names[: labels[-1] + 1]])
            if order[labels].min() >= 0 and len(set(order[labels])) == len(labels):
                return order
    if classes is None and not isinstance(adapter, ScikitLearnAdapter):
        return None
    missing_name = next(namings[0][label] for label in labels if namings[0][label] not in output_names)
    raise PgdlError(
        f"The dataset has the class {missing_name!r}, and the model's are: {', '.join(output_names[:30])}. Pass the "
        "labels that the model was trained on, or list them in its order with `classes` (--classes)."
    )


def _get_default_order(dataset: Dataset, output_count: int) -> np.ndarray:
    """Return the output index of each class index: the same index, or else its rank, as for labels from 1."""
    labels = dataset.examples.classes
    if output_count > labels[-1]:
        return np.arange(labels[-1] + 1)
    if output_count != len(labels):
        raise ModelOutputError(
            f"The model has {output_count} outputs, and the dataset has {len(labels)} classes with labels up to "
            f"{dataset.decode_labels(labels[-1])}. Pass a classifier and the dataset that it was trained on."
        )
    order = np.full(labels[-1] + 1, -1)
    order[labels] = np.arange(len(labels))
    return order


def _create_score_decoder(order: np.ndarray, output_count: int) -> OutputDecoder:
    """Reorder the outputs by `order`. Outputs for classes that the dataset lacks follow the others."""
    if order.max() >= output_count:
        raise ModelOutputError(
            f"The model has {output_count} outputs, and at least {order.max() + 1} classes are named."
        )
    columns = np.concatenate([order, np.setdiff1d(np.arange(output_count), order)])
    if np.array_equal(columns, np.arange(output_count)):
        return lambda scores: scores.reshape(len(scores), -1)
    return lambda scores: np.where(columns < 0, ABSENT_CLASS_SCORE, scores.reshape(len(scores), -1)[:, columns])


def _create_label_decoder(predictions: np.ndarray, dataset: Dataset, order: np.ndarray | None) -> OutputDecoder:
    """Decode predicted labels to one-hot scores, with a last column for labels that the dataset lacks."""
    labels = dataset.examples.classes.tolist()
    mappings = [{names[label]: label for label in labels} for names in _list_class_namings(dataset)]
    mappings.append({str(rank): label for rank, label in enumerate(labels)})
    if order is not None:
        mappings.insert(0, {str(order[label]): label for label in labels})
    predicted_names = {format_label(label) for label in predictions.flat}
    mapping = max(mappings, key=lambda mapping: len(predicted_names & mapping.keys()))
    if not predicted_names & mapping.keys():
        raise ModelOutputError(
            f"The model predicts the label {min(predicted_names)!r}, and the dataset's are: "
            f"{', '.join(list(mapping)[:30])}. Pass the labels that the model was trained on."
        )

    def decode_labels(outputs: np.ndarray) -> np.ndarray:
        values, inverse = np.unique(outputs.reshape(-1), return_inverse=True)
        indices = np.array([mapping.get(format_label(value), labels[-1] + 1) for value in values])
        return (indices[inverse, None] == np.arange(labels[-1] + 2)).astype(np.float32)

    return decode_labels


def create_output_decoder(outputs: np.ndarray, dataset: Dataset, order: np.ndarray | None) -> OutputDecoder:
    """Return the decoder for a model that gave `outputs` on some training examples.

    Outputs may be class scores, predicted labels, or one probability or logit for the second of two classes. `order`
    is the result of `match_output_names`.
    """
    output_count = outputs[:1].size
    if output_count > 1:
        if output_count != outputs.shape[-1] or outputs.dtype.kind not in "biuf":
            raise ModelOutputError(
                f"Expected one score per class, got outputs of shape {outputs.shape[1:]} and dtype {outputs.dtype}."
            )
        return _create_score_decoder(
            _get_default_order(dataset, output_count) if order is None else order, output_count
        )
    is_binary = len(dataset.examples.classes) <= 2
    if outputs.dtype.kind != "f" or (outputs % 1 == 0).all() and (not is_binary or outputs.min() >= 1 < outputs.max()):
        return _create_label_decoder(outputs, dataset, order)
    if not is_binary:
        raise ModelOutputError(
            f"The model has 1 output, which suits 2 classes, and the dataset has {len(dataset.examples.classes)}. "
            "Pass a classifier with one score per class."
        )
    are_probabilities = is_probability(outputs)
    decode_scores = _create_score_decoder(_get_default_order(dataset, 2) if order is None else order, 2)

    def decode_binary_scores(scores: np.ndarray) -> np.ndarray:
        nonlocal are_probabilities  # small logits resemble probabilities, and grow while a model trains
        are_probabilities = are_probabilities and is_probability(scores)
        return decode_scores(expand_binary_scores(scores, are_probabilities))

    return decode_binary_scores
