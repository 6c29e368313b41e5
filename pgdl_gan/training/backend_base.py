"""The backend operations that training needs: differentiation, compilation and broadcasts among workers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import State

Loss = Callable[[State, State, State], tuple[Tensor, State]]
"""(state, batch, scalars) -> (loss, new state entries such as buffers and metrics)"""
ApplyGradients = Callable[[State, State, State], State]
"""(state, gradients by state key, scalars) -> new state entries"""
Update = Callable[[State, State, State], State]
"""(state, batch, scalars) -> next state"""

T = TypeVar("T")


class Backend(ABC):
    on_gpu: bool
    dtype: str
    """The compute dtype of the networks. Weights are always float32."""
    replicas = 1
    is_chief = True
    can_train = True

    @property
    def device(self) -> str:
        return "gpu" if self.on_gpu else "cpu"

    @abstractmethod
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a pure function of arrays, or of dicts of arrays, for one device."""

    @abstractmethod
    def compile_update(self, keys: Sequence[str], loss: Loss, apply: ApplyGradients) -> Update:
        """Compile one optimizer update from the gradients of `loss` with respect to the state entries `keys`."""

    @abstractmethod
    def input_gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the gradient of `sum(function(x))` with respect to `x`. The result is differentiable."""

    @abstractmethod
    def draw_normal(self, seed: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return standard normal values of `shape`, generated on the device from `seed`, a pair of int32."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Return whether `error` reports exhausted device memory."""

    def get_local_state(self, state: State) -> State:
        """Return one replica's copy of `state`."""
        return state

    def share(self, value: T) -> T:
        """Broadcast the chief's `value` to all workers. `value` is JSON, or a dict of JSON values and arrays."""
        return value
