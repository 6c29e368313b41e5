"""An array in a temporary file, so that memory does not grow with a dataset."""

import tempfile
import weakref
from typing import Any, Iterable, Iterator, Tuple

import numpy as np

from pgdl_gan.portable.errors import PgdlError

CHUNK_BYTES = 2**24


def iter_chunks(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Yield slices of about `CHUNK_BYTES` that cover `row_count` rows."""
    size = max(CHUNK_BYTES // row_bytes, 1)
    return (slice(start, start + size) for start in range(0, row_count, size))


class DiskArray:
    """A read-only array of concatenated `batches`. The file is mapped per read, and deleted with this object."""

    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.shape: Tuple[int, ...] = (0,)
        self.nbytes = 0
        for batch in batches:
            try:
                batch.tofile(self._file)
            except OSError as error:
                raise PgdlError(
                    f"Cannot write the dataset to {tempfile.gettempdir()}: {error}. Free disk space, or set TMPDIR."
                ) from error
            self.shape, self.dtype = (len(self) + len(batch), *batch.shape[1:]), batch.dtype
            self.nbytes += batch.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.memmap(self._file, self.dtype, "r", shape=self.shape)[index])
