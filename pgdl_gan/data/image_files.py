"""Decodes image files to the pixels that Keras's loaders give."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pgdl_gan.data.images import ResizeOptions
from pgdl_gan.data.library_errors import summarize_error
from pgdl_gan.portable.errors import PgdlError

PIL_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
CHUNK_BYTES = 2**18
"""Files are decoded in chunks of about this size, so that small files share the overhead of a TensorFlow call."""
MAX_PENDING_CHUNKS = 32
_JPEG_AND_PNG_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def _open_image(path: str) -> Image.Image:
    try:
        return Image.open(path)
    except (OSError, Image.DecompressionBombError) as error:
        raise PgdlError(f"Cannot read the image {path}: {summarize_error(error)}") from error


def is_color_image(path: str) -> bool:
    with _open_image(path) as image:
        return Image.getmodebase(image.mode) != "L"


def _decode_image(path: str, channels: int) -> np.ndarray:
    """Return an image with values from 0 to 255 for any bit depth. Like Keras, this ignores an EXIF rotation."""
    import tensorflow as tf

    try:
        with _open_image(path) as image:
            if image.format in ("JPEG", "MPO", "PNG") and image.mode != "CMYK" and channels != 4:
                return tf.io.decode_image(Path(path).read_bytes(), channels, expand_animations=False).numpy()
            if image.mode.startswith("I"):
                return np.atleast_3d(np.asarray(image) >> 8).repeat(channels, -1)
            return np.atleast_3d(np.asarray(image.convert(PIL_MODES[channels])))
    except (OSError, tf.errors.OpError) as error:
        raise PgdlError(f"Cannot read the image {path}: {summarize_error(error)}") from error


@cache
def _trace_chunk_decoder(channels: int) -> Any:
    """Return a graph from a vector of JPEG or PNG contents to their concatenated pixels and their shapes."""
    import tensorflow as tf

    def decode_contents(contents: Any) -> Any:
        image = tf.io.decode_image(contents, channels, expand_animations=False)
        return tf.reshape(image, [-1]), tf.shape(image)

    def decode_chunk(contents: Any) -> Any:
        with tf.device("CPU"):
            signature = tf.RaggedTensorSpec([None], tf.uint8, 0), tf.int32
            pixels, shapes = tf.map_fn(decode_contents, contents, fn_output_signature=signature, parallel_iterations=1)
            return pixels.values, shapes

    return tf.function(decode_chunk, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))


def _decode_images(paths: Sequence[str], channels: int) -> list[np.ndarray]:
    import tensorflow as tf

    if len(paths) > 2 and channels != 4:
        with suppress(OSError, tf.errors.OpError):  # `_decode_image` names the file at fault
            contents = [Path(path).read_bytes() for path in paths]
            # A CMYK file has Adobe's marker.
            if all(data.startswith(_JPEG_AND_PNG_SIGNATURES) and b"Adobe" not in data for data in contents):
                pixels, shapes = (tensor.numpy() for tensor in _trace_chunk_decoder(channels)(tf.constant(contents)))
                return list(map(np.reshape, np.split(pixels, shapes.prod(1).cumsum()[:-1]), shapes))
    return [_decode_image(path, channels) for path in paths]


def _read_chunk(paths: Sequence[str], channels: int, resize_options: ResizeOptions) -> list[np.ndarray]:
    runs = itertools.groupby(_decode_images(paths, channels), np.shape)
    return [resize_options.apply(np.array(list(images))) for _, images in runs]


def _iter_chunks(paths: Sequence[str], resized_bytes: int) -> Iterator[list[str]]:
    chunk, chunk_bytes = [], 0
    for path in paths:
        chunk.append(path)
        with suppress(OSError):
            chunk_bytes += max(os.path.getsize(path), resized_bytes // 32, 1024)
        if chunk_bytes >= CHUNK_BYTES:
            yield chunk
            chunk, chunk_bytes = [], 0
    yield chunk


def iter_image_batches(paths: Sequence[str], channels: int, resize_options: ResizeOptions) -> Iterator[np.ndarray]:
    """Yield the images at `paths` in order, as channels-last batches with values from 0 to 255."""
    resized_bytes = 4 * channels * int(np.prod(resize_options.size or 0))
    pending: deque[Future[list[np.ndarray]]] = deque()
    _trace_chunk_decoder(channels)  # once, before the threads start
    with ThreadPoolExecutor() as executor:
        for chunk in _iter_chunks(paths, resized_bytes):
            pending.append(executor.submit(_read_chunk, chunk, channels, resize_options))
            if len(pending) > MAX_PENDING_CHUNKS:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
