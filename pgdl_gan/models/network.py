"""A Keras layer as a pure function of two flat vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from pgdl_gan.models.layers import Tensor, reshape_if_needed

State = dict[str, Any]


@dataclass(frozen=True)
class DataShape:
    """The input shape and class count. A vector is a 1x1 image, on which convolutions are dense layers."""

    height: int
    width: int
    channels: int
    classes: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def is_image(self) -> bool:
        return self.height * self.width > 1

    @property
    def kernel_size(self) -> int:
        return 3 if self.is_image else 1

    @property
    def halvings(self) -> int:
        """The number of 2x downsamplings that reduce the longer side to at most 4 pixels."""
        return max(1, math.ceil(math.log2(max(self.height, self.width) / 4))) if self.is_image else 0


def move_to_device(state: State) -> State:
    """Convert the NumPy entries of `state` to tensors, so that compiled calls do not copy them again."""
    return {
        key: ops.convert_to_tensor(value) if isinstance(value, np.ndarray | np.generic) else value
        for key, value in state.items()
    }


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    parts = [reshape_if_needed(tensor, (math.prod(tensor.shape),)) for tensor in tensors]
    return ops.concatenate(parts) if parts else ops.zeros(0, "float32")


def _flatten_on_host(variables: Sequence[keras.Variable]) -> np.ndarray:
    """Like `flatten`, in NumPy: on a GPU, each eager operation on a new shape would be compiled."""
    return np.concatenate([np.zeros(0, "float32"), *(ops.convert_to_numpy(item).ravel() for item in variables)])


def split_vector(vector: Tensor, variables: Sequence[keras.Variable]) -> list[Tensor]:
    """Return the flat part of `vector` that belongs to each of `variables`."""
    ends = np.cumsum([math.prod(variable.shape) for variable in variables])[:-1].tolist()
    return list(ops.split(vector, ends)) if variables else []


def unflatten(vector: Tensor, variables: Sequence[keras.Variable]) -> list[Tensor]:
    parts = split_vector(vector, variables)
    return [reshape_if_needed(part, variable.shape) for part, variable in zip(parts, variables, strict=True)]


class Network:
    """Keeps a layer's weights in a `State` under `name`, and its batch statistics and singular vectors beside them.

    One vector for all weights makes an update, an average or an all-reduce a single operation on either backend.
    """

    def __init__(self, name: str, layer: keras.layers.Layer) -> None:
        self.name = name
        self.buffers = f"{name}.buffers"
        self.average = f"{name}.average"
        self.layer = layer

    def get_weights(self) -> State:
        """Return the layer's own weights and buffers as state entries."""
        variables = {self.name: self.layer.trainable_variables, self.buffers: self.layer.non_trainable_variables}
        return {key: _flatten_on_host(values) for key, values in variables.items()}

    def get_buffer_offset(self, variable: keras.Variable) -> int:
        """Return the index at which the non-trainable `variable` starts in the vector of buffers."""
        preceding = itertools.takewhile(lambda item: item is not variable, self.layer.non_trainable_variables)
        return sum(math.prod(item.shape) for item in preceding)

    def initial_state(self) -> State:
        state = self.get_weights()
        zeros = np.zeros_like(state[self.name])
        optimizer_state = {f"{self.name}.m": zeros, f"{self.name}.v": zeros, f"{self.name}.count": np.float32(0)}
        return state | optimizer_state | {self.average: state[self.name]}

    def __call__(self, state: State, *inputs: Tensor, training: bool = False) -> tuple[Tensor, State]:
        """Return the layer's output, and in training its new buffers as an update to the state."""
        output, buffers = self.layer.stateless_call(
            unflatten(state[self.name], self.layer.trainable_variables),
            unflatten(state[self.buffers], self.layer.non_trainable_variables),
            *inputs,
            training=training,
        )
        return output, {self.buffers: flatten(buffers)} if training else {}

    def compute_standing_statistics(self, state: State, refresh: Callable[..., State], batches: Iterable[Any]) -> State:
        """Return the averaged weights and their batch statistics (Brock et al. 2019, appendix B) as NumPy arrays.

        `refresh(state, batch)` returns the buffers after one training pass. The first quarter of the batches only lets
        the singular vectors converge.
        """
        weights = {self.name: state[self.average], self.buffers: state[self.buffers]}
        statistics = []
        for batch in batches:
            weights |= refresh(weights, batch)
            statistics.append(ops.convert_to_numpy(weights[self.buffers]))
        return {
            self.name: ops.convert_to_numpy(weights[self.name]),
            self.buffers: np.mean(statistics[len(statistics) // 4 :], 0),
        }
