"""Trains a generator, checks its snapshots and samples them. The GAN and the flow differ only in their trainers."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from functools import cached_property

import numpy as np

from pgdl_gan.config.recipes import GanConfig
from pgdl_gan.models.network import State
from pgdl_gan.portable.console import log_message
from pgdl_gan.portable.data.test_set import Samples
from pgdl_gan.portable.metadata import StageReport
from pgdl_gan.synthesis.alignment import tolerates_affine
from pgdl_gan.synthesis.copies import ImageCopyDetector
from pgdl_gan.synthesis.framing import calibrate_affine_std
from pgdl_gan.synthesis.quality import Quality, QualityEvaluator, get_check_size
from pgdl_gan.synthesis.replicas import broadcast_run
from pgdl_gan.synthesis.snapshots import (
    Snapshot,
    has_low_coverage,
    select_best_snapshots,
    select_latest_snapshots,
    should_stop,
)
from pgdl_gan.synthesis.source import Context, SourceRejectedError
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.checkpoints import restore_run, train_with_checkpoints
from pgdl_gan.training.factory import create_generator_trainer
from pgdl_gan.training.loop import DivergenceError
from pgdl_gan.training.references.ensemble import MIN_SYMMETRY
from pgdl_gan.training.trainer import GeneratorContext, GeneratorTrainer

MAX_SAMPLING_FRACTION = 0.35
SAMPLING_TIME_MARGIN = 1.5
"""The time reserved for sampling, as a multiple of its estimate. It covers saving the chunks, and changes in load."""
FALLBACK_FRACTION = 0.3
"""A GAN whose coverage is still low when this fraction of its time is left yields that time to the fallback."""
MIN_CHECK_INTERVAL = 12
"""The minimum time between the starts of two quality checks, in multiples of the duration of the first."""


class GeneratorSource:
    """The sample source `name`, "gan" or "flow". Call `prepare`, then `draw` for each chunk, then `finish`."""

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context, self.data, self.recipe = name, context, context.data, context.plan.recipe
        self.report: StageReport = {}
        self.networks: dict[str, State] = {}
        self.has_fallback = name == "gan" and self.recipe.has_fallback
        self.as_published = getattr(self.recipe.generators[name], "as_published", False)
        self.snapshots: list[Snapshot] = []
        self.evaluator = QualityEvaluator(context.ensemble.quality_classifier, context.data)
        self.check_size = get_check_size(context.data)
        self.affine_std = 0.0

    @property
    def needs_fallback(self) -> bool:
        """Whether the fallback generator should get the remaining time."""
        return self.has_fallback and has_low_coverage(self.snapshots)

    def _get_generator_context(self) -> GeneratorContext:
        config, ensemble = self.recipe.generators[self.name], self.context.ensemble
        uses_affine = isinstance(config, GanConfig) and bool(config.pose or config.guidance)
        movable = uses_affine and tolerates_affine(self.data, ensemble.feature_extractor)
        return GeneratorContext(ensemble.symmetry > MIN_SYMMETRY, movable, ensemble.feature_weights)

    def _get_trainer(self, generator_context: GeneratorContext) -> GeneratorTrainer:
        trainer, backend = self.context.ensemble.generator_trainer, self.context.backend
        if trainer.config is self.recipe.generators[self.name] and backend.replicas == 1:
            trainer.set_context(generator_context)
            return trainer
        batches = Batches(self.data.codes, self.data.labels, backend)
        return create_generator_trainer(self.recipe, self.name, batches, generator_context)

    def prepare(self, seconds_left: Callable[[], float]) -> int:
        """Train the generator and select its snapshots. Return the number of samples to draw."""
        context, recipe, workspace = self.context, self.recipe, self.context.workspace
        # On a GPU the GAN is already compiling, so it starts sooner than the fallback generator would.
        is_short_of_time = not context.backend.on_gpu and seconds_left() < context.plan.min_generator_seconds
        if self.has_fallback and is_short_of_time and not workspace.load(f"{self.name}.checkpoint"):
            raise SourceRejectedError("the budget is too short for it")
        config, generator_context = recipe.generators[self.name], self._get_generator_context()
        self.trainer = self._get_trainer(generator_context)
        self.run = restore_run(self.name, self.trainer.initial_state, recipe.seed, workspace)
        for name in (f"{self.name}-{number}" for number in range(1, config.checks + 1)):
            if stored := workspace.load(name):
                self.snapshots.append(Snapshot(name, stored[0]["step"], Quality(**stored[0]["quality"]), stored[1]))
        total_weight = config.weight if recipe.has_fallback else sum(item.weight for item in recipe.generators.values())
        count = min(
            max(round(recipe.samples * config.weight / total_weight), self.check_size), context.max_sample_count
        )
        broadcast_run(self.name, recipe, self.trainer, self.run, generator_context, self.data)
        self._train(count, seconds_left)
        self.report |= {
            "steps": self.run.step,
            "curve": self.run.curve,
            "checks": [{"step": snapshot.step, **vars(snapshot.quality)} for snapshot in self.snapshots],
            "movable": generator_context.movable,
            "batch_size": self.trainer.batch_size,
        }
        candidates = self.snapshots if self.as_published else select_best_snapshots(self.snapshots)
        self.selected = select_latest_snapshots(candidates)[: config.snapshots]
        if not self.selected:
            raise SourceRejectedError(self.snapshots[-1].quality.fault)
        self._calibrate_framing(count, seconds_left())
        return count

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> Samples:
        """Return shuffled samples with the labels of the training examples `indices`, equally from each snapshot.

        The affine transform would hide a copy of a training image, so copies are detected without it, and dropped.
        """
        labels, order = self.data.labels[indices % len(self.data.labels)], rng.permutation(len(indices))
        if self.affine_std:
            untransformed = Samples(self._sample_selected(labels, copy.deepcopy(rng), 0.0), labels)
            order = order[~self._copy_detector.find_copies(untransformed)[order]]
        return Samples(self._sample_selected(labels, rng, self.affine_std), labels).select(order)

    def finish(self, samples: Samples) -> Samples:
        """Return `samples` if they pass the quality check, and raise `SourceRejectedError` otherwise."""
        quality = self.evaluator.evaluate(samples.codes[: self.check_size], samples.labels[: self.check_size])
        self.report |= {"quality": vars(quality), "snapshots": [snapshot.name for snapshot in self.selected]}
        if quality.fault:
            raise SourceRejectedError(quality.fault)
        self.networks = {
            snapshot.name: self.trainer.replace_affine_std(snapshot.weights, self.affine_std)
            for snapshot in self.selected
        }
        return samples

    def _sample(self, weights: State, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        codes = self.data.pixels.quantize(self.trainer.sample(weights, labels, rng))
        return codes if self.data.pixels.is_image else self.data.table.project_rows(codes[:, 0, 0])[:, None, None]

    def _sample_selected(self, labels: np.ndarray, rng: np.random.Generator, affine_std: float) -> np.ndarray:
        weights = (self.trainer.replace_affine_std(snapshot.weights, affine_std) for snapshot in self.selected)
        parts = zip(weights, np.array_split(labels, len(self.selected)), strict=True)
        return np.concatenate([self._sample(part_weights, part, rng) for part_weights, part in parts if len(part)])

    @cached_property
    def _copy_detector(self) -> ImageCopyDetector:
        return ImageCopyDetector(self.data)

    def _calibrate_framing(self, sample_count: int, seconds_left: float) -> None:
        config, trained_std = self.trainer.config, self.trainer.get_affine_std(self.selected[0].weights)
        if isinstance(config, GanConfig) and trained_std is not None:
            sample_count = int(min(sample_count, seconds_left / self.seconds_per_sample))
            self.affine_std = self.report["affine_std"] = calibrate_affine_std(
                self.data, self._sample_selected, sample_count, trained_std, config.pose
            )

    def _export_weights(self, rng: np.random.Generator) -> State:
        return self.trainer.export_weights(self.trainer.backend.get_local_state(self.run.state), rng)

    @cached_property
    def seconds_per_sample(self) -> float:
        """Timed on one snapshot's part of a chunk, because each part is padded to whole batches.

        A generator with an affine transform draws each sample twice: see `draw`.
        """
        rng, part_size = np.random.default_rng(0), -(-self.context.chunk_size // self.trainer.config.snapshots)
        weights, labels = self._export_weights(rng), rng.choice(self.data.labels, min(part_size, self.check_size))
        for _ in range(2):  # the first pass compiles
            start_time = time.monotonic()
            self._sample(weights, labels, rng)
        pass_count = 1 if self.trainer.get_affine_std(weights) is None else 2
        return pass_count * (time.monotonic() - start_time) / len(labels)

    def _take_snapshot(self, number: int) -> None:
        name, rng = f"{self.name}-{number}", np.random.default_rng([self.recipe.seed, number])
        if any(snapshot.name == name for snapshot in self.snapshots):
            return
        weights, labels = self._export_weights(rng), rng.choice(self.data.labels, self.check_size)
        codes, untransformed = self._sample(weights, labels, rng), None
        if self.trainer.get_affine_std(weights):
            untransformed = self._sample(self.trainer.replace_affine_std(weights, 0.0), labels, rng)
        quality = self.evaluator.evaluate(codes, labels, untransformed)
        self.context.workspace.save(name, {"step": self.run.step, "quality": vars(quality)}, weights)
        self.snapshots.append(Snapshot(name, self.run.step, quality, weights))

    def _train(self, sample_count: int, seconds_left: Callable[[], float]) -> None:
        """Train with periodic snapshots, and leave enough time for the last one and for `sample_count` samples."""
        run, check_count, workspace = self.run, self.trainer.config.checks, self.context.workspace
        max_reserved_seconds, sampling_seconds, snapshot_seconds = MAX_SAMPLING_FRACTION * seconds_left(), 0.0, 0.0
        next_number, next_check_time, yields_to_fallback = int(run.progress * check_count) + 1, 0.0, False

        def get_training_seconds() -> float:
            is_stopped = yields_to_fallback or should_stop(self.snapshots) and not self.as_published
            reserved_seconds = min(SAMPLING_TIME_MARGIN * sampling_seconds + snapshot_seconds, max_reserved_seconds)
            return 0.0 if is_stopped else seconds_left() - reserved_seconds

        try:
            for _ in train_with_checkpoints(self.name, self.trainer, run, workspace, get_training_seconds):
                if not sampling_seconds:
                    self.report["first_step_seconds"] = workspace.elapsed_seconds
                    sampling_seconds = self.seconds_per_sample * (sample_count + self.check_size)
                is_last_check = run.time_progress > 1 - FALLBACK_FRACTION and self.needs_fallback
                number, start_time = int(run.progress * check_count), time.monotonic()
                if is_last_check or next_number <= number < check_count and start_time > next_check_time:
                    self._take_snapshot(check_count if is_last_check and number < next_number else max(number, 1))
                    next_number, snapshot_seconds = number + 1, time.monotonic() - start_time
                    next_check_time = start_time + MIN_CHECK_INTERVAL * snapshot_seconds
                    yields_to_fallback = is_last_check and self.needs_fallback
        except DivergenceError as error:
            if not self.snapshots:
                raise SourceRejectedError(str(error).rstrip(".").replace("Training", "its training")) from error
            log_message(f"{error} Sampling the earlier snapshots of the {self.name}.")
        else:
            self._take_snapshot(check_count)
