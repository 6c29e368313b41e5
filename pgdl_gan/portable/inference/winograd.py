"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), with a quarter of the multiplications.

A direct float32 convolution already runs at the CPU's peak rate, so only less arithmetic makes it faster.
"""

import math
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

MIN_CHANNELS = 64
"""With fewer input or output channels, the transforms cost more than they save."""
MIN_IMAGE_SIDE = 7
OUTPUT_TILE, INPUT_TILE = 4, 6

_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
_KERNEL_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32) / 24
_OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32
)


def is_profitable(image_shape: Sequence[Any], kernel_shape: Sequence[Any]) -> bool:
    """Return whether `convolve` supports these NHWC and HWIO shapes, and is faster than a direct convolution."""
    _, height, width, channel_count = image_shape
    return (
        list(kernel_shape[:3]) == [3, 3, channel_count]
        and min(kernel_shape[2:]) >= MIN_CHANNELS
        and min(height or 0, width or 0) >= MIN_IMAGE_SIDE
    )


def _transform_tiles(matrix: np.ndarray, tiles: Any) -> Any:
    """Multiply both leading axes of `tiles`, which may be flattened, by `matrix`."""
    row_count, column_count = matrix.shape
    partial = tf.matmul(matrix, tf.reshape(tiles, (column_count, -1)))
    return tf.matmul(matrix[None], tf.reshape(partial, (row_count, column_count, -1)))


def convolve(x: Any, kernel: Any) -> Any:
    """Return `tf.nn.conv2d(x, kernel, 1, "SAME")` for a 3x3 `kernel` and NHWC `x` of static height and width."""
    _, height, width, channel_count = x.shape
    filter_count, pixel_count = kernel.shape[-1], height * width
    tile_rows, tile_columns = math.ceil(height / OUTPUT_TILE), math.ceil(width / OUTPUT_TILE)
    tile_count, image_indices = tile_rows * tile_columns, tf.range(tf.shape(x)[0])

    # Each image gets one more pixel, of zeros, which stands for all padding.
    pixels = tf.pad(tf.reshape(x, (-1, pixel_count, channel_count)), ((0, 0), (0, 1), (0, 0)))
    pixel_indices = np.full((OUTPUT_TILE * tile_rows + 2, OUTPUT_TILE * tile_columns + 2), pixel_count, np.int32)
    pixel_indices[1 : height + 1, 1 : width + 1] = np.arange(pixel_count).reshape(height, width)
    tile_indices = np.stack(
        [
            pixel_indices[row::OUTPUT_TILE, column::OUTPUT_TILE][:tile_rows, :tile_columns].reshape(1, -1)
            for row, column in np.ndindex(INPUT_TILE, INPUT_TILE)
        ]
    )
    image_offsets = (pixel_count + 1) * image_indices[:, None]
    tiles = tf.gather(tf.reshape(pixels, (-1, channel_count)), image_offsets + tile_indices)

    products = tf.matmul(
        tf.reshape(_transform_tiles(_INPUT_TRANSFORM, tiles), (INPUT_TILE**2, -1, channel_count)),
        tf.reshape(_transform_tiles(_KERNEL_TRANSFORM, kernel), (INPUT_TILE**2, channel_count, filter_count)),
    )

    # The rows of `outputs` are ordered by offset in the tile, then image, then tile.
    outputs = tf.reshape(_transform_tiles(_OUTPUT_TRANSFORM, products), (-1, filter_count))
    (tile_row, tile_column), (row, column) = np.divmod(np.indices((height, width), np.int32), OUTPUT_TILE)
    first_images = tf.size(image_indices) * (row * OUTPUT_TILE + column)
    first_tiles = (first_images + image_indices[:, None, None]) * tile_count
    return tf.gather(outputs, first_tiles + (tile_row * tile_columns + tile_column))
