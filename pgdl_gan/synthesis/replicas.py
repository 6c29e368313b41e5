"""Distributed training: workers other than the chief join each generator's training and write no files."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pgdl_gan.config.presets import from_json
from pgdl_gan.config.recipes import Recipe
from pgdl_gan.data.training_set import TrainingSet, encode_training_set
from pgdl_gan.models.network import State
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.training.backend_base import Backend
from pgdl_gan.training.batches import Batches
from pgdl_gan.training.factory import create_generator_trainer
from pgdl_gan.training.loop import DivergenceError, Run, train
from pgdl_gan.training.trainer import GeneratorContext, Trainer


def broadcast_run(
    name: str, recipe: Recipe, trainer: Trainer, run: Run, generator_context: GeneratorContext, data: TrainingSet
) -> None:
    """On the chief, send `run` to the other workers, if there are any."""
    if trainer.backend.replicas > 1:
        fields, arrays = run.serialize(trainer)
        job = {
            "name": name,
            "recipe": recipe.to_json(),
            "run": fields,
            "symmetric": generator_context.symmetric.tolist(),
        }
        trainer.backend.share(arrays | {"job": job | {"training_set": data.meta}})


def join_training_runs(training: Examples, backend: Backend) -> None:
    """On another worker, join each run that the chief broadcasts, until it broadcasts an empty state."""
    while state := backend.share(State()):
        job = state.pop("job")
        if job["training_set"]["fingerprint"] != training.fingerprint:
            raise PgdlError("This worker's training set differs from the chief's.")
        data = encode_training_set(training, job["training_set"])
        generator_context = GeneratorContext(np.array(job["symmetric"]), False, {})  # the rest is in the chief's state
        trainer = create_generator_trainer(
            from_json(job["recipe"]), job["name"], Batches(data.codes, data.labels, backend), generator_context
        )
        with suppress(DivergenceError):  # the chief reports it
            for _ in train(trainer, Run(state, **job["run"]), lambda: 1.0):
                pass
