"""The interface between the training loop and the networks that it trains."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import State, move_to_device
from pgdl_gan.training.batches import Batches

STEPS_PER_CALL = 32
"""On one GPU, the maximum number of steps in one compiled call."""

StepArguments = tuple[np.random.Generator, int, float]
"""(random generator, step index, progress from 0 to 1)"""
Loop = Callable[[int, int, Callable[[Any, State], State], State], State]
"""The signature of `keras.ops.fori_loop`."""


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -ops.mean(ops.sum(ops.log_softmax(logits) * target, 1))


def get_rate_factor(progress: float, warm_up: float, cool_down: float) -> float:
    """Return a learning-rate factor that rises over the fraction `warm_up` and falls over the last `cool_down`."""
    rising = progress / warm_up + 0.03 if warm_up else 1
    return min(rising, 1, (1 - progress) / cool_down if cool_down else 1)


def make_scalars(**values: float) -> State:
    """Return `values` as float32 arrays, which compiled functions accept without retracing."""
    return {name: np.float32(value) for name, value in values.items()}


def _run_python_loop(start: int, end: int, body: Callable[[int, State], State], state: State) -> State:
    for index in range(start, end):
        state = body(index, state)
    return state


def _stack(rows: Sequence[State]) -> State:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def _take(stacked: State, index: Tensor) -> State:
    return {key: ops.take(values, index, axis=0) for key, values in stacked.items()}


def _summarize_state(state: State) -> State:
    total = sum(ops.sum(value * 0) for value in state.values())
    return {"finite": ops.isfinite(total)} | {key: value for key, value in state.items() if key.startswith("metric.")}


class StepInputs(NamedTuple):
    """The host's inputs for one step: indices, labels and seeds, but no images or noise."""

    batches: list[State]
    """One for each update. All have the same keys."""
    scalars: State


