"""Class-conditional flow matching (Lipman et al. 2023) around a Gaussian fitted to the data.

The path is x_t = t x + (1 - t) noise. For Gaussian data its velocity is known in closed form, so the network learns
only the residual. Even an untrained model then draws samples with the right spectrum, and the sampler
integrates the Gaussian part exactly, so that few steps do not blur.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from keras import ops

from pgdl_gan.config.recipes import FlowConfig
from pgdl_gan.models.layers import Tensor, multiply_channels
from pgdl_gan.models.network import Network, State, move_to_device
from pgdl_gan.models.unet import UNet
from pgdl_gan.training.batches import Batches, decode_images, map_in_batches
from pgdl_gan.training.optimizers import Adam
from pgdl_gan.training.pca import compute_class_means
from pgdl_gan.training.trainer import GeneratorTrainer, Loop, StepInputs, get_rate_factor, make_scalars

MAX_ROTATED_AXIS = 1024


def _rotate(x: Tensor, state: State, inverse: bool = False) -> Tensor:
    """Rotate to (or from) the coordinates in which the Gaussian's covariance is diagonal, one axis at a time."""
    _, height, width, channels = x.shape
    if "fit.columns" not in state:
        return x
    rows, columns = (ops.transpose(state[key]) if inverse else state[key] for key in ("fit.rows", "fit.columns"))
    x = multiply_channels(ops.reshape(x, (-1, height, width * channels)), columns)
    return ops.reshape(ops.matmul(ops.transpose(rows), x), (-1, height, width, channels))


def _fit_gaussian(x: np.ndarray, labels: np.ndarray, classes: int) -> State:
    """Return a Gaussian with a shared covariance and a mean for each class."""

    def get_axes(axis: int) -> np.ndarray:
        flat = np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
        return np.linalg.eigh((flat @ flat.T).astype("float64"))[1].astype("float32")

    means = compute_class_means(x, labels, classes)
    x = x - means[labels]
    scale = np.float32(max(x.std(), 1e-6))
    x /= scale
    fit = {"fit.means": means, "fit.scale": scale}
    if x.shape[2] * x.shape[3] <= MAX_ROTATED_AXIS:
        fit |= {"fit.rows": get_axes(1), "fit.columns": np.kron(get_axes(2), get_axes(3))}
    return fit | {"fit.variance": np.square(ops.convert_to_numpy(_rotate(x, fit))).mean(0) + np.float32(1e-6)}


def _get_class_mean(state: State, labels: Tensor) -> Tensor:
    return ops.take(state["fit.means"], labels, axis=0)


def _get_sampler_times(steps: int) -> np.ndarray:
    """Return the time steps, densest near 0, where class and layout are determined, and also dense near 1."""
    even = np.linspace(0, 1, steps, endpoint=False)
    return (0.4 * even + 0.3 * (1 - np.cos(np.pi * even))) ** 1.2


def _get_path_variance(state: State, t: Tensor) -> Tensor:
    return (1 - t) ** 2 + t * t * state["fit.variance"]


