"""Converts between the data's range and shape and quantized (height, width, channels) arrays."""

from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

import numpy as np

from pgdl_gan.portable.data.examples import Examples

MAX_SIDE = 48
"""Larger images are downsampled to at most this side length for the reference classifiers."""
MAX_FIT_VALUES = 2**24
"""The total size of the examples from which the ranges are fitted."""


def _get_hwc_shape(shape: List[int]) -> Tuple[Tuple[int, ...], bool]:
    """Return the networks' (height, width, channels) for the example `shape`, and whether it is channels-first."""
    channels_first = len(shape) == 3 and shape[0] <= 4 < shape[2]
    image = [*shape[1:], shape[0]] if channels_first else [*shape, 1] if len(shape) == 2 else shape
    if len(image) == 3 and min(image[:2]) >= 4:
        return tuple(image), channels_first
    return (1, 1, int(np.prod(shape))), False


def standardize(x: np.ndarray) -> np.ndarray:
    """Return `x` with mean 0 and standard deviation 1 in each example, like `tf.image.per_image_standardization`."""
    axes = tuple(range(1, x.ndim))
    return (x - x.mean(axes, keepdims=True)) / np.maximum(x.std(axes, keepdims=True), np.float32(x[0].size ** -0.5))


class PixelMap(NamedTuple):
    """Maps each channel's range to integer codes: 8 bits for images, 16 for vectors, whose features are channels."""

    shape: List[int]
    low: List[float]
    high: List[float]
    standardized: bool
    """Whether each image has a mean of 0 and a standard deviation of 1."""
    stretched: bool = False
    """Whether each image is scaled to the full code range, which restores the contrast of standardized images."""
    whole: Sequence[bool] = ()
    """For each feature of a vector, whether it is integer-valued."""

    @property
    def hwc_shape(self) -> Tuple[int, ...]:
        return _get_hwc_shape(self.shape)[0]

    @property
    def side(self) -> int:
        """The longer side in pixels, or 1 for a vector."""
        return max(self.hwc_shape[:2])

    @property
    def is_image(self) -> bool:
        return self.hwc_shape[0] > 1

    @property
    def dtype(self) -> Any:
        return np.uint8 if self.is_image else np.uint16

    def to_hwc(self, x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x, 1, -1) if _get_hwc_shape(self.shape)[1] else x.reshape(-1, *self.hwc_shape)

    def from_hwc(self, x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x, -1, 1) if _get_hwc_shape(self.shape)[1] else x.reshape(-1, *self.shape)

    def _get_offset_and_step(self) -> Tuple[np.ndarray, np.ndarray]:
        # Whole rows, because NumPy broadcasts slowly over a last axis of three.
        low, high = (np.tile(np.array(end, np.float32), (self.hwc_shape[1], 1)) for end in (self.low, self.high))
        return low, (high - low) / np.float32(np.iinfo(self.dtype).max)

    def encode(self, x: np.ndarray) -> np.ndarray:
        low, step = self._get_offset_and_step()
        if self.stretched:
            axes = tuple(range(1, x.ndim))
            x = (x - x.min(axes, keepdims=True)) / np.maximum(np.ptp(x, axes, keepdims=True), np.float32(1e-9))
        codes = np.rint((self.to_hwc(x) - low) / np.where(step > 0, step, np.float32(1)))
        return codes.clip(0, np.iinfo(self.dtype).max).astype(self.dtype)

    def quantize(self, outputs: np.ndarray) -> np.ndarray:
        """Return the codes of a generator's `outputs`, which are in [-1, 1]."""
        return np.rint((outputs.clip(-1, 1) + 1) * (np.iinfo(self.dtype).max / 2)).astype(self.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Return `codes` as float32 examples in the data's own range and shape."""
        low, step = self._get_offset_and_step()
        x = codes * step + low
        x = self.from_hwc(np.where(self.whole, np.rint(x), x) if any(self.whole) else x)
        return standardize(x) if self.standardized else x

    def to_json(self) -> Dict[str, Any]:
        return dict(self._asdict(), whole=list(self.whole))


def fit_ranges(examples: Examples) -> PixelMap:
    """Return the map of each channel's range. Far outliers are clipped, to preserve the resolution of the rest."""
    layout = PixelMap(list(examples.shape), [], [], False)
    x = examples.get_inputs(slice(max(MAX_FIT_VALUES // int(np.prod(examples.shape)), 16)))
    channels = np.ascontiguousarray(layout.to_hwc(x).reshape(-1, layout.hwc_shape[-1]).T)
    low, high = channels.min(1), channels.max(1)
    inner_low, inner_high = np.quantile(channels, [1e-4, 1 - 1e-4], axis=1)
    margin = np.where(inner_high > inner_low, (inner_high - inner_low) / 4, np.inf)
    low, high = np.maximum(low, inner_low - margin), np.minimum(high, inner_high + margin)
    flat = x[:256].reshape(-1, x[0].size)
    standardized = layout.is_image and np.median(np.abs(flat.mean(1)) + np.abs(flat.std(1) - 1)) < 2e-3
    whole = [] if layout.is_image else (channels == np.rint(channels)).all(1).tolist()
    return PixelMap(layout.shape, low.tolist(), high.tolist(), bool(standardized), whole=whole)


def fit_pixel_map(examples: Examples) -> PixelMap:
    pixels = fit_ranges(examples)
    if pixels.standardized:
        return pixels._replace(low=[0.0] * len(pixels.low), high=[1.0] * len(pixels.low), stretched=True)
    return pixels
