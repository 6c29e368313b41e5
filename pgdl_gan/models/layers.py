"""Building blocks in `keras.ops`. Weights are float32; layers compute in the dtype of their input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any


@dataclass(frozen=True)
class LayerConfig:
    """Settings shared by the layers of one network."""

    rng: np.random.Generator
    spectral: bool = False
    kernel_size: int = 3


class Block(keras.layers.Layer):
    """A layer that ignores Keras's global dtype policy and name counters, which belong to the caller."""

    def __init__(self) -> None:
        super().__init__(dtype="float32", autocast=False, name=type(self).__name__)
        self.built = True

    def add_array(self, value: np.ndarray, trainable: bool = True) -> keras.Variable:
        return self.add_weight(
            shape=value.shape, initializer=lambda shape, dtype: value.astype("float32"), trainable=trainable
        )


def reshape_if_needed(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape `x`, unless it has `shape`. TensorFlow traces and differentiates even a reshape that changes nothing."""
    return x if tuple(x.shape) == tuple(shape) else ops.reshape(x, shape)


def _draw_orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T


def _normalize(vector: Tensor) -> Tensor:
    return vector * ops.rsqrt(ops.sum(ops.square(vector)) + 1e-24)


class Kernel(Block):
    """An orthogonally initialized weight, optionally spectrally normalized (Miyato et al. 2018, algorithm 1).

    Keras's own `SpectralNormalization` overwrites the weight. This stores only the singular vector `u`, and lets the
    gradient pass through sigma.
    """

    def __init__(self, layer_config: LayerConfig, shape: tuple[int, ...], gain: float = 1.0) -> None:
        super().__init__()
        self.spectral = layer_config.spectral
        initial_value = gain * _draw_orthogonal(layer_config.rng, math.prod(shape[:-1]), shape[-1])
        self.raw = self.add_array(initial_value.reshape(shape))
        if self.spectral:
            self.u = self.add_array(layer_config.rng.standard_normal((shape[-1], 1)), trainable=False)

    def get_weight(self, training: bool) -> Tensor:
        weight = ops.convert_to_tensor(self.raw)
        if not self.spectral:
            return weight
        matrix = reshape_if_needed(weight, (math.prod(weight.shape[:-1]), weight.shape[-1]))
        v = ops.stop_gradient(_normalize(ops.matmul(matrix, self.u)))
        image = ops.matmul(ops.transpose(v), matrix)
        u = ops.stop_gradient(_normalize(image))
        if training:
            self.u.assign(ops.transpose(u))
        return weight * (1 / ops.sum(image * u))


def multiply_channels(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply the last axis of `x` by `matrix`, as one 2-D product: a batched product is slower on a CPU."""
    matrix = ops.cast(matrix, x.dtype)
    if len(x.shape) == 2:
        return ops.matmul(x, matrix)
    return ops.reshape(ops.matmul(ops.reshape(x, (-1, x.shape[-1])), matrix), (-1, *x.shape[1:-1], matrix.shape[-1]))


class Dense(Block):
    """A linear map of the last axis: a dense layer, a 1x1 convolution, or an embedding of one-hot labels."""

    def __init__(
        self, layer_config: LayerConfig, inputs: int, outputs: int, bias: bool = True, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.kernel = Kernel(layer_config, (inputs, outputs), gain)
        self.bias = self.add_array(np.zeros(outputs)) if bias else None

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        y = multiply_channels(x, self.kernel.get_weight(training))
        return y if self.bias is None else y + ops.cast(self.bias, x.dtype)


_BOX = np.eye(4, 3, dtype="float32") + np.eye(4, 3, -1, dtype="float32")


def _convolve_with_box(kernel: Tensor, box: np.ndarray) -> Tensor:
    """Convolve a 3x3 kernel with a 2x2 box filter, as a matrix product because gradients of slices are slow."""
    return ops.reshape(ops.matmul(np.kron(box, box), ops.reshape(kernel, (9, -1))), (4, 4, *kernel.shape[2:]))


def _convolve(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """Convolve with "same" padding.

    An input smaller than the kernel is padded explicitly: oneDNN's kernel gradient is otherwise 100 times slower.
    """
    size = kernel.shape[0]
    if min(x.shape[1:3]) >= size:
        return ops.conv(x, kernel, stride, "same", "channels_last")
    totals = [size - 1 - (side - 1) % stride for side in x.shape[1:3]]
    padded = ops.pad(x, ((0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)))
    return ops.conv(padded, kernel, stride, "valid", "channels_last")


class Conv(Block):
    """A convolution, alone or with 2x resampling.

    "up" is nearest-neighbour upsampling then the convolution; "down" is the convolution then average pooling. Each is
    computed exactly as one strided 4x4 convolution, with 2.25 times fewer operations. "stride" skips every
    other position.
    """

    def __init__(
        self, layer_config: LayerConfig, inputs: int, outputs: int, resample: str | None = None, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.resample = resample
        self.kernel = Kernel(layer_config, (layer_config.kernel_size, layer_config.kernel_size, inputs, outputs), gain)
        self.bias = self.add_array(np.zeros(outputs))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        kernel = self.kernel.get_weight(training)
        if self.resample == "up":
            kernel = ops.transpose(_convolve_with_box(kernel, _BOX[::-1]), (0, 1, 3, 2))
            y = ops.conv_transpose(x, ops.cast(kernel, x.dtype), 2, "same", data_format="channels_last")
        else:
            stride = 2 if self.resample else 1
            kernel = _convolve_with_box(kernel, _BOX / 2) if self.resample == "down" else kernel
            y = _convolve(x, ops.cast(kernel, x.dtype), stride)
        return y + ops.cast(self.bias, x.dtype)


def upsample(x: Tensor) -> Tensor:
    _, height, width, channels = x.shape
    wide = ops.reshape(ops.concatenate([x, x], -1), (-1, height, 2 * width * channels))
    return ops.reshape(ops.concatenate([wide, wide], -1), (-1, 2 * height, 2 * width, channels))


def average_pool(x: Tensor) -> Tensor:
    return ops.average_pool(x, 2, 2, "same", "channels_last")


def max_pool(x: Tensor) -> Tensor:
    return ops.max_pool(x, 2, 2, "same", "channels_last")


def to_patches(x: Tensor, size: int) -> Tensor:
    """Fold each `size` x `size` block of pixels into channels."""
    if size == 1:
        return x
    _, height, width, channels = x.shape
    x = ops.transpose(ops.reshape(x, (-1, size, width // size, size * channels)), (0, 2, 1, 3))
    return ops.reshape(x, (-1, height // size, width // size, size * size * channels))


def from_patches(x: Tensor, size: int) -> Tensor:
    """The inverse of `to_patches`."""
    if size == 1:
        return x
    _, height, width, channels = x.shape
    x = ops.transpose(ops.reshape(x, (-1, width, size, channels // size)), (0, 2, 1, 3))
    return ops.reshape(x, (-1, height * size, width * size, channels // size**2))


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    rows, columns = -x.shape[1] % multiple, -x.shape[2] % multiple
    return ops.pad(x, ((0, 0), (0, rows), (0, columns), (0, 0))) if rows or columns else x


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Scale and shift the channels of each image by its own row of `scale` and `shift`."""
    scale, shift = (ops.reshape(ops.cast(rows, x.dtype), (-1, 1, 1, x.shape[-1])) for rows in (scale, shift))
    return x * scale + shift


class BatchNorm(Block):
    """Batch normalization whose gain and bias are learned, or predicted from a vector of size `conditions`.

    Training stores the last batch's statistics, not a moving average: see `Network.compute_standing_statistics`.
    """

    def __init__(self, layer_config: LayerConfig, channels: int, conditions: int = 0) -> None:
        super().__init__()
        self.mean = self.add_array(np.zeros(channels), trainable=False)
        self.variance = self.add_array(np.ones(channels), trainable=False)
        self.gain, self.bias = (
            Dense(layer_config, conditions, channels, bias=False)
            if conditions
            else self.add_array(np.zeros((1, channels)))
            for _ in range(2)
        )

    def call(self, x: Tensor, condition: Tensor = None, training: bool = False) -> Tensor:
        mean, variance = self.mean, self.variance
        if training:
            rows = ops.reshape(ops.cast(x, "float32"), (-1, x.shape[-1]))
            mean = ops.mean(rows, 0)
            variance = ops.relu(ops.mean(rows * rows, 0) - mean * mean)
            self.mean.assign(mean)
            self.variance.assign(variance)
        gain, bias = (
            part if condition is None else part(condition, training=training) for part in (self.gain, self.bias)
        )
        scale = (1 + gain) * ops.rsqrt(variance + 1e-4)
        return modulate(x, scale, bias - scale * mean)


class SelfAttention(Block):
    """SAGAN's attention over pooled positions (Zhang et al. 2019, equations 1 to 3), with a zero-initialized gate."""

    def __init__(self, layer_config: LayerConfig, channels: int) -> None:
        super().__init__()
        narrow, half = max(channels // 8, 1), max(channels // 2, 1)
        self.query, self.key, self.value = (
            Dense(layer_config, channels, n, bias=False) for n in (narrow, narrow, half)
        )
        self.out = Dense(layer_config, half, channels, bias=False)
        self.gate = self.add_array(np.zeros(1))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        def flatten_positions(t: Tensor) -> Tensor:
            return ops.reshape(t, (-1, t.shape[1] * t.shape[2], t.shape[3]))

        query = flatten_positions(self.query(x, training=training))
        key, value = (flatten_positions(max_pool(layer(x, training=training))) for layer in (self.key, self.value))
        attended = ops.matmul(ops.softmax(ops.einsum("bqc,bkc->bqk", query, key)), value)
        attended = ops.reshape(attended, (-1, *x.shape[1:3], attended.shape[-1]))
        return x + self.out(attended * ops.cast(self.gate, x.dtype), training=training)


def get_coordinates(size: int) -> Tensor:
    return ops.convert_to_tensor(np.arange(size, dtype="float32"))


def multiply_axes(x: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Multiply the height and width axes of each image by its own matrices, of shape (batch, side, side)."""
    return ops.einsum("bij,bhjc->bhic", horizontal, ops.einsum("bij,bjwc->biwc", vertical, x))


def apply_affine(x: Tensor, normals: Tensor, std: Tensor) -> Tensor:
    """Zoom and translate each feature map by its row of three `normals`, with bilinear interpolation and edge padding.

    `std` is the standard deviation of the log zoom. That of the translation is `0.7 * std` side lengths.
    """
    zoom = ops.exp(std * normals[:, :1])

    def get_matrix(size: int, offset: Tensor) -> Tensor:
        centre = (size - 1) / 2
        source = ops.clip((get_coordinates(size) - centre) * zoom + centre + 0.7 * size * std * offset, 0, size - 1)
        return ops.cast(ops.relu(1 - ops.abs(source[..., None] - get_coordinates(size))), x.dtype)

    return multiply_axes(x, get_matrix(x.shape[1], normals[:, 1:2]), get_matrix(x.shape[2], normals[:, 2:3]))
