"""The corpus: training sets, and for each the pools of classifiers that are trained on it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers
from packed import Split

from pgdl_gan.tasks.models import build_model
from pgdl_gan.tasks.zoo.families import build_layer_list
from pgdl_gan.tasks.zoo.grid import Point
from pgdl_gan.tasks.zoo.objective import TrainingObjective

PRETRAINED_FILE = "resnet18.keras"
"""A Keras model from 96x96 images in [0, 1] to pooled ImageNet features."""


class TrainingSetSpec(NamedTuple):
    dataset: str
    """The stem of an .npz file with shuffled uint8 `x_train`, `y_train`, `x_test` and `y_test`."""
    example_count: int


TRAINING_SETS = {
    "cifar10": TrainingSetSpec("cifar10", 50_000),
    "cifar100_25": TrainingSetSpec("cifar100_25", 2500),
    "gtsrb": TrainingSetSpec("gtsrb", 4000),
    "trashnet": TrainingSetSpec("trashnet", 1800),
}
"""A pool may also name a packed reference task, and then uses its training and test sets."""


@dataclass(frozen=True)
class PoolSpec:
    training_set: str
    axes: dict[str, list[Any]]
    """Values of `Point`'s fields. The families "transformer" and "pretrained" exist only here."""
    constants: dict[str, Any]
    is_held_out: bool = False
    """Whether the pool is excluded from every fit and design decision."""

    @property
    def points(self) -> list[Point]:
        defaults: dict[str, Any] = {
            "batch_size": 128,
            "learning_rate": 3e-3,
            "batch_norm": True,
            "width": 24,
            "depth": 3,
        }
        combinations = (dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values()))
        return [Point(**defaults | self.constants | values, seed=seed) for seed, values in enumerate(combinations)]

    @property
    def grid(self) -> np.ndarray:
        """For each model, the index of its value on each axis."""
        return np.array(list(itertools.product(*(range(len(values)) for values in self.axes.values()))))


_NIN_AXES: dict[str, list[Any]] = {"dropout": [0, 0.4], "batch_size": [96, 256]}
_BASE = "flip+crop"
_SMALL = {"family": "allconv", "width": 12, "batch_norm": False}
POOLS = {
    "fashion_nin": PoolSpec(
        "fashion_vgg", _NIN_AXES | {"weight_decay": [0, 1e-3]}, {"family": "nin", "depth": 2, "epoch": 15}
    ),
    "fashion_mlp_transformer": PoolSpec(
        "fashion_vgg", {"family": ["mlp", "transformer"], "epoch": [2, 10]}, {"depth": 2, "width": 16}
    ),
    "fashion_augmented": PoolSpec(
        "fashion_vgg",
        {"augmentation": ["flip", "crop", _BASE, "flip+mixup"]},
        {"family": "allconv", "width": 12, "depth": 2, "epoch": 15},
    ),
    "cifar_nin_flips": PoolSpec(
        "cifar_few", _NIN_AXES | {"augmentation": ["none", "flip"]}, {"family": "nin", "depth": 2, "epoch": 25}
    ),
    "cifar_underfitted": PoolSpec("cifar_vgg", {"epoch": [1, 4], "augmentation": ["none", _BASE]}, _SMALL),
    "cifar_mlp": PoolSpec(
        "cifar_few",
        {"batch_norm": [False, True], "augmentation": ["none", "flip"]},
        {"family": "mlp", "depth": 2, "epoch": 30, "learning_rate": 1e-3},
    ),
    "cifar_augmented": PoolSpec(
        "cifar_few",
        {"augmentation": [_BASE, "flip+color_jitter", "flip+mixup", "flip+cutmix"]},
        _SMALL | {"width": 16, "epoch": 35, "batch_size": 64},
    ),
    "cifar100_convnets": PoolSpec(
        "cifar100_25",
        {"batch_norm": [False, True], "augmentation": ["none", _BASE]},
        _SMALL | {"epoch": 25, "batch_size": 64},
    ),
    "gtsrb_convnets": PoolSpec(
        "gtsrb",
        {"batch_norm": [False, True], "augmentation": ["none", "crop"]},
        _SMALL | {"epoch": 15, "batch_size": 64},
    ),
    "gtsrb_mixed": PoolSpec(
        "gtsrb",
        {"family": ["mlp", "nin"], "label_smoothing": [0, 0.1]},
        {"width": 16, "depth": 2, "epoch": 15, "batch_size": 64},
    ),
    "trashnet_pretrained": PoolSpec(
        "trashnet", {"depth": [1, 2], "epoch": [4, 40]}, {"family": "pretrained", "width": 32}
    ),
    "fashion_regularized": PoolSpec(
        "fashion_vgg",
        {"augmentation": ["none", "flip+cutmix", _BASE], "label_smoothing": [0, 0.1]},
        {"family": "mobilenet", "width": 12, "depth": 2, "epoch": 8},
        is_held_out=True,
    ),
    "cifar100_mixed": PoolSpec(
        "cifar100_25",
        {"family": ["nin", "transformer"], "augmentation": ["none", "flip+randaugment"]},
        {"width": 16, "depth": 2, "epoch": 15, "batch_size": 64},
        is_held_out=True,
    ),
}


