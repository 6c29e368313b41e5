"""A pretrained network, loaded by KerasHub, as a frozen function from images to features at several resolutions."""

from __future__ import annotations

import math
from pathlib import Path

import keras
import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor, upsample
from pgdl_gan.portable.errors import PgdlError

MIN_SIDE, MAX_SIDE = 64, 128
"""Images are upsampled or average-pooled until the longer side is in this range."""


class Backbone:
    def __init__(self, name: str, dtype: str) -> None:
        """`name` is a directory or a Hugging Face model name."""
        try:
            import keras_hub
        except ImportError as error:
            raise PgdlError('A backbone needs KerasHub: pip install ".[backbone]".') from error
        preset = name if Path(name).is_dir() or "://" in name else f"hf://{name}"
        try:
            network = keras_hub.models.Backbone.from_preset(preset, dtype=dtype.replace("bf", "mixed_bf"))
            converter = keras_hub.layers.ImageConverter.from_preset(preset)
        except Exception as error:  # the hub's client and the converters raise many exception types
            raise PgdlError(f"Cannot load the backbone {name!r}: {str(error).strip().splitlines()[0]}") from error
        if not getattr(network, "pyramid_outputs", None) or converter is None:
            raise PgdlError(f"{name!r} is not a convolutional image backbone, such as timm/resnet18.a1_in1k.")
        levels = [level for _, level in sorted(network.pyramid_outputs.items())][-4:]
        self.widths = tuple(level.shape[-1] for level in levels)
        self._levels = keras.Model(network.inputs[0], levels, name="backbone")
        self._scale, self._offset = (np.array(value, np.float32) for value in (converter.scale, converter.offset))

    def compute_levels(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of images `x` in [-1, 1], each at half the resolution of the previous one."""
        x = x[..., :3] if x.shape[-1] >= 3 else x[..., :1]
        while max(x.shape[1:3]) < MIN_SIDE:
            x = upsample(x)
        if (downsample_factor := math.ceil(max(x.shape[1:3]) / MAX_SIDE)) > 1:
            x = ops.average_pool(x, downsample_factor, downsample_factor, "same", "channels_last")
        return self._levels((x + 1) * (127.5 * self._scale) + self._offset, training=False)
