"""The training loss of a zoo classifier, with Keras's augmentation layers. Runs on any Keras backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
from keras import layers, ops

from pgdl_gan.tasks.zoo.grid import Point

ValueRange = tuple[float, float]


def _create_color_jitter(value_range: ValueRange) -> Any:
    return layers.RandomColorJitter(value_range, 0.2, 0.4, (0.3, 0.7), 0.1)


_LAYER_FACTORIES: dict[str, Callable[[ValueRange], Any]] = {
    "flip": lambda _: layers.RandomFlip("horizontal"),
    "crop": lambda _: layers.RandomTranslation(1 / 8, 1 / 8, interpolation="nearest"),
    "randaugment": lambda value_range: layers.RandAugment(value_range, factor=0.2),
    "color_jitter": _create_color_jitter,
    "mixup": lambda _: layers.MixUp(0.4),
    "cutmix": lambda _: layers.CutMix(),
}
_LABEL_MIXERS = (layers.MixUp, layers.CutMix)


class TrainingObjective(keras.Model):
    """Maps `(images, labels)` to the scalar training loss of `classifier`, which returns logits.

    `point` gives the augmentations, the label smoothing and the L2 penalty. `value_range` bounds the pixel values.
    """

    def __init__(self, classifier: Any, point: Point, value_range: ValueRange) -> None:
        super().__init__()
        self.classifier, self.point = classifier, point
        self.augmentations = [_LAYER_FACTORIES[name](value_range) for name in point.augmentation_names]

    def call(self, inputs: tuple[Any, Any], training: bool = True) -> Any:
        images = ops.cast(inputs[0], "float32")
        targets = ops.one_hot(inputs[1], self.classifier.output_shape[-1], dtype="float32")
        for augmentation in self.augmentations:
            if isinstance(augmentation, _LABEL_MIXERS):
                mixed = augmentation({"images": images, "labels": targets}, training=training)
                images, targets = mixed["images"], mixed["labels"]
            else:
                images = augmentation(images, training=training)
        logits = self.classifier(images, training=training)
        loss = ops.mean(keras.losses.categorical_crossentropy(targets, logits, True, self.point.label_smoothing))
        if self.point.weight_decay:
            kernels = [weight for weight in self.classifier.trainable_weights if len(weight.shape) > 1]
            loss += self.point.weight_decay / 2 * sum(ops.sum(ops.square(kernel)) for kernel in kernels)
        return loss

    def compute_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None, training: bool = True) -> Any:
        """Let `fit` minimize the output of `call`."""
        return y_pred
