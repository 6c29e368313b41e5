"""Adversarial training: the hinge loss, augmentation of real and generated images, and the regularizers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from pgdl_gan.config.recipes import GanConfig, Recipe
from pgdl_gan.models.biggan import Discriminator, Generator
from pgdl_gan.models.heads import ProjectedDiscriminator, fit_normalization
from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import Network, State, move_to_device
from pgdl_gan.training.augment import AUGMENTATIONS, UNIFORM_COUNT
from pgdl_gan.training.batches import Batches, decode_images, get_epoch_batch, map_in_batches
from pgdl_gan.training.optimizers import Adam, Muon
from pgdl_gan.training.reconstruction import encode_latents, fit_encoder
from pgdl_gan.training.subclasses import (
    SAMPLING_KEYS,
    assign_subclasses,
    describe_batch,
    draw_subclass_embeddings,
    fit_subclasses,
)
from pgdl_gan.training.trainer import (
    GeneratorContext,
    GeneratorTrainer,
    Loop,
    StepInputs,
    cross_entropy,
    get_rate_factor,
    make_scalars,
)

FEATURE_STATISTICS_IMAGES = 128
STANDING_STATISTICS_BATCHES = 32
ADA_TARGET = 0.6
ADA_IMAGES = 500_000
"""The number of real images in which ADA's probability can go from 0 to 1 (Karras et al. 2020, section 3)."""


