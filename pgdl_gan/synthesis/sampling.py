"""Draws new samples from the generator snapshots that a cache entry stores."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pgdl_gan.cache.entries import CacheEntry
from pgdl_gan.config.presets import from_json
from pgdl_gan.data.table import fit_table
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.pixels import PixelMap
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.training.backend import create_backend
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.factory import create_generator_trainer
from pgdl_gan.training.trainer import GeneratorContext

if TYPE_CHECKING:
    from pgdl_gan.config.recipes import Recipe
    from pgdl_gan.training.trainer import GeneratorTrainer

GENERATOR_KINDS = ("gan", "flow")
"""In order of preference. The flow is used only if the entry has no GAN."""
MAX_SNAPSHOT_COUNT = 3
EARLY_FRACTION = 1 / 3
"""Snapshots from this first fraction of the run are still blurred, although the quality check may rank them high."""
GRID_COLUMN_COUNT = 16
GRID_PADDING_PIXELS = 2
MAX_GRID_PIXELS = 2**26


def _get_snapshot_number(name: str) -> int:
    return int(name.rpartition("-")[2])


def select_snapshots(entry: CacheEntry) -> tuple[str, list[str]]:
    """Return the kind of the entry's generator, and the names of its good snapshots, best first."""
    reports = entry.read_metadata().get("reports", {})
    for kind in GENERATOR_KINDS:
        paths = entry.directory.glob(f"{kind}-*.npz")
        stored_names = {path.stem for path in paths}
        if names := [name for name in reports.get(kind, {}).get("snapshots", ()) if name in stored_names]:
            last_early_number = EARLY_FRACTION * max(map(_get_snapshot_number, names))
            return kind, [name for name in names if _get_snapshot_number(name) > last_early_number][:MAX_SNAPSHOT_COUNT]
    raise PgdlError(f"The cache entry {entry.name} holds no generator, only stored samples.")


def create_inference_trainer(kind: str, recipe: Recipe, pixels: PixelMap, class_count: int) -> GeneratorTrainer:
    """Return the trainer of a generator of this `kind`, with placeholder data. It can only sample."""
    codes = np.zeros((class_count, *pixels.hwc_shape), pixels.dtype)
    batches = Batches(codes, np.arange(class_count, dtype=np.int32), create_backend())
    return create_generator_trainer(recipe, kind, batches, GeneratorContext(np.zeros(class_count, bool), False, {}))


class SnapshotSampler:
    """Samples from the good snapshots of an entry's GAN or, if it has none, of its flow."""

    def __init__(self, entry: CacheEntry) -> None:
        self.test_set = entry.load()
        self.kind, names = select_snapshots(entry)
        self.snapshots = {name: archive.load(entry.directory / f"{name}.npz")[1] for name in names}
        """The arrays of each snapshot, best first."""
        self.classes = np.array(self.test_set.meta["classes"])
        self.recipe_json: dict[str, Any] = self.test_set.meta["recipe"] | {"backbone": ""}  # only training needs it

    @cached_property
    def _trainer(self) -> GeneratorTrainer:
        return create_inference_trainer(self.kind, from_json(self.recipe_json), self.test_set.pixels, len(self.classes))

    def check_count(self, count: int) -> None:
        """Raise `PgdlError` unless `count` is a positive integer and that many samples fit in one archive."""
        max_count = archive.MAX_BYTES // (4 * math.prod(self.test_set.pixels.shape))
        if not isinstance(count, int | np.integer) or not 1 <= count <= max_count:
            raise PgdlError(
                f"`count` must be an integer from 1 to {max_count:,} (the limit of {archive.MAX_BYTES // 2**30} GB), "
                f"got {count!r}."
            )

    def draw_codes(self, class_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a quantized sample for each index into `classes`. Each snapshot draws a consecutive part."""
        pixels, names = self.test_set.pixels, sorted(self.snapshots, key=_get_snapshot_number)
        parts = zip(names, np.array_split(class_indices.astype(np.int32), len(names)), strict=True)
        outputs = [self._trainer.sample(self.snapshots[name], part, rng) for name, part in parts if len(part)]
        codes = pixels.quantize(np.concatenate(outputs))
        if pixels.is_image:
            return codes
        table = fit_table(self.test_set.sources[self.kind].codes[:, 0, 0])  # the stored samples are valid rows
        return table.project_rows(codes[:, 0, 0])[:, None, None]

    def draw_balanced_codes(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` quantized samples that cycle through the classes, and their labels."""
        self.check_count(count)
        class_indices = np.arange(count) % len(self.classes)
        return self.draw_codes(class_indices, np.random.default_rng(seed)), self.classes[class_indices]


def draw_samples(entry: CacheEntry, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` new float32 samples in the training set's range and shape, and their labels."""
    sampler = SnapshotSampler(entry)
    codes, labels = sampler.draw_balanced_codes(count, seed)
    return sampler.test_set.pixels.decode(codes), labels


def draw_sample_grid(entry: CacheEntry, count: int | None, seed: int) -> Image.Image:
    """Return an image with a row of new samples for each class, in the order of the labels.

    `count` is rounded up to fill the rows. With None, each row has `GRID_COLUMN_COUNT` samples.
    """
    sampler = SnapshotSampler(entry)
    pixels, row_count = sampler.test_set.pixels, len(sampler.classes)
    if not pixels.is_image:
        raise PgdlError(f"A sample grid needs images, but {entry.name} holds vectors. Write an .npz file instead.")
    column_count = GRID_COLUMN_COUNT if count is None else math.ceil(count / row_count)
    height, width = (side + GRID_PADDING_PIXELS for side in pixels.hwc_shape[:2])
    if (pixel_count := row_count * height * column_count * width) > MAX_GRID_PIXELS:
        raise PgdlError(f"The grid would have {pixel_count:,} pixels; the limit is {MAX_GRID_PIXELS:,}. Lower `count`.")
    codes, _ = sampler.draw_balanced_codes(row_count * column_count, seed)
    codes = codes[..., :3] if codes.shape[-1] >= 3 else codes[..., :1]
    padding = (0, GRID_PADDING_PIXELS)
    cells = np.pad(codes, ((0, 0), padding, padding, (0, 0)), constant_values=255)
    grid = cells.reshape(column_count, row_count, height, width, -1).transpose(1, 2, 0, 3, 4)
    grid = grid.reshape(row_count * height, column_count * width, -1)[:-GRID_PADDING_PIXELS, :-GRID_PADDING_PIXELS]
    return Image.fromarray(grid if grid.shape[-1] == 3 else grid[..., 0])
