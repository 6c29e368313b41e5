"""The flow model's network: a small U-Net on 2x2 pixel patches, or a residual MLP for vectors."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
from keras import ops

from pgdl_gan.config.recipes import FlowConfig
from pgdl_gan.models.layers import (
    Block,
    Conv,
    Dense,
    LayerConfig,
    Tensor,
    from_patches,
    modulate,
    pad_to_multiple,
    to_patches,
)
from pgdl_gan.models.network import DataShape

CONDITION_SIZE = 128
FREQUENCIES = math.pi * np.arange(1, 9, dtype="float32")


class Residual(Block):
    """Two convolutions with the condition applied between them. Initialized to the identity."""

    def __init__(self, layer_config: LayerConfig, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = Conv(layer_config, width, width), Conv(layer_config, width, width, gain=0)
        self.film = Dense(layer_config, CONDITION_SIZE, 2 * width, gain=0)

    def call(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = ops.split(self.film(condition), 2, axis=1)
        return x + self.conv2(ops.relu(modulate(self.conv1(ops.relu(x)), 1 + scale, shift)))


class Stage(Block):
    def __init__(self, layer_config: LayerConfig, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = [Residual(layer_config, width) for _ in range(depth)]

    def call(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x


class UNet(Block):
    def __init__(self, config: FlowConfig, data_shape: DataShape, rng: np.random.Generator, dtype: str) -> None:
        super().__init__()
        layer_config = LayerConfig(rng, kernel_size=data_shape.kernel_size)
        levels = max(data_shape.halvings, 1)
        widths = (config.widths + (config.widths[-1],) * levels)[:levels] if data_shape.is_image else config.widths[-1:]
        self.data_shape, self.activation_dtype, self.patch = data_shape, dtype, 2 if data_shape.is_image else 1
        self.time = Dense(layer_config, 2 * len(FREQUENCIES), CONDITION_SIZE, gain=3)
        self.embed = Dense(layer_config, data_shape.classes, CONDITION_SIZE, bias=False, gain=6)
        self.mix = Dense(layer_config, CONDITION_SIZE, CONDITION_SIZE)
        self.stem = Conv(layer_config, 2 * data_shape.channels * self.patch**2, widths[0])
        self.encoder = [Stage(layer_config, width, config.depth) for width in widths]
        self.down = [Dense(layer_config, 4 * fine, coarse) for fine, coarse in pairwise(widths)]
        self.up = [Dense(layer_config, coarse, 4 * fine) for fine, coarse in pairwise(widths)]
        self.decoder = [Stage(layer_config, width, config.depth) for width in widths]
        self.out = Conv(layer_config, widths[0], data_shape.channels * self.patch**2, gain=0)

    def call(self, x: Tensor, time: Tensor, one_hot: Tensor, training: bool = False) -> Tensor:
        angles = time[:, None] * FREQUENCIES
        condition = self.time(ops.concatenate([ops.sin(angles), ops.cos(angles)], 1)) + self.embed(one_hot)
        condition = ops.silu(self.mix(ops.silu(condition)))
        x = pad_to_multiple(ops.cast(x, self.activation_dtype), 2**self.data_shape.halvings)
        skips = [self.encoder[0](self.stem(to_patches(x, self.patch)), condition)]
        for down, stage in zip(self.down, self.encoder[1:], strict=True):
            skips.append(stage(down(to_patches(skips[-1], 2)), condition))
        h = self.decoder[-1](skips.pop(), condition)
        for level in reversed(range(len(skips))):
            h = self.decoder[level](skips[level] + from_patches(self.up[level](h), 2), condition)
        output = from_patches(ops.cast(self.out(h), "float32"), self.patch)
        return output[:, : self.data_shape.height, : self.data_shape.width]
