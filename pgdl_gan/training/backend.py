"""Selects the adapter for the active Keras backend."""

from __future__ import annotations

from typing import Any, NoReturn

import keras

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.training.backend_base import Backend


def _raise_unsupported(*_arguments: Any, **_keywords: Any) -> NoReturn:
    raise PgdlError(
        f"The Keras backend {keras.backend.backend()!r} does not support this operation. Set KERAS_BACKEND=tensorflow."
    )


class InferenceOnlyBackend(Backend):
    """Stands in for a Keras backend without an adapter, such as PyTorch. Training then runs in a child process."""

    on_gpu, dtype, can_train = False, "float32", False
    compile = compile_update = input_gradient = draw_normal = is_out_of_memory = _raise_unsupported


def create_backend(distribute: bool = False) -> Backend:
    """Return the adapter for the active Keras backend. `distribute` spans all devices or workers (TensorFlow only)."""
    name = keras.backend.backend()
    if name == "tensorflow":
        from pgdl_gan.training.backend_tensorflow import TensorFlowBackend, create_distributed_backend

        return create_distributed_backend() if distribute else TensorFlowBackend()
    if distribute:
        _raise_unsupported()
    if name == "jax":
        from pgdl_gan.training.backend_jax import JaxBackend

        return JaxBackend()
    return InferenceOnlyBackend()
