"""Reads a packed reference task with NumPy and Pillow alone, for machines that have no TensorFlow."""

from __future__ import annotations

import gzip
import io
import json
import lzma
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pgdl_gan.tasks.ground_truth import parse_ground_truth
from pgdl_gan.tasks.models import assign_weights, build_model

Split = tuple[np.ndarray, np.ndarray]


def _read_fashion_mnist(indices: np.ndarray) -> Split:
    directory = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))

    def read_idx_files(kind: str, header_bytes: int) -> np.ndarray:
        files = (directory / f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k"))
        return np.frombuffer(b"".join(gzip.decompress(file.read_bytes())[header_bytes:] for file in files), np.uint8)

    return read_idx_files("images-idx3", 16).reshape(-1, 28, 28, 1)[indices], read_idx_files("labels-idx1", 8)[indices]


def _read_cifar10(path: Path, indices: np.ndarray) -> Split:
    arrays = np.load(io.BytesIO(lzma.decompress(path.read_bytes())))
    files = np.split(arrays["jpeg"], np.cumsum(arrays["size"], dtype=np.int64))
    images = [np.asarray(Image.open(io.BytesIO(files[index].tobytes())).convert("RGB")) for index in indices]
    return np.stack(images), arrays["label"][indices]


class PackedTask:
    def __init__(self, path: Path) -> None:
        self.path, self._arrays = path, dict(np.load(path))
        self._specs = json.loads(str(self._arrays["specs"]))
        self.reference = parse_ground_truth(self._specs, path)

    def read_split(self, split: str, max_count: int | None = None) -> Split:
        """Return the normalized images and the labels of `split`, which is "train" or "test"."""
        indices = self._arrays[split][:max_count]
        if str(self._arrays["source"]) == "fashion_mnist":
            images, labels = _read_fashion_mnist(indices)
        else:
            images, labels = _read_cifar10(self.path.with_name("cifar10_jpeg.npz.xz"), indices)
        return (images.astype(np.float32) / np.float32(255) - self._arrays["mean"]) / self._arrays["std"], labels

    def iter_models(self, input_shape: tuple[int, ...]) -> Iterator[Any]:
        """Yield the models in the order of `reference`."""
        for name, spec in self._specs.items():
            keys = [f"{name}/{i}/{j}" for i in range(len(spec["model_config"])) for j in range(4)]
            weights = [
                self._arrays[key] * self._arrays.get(f"{key}/scale", np.float32(1))
                for key in keys
                if key in self._arrays
            ]
            model = build_model(spec["model_config"], input_shape, self.path)
            assign_weights(model, weights, self.path)
            yield model
