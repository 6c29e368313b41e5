"""Runs the training loop in a workspace, with a progress display and periodic checkpoints."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from pgdl_gan.cache.workspace import Workspace
from pgdl_gan.models.network import State
from pgdl_gan.progress import show_progress
from pgdl_gan.training.loop import Run, train
from pgdl_gan.training.trainer import Trainer

CHECKPOINT_SECONDS = 30


def restore_run(name: str, create_state: Callable[[], State], seed: int, workspace: Workspace) -> Run:
    """Return the run in the checkpoint of `name`, or a new run from `create_state()` if there is none."""
    checkpoint = workspace.load(f"{name}.checkpoint")
    return Run(checkpoint[1], **checkpoint[0]["run"]) if checkpoint else Run(create_state(), seed)


def train_with_checkpoints(
    name: str, trainer: Trainer, run: Run, workspace: Workspace, seconds_left: Callable[[], float]
) -> Iterator[None]:
    """Like `train`, saving a checkpoint every `CHECKPOINT_SECONDS`, on Ctrl-C and at the end."""

    def save_checkpoint() -> float:
        fields, arrays = run.serialize(trainer)
        workspace.save(f"{name}.checkpoint", {"run": fields}, arrays)
        return time.monotonic()

    saved_at = time.monotonic()
    try:
        with show_progress(name, lambda: workspace.remaining_seconds) as update_progress:
            for _ in train(trainer, run, seconds_left):
                losses = "  ".join(f"{key} {value:.3f}" for key, value in run.curve[-1].items() if "loss" in key)
                update_progress(run.progress, f"step {run.step:,}  {losses}")
                if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    saved_at = save_checkpoint()
                yield
    except KeyboardInterrupt:
        save_checkpoint()
        raise
    save_checkpoint()
