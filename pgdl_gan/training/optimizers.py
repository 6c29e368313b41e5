"""Optimizers for a network's flat vector of weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import Network, State, flatten, split_vector

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 3


def _replace_weights(state: State, name: str, weights: Tensor, average_decay: Tensor) -> State:
    """Return the state entries of the new `weights` and of their moving average."""
    return {name: weights, f"{name}.average": weights + average_decay * (state[f"{name}.average"] - weights)}


@dataclass(frozen=True)
class Adam:
    """Adam with decoupled weight decay, optional gradient-norm clipping, and a moving average of the weights."""

    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0
    max_norm: float | None = None
    epsilon: float = 0.0

    def update(self, state: State, name: str, gradient: Tensor, rate: Tensor, average_decay: Tensor) -> State:
        """Return the new state entries of the network `name` (Kingma and Ba 2015, algorithm 1)."""
        if self.max_norm:
            gradient *= self.max_norm / ops.maximum(ops.sqrt(ops.sum(gradient * gradient)), self.max_norm)
        count = state[f"{name}.count"] + 1
        m = self.beta1 * state[f"{name}.m"] + (1 - self.beta1) * gradient
        v = self.beta2 * state[f"{name}.v"] + (1 - self.beta2) * gradient * gradient
        variance = v * (1 / (1 - self.beta2**count)) + 1e-16
        scale = 1 / (ops.sqrt(variance) + self.epsilon) if self.epsilon else ops.rsqrt(variance)
        step = m * (rate / (1 - self.beta1**count)) * scale
        weights = state[name] * (1 - rate * self.weight_decay) - step
        moments = {f"{name}.m": m, f"{name}.v": v, f"{name}.count": count}
        return moments | _replace_weights(state, name, weights, average_decay)


def _compute_norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(x * x) + 1e-20)


def _orthogonalize(kernel: Tensor, output_count: int) -> Tensor:
    """Move the singular values of the flat `kernel`, as a matrix with a column per output, towards 1."""
    a, b, c = NEWTON_SCHULZ
    x = ops.reshape(kernel, (-1, output_count)) / _compute_norm(kernel)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = ops.matmul(ops.transpose(x), x)
        x = a * x + ops.matmul(x, b * gram + c * ops.matmul(gram, gram))
    return ops.reshape(x, kernel.shape)


class Muon:
    """Muon (Jordan et al. 2024) for the convolutions of `network`, and Adam for its other weights.

    Args:
        network: The network to update.
        adam: The optimizer of the other weights.
        momentum: The Nesterov momentum of the convolutions.
        normalizes: Whether each kernel is kept at its initial norm, which needs a batch norm after each convolution.
        excluded: Convolution kernels that Adam trains.
    """

    def __init__(
        self, network: Network, adam: Adam, momentum: float, normalizes: bool, excluded: Sequence[keras.Variable] = ()
    ) -> None:
        self.name, self.variables = network.name, network.layer.trainable_variables
        self.adam, self.momentum, self.normalizes = adam, momentum, normalizes
        self.is_convolution = [
            len(variable.shape) == 4 and id(variable) not in map(id, excluded) for variable in self.variables
        ]

    def _update_kernel(self, kernel: Tensor, direction: Tensor, output_count: int, rate: Tensor) -> Tensor:
        if self.normalizes:
            kernel = kernel * (math.sqrt(output_count) / _compute_norm(kernel))
        return kernel - rate * _orthogonalize(direction, output_count)

    def update(self, state: State, gradient: Tensor, rate: Tensor, muon_rate: Tensor, average_decay: Tensor) -> State:
        """Return the network's new state entries. `rate` is Adam's."""
        name, direction = self.name, gradient
        changes = self.adam.update(state, name, gradient, rate, 0.0)
        if self.momentum:
            mask = np.repeat(self.is_convolution, [math.prod(variable.shape) for variable in self.variables])
            velocity = self.momentum * state[f"{name}.m"] + gradient
            changes[f"{name}.m"] = ops.where(mask, velocity, changes[f"{name}.m"])
            direction = gradient + self.momentum * velocity
        kernels, directions, parts = (
            split_vector(vector, self.variables) for vector in (state[name], direction, changes[name])
        )
        for i in np.flatnonzero(self.is_convolution):
            parts[i] = self._update_kernel(kernels[i], directions[i], self.variables[i].shape[-1], muon_rate)
        return changes | _replace_weights(state, name, flatten(parts), average_decay)
