"""Classifier families as the competition's lists of layers. Each convolutional level halves the image."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pgdl_gan.tasks.models import LayerList, define_layer
from pgdl_gan.tasks.zoo.grid import Point

GROUPS = 2
DENSE_LAYERS = 3


def _define_activated(point: Point, name: str, options: dict[str, Any], activate: bool) -> LayerList:
    if not point.batch_norm:
        return [define_layer(name, **options, padding="same", activation="relu" if activate else "linear")]
    normalized = [define_layer(name, **options, padding="same"), define_layer("BatchNormalization", momentum=0.9)]
    return normalized + [define_layer("ReLU")] * activate


def _define_conv(
    point: Point, filters: int, size: int = 3, strides: int = 1, activate: bool = True, **options: Any
) -> LayerList:
    return _define_activated(
        point, "Conv2D", {"filters": filters, "kernel_size": size, "strides": strides, **options}, activate
    )


def _define_depthwise(point: Point, size: int = 3, strides: int = 1, activate: bool = True) -> LayerList:
    return _define_activated(point, "DepthwiseConv2D", {"kernel_size": size, "strides": strides}, activate)


def _define_pooling(kind: str, size: int = 2, strides: int = 2) -> LayerList:
    return [define_layer(f"{kind}Pooling2D", pool_size=size, strides=strides, padding="same")]


def _define_residual(body: LayerList, shortcut: LayerList) -> LayerList:
    return [define_layer("Residual", body=body, shortcut=shortcut), define_layer("ReLU")]


def _define_vgg(point: Point, filters: int) -> LayerList:
    return [
        *_define_conv(point, filters),
        *_define_conv(point, filters),
        define_layer("MaxPooling2D", pool_size=2, padding="same"),
    ]


def _define_nin(point: Point, filters: int) -> LayerList:
    return [
        *_define_conv(point, filters, strides=2),
        *_define_conv(point, filters, 1),
        *_define_conv(point, filters, 1),
    ]


def _define_allconv(point: Point, filters: int) -> LayerList:
    return [*_define_conv(point, filters), *_define_conv(point, filters, strides=2)]


def _define_resnet(point: Point, filters: int) -> LayerList:
    body = [*_define_conv(point, filters, strides=2), *_define_conv(point, filters, activate=False)]
    return _define_residual(body, _define_conv(point, filters, 1, 2, activate=False))


def _define_densenet(point: Point, filters: int) -> LayerList:
    """Bottleneck layers that each add channels, then a transition (Huang et al. 2017)."""
    growth = max(filters // 2, 1)
    dense_layers = [
        define_layer("Concatenated", body=[*_define_conv(point, 2 * growth, 1), *_define_conv(point, growth)])
    ] * DENSE_LAYERS
    return [*dense_layers, *_define_conv(point, filters, 1), *_define_pooling("Average")]


def _define_mobilenet(point: Point, filters: int) -> LayerList:
    """Depthwise separable convolutions (Howard et al. 2017)."""
    return [
        *_define_depthwise(point, strides=2),
        *_define_conv(point, filters, 1),
        *_define_depthwise(point),
        *_define_conv(point, filters, 1),
    ]


def _define_shufflenet(point: Point, filters: int) -> LayerList:
    """Grouped pointwise convolutions around a channel shuffle and a depthwise one (Zhang et al. 2018)."""
    filters += -filters % GROUPS

    def define_unit(strides: int) -> LayerList:
        mixed = [*_define_conv(point, filters, 1, groups=GROUPS), define_layer("ChannelShuffle", groups=GROUPS)]
        return [
            *mixed,
            *_define_depthwise(point, 3, strides, False),
            *_define_conv(point, filters, 1, activate=False, groups=GROUPS),
        ]

    downsampling = define_layer("Concatenated", body=define_unit(2), shortcut=_define_pooling("Average", 3))
    return [
        *_define_conv(point, filters, 1),
        downsampling,
        define_layer("ReLU"),
        *_define_conv(point, filters, 1),
        *_define_residual(define_unit(1), []),
    ]


def _define_pnasnet(point: Point, filters: int) -> LayerList:
    """PNASNet-1's cell, a 7x7 separable convolution plus max pooling (Liu et al. 2018), twice."""

    def define_separable(strides: int) -> LayerList:
        return [*_define_depthwise(point, 7, strides, False), *_define_conv(point, filters, 1, activate=False)]

    pooled = [*_define_pooling("Max", 3), *_define_conv(point, filters, 1, activate=False)]
    return [
        *_define_residual(define_separable(2), pooled),
        *_define_residual(define_separable(1), _define_pooling("Max", 3, 1)),
    ]


def _define_mlp(point: Point, filters: int) -> LayerList:
    normalization = [define_layer("BatchNormalization", momentum=0.9)] * point.batch_norm
    return [define_layer("Flatten"), define_layer("Dense", units=4 * point.width), *normalization, define_layer("ReLU")]


_LEVEL_BUILDERS: dict[str, Callable[[Point, int], LayerList]] = {
    builder.__name__.removeprefix("_define_"): builder
    for builder in (
        _define_vgg,
        _define_nin,
        _define_allconv,
        _define_resnet,
        _define_densenet,
        _define_mobilenet,
        _define_shufflenet,
        _define_pnasnet,
        _define_mlp,
    )
}


def build_layer_list(point: Point, class_count: int) -> LayerList:
    """Return the classifier that `point` describes, with `class_count` logits."""
    layers = [] if point.family in ("vgg", "nin", "allconv", "mlp") else _define_conv(point, point.width)
    for level in range(point.depth):
        layers += _LEVEL_BUILDERS[point.family](point, point.width * 2 ** min(level, 2))
    hidden = [define_layer("Dense", units=4 * point.width, activation="relu")] * (point.family == "vgg")
    return [
        *layers,
        define_layer("Flatten"),
        *hidden,
        define_layer("Dropout", rate=point.dropout),
        define_layer("Dense", units=class_count),
    ]
