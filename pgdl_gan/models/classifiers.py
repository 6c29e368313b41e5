"""The networks of the reference classifiers. On vectors, every convolution is a dense layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from keras import ops

from pgdl_gan.config.recipes import ClassifierConfig
from pgdl_gan.models.layers import (
    BatchNorm,
    Block,
    Conv,
    Dense,
    LayerConfig,
    Tensor,
    max_pool,
    pad_to_multiple,
    to_patches,
)
from pgdl_gan.models.network import DataShape
from pgdl_gan.portable.data.pixels import MAX_SIDE

MAX_WHITENED_COMPONENTS = 16


class PooledStage(Block):
    """A convolution, max pooling, and a second convolution that is added to its input."""

    def __init__(self, layer_config: LayerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = Conv(layer_config, inputs, outputs), Conv(layer_config, outputs, outputs)
        self.norm1, self.norm2 = BatchNorm(layer_config, outputs), BatchNorm(layer_config, outputs)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        x = ops.relu(self.norm1(max_pool(self.conv1(x)), training=training))
        return x + ops.relu(self.norm2(self.conv2(x), training=training))


class StridedStage(Block):
    """A strided convolution and a pointwise one, as in Network in Network."""

    def __init__(self, layer_config: LayerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.mix = Conv(layer_config, inputs, outputs, "stride"), Dense(layer_config, outputs, outputs)
        self.norm1, self.norm2 = BatchNorm(layer_config, outputs), BatchNorm(layer_config, outputs)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        x = ops.relu(self.norm1(self.conv(x), training=training))
        return ops.relu(self.norm2(self.mix(x), training=training))


class PlainStage(Block):
    """A convolution and max pooling with no normalization, as in LeNet."""

    def __init__(self, layer_config: LayerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = Conv(layer_config, inputs, outputs, gain=1.4)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return ops.relu(max_pool(self.conv(x)))


class ClassifierNet(Block):
    """A stem, stages that each halve the image, and a linear head. Returns logits, then features, in one row."""

    def __init__(
        self, config: ClassifierConfig, data_shape: DataShape, outputs: int, rng: np.random.Generator, dtype: str
    ) -> None:
        super().__init__()
        layer_config = LayerConfig(rng, kernel_size=data_shape.kernel_size)
        self.activation_dtype, self.shape = dtype, config.shape
        self.patch = config.patch if data_shape.is_image else 1
        self.downsample_factor = 1 if config.shape == "patch" else math.ceil(max(data_shape.shape[:2]) / MAX_SIDE)
        self.stem: Callable[[Tensor], Tensor] = lambda x: x
        widths = config.widths
        if config.shape == "patch":
            halved_by_patch = max(self.patch // 4, 1).bit_length() - 1
            widths += (widths[-1],) * max(data_shape.halvings - halved_by_patch - len(widths), 0)
            self.stem = Conv(layer_config, data_shape.channels * self.patch**2, widths[0])
        elif config.shape == "whitened" and data_shape.is_image:
            component_count = min(4 * data_shape.channels, MAX_WHITENED_COMPONENTS)
            self.whitening = self.add_array(np.zeros((2, 2, data_shape.channels, 2 * component_count)), trainable=False)
            widths = (2 * component_count, *widths)
        else:
            widths = (data_shape.channels, *widths)
        self.widths = widths
        stage = {"strided": StridedStage, "plain": PlainStage}.get(config.shape, PooledStage)
        self.stages = [stage(layer_config, *pair) for pair in pairwise(widths)]
        sides = (math.ceil(math.ceil(n / self.downsample_factor) / 2 ** len(self.stages)) for n in data_shape.shape[:2])
        position_count = math.prod(sides) if config.shape in ("plain", "strided") else 1
        self.out = Dense(layer_config, position_count * widths[-1], outputs, gain=0.5)

    def downsample(self, x: Tensor) -> Tensor:
        """Average-pool `x` to the network's input size. Images of at most `MAX_SIDE` pixels are unchanged."""
        if self.downsample_factor == 1 or max(x.shape[1:3]) <= MAX_SIDE:
            return x
        return ops.average_pool(x, self.downsample_factor, self.downsample_factor, "same", "channels_last")

    def fit_whitening(self, images: np.ndarray) -> None:
        """Make the first convolution decorrelate 2x2 patches, as airbench does (Jordan 2024, section 3.2)."""
        if not hasattr(self, "whitening"):
            return
        patches = to_patches(pad_to_multiple(self.downsample(images), 2), 2)
        rows = ops.convert_to_numpy(patches).reshape(-1, patches.shape[-1]).astype(np.float64)
        variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
        component_count = self.whitening.shape[-1] // 2
        filters = (axes / np.sqrt(variances.clip(0) + 5e-4 * np.mean(rows**2) + 1e-12))[:, -component_count:]
        self.whitening.assign(np.concatenate([filters, -filters], 1).reshape(self.whitening.shape))

    def _compute_first_level(self, x: Tensor) -> Tensor:
        x = self.downsample(x)
        if hasattr(self, "whitening"):  # in float32, because it amplifies small differences between pixels
            return ops.relu(ops.cast(ops.conv(x, self.whitening, 1, "valid", "channels_last"), self.activation_dtype))
        x = ops.cast(x, self.activation_dtype)
        if self.shape == "patch":
            return ops.relu(self.stem(to_patches(pad_to_multiple(x, self.patch), self.patch)))
        return x

    def compute_levels(self, x: Tensor, training: bool = False) -> list[Tensor]:
        levels = [self._compute_first_level(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1], training=training))
        return levels

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        return self.compute_outputs(self.compute_levels(x, training)[-1])

    def compute_outputs(self, last: Tensor) -> Tensor:
        last = ops.cast(last, "float32")
        if self.shape in ("plain", "strided"):
            features = ops.reshape(last, (-1, math.prod(last.shape[1:])))
        else:
            features = ops.mean(last, (1, 2))
        return ops.concatenate([self.out(features), features], 1)


class ClassifierLevels(ClassifierNet):
    """A `ClassifierNet` that returns its feature maps at each resolution, and then its outputs."""

    def call(self, x: Tensor, training: bool = False) -> tuple[list[Tensor], Tensor]:
        levels = self.compute_levels(x, training)
        return levels, self.compute_outputs(levels[-1])
