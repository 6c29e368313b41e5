"""Image augmentation in NumPy, with the same random draws on every NumPy version.

The images of one batch share a warp, so that resampling gathers whole rows. Colour changes are drawn for each image.
"""

from typing import Any, NamedTuple, Tuple

import numpy as np

FIELD_SIDE = 4
"""Smooth random fields are interpolated from a grid with this side length."""
MAX_GATHERED_VALUES = 2**17
"""Resampling gathers this many values at a time, which fit in the CPU's cache."""


class AugmentationParams(NamedTuple):
    rotation: float = 0.0
    """Radians, with a random sign."""
    zoom: float = 0.0
    """The logarithm of the magnification. The visible window is random."""
    stretch: float = 0.0
    """The logarithm of a further magnification along one random axis."""
    elastic: float = 0.0
    """The standard deviation of a smooth displacement field, in half side lengths."""
    hue: float = 0.0
    """Radians, with a random sign."""
    gamma: float = 0.0
    """The standard deviation of a smooth field of log gamma."""
    color_transfer: float = 0.0
    """How far each channel's mean and standard deviation move to those of a partner image, from 0 to 1."""


def _draw_smooth_fields(rng: Any, count: int, height: int, width: int) -> np.ndarray:
    def get_interpolation_matrix(size: int) -> np.ndarray:
        distances = np.abs(np.arange(FIELD_SIDE)[:, None] - np.linspace(0, FIELD_SIDE - 1, size))
        return np.maximum(1 - distances, 0).astype(np.float32)

    grid = rng.standard_normal((count, FIELD_SIDE, FIELD_SIDE)).astype(np.float32)
    return get_interpolation_matrix(height).T @ grid @ get_interpolation_matrix(width)


def _get_cubic_taps(positions: np.ndarray, size: int) -> Tuple[np.ndarray, np.ndarray]:
    """Return 4 indices, reflected at the borders, and 4 weights for each position (Keys's kernel, a = -0.75)."""
    taps = np.floor(positions.reshape(-1, 1)) + np.arange(-1, 3)
    d = np.abs(positions.reshape(-1, 1) - taps)
    weights = np.where(d < 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return size - 1 - np.abs(taps.astype(np.intp) % (2 * size - 2) - (size - 1)), weights.astype(np.float32)


def _warp_images(images: np.ndarray, params: AugmentationParams, rng: Any) -> np.ndarray:
    """Apply one random warp to `images` of shape (count, channels, height, width)."""
    count, channels, height, width = images.shape
    angle, stretched_axis = params.rotation * rng.choice([-1, 1]), rng.randint(2)
    fields, offsets = _draw_smooth_fields(rng, 2, height, width), rng.rand(2) - 0.5
    y, x = np.arange(height)[:, None] - (height - 1) / 2, np.arange(width) - (width - 1) / 2
    taps = []
    for axis, grid in enumerate((y * np.cos(angle) - x * np.sin(angle), y * np.sin(angle) + x * np.cos(angle))):
        size, scale = images.shape[2 + axis], np.exp(-params.zoom - params.stretch * (axis == stretched_axis))
        center = (size - 1) * (0.5 + offsets[axis] * (1 - scale))
        taps.append(_get_cubic_taps(center + grid * scale + params.elastic * size / 2 * fields[axis], size))
    (rows, row_weights), (columns, column_weights) = taps
    indices = (rows[:, :, None] * width + columns[:, None]).reshape(-1, 16)
    weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 1, 16)
    pixels = np.ascontiguousarray(images.reshape(count * channels, -1).T)
    step = max(MAX_GATHERED_VALUES // (16 * count * channels), 1)
    warped = [weights[i : i + step] @ pixels.take(indices[i : i + step], 0) for i in range(0, len(indices), step)]
    return np.ascontiguousarray(np.concatenate(warped)[:, 0].T).reshape(images.shape)


def _transfer_colors(images: np.ndarray, partners: np.ndarray, amount: float) -> np.ndarray:
    (mean, std), (partner_mean, partner_std) = (
        (batch.mean((2, 3), keepdims=True), batch.std((2, 3), keepdims=True) + 0.01) for batch in (images, partners)
    )
    return (images - mean) * (partner_std / std) ** amount + mean + amount * (partner_mean - mean)


def _rotate_hues(images: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Rotate RGB values about the grey axis, by one of `angles` for each image."""
    identity, angles = np.eye(3), angles[:, None, None]
    cross_product = (np.roll(identity, 1, 0) - np.roll(identity, -1, 0)) / np.sqrt(3)
    matrices = 1 / 3 + (identity - 1 / 3) * np.cos(angles) + cross_product * np.sin(angles)
    return (matrices.astype(np.float32) @ images.reshape(len(images), 3, -1)).reshape(images.shape)


def augment_images(codes: np.ndarray, partner_codes: np.ndarray, params: AugmentationParams, seed: Any) -> np.ndarray:
    """Return augmented copies of `codes`.

    Args:
        codes: uint8 images of shape (count, height, width, channels).
        partner_codes: For each image, another one of its class.
        params: The strength of each operation.
        seed: Integers. Equal seeds give equal draws, whatever the images.
    """
    rng = np.random.RandomState(seed)
    images, partners = (
        np.ascontiguousarray(batch.transpose(0, 3, 1, 2)) / np.float32(255) for batch in (codes, partner_codes)
    )
    count, channels, height, width = images.shape
    images = _warp_images(images, params, rng)
    if params.color_transfer:
        images = _transfer_colors(images, partners, params.color_transfer)
    if params.hue and channels == 3:
        images = _rotate_hues(images, params.hue * rng.choice([-1, 1], count))
    if params.gamma:
        images = images.clip(1e-4, 1) ** np.exp(params.gamma * _draw_smooth_fields(rng, count, height, width))[:, None]
    return np.ascontiguousarray(np.rint(images.clip(0, 1) * 255).astype(np.uint8).transpose(0, 2, 3, 1))
