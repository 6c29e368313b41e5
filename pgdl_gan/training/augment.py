"""Differentiable augmentations of images in [-1, 1].

Each is a pure function of `uniforms`, a row of U(0, 1) values for each image, and compiles under XLA.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor, get_coordinates, multiply_axes, multiply_channels

UNIFORM_COUNT = 28
"""The row length of `uniforms` that suffices for every augmentation."""

Augmentation = Callable[[Tensor, Tensor, Tensor], Tensor]


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]


def _to_grey(x: Tensor) -> Tensor:
    channels = x.shape[-1]
    return multiply_channels(x, np.full((channels, channels), 1 / channels, "float32"))


def rotate_hue(x: Tensor, angle: Tensor) -> Tensor:
    """Rotate the hue by `angle` radians. Images without exactly three channels are returned unchanged."""
    if x.shape[-1] != 3:
        return x
    grey = _to_grey(x)
    rotated = (ops.roll(x, 1, axis=-1) - ops.roll(x, -1, axis=-1)) / math.sqrt(3)
    return grey + (x - grey) * ops.cos(angle) + rotated * ops.sin(angle)


def jitter_colour(x: Tensor, uniforms: Tensor) -> Tensor:
    """Brightness ±0.5, saturation U(0, 2) and contrast U(0.5, 1.5), fused into one affine map per image."""
    brightness, saturation, contrast = (
        _per_image(uniforms[:, 0] - 0.5),
        _per_image(2 * uniforms[:, 1]),
        _per_image(uniforms[:, 2] + 0.5),
    )
    offset = brightness + (1 - contrast) * ops.mean(x, (1, 2, 3), keepdims=True)
    return x * (saturation * contrast) + _to_grey(x) * ((1 - saturation) * contrast) + offset


def _reflect_index(position: Tensor, size: int) -> Tensor:
    return size - 1 - ops.abs(ops.mod(position, 2 * size - 2) - (size - 1))


def _translate(x: Tensor, uniforms: Tensor, fraction: float, reflect: bool) -> Tensor:
    """Translate each image by whole pixels, as products with shift matrices, whose gradient XLA compiles."""

    def get_shift_matrix(size: int, draw: Tensor) -> Tensor:
        max_shift = int(size * fraction + 0.5)
        source = get_coordinates(size) + ops.floor(draw[:, None] * (2 * max_shift + 1)) - max_shift
        return ops.cast(
            ops.equal((_reflect_index(source, size) if reflect else source)[..., None], get_coordinates(size)),
            "float32",
        )

    return multiply_axes(x, get_shift_matrix(x.shape[1], uniforms[:, 0]), get_shift_matrix(x.shape[2], uniforms[:, 1]))


def random_shift(x: Tensor, uniforms: Tensor) -> Tensor:
    """Translate by up to an eighth of each side, padding with zeros."""
    return _translate(x, uniforms, 1 / 8, reflect=False)


def random_reflected_shift(x: Tensor, uniforms: Tensor) -> Tensor:
    """Translate by up to about a twentieth of each side, padding by reflection: a classifier's random crop."""
    return _translate(x, uniforms, 1 / 20, reflect=True)


def random_cutout(x: Tensor, uniforms: Tensor) -> Tensor:
    """Zero a rectangle of half the height and width, centred anywhere in the image."""

    def get_mask(size: int, draw: Tensor) -> Tensor:
        length = int(size / 2 + 0.5)
        first = ops.floor(draw * (size + 1 - length % 2))[:, None] - length // 2
        return ops.cast((get_coordinates(size) >= first) & (get_coordinates(size) < first + length), "float32")

    return x * (
        1
        - get_mask(x.shape[1], uniforms[:, 0])[:, :, None, None]
        * get_mask(x.shape[2], uniforms[:, 1])[:, None, :, None]
    )


