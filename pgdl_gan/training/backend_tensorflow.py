"""The TensorFlow adapter, for one device or, through `tf.distribute`, for several."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from pgdl_gan.models.layers import Tensor
from pgdl_gan.models.network import State
from pgdl_gan.portable import archive
from pgdl_gan.portable.inference.mixed_precision import has_native_bfloat16
from pgdl_gan.training.backend_base import ApplyGradients, Backend, Loss, T, Update


def _convert_to_tensors(structure: Any) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, structure)


def _differentiate(keys: Sequence[str], loss: Loss, state: State, batch: State, scalars: State) -> tuple[State, State]:
    weights = {key: state[key] for key in keys}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        value, changes = loss(state, batch, scalars)
    return tape.gradient(value, weights), changes


def _enable_memory_growth() -> None:
    """Allocate GPU memory on demand, so that the caller's other frameworks can use the same GPU."""
    with suppress(RuntimeError, ValueError):  # the caller has already initialized or partitioned the GPUs
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


class TensorFlowBackend(Backend):
    def __init__(self) -> None:
        _enable_memory_growth()
        gpus = tf.config.get_visible_devices("GPU")
        self.on_gpu = bool(gpus)
        capabilities = [tf.config.experimental.get_device_details(gpu).get("compute_capability") for gpu in gpus]
        gpus_have_bfloat16 = all((capability or (0, 0)) >= (8, 0) for capability in capabilities)
        self.dtype = "bfloat16" if (gpus_have_bfloat16 if gpus else has_native_bfloat16()) else "float32"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # On a CPU, oneDNN convolutions in a plain graph are faster than XLA's.
        compiled = tf.function(function, jit_compile=self.on_gpu, autograph=False)
        return lambda *arguments: compiled(*_convert_to_tensors(arguments))

    def compile_update(self, keys: Sequence[str], loss: Loss, apply: ApplyGradients) -> Update:
        @self.compile
        def compute_changes(state: State, batch: State, scalars: State) -> State:
            gradients, changes = _differentiate(keys, loss, state, batch, scalars)
            return changes | apply(state | changes, gradients, scalars)

        return lambda state, batch, scalars: state | compute_changes(state, batch, scalars)

    def input_gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        return tape.gradient(value, x)

    def draw_normal(self, seed: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tf.random.stateless_normal(shape, seed)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)


class DistributedBackend(TensorFlowBackend):
    """Synchronous data parallelism. Gradients and buffers are averaged, so all replicas keep the same state."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__()
        self.strategy = strategy
        self.replicas = strategy.num_replicas_in_sync
        self.is_chief = strategy.extended.should_checkpoint

    def shard_batch(self, batch: State) -> State:
        """Return `batch` as per-replica values, each with an equal share of the rows."""

        def get_shard(context: tf.distribute.experimental.ValueContext) -> State:
            return _convert_to_tensors(
                {key: values[context.replica_id_in_sync_group :: self.replicas] for key, values in batch.items()}
            )

        return self.strategy.experimental_distribute_values_from_function(get_shard)

    def compile_update(self, keys: Sequence[str], loss: Loss, apply: ApplyGradients) -> Update:
        differentiate = self.compile(lambda *arguments: _differentiate(keys, loss, *arguments))
        apply_gradients = self.compile(apply)

        def update_replica(state: State, batch: State, scalars: State) -> State:
            context = tf.distribute.get_replica_context()
            gradients, changes = context.all_reduce("mean", differentiate(state, batch, scalars))
            return state | changes | apply_gradients(state | changes, gradients, scalars)

        run = tf.function(lambda *arguments: self.strategy.run(update_replica, arguments), autograph=False)
        return lambda state, batch, scalars: run(state, self.shard_batch(batch), _convert_to_tensors(scalars))

    def get_local_state(self, state: State) -> State:
        return {key: self.strategy.experimental_local_results(value)[0] for key, value in state.items()}

    def share(self, value: T) -> T:
        fields = value if isinstance(value, dict) else {"": value}
        arrays = {key: item for key, item in fields.items() if isinstance(item, np.ndarray | np.generic)}
        buffer = io.BytesIO()
        archive.dump(buffer, {"fields": {key: fields[key] for key in fields.keys() - arrays.keys()}}, arrays)
        content = buffer.getvalue()
        (size,) = self._broadcast(np.array([len(content)], "int64"))
        words = self._broadcast(np.frombuffer(content[:size].ljust(size + -size % 8, b"\0"), "int64"))
        meta, arrays = archive.load(io.BytesIO(words.tobytes()[:size]))
        fields = meta["fields"] | arrays
        return fields.get("", fields)

    def _broadcast(self, words: np.ndarray) -> np.ndarray:
        parts = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(words * (context.replica_id_in_sync_group == 0))
        )
        return self.strategy.reduce("sum", parts, axis=None).numpy()


def create_distributed_backend() -> DistributedBackend:
    """Return a backend for the cluster in TF_CONFIG or, if that is unset, for all local devices."""
    _enable_memory_growth()
    if tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec():
        return DistributedBackend(tf.distribute.MultiWorkerMirroredStrategy())
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return DistributedBackend(tf.distribute.MirroredStrategy([device.name for device in devices]))
