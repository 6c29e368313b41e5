"""The JAX adapter, for GPU machines without TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import platformdirs

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import State
from pgdl_gan.training.backend_base import ApplyGradients, Backend, Loss, Update


class JaxBackend(Backend):
    def __init__(self) -> None:
        self.on_gpu = jax.default_backend() != "cpu"
        self.dtype = "bfloat16" if self.on_gpu else "float32"
        if self.on_gpu and jax.config.values["jax_compilation_cache_dir"] is None:
            # Executables stay out of PGDL_GAN_CACHE, which other users may be able to write to.
            jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("pgdl-gan-xla"))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def compile_update(self, keys: Sequence[str], loss: Loss, apply: ApplyGradients) -> Update:
        @jax.jit
        def compute_changes(state: State, batch: State, scalars: State) -> State:
            differentiate = jax.grad(lambda weights: loss(state | weights, batch, scalars), has_aux=True)
            gradients, changes = differentiate({key: state[key] for key in keys})
            return changes | apply(state | changes, gradients, scalars)

        return lambda state, batch, scalars: state | compute_changes(state, batch, scalars)

    def input_gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return jax.grad(lambda inputs: function(inputs).sum())(x)

    def draw_normal(self, seed: Tensor, shape: tuple[int, ...]) -> Tensor:
        return jax.random.normal(jax.random.wrap_key_data(seed.astype("uint32")), shape)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
