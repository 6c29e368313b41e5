"""The types of a synthetic test set's metadata. The keys are stored, so changing one needs a new format.

Python 3.6 has no `TypedDict`, so the other portable modules import this one only for type checking.
"""

from typing import Any, Dict, List, TypedDict


class TrainingSetMetadata(TypedDict):
    fingerprint: str
    examples: int
    classes: List[int]
    pixels: Dict[str, Any]
    """The fields of a `PixelMap`."""


class StageReport(TypedDict, total=False):
    """The outcome of training one reference classifier or generator."""

    steps: int
    curve: List[Dict[str, float]]
    """Losses by step."""
    accuracy: float
    """A classifier's, on held-out examples."""
    checks: List[Dict[str, float]]
    """The step and the fields of `Quality` for each snapshot."""
    quality: Dict[str, float]
    """The fields of `Quality` for the final samples."""
    snapshots: List[str]
    """The names of the snapshots that were sampled."""
    movable: bool
    affine_std: float
    """The calibrated standard deviation of a GAN's random affine transform."""
    batch_size: int
    first_step_seconds: float


class _OptionalMetadata(TypedDict, total=False):
    changes_each_pass: bool
    imported_at: float
    """Seconds since the epoch, for another generator's samples."""


class SetMetadata(TrainingSetMetadata, _OptionalMetadata):
    recipe: Dict[str, Any]
    """The fields of the effective `Recipe`. An imported set has only its `name`."""
    request: Dict[str, Any]
    budget: float
    seconds: float
    """The part of `budget` that was used."""
    device: str
    reports: Dict[str, StageReport]
    left_out: Dict[str, str]
    """The reason for each rejected generator."""
    references: List[str]
    """The keys of `reports` that are classifiers."""
    symmetry: List[float]
    """For each class, from 0 to 1, how far horizontal flips preserve its distribution."""
    relabel: bool
