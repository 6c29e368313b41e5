"""The synthetic test set of one training set: generated samples, their labels and metadata.

It holds no training example. Augmented examples are derived from the training set when a model is evaluated.
"""

import hashlib
import io
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple, cast

import numpy as np

from pgdl_gan.portable import archive, schema
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.portable.errors import CorruptFileError
from pgdl_gan.portable.estimate import SYNTHETIC

if TYPE_CHECKING:
    from pgdl_gan.portable.metadata import SetMetadata


class Samples(NamedTuple):
    """The samples of one generator, in random order."""

    codes: np.ndarray
    """Inputs of shape (count, height, width, channels), quantized by the set's `PixelMap`."""
    labels: np.ndarray
    """Indices into the training set's list of classes."""

    def select(self, indices: Any) -> "Samples":
        return Samples(self.codes[indices], self.labels[indices])


class SyntheticTestSet:
    """`sources` maps names from `schema.GENERATED_SOURCES` to samples. It is empty if no generator could be trained."""

    def __init__(self, meta: "SetMetadata", sources: Dict[str, Samples]) -> None:
        self.meta, self.sources = meta, dict(sorted(sources.items()))

    @property
    def pixels(self) -> PixelMap:
        return PixelMap(**self.meta["pixels"])

    @property
    def label(self) -> str:
        """The measure's name in a table, with the recipe."""
        return f"{SYNTHETIC} ({self.meta['recipe']['name']})"

    def subsample(self, fraction: float) -> "SyntheticTestSet":
        """Return a set with the first `fraction` of each source's samples."""
        sources = {
            name: samples.select(slice(math.ceil(fraction * len(samples.labels))))
            for name, samples in self.sources.items()
        }
        return SyntheticTestSet(self.meta, sources)

    def describe(self) -> str:
        return ", ".join(f"{len(samples.labels):,} {name}" for name, samples in self.sources.items()) or "no samples"

    def get_estimator_metadata(self) -> Dict[str, Any]:
        """Return the part of `meta` that estimates depend on."""
        return {key: dict(self.meta)[key] for key in schema.ESTIMATOR_METADATA_KEYS}

    def to_arrays(self) -> archive.Arrays:
        return {
            f"{name}.{stored_name}": getattr(samples, field)
            for name, samples in self.sources.items()
            for field, stored_name in schema.SAMPLE_ARRAYS.items()
        }

    def content_hash(self) -> str:
        """Return a digest that is equal for two sets only if they give every model the same estimate."""
        digest = hashlib.sha256(json.dumps(self.get_estimator_metadata(), sort_keys=True).encode())
        for name, array in sorted(self.to_arrays().items()):
            digest.update(f"{name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).ravel().data)
        return digest.hexdigest()

    def to_bytes(self) -> bytes:
        """Return the content of the set's file."""
        buffer = io.BytesIO()
        archive.dump(buffer, {**self.meta, "hash": self.content_hash()}, self.to_arrays())
        return buffer.getvalue()

    def save(self, path: Path) -> None:
        archive.save(path, {**self.meta, "hash": self.content_hash()}, self.to_arrays())


def _list_invalid_parts(test_set: SyntheticTestSet) -> List[str]:
    pixels, class_count = test_set.pixels, len(test_set.get_estimator_metadata()["classes"])
    has_range = np.isfinite([pixels.low, pixels.high]).all() and len(pixels.low) == pixels.hwc_shape[-1]
    checks: Dict[str, Any] = {"pixel range": has_range}
    checks["symmetry"] = np.array(test_set.meta["symmetry"], float).shape == (class_count,)
    for name, (codes, labels) in test_set.sources.items():
        expected_shape = (len(labels), *pixels.hwc_shape)
        checks[f"{name} samples"] = len(labels) and codes.shape == expected_shape and codes.dtype == pixels.dtype
        checks[f"{name} labels"] = (
            labels.ndim == 1 and labels.dtype.kind in "iu" and ((labels >= 0) & (labels < class_count)).all()
        )
    return [name for name, is_valid in checks.items() if not is_valid]


def parse_test_set(meta: archive.Meta, arrays: archive.Arrays, origin: Any) -> SyntheticTestSet:
    """Validate the content of the untrusted file `origin`.

    The other arrays of format 2, which hold augmented training examples and references' predictions, are ignored.
    """
    try:
        sources = {
            name: Samples(**{field: arrays[f"{name}.{stored}"] for field, stored in schema.SAMPLE_ARRAYS.items()})
            for name in {key.rpartition(".")[0] for key in arrays}.intersection(schema.GENERATED_SOURCES)
        }
        test_set = SyntheticTestSet(cast("SetMetadata", meta), sources)
        invalid_parts = _list_invalid_parts(test_set)
    except (KeyError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise CorruptFileError(f"{origin} is not a synthetic test set: {error!r}.") from error
    if invalid_parts:
        raise CorruptFileError(f"{origin} is not a valid synthetic test set. Invalid: {', '.join(invalid_parts)}.")
    return test_set
