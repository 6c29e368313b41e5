"""Kept predictions: for each pool, each model's margin on each example of each view, and the ground truth."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgdl_gan.portable.data.views import View
from pgdl_gan.portable.estimation.terms import compute_magnitude_ranks
from pgdl_gan.portable.inference.predictions import Predictions

RECORDS_DIRECTORY = Path(__file__).with_name("corpus")
MARGIN_LEVEL_COUNT = 20


def _quantize_margins(margins: np.ndarray) -> np.ndarray:
    """Return signed ranks of the absolute `margins` as int8, finest near 0. The estimator uses only these ranks."""
    ranks = compute_magnitude_ranks(margins)
    return (np.sign(margins) * np.ceil(MARGIN_LEVEL_COUNT * np.sqrt(ranks))).astype(np.int8)


class PoolRecord(NamedTuple):
    name: str
    meta: dict[str, Any]
    """`dataset`, `is_held_out`, each model's family in `families`, and a description of the synthetic test set."""
    predictions: list[Predictions]
    truth: dict[str, np.ndarray]
    """`test_accuracy` and, for a grid, `gaps` and `grid`."""

    def save(self, directory: Path) -> None:
        first = self.predictions[0]
        arrays = {f"truth.{key}": values for key, values in self.truth.items()}
        arrays["is_mirrored"] = np.stack([predictions.is_mirrored for predictions in self.predictions])
        arrays |= {f"labels.{dataset}": labels.astype(np.uint8) for dataset, labels in first.labels.items()}
        for view in first.margins:
            arrays[f"margins.{'.'.join(view)}"] = np.stack(
                [_quantize_margins(p.margins[view]) for p in self.predictions]
            )
        arrays["meta"] = np.frombuffer(json.dumps(self.meta | {"source": first.source}).encode(), np.uint8)
        directory.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(directory / f"{self.name}.npz", allow_pickle=False, **arrays)


def load_record(path: Path) -> PoolRecord:
    arrays = dict(np.load(path))
    meta = json.loads(arrays["meta"].tobytes())

    def select_arrays(prefix: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}

    margins = {View(*name.split(".")): values for name, values in select_arrays("margins.").items()}
    labels = {dataset: values.astype(int) for dataset, values in select_arrays("labels.").items()}
    predictions = [
        Predictions(
            labels, meta["source"], arrays["is_mirrored"][index], {view: margins[view][index] for view in margins}
        )
        for index in range(len(meta["families"]))
    ]
    return PoolRecord(path.stem, meta, predictions, select_arrays("truth."))