def diff_augment(x: Tensor, uniforms: Tensor, _probability: Tensor = None) -> Tensor:
    """DiffAugment (Zhao et al. 2020, section 3), applied with probability 1."""
    return random_cutout(random_shift(jitter_colour(x, uniforms[:, :3]), uniforms[:, 3:5]), uniforms[:, 5:7])


def resample(x: Tensor, rows: Tensor, columns: Tensor, cubic: bool = False) -> Tensor:
    """Interpolate each image at the coordinates `rows` and `columns`, measured from its centre, with reflection."""
    _, height, width, channels = x.shape

    def iter_taps(position: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        position = position + (size - 1) / 2
        for offset in (-1, 0, 1, 2) if cubic else (0, 1):
            tap = ops.floor(position) + offset
            d = ops.abs(position - tap)
            # Keys's cubic kernel with a = -0.75, which keeps fine texture where linear weights blur it.
            weight = (
                1 - d
                if not cubic
                else (1.25 * d - 2.25) * d * d + 1
                if offset in (0, 1)
                else -0.75 * (d - 1) * (d - 2) ** 2
            )
            yield _reflect_index(tap, size), weight

    pixels = ops.reshape(x, (-1, channels))
    image_start = ops.arange(x.shape[0], dtype="int32")[:, None, None] * (height * width)
    return sum(
        ops.take(pixels, image_start + ops.cast(row * width + column, "int32"), axis=0) * (a * b)[..., None]
        for (row, a), (column, b) in product(iter_taps(rows, height), iter_taps(columns, width))
    )


def get_rotated_grid(x: Tensor, angle: Tensor, flip: Tensor = 1.0) -> tuple[Tensor, Tensor]:
    _, height, width, _ = x.shape
    rows, columns = (
        get_coordinates(height)[:, None] - (height - 1) / 2,
        (get_coordinates(width) - (width - 1) / 2) * flip,
    )
    return rows * ops.cos(angle) - columns * ops.sin(angle), rows * ops.sin(angle) + columns * ops.cos(angle)


def ada_augment(x: Tensor, uniforms: Tensor, probability: Tensor) -> Tensor:
    """ADA's blitting, geometric and colour transforms (Karras et al. 2020, appendix B), each with `probability`.

    Resampling is bilinear, where the original also filters with wavelets.
    """
    unused_columns = iter(range(UNIFORM_COUNT))

    def draw(normal: bool = False) -> Tensor:
        """Return U(-1, 1) or standard normal values, with zeros where the transform is skipped."""
        gate, value = (uniforms[:, next(unused_columns), None, None] for _ in range(2))
        value = ops.clip(2 * value - 1, -0.999, 0.999)
        return ops.cast(gate < probability, "float32") * (math.sqrt(2) * ops.erfinv(value) if normal else value)

    def draw_bit() -> Tensor:
        return ops.cast(draw() > 0, "float32")

    _, height, width, _ = x.shape
    rows, columns = get_rotated_grid(x, math.pi * (ops.round(2 * draw()) / 2 + draw()), 1 - 2 * draw_bit())
    zoom, stretch = 2 ** (0.2 * draw(normal=True)), 2 ** (0.2 * draw(normal=True))
    rows = rows * zoom * stretch + height / 8 * (draw() + draw(normal=True))
    columns = columns * zoom / stretch + width / 8 * draw(normal=True)
    x = (resample(x, rows, columns) + 0.2 * draw(normal=True)[..., None]) * 2 ** (0.5 * draw(normal=True)[..., None])
    x = rotate_hue(x, math.pi * draw()[..., None])
    grey = _to_grey(x)
    chroma = x - grey
    return grey * (1 - 2 * draw_bit()[..., None]) + chroma * 2 ** draw(normal=True)[..., None]


AUGMENTATIONS: dict[str, Augmentation] = {
    "diffaugment": diff_augment,
    "ada": ada_augment,
    "crop": lambda x, uniforms, _probability: random_shift(x, uniforms),
    "none": lambda x, *_: x,
}
