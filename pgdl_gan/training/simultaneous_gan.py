"""The default GAN's step: one batch of samples and one pass of the frozen networks update both networks.

Supervision adapts to the data. A Lagrange multiplier rises while the feature extractor gives the samples' labels a
lower probability than it gives those of real images, and otherwise falls to 0. It weights two losses that teach the
generator the classes much faster than the discriminator does, but would make well-learned samples too easy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from pgdl_gan.config.recipes import Recipe
from pgdl_gan.models.heads import ProjectedDiscriminator
from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import State
from pgdl_gan.training.batches import Batches, decode_images
from pgdl_gan.training.gan import GanTrainer
from pgdl_gan.training.trainer import Loop, cross_entropy, make_scalars

MULTIPLIER_KEY = "metric.supervision"
FEATURE_LOSS_WEIGHT = 8.0
"""The weight of the reconstructions' feature error, relative to that of the samples' cross-entropy."""


class SimultaneousGanTrainer(GanTrainer):
    d: ProjectedDiscriminator

    def __init__(self, recipe: Recipe, batches: Batches, rng: np.random.Generator) -> None:
        super().__init__(recipe, batches, rng)
        self._update = self.backend.compile_update(["g", "d"], self._compute_loss, self._apply_gradients)

    def initial_state(self) -> State:
        return make_scalars(guidance=0, **{MULTIPLIER_KEY: 0}) | super().initial_state()

    def _compute_feature_error(self, state: State, images: Tensor, targets: list[Tensor]) -> Tensor:
        """Return the mean squared difference of the feature extractor's last two normalized maps from `targets`."""
        (levels, _), _ = self.d.feature_extractor(state, images)
        differences = (
            ops.cast(levels[i] - targets[i][: images.shape[0]], "float32") * state[f"scale.{i}"]
            for i in range(len(levels))[-2:]
        )
        return sum(ops.mean(ops.square(difference)) for difference in differences) / 2

    def _compute_reconstruction_loss(
        self, state: State, batch: State, conditions: Tensor, real_levels: list[Tensor]
    ) -> Tensor:
        """`real_levels` are the feature maps of the augmented real batch."""
        reconstructed, loss = self._reconstruct(state, batch, conditions)
        if self.config.supervision_rate:
            augmented = self.augment_real(reconstructed, batch["real_uniforms"][: reconstructed.shape[0]], state["ada"])
            error = self._compute_feature_error(state, augmented, real_levels)
            loss += state[MULTIPLIER_KEY] * FEATURE_LOSS_WEIGHT * error
        return loss

    def _update_multiplier(self, state: State, real_logits: Tensor, fake_logits: Tensor, labels: Tensor) -> Tensor:
        shortfall = ops.mean(ops.sum((ops.softmax(real_logits) - ops.softmax(fake_logits)) * labels, 1))
        return ops.clip(state[MULTIPLIER_KEY] + self.config.supervision_rate * shortfall, 0, 1)

    def _compute_loss(self, state: State, batch: State, step_scalars: State) -> tuple[Tensor, State]:
        """Return the sum of both networks' losses. Stopped gradients restrict each to its own network's weights."""
        batch, class_count = self._add_noise(batch), self.data_shape.classes
        real_conditions = self._assign_conditions(state, batch)
        labels = self._encode_labels(batch["labels"], step_scalars["label_weight"])
        conditions = ops.concatenate([labels, real_conditions[:, class_count:]], 1)
        fake, g_buffers = self._generate_fakes(state, batch, conditions)
        real = self.augment_real(decode_images(batch), batch["real_uniforms"], state["ada"])
        real_levels, real_outputs = self.d.extract_features(state, real)
        fake_levels, fake_outputs = self.d.extract_features(state, fake)
        real_logits, fake_logits = real_outputs[:, :class_count], fake_outputs[:, :class_count]

        levels = [ops.concatenate([a, ops.stop_gradient(b)]) for a, b in zip(real_levels, fake_levels, strict=True)]
        scores, d_buffers = self.d.score_features(state, levels, ops.concatenate([conditions] * 2), training=True)
        d_loss, changes = self._compute_hinge_loss(state, scores)

        frozen_state = state | {"d": ops.stop_gradient(state["d"])}
        g_loss = -ops.mean(self.d.score_features(frozen_state, fake_levels, conditions)[0])
        loss = d_loss + g_loss + (state["guidance"] + state[MULTIPLIER_KEY]) * cross_entropy(fake_logits, labels)
        if self.config.anchor:
            loss += self._compute_reconstruction_loss(state, batch, real_conditions, real_levels)
        multiplier = self._update_multiplier(state, real_logits, fake_logits, labels)
        return loss, g_buffers | d_buffers | changes | {"metric.g_loss": g_loss, MULTIPLIER_KEY: multiplier}

    def apply_updates(self, state: State, get_batch: Callable[[Any], State], step_scalars: State, loop: Loop) -> State:
        return self._update(state, get_batch(0), step_scalars)