class FlowTrainer(GeneratorTrainer):
    config: FlowConfig

    def __init__(self, config: FlowConfig, batches: Batches, rng: np.random.Generator) -> None:
        super().__init__(config, batches)
        self.network = Network("flow", UNet(config, self.data_shape, rng, self.backend.dtype))
        adam = Adam(max_norm=1)

        def apply_gradients(state: State, gradients: State, step_scalars: State) -> State:
            return adam.update(state, "flow", gradients["flow"], step_scalars["rate"], step_scalars["decay"])

        self._update = self.backend.compile_update(["flow"], self._compute_loss, apply_gradients)
        self._compiled_sampler_step = self.backend.compile(self._take_sampler_step)
        self._compiled_denoise = self.backend.compile(self._denoise)

    def initial_state(self) -> State:
        fit = _fit_gaussian(*self.batches.load_subset(self.flips), self.data_shape.classes)
        return self.network.initial_state() | fit | make_scalars(**{"metric.loss": 0})

    def _predict(self, state: State, x: Tensor, rotated: Tensor, t: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's correction to the Gaussian's velocity, and that Gaussian's estimate of the image."""
        time = t[:, None, None, None]
        estimate = _rotate(
            rotated * (time * state["fit.variance"] / _get_path_variance(state, time)), state, inverse=True
        )
        inputs = ops.concatenate([x, estimate + _get_class_mean(state, labels) / state["fit.scale"]], -1)
        return self.network(state, inputs, t, self.one_hot(labels))[0], estimate

    def _compute_loss(self, state: State, batch: State, _scalars: State) -> tuple[Tensor, State]:
        """Return the conditional flow matching loss (Lipman et al. 2023, equation 23)."""
        clean, t = (
            (decode_images(batch) - _get_class_mean(state, batch["labels"])) / state["fit.scale"],
            batch["t"][:, None, None, None],
        )
        x = t * clean + (1 - t) * self.backend.draw_normal(batch["seeds"][0], clean.shape)
        correction, estimate = self._predict(state, x, _rotate(x, state), batch["t"], batch["labels"])
        loss = ops.mean(ops.square(correction - (clean - estimate) / (1 - t)))
        return loss, {"metric.loss": loss}

    def draw_inputs(self, rng: np.random.Generator, step: int, progress: float) -> StepInputs:
        size, rate = self.batch_size, self.config.rate * get_rate_factor(progress, 0.05, 0.6)
        batch = self.batches.select_random(rng, size, self.flips) | {
            "seeds": self.draw_seeds(rng),
            "t": (rng.permutation(size) + rng.random(size)).astype("float32") * np.float32(0.97 / size),
        }
        return StepInputs([batch], make_scalars(rate=rate, decay=min(0.9995, 1 - 30 / (step + 30))))

    def apply_updates(self, state: State, get_batch: Callable[[Any], State], step_scalars: State, loop: Loop) -> State:
        return self._update(state, get_batch(0), step_scalars)

    def export_weights(self, state: State, rng: np.random.Generator) -> State:
        selected = {key: state[key] for key in state if key.startswith("fit.") or key == self.network.buffers}
        return {
            key: ops.convert_to_numpy(value)
            for key, value in (selected | {"flow": state[self.network.average]}).items()
        }

    def _take_sampler_step(
        self, state: State, rotated: Tensor, previous: Tensor, labels: Tensor, interval: State
    ) -> tuple[Tensor, Tensor]:
        """Integrate from `start` to `end`: exact for the Gaussian, second-order Adams-Bashforth for the correction."""
        start, end, std = interval["start"], interval["end"], ops.sqrt(state["fit.variance"])
        t = ops.ones_like(labels, "float32") * start
        correction = _rotate(self._predict(state, _rotate(rotated, state, inverse=True), rotated, t, labels)[0], state)
        before, middle, after = (ops.sqrt(_get_path_variance(state, u)) for u in (start, (start + end) / 2, end))
        angle = ops.arctan2(end * std, 1 - end) - ops.arctan2(start * std, 1 - start)
        return rotated * (after / before) + (correction + interval["extrapolation"] * (correction - previous)) * (
            after * middle * angle / std
        ), correction

    def _denoise(self, state: State, rotated: Tensor, labels: Tensor, interval: State) -> Tensor:
        """Return the expected clean image. Residual noise would affect some classifiers more than others."""
        t = ops.ones_like(labels, "float32") * interval["start"]
        correction, estimate = self._predict(state, _rotate(rotated, state, inverse=True), rotated, t, labels)
        return (estimate + (1 - interval["start"]) * correction) * state["fit.scale"] + _get_class_mean(state, labels)

    def integrate(self, weights: State, noise: Tensor, labels: Tensor) -> Tensor:
        """Return one batch of unclipped samples from standard normal `noise`, which has the shape of the samples."""
        times = _get_sampler_times(self.config.sampler_steps)
        extrapolations = [0, *(np.diff(times)[1:] / np.diff(times)[:-1] / 2)]
        rotated = previous = noise
        for (start, end), extrapolation in zip(pairwise(times), extrapolations, strict=False):
            interval = make_scalars(start=start, end=end, extrapolation=extrapolation)
            rotated, previous = self._compiled_sampler_step(weights, rotated, previous, labels, interval)
        return self._compiled_denoise(weights, rotated, labels, make_scalars(start=times[-1]))

    def sample(self, weights: State, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(labels), *self.data_shape.shape), "float32")
        integrate = partial(self.integrate, move_to_device(weights))
        return map_in_batches(integrate, self.inference_batch, noise, labels).clip(-1, 1)
