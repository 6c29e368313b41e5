"""BigGAN's generator and projection discriminator (Brock et al. 2019), for any shape."""

from __future__ import annotations

import math

import numpy as np
from keras import ops

from pgdl_gan.config.recipes import GanConfig
from pgdl_gan.models.layers import (
    BatchNorm,
    Block,
    Conv,
    Dense,
    LayerConfig,
    SelfAttention,
    Tensor,
    apply_affine,
    average_pool,
    from_patches,
    pad_to_multiple,
    upsample,
)
from pgdl_gan.models.network import DataShape

NOISE_CHANNELS = 2
"""Channels of injected noise at each resolution."""
AFFINE_BYTES = 3


def _get_input_gains(z_size: int, is_balanced: bool) -> tuple[float, np.ndarray]:
    """Return the gain of the class embedding, and that of each dimension of z, for a generator with `whole_z`.

    Unbalanced, z is over 90% of the input's variance, and with many classes it masks the label for a thousand steps.
    Balanced, the two are about equal, and z decays like the principal components that the reconstruction loss assigns.
    """
    if not is_balanced:
        return 3.0, np.ones(z_size, "float32")
    variances = 1 / (np.arange(z_size, dtype="float32") + 8)
    return 9.0, 0.6 * np.sqrt(variances / variances.mean())


class UpBlock(Block):
    def __init__(self, layer_config: LayerConfig, inputs: int, outputs: int, conditions: int, resample: bool) -> None:
        super().__init__()
        self.resample = resample
        self.norm1, self.norm2 = (
            BatchNorm(layer_config, inputs, conditions),
            BatchNorm(layer_config, outputs, conditions),
        )
        self.conv1 = Conv(layer_config, inputs, outputs, "up" if resample else None)
        self.conv2 = Conv(layer_config, outputs, outputs)
        self.shortcut = Dense(layer_config, inputs, outputs)

    def call(self, x: Tensor, condition: Tensor, training: bool = False) -> Tensor:
        h = self.conv1(ops.relu(self.norm1(x, condition, training=training)), training=training)
        h = self.conv2(ops.relu(self.norm2(h, condition, training=training)), training=training)
        shortcut = self.shortcut(x, training=training)
        return h + (upsample(shortcut) if self.resample else shortcut)


class DownBlock(Block):
    def __init__(
        self, layer_config: LayerConfig, inputs: int, outputs: int, resample: bool, first: bool, in_place: bool
    ) -> None:
        """StudioGAN's first ReLU is `in_place`, so the shortcut also receives its result."""
        super().__init__()
        self.resample, self.first, self.in_place = resample, first, in_place
        self.conv1 = Conv(layer_config, inputs, outputs)
        self.conv2 = Conv(layer_config, outputs, outputs, "down" if resample else None)
        self.shortcut = Dense(layer_config, inputs, outputs) if resample or inputs != outputs else None

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        active = x if self.first else ops.relu(x)
        h = self.conv2(ops.relu(self.conv1(active, training=training)), training=training)
        x = active if self.in_place else x
        x = average_pool(x) if self.resample else x
        return h + (x if self.shortcut is None else self.shortcut(x, training=training))


