"""Converts images to the size, channel count and value range that a model was trained on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pgdl_gan.portable.data.examples import check_size
from pgdl_gan.portable.data.pixels import PixelMap, standardize
from pgdl_gan.portable.errors import PgdlError

RESIZE_MODES = ("stretch", "crop", "pad")
LUMA_WEIGHTS = np.array([[0.2989], [0.5870], [0.1140]], np.float32)

Normalization = str | tuple[Sequence[float], Sequence[float]]
"""A key of NORMALIZATIONS, or the per-channel means and standard deviations on a scale from 0 to 1."""
Normalizer = Callable[[np.ndarray], np.ndarray]


def _create_standardizer(means: Sequence[float], deviations: Sequence[float]) -> Normalizer:
    return lambda x: (x / 255 - np.array(means, np.float32)) / np.array(deviations, np.float32)


NORMALIZATIONS: dict[str, Normalizer] = {
    "unit": lambda x: x / 255,
    "signed": lambda x: x / 127.5 - 1,
    "imagenet": _create_standardizer((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "caffe": lambda x: x[..., ::-1] - np.array([103.939, 116.779, 123.68], np.float32),
    "standardized": standardize,
}
"""Functions of channels-last images with values from 0 to 255."""


def get_normalizer(normalize: Normalization) -> Normalizer:
    """Return the function for `normalize`. A string may give the statistics, as in "0.49,0.48,0.45/0.25,0.24,0.26"."""
    if isinstance(normalize, str) and normalize.strip().lower() in NORMALIZATIONS:
        return NORMALIZATIONS[normalize.strip().lower()]
    with suppress(TypeError, ValueError):
        parts = [part.split(",") for part in normalize.split("/")] if isinstance(normalize, str) else normalize
        means, deviations = (np.array(part, np.float32).reshape(-1).tolist() for part in parts)
        if len(means) == len(deviations) and 0 < min(deviations) <= max(deviations) <= 1 >= max(means):
            return _create_standardizer(means, deviations)
    raise PgdlError(
        f"`normalize` must be one of {', '.join(NORMALIZATIONS)}, or the per-channel means and standard deviations on "
        f"a scale from 0 to 1, as in 0.49,0.48,0.45/0.25,0.24,0.26; got {normalize!r}."
    )


def get_image_layout(shape: Sequence[int]) -> PixelMap:
    """Return a `PixelMap` that converts between examples of `shape` and channels-last images."""
    return PixelMap(list(shape), [], [], False)


def convert_pil_image(image: Any) -> np.ndarray:
    """Return the pixel values of a PIL image: a palette or another color space as RGB, and 16 bits as 8."""
    if image.mode.startswith("I;16"):
        return (np.asarray(image) >> 8).astype(np.uint8)
    if image.mode in ("L", "RGB", "RGBA", "I", "F"):
        return np.asarray(image)
    if image.mode == "P":  # a direct conversion to RGB warns about transparency
        image = image.convert("RGBA")
    return np.asarray(image.convert("L" if image.mode in ("1", "LA") else "RGB"))


@dataclass(frozen=True)
class ResizeOptions:
    """The target shape of images. A `size` (height, width) or `channels` of None keeps the stored value."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    resize: str = "stretch"
    antialias: bool | None = None

    def __post_init__(self) -> None:
        if self.resize not in RESIZE_MODES:
            raise PgdlError(f"`resize` must be one of {', '.join(RESIZE_MODES)}, got {self.resize!r}.")
        if self.size:
            if len(self.size) != 2 or min(self.size) < 4:
                raise PgdlError(f"`size` must be a height and a width of at least 4 pixels, got {self.size}.")
            check_size(1, self.size[0] * self.size[1] * (self.channels or 1), f"The size {self.size}")

    def fill_defaults(self, defaults: ResizeOptions) -> ResizeOptions:
        """Return a copy in which each field that is None has its value in `defaults`."""
        return replace(self, **{key: getattr(defaults, key) for key, value in vars(self).items() if value is None})

    def changes_shape(self, shape: Sequence[int]) -> bool:
        """Return whether `apply` changes examples of `shape`."""
        *size, channels = get_image_layout(shape).hwc_shape
        return size[0] > 1 and (tuple(size), channels) != (self.size or tuple(size), self.channels or channels)

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Resize a batch as Keras's loaders do. A batch that is changed is returned channels-last."""
        if not self.changes_shape(x.shape[1:]):
            return x
        x = get_image_layout(x.shape[1:]).to_hwc(x).astype(np.float32)
        if self.channels and self.channels != x.shape[-1]:
            if x.shape[-1] > 4 or self.channels not in (1, 3):
                raise PgdlError(f"The images have {x.shape[-1]} channels, and the model takes {self.channels}.")
            rgb = x[..., :3] if x.shape[-1] >= 3 else x[..., :1].repeat(3, -1)
            x = rgb if self.channels == 3 else rgb @ LUMA_WEIGHTS
        if self.size and self.size != x.shape[1:3]:
            from keras import ops

            aspect = {"crop_to_aspect_ratio": self.resize == "crop", "pad_to_aspect_ratio": self.resize == "pad"}
            resized = ops.image.resize(
                x, self.size, antialias=bool(self.antialias), data_format="channels_last", **aspect
            )
            x = ops.convert_to_numpy(resized)
        return x
