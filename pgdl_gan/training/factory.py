"""Creates the trainer for a recipe's generator."""

from __future__ import annotations

import numpy as np

from pgdl_gan.config.recipes import FlowConfig, GanConfig, Recipe
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.flow import FlowTrainer
from pgdl_gan.training.gan import GanTrainer
from pgdl_gan.training.simultaneous_gan import SimultaneousGanTrainer
from pgdl_gan.training.trainer import GeneratorContext, GeneratorTrainer


def create_generator_trainer(
    recipe: Recipe, name: str, batches: Batches, context: GeneratorContext
) -> GeneratorTrainer:
    """Return the trainer of the generator `name`, "gan" or "flow"."""
    config, rng = recipe.generators[name], np.random.default_rng(recipe.seed)
    trainer: GeneratorTrainer
    if isinstance(config, GanConfig):
        trainer = (SimultaneousGanTrainer if config.simultaneous else GanTrainer)(recipe, batches, rng)
    else:
        assert isinstance(config, FlowConfig)
        trainer = FlowTrainer(config, batches, rng)
    trainer.set_context(context)
    return trainer
