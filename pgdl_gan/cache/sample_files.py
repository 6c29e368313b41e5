"""The files that `cache sample` writes. They carry a marker, because a user's dataset has the same layout."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from pgdl_gan.cache.entries import CacheEntry
from pgdl_gan.outputs import OutputFormat, match_content, match_zip
from pgdl_gan.portable.data.pixels import PixelMap

if TYPE_CHECKING:
    from PIL import Image

MARKER = "pgdl-gan samples"


def write_sample_arrays(file: IO[bytes], images: np.ndarray, labels: np.ndarray) -> None:
    np.savez(file, images=images, labels=labels)
    with zipfile.ZipFile(file, "a") as container:
        container.comment = MARKER.encode()


def write_sample_image(file: IO[bytes], image: Image.Image) -> None:
    from PIL.PngImagePlugin import PngInfo

    metadata = PngInfo()
    metadata.add_text("Software", MARKER)
    image.save(file, "png", pnginfo=metadata)


def _has_unmarked_samples(container: zipfile.ZipFile, entry: CacheEntry) -> bool:
    """Recognize the samples of release 0.6.0: cyclic labels, and float32 inputs on the entry's quantization grid."""
    if [(member.filename, member.compress_type) for member in container.infolist()] != [
        ("images.npy", zipfile.ZIP_STORED),
        ("labels.npy", zipfile.ZIP_STORED),
    ]:
        return False
    meta, labels = entry.read_metadata(), np.lib.format.read_array(container.open("labels.npy"))
    if not np.array_equal(labels, np.resize(meta["classes"], labels.size)) or labels.size in (0, meta["examples"]):
        return False
    pixels, images = PixelMap(**meta["pixels"]), np.lib.format.read_array(container.open("images.npy"))
    if (images.dtype, labels.dtype, images.shape) != (np.float32, np.int64, (len(labels), *pixels.shape)):
        return False
    # Standardizing an image moves it off the grid, by up to a quantization step.
    return np.allclose(pixels.decode(pixels.encode(images[:64])), images[:64], 0, 0.1 * pixels.standardized)


def get_sample_format(entry: CacheEntry) -> OutputFormat:
    """Return the format of the .npz and .png files of samples that may be replaced by new samples of `entry`."""
    is_image = match_content(rf"\x89PNG.{{29}}.{{4}}tEXtSoftware\x00{MARKER}.*")
    is_archive = match_zip(
        lambda container: (
            (container.comment == MARKER.encode() and len(container.namelist()) == 2)
            or _has_unmarked_samples(container, entry)
        )
    )

    def matches(path: Path) -> bool:
        return is_image(path) or is_archive(path)

    return OutputFormat("a file of samples", matches)