class Trainer(ABC):
    """A step is a pure function of the state and of its `StepArguments`, so a run resumes exactly from a checkpoint.

    State entries named `metric.*` are recorded as training curves.
    """

    min_steps = 1000
    """A limit in epochs allows at least this many steps."""
    flips: np.ndarray
    """For each class, whether its training images are flipped horizontally at random."""

    def __init__(self, config: Any, batches: Batches) -> None:
        self.config, self.batches = config, batches
        self.data_shape, self.backend = batches.data_shape, batches.backend
        self.batch_size = -(-config.batch_size // self.backend.replicas) * self.backend.replicas
        self.inference_batch = batches.scale_count(512 if self.backend.on_gpu else 64)
        # On a CPU, a step inside a compiled loop is several times slower than a separate call.
        self.fuses_steps = self.backend.on_gpu and self.backend.replicas == 1
        self.summarize_state = self.backend.compile(_summarize_state)
        """Returns the `metric.*` entries of a state, and under "finite" whether all its entries are finite."""
        self._compilations: list[futures.Future[None]] = []

    @property
    def max_steps(self) -> int:
        epoch_limit = max(self.config.epochs * len(self.batches) // self.config.batch_size, self.min_steps)
        return min(self.config.steps, epoch_limit) if self.config.epochs else self.config.steps

    def one_hot(self, labels: Tensor) -> Tensor:
        return ops.one_hot(labels, self.data_shape.classes, dtype="float32")

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def draw_inputs(self, rng: np.random.Generator, step: int, progress: float) -> StepInputs:
        """Return the inputs of step `step`, at `progress` from 0 to 1 through the run."""

    @abstractmethod
    def apply_updates(self, state: State, get_batch: Callable[[Any], State], step_scalars: State, loop: Loop) -> State:
        """Return the state after one step. `get_batch(i)` is the loaded batch `i` of its `StepInputs`."""

    @abstractmethod
    def export_weights(self, state: State, rng: np.random.Generator) -> State:
        """Return the NumPy arrays that inference needs."""

    @abstractmethod
    def warm_up_inference(self, weights: State) -> None:
        """Run inference once with the exported `weights`, which compiles it."""

    def step(self, state: State, rng: np.random.Generator, step: int, progress: float) -> State:
        """Take one step, with one compiled call for each update."""
        batches, step_scalars = self.draw_inputs(rng, step, progress)
        return self.apply_updates(state, lambda i: self.batches.load(batches[i]), step_scalars, _run_python_loop)

    def run_steps(self, state: State, steps: Sequence[StepArguments]) -> State:
        """Take consecutive `steps`. On one GPU, up to `STEPS_PER_CALL` of them run in one compiled call."""
        if not self.fuses_steps:
            return _run_python_loop(0, len(steps), lambda i, current: self.step(current, *steps[i]), state)
        self.wait_for_compilation()
        for start in range(0, len(steps), STEPS_PER_CALL):
            inputs = [self.draw_inputs(*arguments) for arguments in steps[start : start + STEPS_PER_CALL]]
            state = self._run_fused(state, *self._stack_inputs(inputs), np.int32(len(inputs)))
        return state

    def _stack_inputs(self, inputs: list[StepInputs]) -> tuple[State, State]:
        padded = inputs + inputs[:1] * (STEPS_PER_CALL - len(inputs))  # one shape, hence one compilation
        batches = _stack([_stack(item.batches) for item in padded])
        return self.batches.load(batches), _stack([item.scalars for item in padded])

    def start_compilation(self) -> None:
        """On one GPU, compile training and inference in background threads, by running them on a fresh state."""
        if not self.fuses_steps:
            return
        executor = futures.ThreadPoolExecutor(3)
        state = executor.submit(lambda: move_to_device(self.initial_state()))

        def compile_steps() -> None:
            inputs = self._stack_inputs([self.draw_inputs(np.random.default_rng(0), 0, 0.0)])
            self._run_fused(state.result(), *inputs, np.int32(0))

        def compile_inference() -> None:
            self.summarize_state(state.result())
            self.warm_up_inference(self.export_weights(state.result(), np.random.default_rng(0)))

        self._compilations += map(executor.submit, (compile_steps, compile_inference))
        executor.shutdown(wait=False)

    def wait_for_compilation(self) -> None:
        """Wait for `start_compilation`. An error there is raised again by the first step, where it is handled."""
        futures.wait(self._compilations)

    @cached_property
    def _run_fused(self) -> Callable[..., State]:
        """The compiled loop updates its buffers in place. Its input state stays valid, for a rollback."""

        def run(state: State, batches: State, step_scalars: State, step_count: Tensor) -> State:
            def run_step(index: Tensor, current: State) -> State:
                step_batches = _take(batches, index)
                return self.apply_updates(
                    current, lambda i: _take(step_batches, i), _take(step_scalars, index), ops.fori_loop
                )

            return ops.fori_loop(0, step_count, run_step, state)

        return self.backend.compile(run)

    def draw_seeds(self, rng: np.random.Generator) -> np.ndarray:
        """Return a seed for `Backend.draw_normal` in each row of a batch, so that replicas get different seeds."""
        return rng.integers(2**31, size=(self.batch_size, 2), dtype="int32")


class GeneratorContext(NamedTuple):
    """The feature extractor's inputs to a generator. All fields but the first go into its initial state."""

    symmetric: np.ndarray
    """For each class, whether horizontal flips preserve its distribution."""
    movable: bool
    """Whether small translations and zooms preserve the distribution, which is false for aligned images."""
    feature_weights: State
    """The weights of the feature extractor. If empty, it is untrained."""


class GeneratorTrainer(Trainer):
    def set_context(self, context: GeneratorContext) -> None:
        """Apply `context`, which may be replaced until `initial_state` is called."""
        self.wait_for_compilation()
        self.context = context
        self.flips = (context.symmetric | (self.config.flips == "all")) & (self.config.flips != "none")

    def get_affine_std(self, weights: State) -> float | None:
        """Return the standard deviation of the random affine transform in exported `weights`, if it has one."""
        return None

    def replace_affine_std(self, weights: State, std: float) -> State:
        """Return exported `weights` with another standard deviation. A generator with no such transform ignores it."""
        return weights

    def warm_up_inference(self, weights: State) -> None:
        self.sample(weights, self.batches.labels[:1], np.random.default_rng(0))

    @abstractmethod
    def sample(self, weights: State, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one example in [-1, 1] for each label, from the untruncated prior and the exported `weights`."""
