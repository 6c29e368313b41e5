"""A training set as quantized inputs and class indices, for training generators and references."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgdl_gan.data.table import Table, fit_table
from pgdl_gan.portable.data.disk_array import DiskArray, iter_chunks
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.pixels import PixelMap, fit_pixel_map
from pgdl_gan.portable.data.table_rows import MAX_STRUCTURE_ROWS, has_chance_duplicates
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.metadata import SetMetadata, TrainingSetMetadata

MIN_EXAMPLE_COUNT = 20


@dataclass
class TrainingSet:
    meta: TrainingSetMetadata
    codes: DiskArray | np.ndarray
    labels: np.ndarray
    """Indices into `classes`, so that gaps among the labels cost nothing."""
    is_repeat: np.ndarray
    """Whether each example is a duplicate of another. A duplicate image follows its original."""

    @property
    def pixels(self) -> PixelMap:
        return PixelMap(**self.meta["pixels"])

    @property
    def classes(self) -> np.ndarray:
        return np.array(self.meta["classes"], np.int32)

    @property
    def class_fractions(self) -> np.ndarray:
        """The fraction of the examples in each class."""
        return np.bincount(self.labels) / len(self.labels)

    @property
    def chance_accuracy(self) -> float:
        """The accuracy of predicting at random with the class frequencies."""
        return float(np.square(self.class_fractions).sum())

    @cached_property
    def table(self) -> Table:
        """The column structure, for inputs that are vectors."""
        return fit_table(self.codes[:MAX_STRUCTURE_ROWS][:, 0, 0])

    @cached_property
    def has_chance_duplicates(self) -> bool:
        """Whether so few rows are possible that test data would repeat the training rows too, so copies are valid."""
        return not self.pixels.is_image and has_chance_duplicates(self.codes[:MAX_STRUCTURE_ROWS][:, 0, 0], self.labels)

    def iter_input_chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the quantized inputs at `indices`, a few megabytes at a time."""
        return (
            self.codes[indices[chunk]] for chunk in iter_chunks(len(indices), 4 * self.codes.nbytes // len(self.labels))
        )


def describe_training_set(examples: Examples, fingerprint: str, pixels: PixelMap | None = None) -> TrainingSetMetadata:
    """Return the metadata of `examples`. The pixel map is fitted unless `pixels` is given."""
    return {
        "fingerprint": fingerprint,
        "examples": len(examples),
        "classes": examples.classes.tolist(),
        "pixels": (pixels or fit_pixel_map(examples)).to_json(),
    }


def describe_untrained_set(training_set: TrainingSetMetadata, recipe: dict[str, Any], device: str) -> SetMetadata:
    """Return the metadata of a synthetic test set for which no network was trained."""
    return {
        **training_set, "recipe": recipe, "request": {}, "budget": 0, "seconds": 0, "device": device, "reports": {},
        "left_out": {}, "references": [], "symmetry": [0.0] * len(training_set["classes"]), "relabel": True,
    }  # fmt: skip


def check_trainable(examples: Examples) -> None:
    """Raise `PgdlError` if `examples` has too few examples or classes, or only one distinct input."""
    if len(examples.classes) < 2 or len(examples) < MIN_EXAMPLE_COUNT:
        raise PgdlError(
            f"Expected at least {MIN_EXAMPLE_COUNT} examples and 2 classes in {examples.name}, "
            f"got {len(examples)} and {len(examples.classes)}."
        )
    if len(examples) - len(examples.classes) < MIN_EXAMPLE_COUNT // 2:
        raise PgdlError(
            f"Almost every example has a class of its own: {examples.name} has {len(examples.classes)} classes for "
            f"{len(examples)} examples. Pass class indices as labels."
        )
    first_input = examples.get_inputs(slice(1))
    if all((examples.get_inputs(chunk) == first_input).all() for chunk in examples.iter_slices()):
        raise PgdlError(f"All the inputs of {examples.name} are the same. Check its preprocessing.")


def encode_training_set(examples: Examples, meta: TrainingSetMetadata) -> TrainingSet:
    """Quantize `examples` with the pixel map in `meta`."""
    pixels = PixelMap(**meta["pixels"])
    codes = DiskArray(pixels.encode(examples.get_inputs(chunk)) for chunk in examples.iter_slices())
    labels = np.searchsorted(examples.classes, examples.labels).astype(np.int32)
    return TrainingSet(meta, codes, labels, examples.is_repeat)