class Generator(Block):
    """Generates images whose sides are multiples of the total upsampling, and crops them to `data_shape`.

    With a class embedding, z is split into a chunk for the first layer and one for each block, or with `whole_z` each
    receives all of z, as in BigGAN-deep. Without, as in SNGAN and SAGAN, only the first layer receives z.
    """

    def __init__(
        self, config: GanConfig, data_shape: DataShape, rng: np.random.Generator, dtype: str, movable: bool
    ) -> None:
        super().__init__()
        layer_config = LayerConfig(rng, config.g_spectral, data_shape.kernel_size)
        self.shape, self.patch = data_shape.shape, config.patch if data_shape.is_image else 1
        height, width = (math.ceil(side / self.patch) for side in data_shape.shape[:2])
        data_shape = DataShape(
            height, width, data_shape.channels * self.patch**2, data_shape.classes + config.subclass_embedding_size
        )
        depth = data_shape.halvings or 2
        widths = ((config.g_widths[0],) * depth + config.g_widths)[-depth - 1 :]
        self.activation_dtype = dtype
        self.whole_z = config.whole_z and bool(config.embedding)
        self.initial_shape = (*(math.ceil(n / 2**data_shape.halvings) for n in data_shape.shape[:2]), widths[0])
        self.z_size = config.z_chunk * (depth + 1 if config.embedding else 1)
        self.embedding_gain, self.z_gains = _get_input_gains(self.z_size, config.balanced_inputs)
        self.embed = (
            Dense(LayerConfig(rng), data_shape.classes, config.embedding, bias=False) if config.embedding else None
        )
        block_z_size = self.z_size if self.whole_z else config.z_chunk
        conditions = config.embedding + block_z_size if config.embedding else data_shape.classes
        self.first_layer = Dense(
            layer_config, conditions if self.whole_z else config.z_chunk, math.prod(self.initial_shape)
        )
        self.blocks = [
            UpBlock(layer_config, widths[i], widths[i + 1], conditions, data_shape.is_image) for i in range(depth)
        ]
        attention_index = max(depth - 2, 0) if config.as_published else min(1, depth - 1)
        self.attention_index = attention_index if config.attention and data_shape.is_image else None
        if self.attention_index is not None:
            self.attention = SelfAttention(layer_config, widths[self.attention_index + 1])
        self.norm = BatchNorm(layer_config, widths[-1])
        self.out = Conv(layer_config, widths[-1], data_shape.channels, gain=0.3 if self.whole_z else 1.0)
        if self.patch > 1:  # equal initial kernels within a patch prevent checkerboard artefacts
            kernel = ops.convert_to_numpy(self.out.kernel.raw)[..., : self.shape[2]]
            self.out.kernel.raw.assign(np.tile(kernel, self.patch**2))
        noise_widths = widths[1:] if config.grain and data_shape.is_image else ()
        self.noise_projections = [
            Dense(LayerConfig(rng), NOISE_CHANNELS, n, bias=False, gain=0.1 * math.sqrt(n / NOISE_CHANNELS))
            for n in noise_widths
        ]
        self.noise_sizes = [
            NOISE_CHANNELS * math.prod(self.initial_shape[:2]) * 4 ** (i + 1) for i in range(len(noise_widths))
        ]
        has_affine = bool(config.pose) and data_shape.halvings > 1
        # A buffer, so that stored weights record the value that was trained with or calibrated.
        self.affine_std = self.add_array(np.full(1, config.pose * movable), trainable=False) if has_affine else None
        self.noise_byte_count = sum(self.noise_sizes) + AFFINE_BYTES * has_affine

    def remove_affine(self, grain: Tensor) -> Tensor:
        """Return `grain` with the affine transform set to the identity."""
        return ops.where(np.arange(self.noise_byte_count) < sum(self.noise_sizes), ops.cast(grain, "float32"), 127.5)

    def _get_conditions(self, z: Tensor, one_hot: Tensor) -> list[Tensor]:
        """Return the input of the first layer, then the condition of each block."""
        if self.embed is None:
            return [z, *[one_hot] * len(self.blocks)]
        if self.whole_z:
            whole = ops.concatenate([self.embedding_gain * self.embed(one_hot), z * self.z_gains], 1)
            return [whole, *[0.3 * whole] * len(self.blocks)]
        embedded, (first, *rest) = self.embed(one_hot), ops.split(z, len(self.blocks) + 1, 1)
        return [first, *(ops.concatenate([embedded, chunk], 1) for chunk in rest)]

    def call(self, z: Tensor, grain: Tensor, one_hot: Tensor, training: bool = False) -> Tensor:
        """Return images in [-1, 1] from standard normal `z`, shape (batch, `z_size`), and class vectors `one_hot`.

        `grain`, shape (batch, `noise_byte_count`), is uniform in [0, 255]: per-position noise for each block's output
        (Karras et al. 2019, section 2), then the parameters of the random affine transform.
        """
        noise = (ops.cast(grain, "float32") - 127.5) / 74
        first, *conditions = self._get_conditions(z, one_hot)
        h = ops.reshape(
            self.first_layer(ops.cast(first, self.activation_dtype), training=training), (-1, *self.initial_shape)
        )
        for i, block in enumerate(self.blocks):
            h = block(h, conditions[i], training=training)
            if self.affine_std is not None and i == len(self.blocks) - 2:
                h = apply_affine(h, noise[:, -AFFINE_BYTES:], self.affine_std)
            if self.noise_projections:
                block_noise = ops.cast(noise[:, sum(self.noise_sizes[:i]) : sum(self.noise_sizes[: i + 1])], h.dtype)
                h += self.noise_projections[i](ops.reshape(block_noise, (-1, *h.shape[1:3], NOISE_CHANNELS)))
            if i == self.attention_index:
                h = self.attention(h, training=training)
        h = self.out(ops.relu(self.norm(h, training=training)), training=training)
        return ops.tanh(ops.cast(from_patches(h, self.patch), "float32"))[:, : self.shape[0], : self.shape[1]]


class Discriminator(Block):
    """Residual blocks, sum pooling and a class projection (Miyato and Koyama 2018, equation 3)."""

    def __init__(self, config: GanConfig, data_shape: DataShape, rng: np.random.Generator, dtype: str) -> None:
        super().__init__()
        layer_config = LayerConfig(rng, config.d_spectral, data_shape.kernel_size)
        extra = max(data_shape.halvings - max(config.d_halvings, 3), 0)
        widths = (data_shape.channels, *(config.d_widths[0],) * extra, *config.d_widths)
        self.halvings = min(config.d_halvings + extra, data_shape.halvings)
        self.activation_dtype = dtype
        self.blocks = [
            DownBlock(layer_config, widths[i], widths[i + 1], i < self.halvings, i == 0, config.as_published)
            for i in range(len(widths) - 1)
        ]
        self.attention_index = extra if config.attention and data_shape.is_image else None
        if self.attention_index is not None:
            self.attention = SelfAttention(layer_config, widths[extra + 1])
        self.out = Dense(layer_config, widths[-1], 1)
        self.embed = Dense(layer_config, data_shape.classes, widths[-1], bias=False)

    def call(self, x: Tensor, one_hot: Tensor, training: bool = False) -> Tensor:
        h = ops.cast(pad_to_multiple(x, 2**self.halvings), self.activation_dtype)
        for i, block in enumerate(self.blocks):
            h = block(h, training=training)
            if i == self.attention_index:
                h = self.attention(h, training=training)
        features = ops.sum(ops.cast(ops.relu(h), "float32"), (1, 2))
        projection = ops.sum(self.embed(one_hot, training=training) * features, 1)
        return self.out(features, training=training)[:, 0] + projection
