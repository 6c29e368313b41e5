"""Usage: python fashion_mnist_to_npz.py OUT.npz. Reads the files of Debian's package dataset-fashion-mnist."""

import gzip
import sys
from pathlib import Path

import numpy as np

DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def read_idx_file(name: str, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((DIRECTORY / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    x_train, x_test = (read_idx_file(f"{split}-images-idx3", 16).reshape(-1, 28, 28, 1) for split in ("train", "t10k"))
    y_train, y_test = (read_idx_file(f"{split}-labels-idx1", 8) for split in ("train", "t10k"))
    np.savez(sys.argv[1], x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
