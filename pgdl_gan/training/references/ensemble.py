"""The trained reference classifiers and their results on held-out training examples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pgdl_gan.data.training_set import TrainingSet
from pgdl_gan.models.network import State
from pgdl_gan.portable.metadata import StageReport
from pgdl_gan.training.trainer import GeneratorTrainer

MAX_HELD_OUT_COUNT = 2500
SYMMETRY_PSEUDO_COUNT = 10
"""A class's symmetry is shrunk towards that of all classes with the weight of this many examples."""
MIN_SYMMETRY = 0.75
"""The training images of classes with a higher symmetry are flipped at random."""


def is_above_chance(accuracy: float, chance_accuracy: float, example_count: int) -> bool:
    """Return whether `accuracy` exceeds `chance_accuracy` by more than three standard errors."""
    return bool(accuracy - chance_accuracy > 3 * np.sqrt(chance_accuracy * (1 - chance_accuracy) / example_count))


class Reference:
    """A classifier trained by the package, evaluated on the training examples that it was held out from."""

    def __init__(
        self, name: str, predict: Callable[[np.ndarray], np.ndarray], training_indices: np.ndarray, data: TrainingSet
    ) -> None:
        """`predict` maps quantized inputs to rows that hold the class logits, then further outputs."""
        self.name, self.predict, self.training_indices = name, predict, training_indices
        self.held_out_indices = np.setdiff1d(np.arange(len(data.labels)), training_indices)[:MAX_HELD_OUT_COUNT]
        self.held_out_outputs = np.concatenate(
            [predict(codes) for codes in data.iter_input_chunks(self.held_out_indices)]
        )
        labels = data.labels[self.held_out_indices]
        self.accuracy = float(np.mean(self.held_out_outputs[:, : len(data.classes)].argmax(1) == labels))
        self.beats_chance = is_above_chance(self.accuracy, data.chance_accuracy, len(labels))


def compute_symmetry(feature_extractor: Reference, data: TrainingSet) -> np.ndarray:
    """Return for each class 1 if `feature_extractor` detects horizontal flips at chance level, and 0 if it always does.

    All values are 0 for vectors, and for a feature extractor that does not classify better than chance.
    """
    class_count, labels = len(data.classes), data.labels[feature_extractor.held_out_indices]
    detected = (np.sign(feature_extractor.held_out_outputs[np.arange(len(labels)), class_count + labels]) + 1) / 2
    detections = np.bincount(labels, detected, class_count) + SYMMETRY_PSEUDO_COUNT * detected.mean()
    detection_rates = detections / (np.bincount(labels, minlength=class_count) + SYMMETRY_PSEUDO_COUNT)
    return np.clip(2 * (1 - detection_rates), 0, 1) * (data.pixels.is_image and feature_extractor.beats_chance)


@dataclass
class ReferenceEnsemble:
    feature_extractor: Reference
    """Supplies the discriminator's features."""
    quality_classifier: Reference
    """Supplies the features of the quality check. No generator is trained against it."""
    feature_weights: State
    symmetry: np.ndarray
    reports: dict[str, StageReport]
    generator_trainer: GeneratorTrainer
    """The single-device trainer of the recipe's first generator, created early so that it compiles concurrently."""

    @property
    def members(self) -> list[Reference]:
        return [self.feature_extractor, self.quality_classifier]
