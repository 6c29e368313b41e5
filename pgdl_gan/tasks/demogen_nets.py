"""Builds DEMOGEN's networks from their TensorFlow 1 checkpoints."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.tasks.models import LayerList, assign_weights, build_model, define_layer, iter_weighted_layers

CHECKPOINT_NAME = "model.ckpt-150000"
_SCOPES = {
    "Conv2D": "conv2d",
    "Dense": "dense",
    "BatchNormalization": "batch_normalization",
    "GroupNormalization": "group_norm",
}


def _define_nin(width: int, class_count: int, use_batch_norm: bool) -> LayerList:
    layers = []
    for i in range(9):
        layers.append(
            define_layer(
                "Conv2D", filters=width, kernel_size=1 if i % 3 else 3, strides=1 if i % 3 else 2, padding="same"
            )
        )
        layers += [define_layer("BatchNormalization", epsilon=1e-3)] * use_batch_norm + [define_layer("ReLU")]
    return [*layers, define_layer("Conv2D", filters=class_count, kernel_size=4), define_layer("Flatten")]


def _define_resnet(width: int, class_count: int, use_group_norm: bool) -> LayerList:
    """Return the layers of a pre-activation ResNet-32. A stage's first shortcut branches off after the activation."""

    def define_convolution(filters: int, size: int = 3, strides: int = 1) -> LayerList:
        padding = [define_layer("ZeroPadding2D", padding=size // 2)] * (strides > 1)
        return [
            *padding,
            define_layer(
                "Conv2D",
                filters=filters,
                kernel_size=size,
                strides=strides,
                use_bias=False,
                padding="valid" if padding else "same",
            ),
        ]

    def define_activation(channels: int) -> LayerList:
        norm = (
            define_layer("GroupNormalization", groups=min(32, channels), epsilon=1e-6)
            if use_group_norm
            else define_layer("BatchNormalization", epsilon=1e-5)
        )
        return [norm, define_layer("ReLU")]

    layers, channels = define_convolution(width), width
    for stage in range(3):
        filters, strides = width * 2**stage, 2 if stage else 1
        unit = [*define_activation(filters), *define_convolution(filters)]
        # The checkpoint stores the projection first, so it is passed as `body`, whose weights are assigned first.
        layers += [
            *define_activation(channels),
            define_layer(
                "Residual",
                body=define_convolution(filters, 1, strides),
                shortcut=[*define_convolution(filters, 3, strides), *unit],
            ),
        ]
        layers += [define_layer("Residual", body=unit + unit)] * 4
        channels = filters
    return [
        *layers,
        *define_activation(channels),
        define_layer("GlobalAveragePooling2D"),
        define_layer("Dense", units=class_count),
    ]


def load_checkpoint(directory: Path) -> Any:
    """Return the Keras model in `directory`. tf.layers names variables by layer type, numbered in creation order."""
    import tensorflow as tf

    family, path = directory.name.split("_")[0], directory / CHECKPOINT_NAME
    try:
        reader = tf.train.load_checkpoint(str(path))
        width = reader.get_tensor(f"{family}/conv2d/kernel").shape[-1]
        class_count = len(reader.get_tensor("nin/conv2d_9/bias" if family == "nin" else "resnet/dense/bias"))
        layers = (
            _define_nin(width, class_count, "_bn_" in directory.name)
            if family == "nin"
            else _define_resnet(width, class_count, "groupnorm" in directory.name)
        )
        model, scope_counts, values = build_model(layers, (32, 32, 3), path), Counter[str](), []
        for sublayer in iter_weighted_layers(model.layers):
            scope = _SCOPES[type(sublayer).__name__]
            prefix = f"{family}/{scope}_{scope_counts[scope]}" if scope_counts[scope] else f"{family}/{scope}"
            scope_counts[scope] += 1
            arrays = [reader.get_tensor(f"{prefix}/{weight.name}") for weight in sublayer.weights]
            values += [array.ravel() for array in arrays] if scope == "group_norm" else arrays
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise PgdlError(f"Cannot read the checkpoint {path}: {error}") from error
    assign_weights(model, values, path)
    return model
