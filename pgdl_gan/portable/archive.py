"""The one container for everything stored: an .npz of plain arrays, plus JSON under `meta`. Runs on Python 3.6.

Nothing is pickled, each member has a CRC, and equal content gives equal bytes.
"""

import errno
import json
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, Dict, Tuple, Union

import numpy as np

from pgdl_gan.portable import schema
from pgdl_gan.portable.errors import CorruptFileError, UnsupportedFormatError
from pgdl_gan.portable.files import open_atomic

MAX_BYTES = 4 * 2**30

_PARSING_ERRORS = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError, LookupError, TypeError, ValueError,
    RuntimeError, OSError,
)  # fmt: skip

Meta = Dict[str, Any]
Arrays = Dict[str, Any]


def create_zip_member(name: str, compress: bool = False) -> zipfile.ZipInfo:
    """Return a zip member with a fixed timestamp and permissions, so that equal content gives equal bytes."""
    member = zipfile.ZipInfo(name, (1980, 1, 1, 0, 0, 0))
    member.create_system, member.external_attr = 3, 0o100644 << 16
    member.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    return member


def dump(file: IO[bytes], meta: Meta, arrays: Arrays) -> None:
    text = json.dumps({**meta, "format": schema.FORMAT_VERSION, "arrays": sorted(arrays)}, sort_keys=True).encode(
        "utf-8"
    )
    with zipfile.ZipFile(file, "w") as container:
        for name, array in sorted({**arrays, "meta": np.frombuffer(text, np.uint8)}.items()):
            with container.open(create_zip_member(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def save(path: Path, meta: Meta, arrays: Arrays) -> None:
    with open_atomic(path) as file:
        dump(file, meta, arrays)


def _check_header(member: IO[bytes], size: int) -> None:
    """Reject a header that declares more than `size` bytes, which would otherwise raise a MemoryError."""
    version = np.lib.format.read_magic(member)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(member)
    if np.prod(shape, dtype=np.float64) * dtype.itemsize > size:
        raise ValueError("an array is shorter than its header says")


def load(source: Union[Path, IO[bytes]], meta_only: bool = False) -> Tuple[Meta, Arrays]:
    def read_array(name: str) -> np.ndarray:
        with container.open(name) as member:
            _check_header(member, container.getinfo(name).file_size)
        with container.open(name) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # the CRC is checked only at a member's end
                raise ValueError(f"{name} is longer than its header says")
            return array

    try:
        with zipfile.ZipFile(source) as container:
            if sum(member.file_size for member in container.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES // 2**30} GB")
            meta = json.loads(read_array("meta.npy").tobytes())
            if meta["format"] > schema.FORMAT_VERSION:
                raise UnsupportedFormatError(
                    f"{source} has format {meta['format']}, and this release reads up to {schema.FORMAT_VERSION}. "
                    "Upgrade pgdl-gan."
                )
            names = meta.pop("arrays")  # the zip's own directory has no CRC
            return meta, {name: read_array(f"{name}.npy") for name in ([] if meta_only else names)}
    except _PARSING_ERRORS as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # an I/O error, not an invalid offset
            raise
        raise CorruptFileError(f"{source} is damaged: {error}.") from error