class GanTrainer(GeneratorTrainer):
    config: GanConfig

    def __init__(self, recipe: Recipe, batches: Batches, rng: np.random.Generator) -> None:
        assert recipe.gan
        config = recipe.gan
        super().__init__(config, batches)
        dtype = "float32" if config.as_published else self.backend.dtype
        self.g = Network("g", Generator(config, self.data_shape, rng, dtype, movable=False))
        if config.heads:
            projected = ProjectedDiscriminator(recipe, self.data_shape, rng, dtype)
            self.d: Network = projected
            self._run_feature_extractor = self.backend.compile(projected.feature_extractor.__call__)
        else:
            self.d = Network("d", Discriminator(config, self.data_shape, rng, dtype))
        self.augment_real = AUGMENTATIONS[config.augment]
        self.augment_fake = self.augment_real if config.augment_fakes else AUGMENTATIONS["none"]
        self.adam = Adam(config.beta1, config.beta2, epsilon=1e-6 if config.as_published else 0.0)
        self.muons = {
            network.name: Muon(network, self.adam, config.beta1, False, [self.g.layer.out.kernel.raw])
            for network in (self.g, self.d)
            if config.muon_rate
        }
        self._update_d, self._update_d_with_r1 = (
            self.backend.compile_update(["d"], partial(self._compute_d_loss, r1), self._apply_gradients)
            for r1 in (0.0, config.r1 * config.r1_every)
        )
        self._update_g = self.backend.compile_update(["g"], self._compute_g_loss, self._apply_gradients)
        self._compute_buffers = self.backend.compile(self._run_training_pass)
        self._sample = self.backend.compile(
            lambda weights, batch: self.g(weights, batch["z"], batch["grain"], self._draw_conditions(weights, batch))[0]
        )
        self.fuses_steps &= not config.r1 or config.r1_every == 1  # lazy R1 chooses its update on the host

    def set_context(self, context: GeneratorContext) -> None:
        super().set_context(context)
        if self.g.layer.affine_std is not None:
            self.g.layer.affine_std.assign([self.config.pose * context.movable])

    def initial_state(self) -> State:
        metrics = {f"metric.{name}": 0 for name in ("d_loss", "g_loss", "real", "fake")}
        encoder = fit_encoder(self.batches, self.flips, self.g.layer.z_size) if self.config.anchor else {}
        state = self.g.initial_state() | self.d.initial_state() | encoder | make_scalars(ada=0, **metrics)
        if isinstance(self.d, ProjectedDiscriminator):
            count = self.batches.scale_count(FEATURE_STATISTICS_IMAGES)
            batch = self.batches.load(self.batches.select_random(np.random.default_rng(0), count, self.flips))
            weights = move_to_device(self.context.feature_weights or self.d.feature_extractor.get_weights())
            images = decode_images(batch)
            (levels, _), _ = self._run_feature_extractor(weights, images)
            backbone_levels = self.backend.compile(self.d.backbone.compute_levels)(images) if self.d.backbone else []
            state |= weights | fit_normalization([*levels, *backbone_levels])
        if self.config.guidance:
            state |= make_scalars(guidance=self.config.guidance * self.context.movable)
        if self.config.subclass_embedding_size:
            # Only the network is compiled: XLA on a CPU returns NaN for the descriptors in bfloat16.
            describe = partial(describe_batch, self._run_feature_extractor, weights)
            state |= fit_subclasses(self.config, self.batches, self.flips, describe)
        return state

    def _encode_labels(self, labels: Tensor, label_weight: Tensor) -> Tensor:
        """Return one-hot labels mixed with the uniform distribution (Shahbazi et al. 2022, section 3)."""
        return self.one_hot(labels) * label_weight + (1 - label_weight) / self.data_shape.classes

    def _assign_conditions(self, state: State, batch: State, label_weight: Tensor = 1.0) -> Tensor:
        """Return the conditions of real examples: the label, then the subclass embedding."""
        labels = self._encode_labels(batch["labels"], label_weight)
        if not self.config.subclass_embedding_size:
            return labels
        assert isinstance(self.d, ProjectedDiscriminator)
        descriptors = describe_batch(self.d.feature_extractor, state, batch)
        return ops.concatenate([labels, assign_subclasses(state, descriptors, batch["labels"])], 1)

    def _draw_conditions(self, state: State, batch: State, label_weight: Tensor = 1.0) -> Tensor:
        """Return the conditions of generated examples, with random subclasses."""
        labels = self._encode_labels(batch["labels"], label_weight)
        if not self.config.subclass_embedding_size:
            return labels
        return ops.concatenate(
            [labels, draw_subclass_embeddings(state, batch["subclass_uniforms"], batch["labels"])], 1
        )

    def _add_noise(self, batch: State) -> State:
        """Return `batch` with the latents, injected noise and augmentation parameters that its seed determines."""
        sizes = [self.g.layer.z_size, self.g.layer.noise_byte_count, UNIFORM_COUNT, UNIFORM_COUNT, 1]
        normals = self.backend.draw_normal(batch["seeds"][0], (batch["seeds"].shape[0], sum(sizes)))
        uniforms = ops.clip(0.5 + 0.5 * ops.erf(normals * math.sqrt(0.5)), 0, 1 - 1e-6)
        _, grain, real, fake, subclass = ops.split(uniforms, np.cumsum(sizes[:-1]).tolist(), 1)
        noise = {"z": normals[:, : sizes[0]], "grain": 255 * grain, "subclass_uniforms": subclass[:, 0]}
        return batch | noise | {"real_uniforms": real, "fake_uniforms": fake}

    def _generate_fakes(self, state: State, batch: State, conditions: Tensor) -> tuple[Tensor, State]:
        fake, changes = self.g(state, batch["z"], batch["grain"], conditions, training=True)
        return self.augment_fake(fake, batch["fake_uniforms"], state["ada"]), changes

    def _compute_hinge_loss(self, state: State, scores: Tensor) -> tuple[Tensor, State]:
        """Return the discriminator's loss (Miyato et al. 2018, equation 16). `scores` has real rows, then fake rows."""
        real, fake = ops.split(scores, 2)
        loss = ops.mean(ops.relu(1 - real) + ops.relu(1 + fake))
        changes = {
            "metric.d_loss": loss,
            "metric.real": 0.99 * state["metric.real"] + 0.01 * ops.mean(real),
            "metric.fake": 0.99 * state["metric.fake"] + 0.01 * ops.mean(fake),
        }
        if self.config.lecam:  # Tseng et al. 2021, equation 4
            penalty = ops.relu(real - state["metric.fake"]) ** 2 + ops.relu(state["metric.real"] - fake) ** 2
            loss += self.config.lecam * ops.mean(penalty)
        if self.config.augment == "ada":  # Karras et al. 2020, equation 1
            direction = ops.sign(ops.mean(ops.sign(real)) - ADA_TARGET)
            changes["ada"] = ops.clip(state["ada"] + direction * self.batch_size / ADA_IMAGES, 0, 1)
        return loss, changes

    def _compute_d_loss(self, r1: float, state: State, batch: State, step_scalars: State) -> tuple[Tensor, State]:
        batch, label_weight = self._add_noise(batch), step_scalars["label_weight"]
        conditions = fake_conditions = self._assign_conditions(state, batch, label_weight)
        if self.config.as_published:
            fake_conditions = self._draw_conditions(state, batch | {"labels": batch["fake_labels"]}, label_weight)
        fake, _ = self._generate_fakes(state, batch, fake_conditions)
        real = self.augment_real(decode_images(batch), batch["real_uniforms"], state["ada"])
        scores, buffers = self.d(
            state, ops.concatenate([real, fake]), ops.concatenate([conditions, fake_conditions]), training=True
        )
        loss, changes = self._compute_hinge_loss(state, scores)
        if r1:  # Mescheder et al. 2018, equation 9, on a quarter of the batch
            count = max(real.shape[0] // 4, 1)
            gradient = self.backend.input_gradient(lambda x: self.d(state, x, conditions[:count])[0], real[:count])
            loss += r1 / 2 * ops.sum(gradient * gradient) / count
        return loss, buffers | changes

    def _reconstruct(self, state: State, batch: State, conditions: Tensor = None) -> tuple[Tensor, Tensor]:
        """Return the first half of the real batch, reconstructed from its encoded latents, and the weighted L1 error.

        `conditions` are those of the whole batch, if they are already assigned.
        """
        count = -(-batch["z"].shape[0] // 2)
        half = {key: values[:count] for key, values in batch.items()}
        real = decode_images(half)
        z = encode_latents(state, real, half["labels"], half["z"])
        grain = self.g.layer.remove_affine(half["grain"])
        conditions = self._assign_conditions(state, half) if conditions is None else conditions[:count]
        reconstructed, _ = self.g(state, z, grain, conditions, training=True)
        return reconstructed, self.config.anchor * ops.mean(ops.abs(reconstructed - real))

    def _score_fakes(self, state: State, fake: Tensor, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the discriminator's scores of `fake`, and the weighted guidance loss."""
        if not isinstance(self.d, ProjectedDiscriminator):
            return self.d(state, fake, conditions)[0], 0.0
        (levels, logits), guidance, count = self.d.extract_features(state, fake), 0.0, self.data_shape.classes
        if self.config.guidance:  # Sauer et al. 2022, section 3.3
            guidance = state["guidance"] * cross_entropy(logits[:, :count], conditions[:, :count])
        return self.d.score_features(state, levels, conditions)[0], guidance

    def _compute_g_loss(self, state: State, batch: State, step_scalars: State) -> tuple[Tensor, State]:
        """Return the generator's loss (Miyato et al. 2018, equation 17), plus guidance and reconstruction."""
        batch = self._add_noise(batch)
        conditions = self._draw_conditions(state, batch, step_scalars["label_weight"])
        fake, changes = self._generate_fakes(state, batch, conditions)
        scores, guidance = self._score_fakes(state, fake, conditions)
        loss = -ops.mean(scores)
        reconstruction = self._reconstruct(state, batch)[1] if self.config.anchor else 0.0
        return loss + guidance + reconstruction, changes | {"metric.g_loss": loss}

    def _apply_gradients(self, state: State, gradients: State, step_scalars: State) -> State:
        changes = State()
        for name, gradient in gradients.items():
            rate, decay = step_scalars[f"{name}_rate"], step_scalars["decay"] if name == "g" else 0.0
            if self.muons:
                changes |= self.muons[name].update(state, gradient, rate, step_scalars["muon_rate"], decay)
            else:
                changes |= self.adam.update(state, name, gradient, rate, decay)
        return changes

    def _select_batch(self, rng: np.random.Generator, update_index: int) -> State:
        size = self.batch_size
        if self.config.as_published:
            batch = self.batches.select(get_epoch_batch(self.batches.indices, update_index, size), rng, self.flips)
        else:
            batch = self.batches.select_random(rng, size, self.flips)
        return batch | {"fake_labels": rng.choice(self.batches.labels, size), "seeds": self.draw_seeds(rng)}

    def draw_inputs(self, rng: np.random.Generator, step: int, progress: float) -> StepInputs:
        config, factor = self.config, get_rate_factor(progress, 0, self.config.cool_down)
        first_update = step * config.d_steps
        step_scalars = make_scalars(
            g_rate=config.g_rate * factor,
            d_rate=config.d_rate * factor,
            muon_rate=config.muon_rate * factor,
            # The average spans a tenth of the steps so far, so the initial weights do not dominate a short run.
            decay=min(config.average_decay, 1 - 10 / (step + 10)) if step >= config.average_from else 0,
            label_weight=np.clip(1.25 * progress / config.fade - 0.25, 0, 1) if config.fade else 1,
            r1_phase=first_update % config.r1_every,
        )
        update_count = 1 if config.simultaneous else config.d_steps + 1
        return StepInputs([self._select_batch(rng, first_update + i) for i in range(update_count)], step_scalars)

    def apply_updates(self, state: State, get_batch: Callable[[Any], State], step_scalars: State, loop: Loop) -> State:
        config = self.config

        def update_d(index: Any, current: State) -> State:
            has_r1 = config.r1 and (config.r1_every == 1 or (step_scalars["r1_phase"] + index) % config.r1_every == 0)
            return (self._update_d_with_r1 if has_r1 else self._update_d)(current, get_batch(index), step_scalars)

        return self._update_g(loop(0, config.d_steps, update_d, state), get_batch(config.d_steps), step_scalars)

    def _draw_sampling_noise(self, rng: np.random.Generator, count: int) -> State:
        """Draw on the host, so that stored weights and a seed give the same samples on every backend."""
        (child_rng,) = rng.spawn(1)
        return {
            "z": rng.standard_normal((count, self.g.layer.z_size), "float32"),
            "grain": child_rng.integers(256, size=(count, self.g.layer.noise_byte_count), dtype="uint8"),
            "subclass_uniforms": child_rng.random(count, "float32"),
        }

    def _run_training_pass(self, state: State, batch: State) -> State:
        return self.g(state, batch["z"], batch["grain"], self._draw_conditions(state, batch), training=True)[1]

    def export_weights(self, state: State, rng: np.random.Generator) -> State:
        subclasses = {key: ops.convert_to_numpy(state[key]) for key in SAMPLING_KEYS if key in state}
        batches = (
            self._draw_sampling_noise(rng, self.batch_size)
            | {"labels": rng.choice(self.batches.labels, self.batch_size)}
            for _ in range(self.batches.scale_count(STANDING_STATISTICS_BATCHES))
        )
        return subclasses | self.g.compute_standing_statistics(
            state, lambda weights, batch: self._compute_buffers(weights | subclasses, batch), batches
        )

    def get_affine_std(self, weights: State) -> float | None:
        variable = self.g.layer.affine_std
        return None if variable is None else float(weights[self.g.buffers][self.g.get_buffer_offset(variable)])

    def replace_affine_std(self, weights: State, std: float) -> State:
        buffers = np.array(weights[self.g.buffers])
        if self.g.layer.affine_std is not None:
            buffers[self.g.get_buffer_offset(self.g.layer.affine_std)] = std
        return weights | {self.g.buffers: buffers}

    def sample(self, weights: State, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        weights, inputs = move_to_device(weights), self._draw_sampling_noise(rng, len(labels)) | {"labels": labels}

        def sample_batch(indices: np.ndarray) -> Tensor:
            return self._sample(weights, {key: values[indices] for key, values in inputs.items()})

        return map_in_batches(sample_batch, self.inference_batch, np.arange(len(labels)))