def load_splits(data_directory: Path, name: str) -> tuple[Split, Split]:
    """Return the training and test splits of the training set `name`, with pixels in [0, 1]."""
    dataset, count = TRAINING_SETS[name]
    arrays = np.load(data_directory / f"{dataset}.npz")
    x_train, x_test = (
        x.reshape(*x.shape[:3], -1) / np.float32(255) for x in (arrays["x_train"][:count], arrays["x_test"])
    )
    return (x_train, arrays["y_train"][:count]), (x_test, arrays["y_test"])


def _build_transformer(point: Point, shape: tuple[int, ...], class_count: int) -> Any:
    """A vision transformer on 4x4 patches. `batch_norm` only normalizes the patch embeddings."""
    channels, token_count = 2 * point.width, shape[0] * shape[1] // 16
    inputs = keras.Input(shape)
    tokens = layers.Reshape((token_count, channels))(layers.Conv2D(channels, 4, 4)(inputs))
    tokens = layers.BatchNormalization(momentum=0.9)(tokens) if point.batch_norm else tokens
    tokens = layers.EinsumDense("btc,cd->btd", (token_count, channels), bias_axes="td")(tokens)  # position embedding
    for _ in range(point.depth):
        normalized = layers.LayerNormalization()(tokens)
        tokens += layers.MultiHeadAttention(4, channels // 4, flash_attention=False)(normalized, normalized)
        tokens += layers.Dense(channels)(layers.Dense(2 * channels, "gelu")(layers.LayerNormalization()(tokens)))
    pooled = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(tokens))
    return keras.Model(inputs, layers.Dense(class_count)(pooled))


def _build_trainable_part(point: Point, shape: tuple[int, ...], class_count: int) -> Any:
    if point.family == "transformer":
        return _build_transformer(point, shape, class_count)
    if point.family == "pretrained":
        hidden = [layers.Dense(4 * point.width, "relu") for _ in range(point.depth - 1)]
        return keras.Sequential([keras.Input(shape), *hidden, layers.Dense(class_count)])
    return build_model(build_layer_list(point, class_count), shape, point.family)


def _fit(model: Any, point: Point, inputs: np.ndarray, labels: np.ndarray) -> None:
    count = len(labels) // point.batch_size * point.batch_size  # one batch shape, so one compilation
    objective = TrainingObjective(model, point, (float(inputs.min()), float(inputs.max())))
    schedule = keras.optimizers.schedules.CosineDecay(point.learning_rate, point.epoch * count // point.batch_size)
    objective.compile(keras.optimizers.Adam(schedule))
    objective.fit((inputs[:count], labels[:count]), batch_size=point.batch_size, epochs=point.epoch, verbose=0)


def get_or_train_model(point: Point, train: Split, weights_file: Path, data_directory: Path) -> Any:
    """Return the classifier `point`. Its weights are trained only if `weights_file` is missing, and kept as float16."""
    keras.utils.set_random_seed(point.seed)
    images, labels = train
    extractor = None
    if point.family == "pretrained":
        pretrained = keras.models.load_model(data_directory / PRETRAINED_FILE, compile=False)
        extractor = keras.Sequential([keras.Input(images.shape[1:]), layers.Resizing(96, 96), pretrained])
    shape = extractor.output_shape[1:] if extractor else images.shape[1:]
    model = _build_trainable_part(point, shape, int(labels.max()) + 1)
    if not weights_file.exists():
        _fit(model, point, extractor.predict(images, 200, verbose=0) if extractor else images, labels)
        weights_file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(weights_file, *(weight.clip(-6e4, 6e4).astype(np.float16) for weight in model.get_weights()))
    model.set_weights([weight.astype(np.float32) for weight in np.load(weights_file).values()])
    return keras.Sequential([keras.Input(images.shape[1:]), extractor, model]) if extractor else model
