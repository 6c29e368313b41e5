"""Reads format 1: finished sets, and the checkpoints of unfinished ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import numpy as np

from pgdl_gan.cache.workspace import Workspace
from pgdl_gan.config.format1 import get_effective_format1_recipe
from pgdl_gan.config.presets import from_json
from pgdl_gan.portable import archive, schema
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet, parse_test_set
from pgdl_gan.portable.errors import CorruptFileError, PgdlError
from pgdl_gan.portable.metadata import SetMetadata

SET_FILE = schema.FORMAT1_TEST_SET_FILE


def convert_metadata(meta: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert the metadata of the format 1 file `path` to the current format."""
    try:
        added = {"references": [], "relabel": meta["recipe"].get("relabel", True)}
        if meta["recipe"]["name"] == schema.IMPORTED:
            return meta | added | {"imported_at": path.stat().st_mtime}
        recipe = get_effective_format1_recipe(from_json(meta["recipe"]), meta["device"], cast(SetMetadata, meta))
    except (KeyError, TypeError, AttributeError, PgdlError) as error:
        raise CorruptFileError(f"{path} does not describe a synthetic test set: {error!r}.") from error
    return meta | added | {"recipe": recipe.to_json()}


def load_test_set(path: Path) -> SyntheticTestSet:
    """Load the generated samples of a format 1 file. Its mirrored examples only show the symmetric classes."""
    meta, arrays = archive.load(path)
    meta, sources = convert_metadata(meta, path), {}
    try:
        for name in {key.rpartition(".")[0] for key in arrays}.intersection(schema.GENERATED_SOURCES):
            stored = {field: arrays[f"{name}.{suffix}"] for field, suffix in schema.FORMAT1_SAMPLE_ARRAYS.items()}
            if not np.isin(stored["labels"], meta["classes"]).all():
                raise ValueError(f"the labels of {name} are not among the training set's classes")
            sources[name] = Samples(stored["codes"], np.searchsorted(meta["classes"], stored["labels"]).astype("int32"))
        meta["symmetry"] = np.isin(meta["classes"], arrays.get("mirror.labels", [])).astype(float).tolist()
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"{path} is not a synthetic test set: {error}.") from error
    return parse_test_set(meta, SyntheticTestSet(cast(SetMetadata, meta), sources).to_arrays(), path)


def _get_feature_extractor_indices(labels: np.ndarray, is_repeat: np.ndarray) -> np.ndarray:
    """Return the indices that format 1 trained the feature extractor on.

    The last tenth, up to 1,500 examples, was held out, except for duplicates and the first example of each class.
    """
    eligible = ~(is_repeat | np.roll(is_repeat, -1))
    eligible = eligible if eligible.sum() >= 20 else np.ones_like(eligible)
    eligible[np.unique(labels, return_index=True)[1]] = False
    held_out = np.flatnonzero(eligible)[-min(max(len(labels) // 10, 8), 1500) :]
    return np.setdiff1d(np.arange(len(labels)), held_out).astype(np.int32)


def migrate_checkpoints(workspace: Workspace, labels: np.ndarray, is_repeat: np.ndarray) -> None:
    """Migrate an unfinished run's feature extractor checkpoint. The generators' checkpoints need no change."""
    if checkpoint := workspace.load("judge.checkpoint"):
        meta, state = checkpoint
        workspace.save("judge.rows", {}, {"rows": _get_feature_extractor_indices(labels, is_repeat)})
        workspace.save("judge.checkpoint", meta, state | {"judge.statistics": state["judge.buffers"]})
    workspace.reset_deadlines()
