"""Batched inference for a Keras model of any version, or for any callable."""

import contextlib
import functools
import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, NamedTuple, Optional, Tuple

import numpy as np

from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference import mixed_precision

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 64, 512
VECTOR_BATCH_SIZE, MAX_VECTOR_LENGTH = 2048, 4096
MAX_CPU_BATCH_VALUES, MIN_CPU_BATCH_SIZE = 2**20, 8
"""Batches of large images are smaller, so that their activations stay in the CPU's cache."""
MAX_THREAD_COUNT = 4
MIN_OPTIMIZED_TENSORFLOW = (2, 20)
"""The package's own minimum. With the competition's 2.2, rewritten graphs are no faster."""
DETERMINISM_ROW_COUNT = 16

Forward = Callable[[Any], Any]


class _CompiledFunction(NamedTuple):
    forward: Forward
    on_gpu: bool = False
    thread_count: int = 1
    """The number of batches to run concurrently."""
    forward_bfloat16: Optional[Forward] = None


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _preserve_last_seen_inputs(model: Any) -> Iterator[None]:
    """Restore `_last_seen_input` of the competition's layers, where tracing would leave a symbolic tensor."""
    key = "_last_seen_input"
    saved_inputs = [(vars(layer), vars(layer).get(key)) for layer in getattr(model, "layers", ())]
    try:
        yield
    finally:
        for attributes, saved_input in saved_inputs:
            attributes.pop(key, None)
            attributes.update({} if saved_input is None else {key: saved_input})


def _get_keras_backend(model: Any) -> Optional[str]:
    """Return the backend's name for a Keras 3 model, and None for any other."""
    return sys.modules["keras"].backend.backend() if hasattr(model, "stateless_call") else None


def bind_inference_mode(model: Any) -> Forward:
    """Return `model`, or a layer, with `training=False` bound. Keras 3's augmentation layers default to True."""
    try:
        has_parameter = "training" in inspect.signature(model).parameters
    except ValueError:  # a built-in function
        has_parameter = False
    is_keras = hasattr(model, "trainable_weights") and hasattr(model, "call")
    return functools.partial(model, training=False) if has_parameter or is_keras else model


def _compile_jax(function: Forward, model: Any) -> _CompiledFunction:
    import jax

    keras, on_gpu = sys.modules["keras"], jax.default_backend() != "cpu"
    variables, batch_size = list(model.variables), GPU_BATCH_SIZE if on_gpu else CPU_BATCH_SIZE

    @jax.jit
    def call_stateless(values: Any, x: Any) -> Any:
        """Take the weights as arguments, because the compiled function would keep captured ones as constants."""
        with keras.StatelessScope(list(zip(variables, values))):
            return function(x)

    def call_padded(x: np.ndarray) -> Any:
        """Pad `x` to a multiple of `batch_size`, because each other size would be compiled separately."""
        padded = x[np.arange(len(x) + -len(x) % batch_size) % len(x)]
        return np.asarray(call_stateless([variable.value for variable in variables], padded))[: len(x)]

    return _CompiledFunction(call_padded, on_gpu)


def _compile_tensorflow(function: Forward, shape: Tuple[int, ...]) -> _CompiledFunction:
    import tensorflow as tf

    from pgdl_gan.portable.inference.graph_optimizer import is_optimizable, optimize_function

    def bind_graph(graph: Any) -> Forward:
        return lambda x: graph(tf.constant(x))

    traced = tf.function(lambda x: function(x), autograph=False)
    graph = traced.get_concrete_function(tf.TensorSpec((None, *shape), tf.float32))
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    is_outdated = tuple(map(int, tf.__version__.split(".")[:2])) < MIN_OPTIMIZED_TENSORFLOW
    if on_gpu or is_outdated or not is_optimizable(graph):
        return _CompiledFunction(bind_graph(graph), on_gpu)
    use_bfloat16 = mixed_precision.has_native_bfloat16()
    return _CompiledFunction(
        bind_graph(optimize_function(graph)),
        thread_count=min(get_cpu_count(), MAX_THREAD_COUNT),
        forward_bfloat16=bind_graph(optimize_function(graph, use_bfloat16=True)) if use_bfloat16 else None,
    )


def _compile(function: Forward, model: Any, shape: Tuple[int, ...], eager: bool) -> _CompiledFunction:
    """Compile `function` with the backend that holds the weights of `model`, which it reads on every call."""
    backend = _get_keras_backend(model)
    if backend == "torch":
        return _CompiledFunction(sys.modules["torch"].no_grad()(lambda x: function(x).float().cpu()))
    if backend == "jax" and not eager:
        return _compile_jax(function, model)
    if hasattr(model, "trainable_variables") and "tensorflow" in sys.modules and not eager:
        # A model that cannot be traced still works eagerly; one that is broken fails there with its own message.
        with contextlib.suppress(Exception), _preserve_last_seen_inputs(model):
            return _compile_tensorflow(function, shape)
    return _CompiledFunction(function)


class Classifier:
    """Runs a model on float32 NumPy batches. The model is traced once, and its current weights are used on each call.

    Args:
        model: A Keras model of any version, or any callable. A wrapper may declare `takes_any_batch` and `on_gpu`.
        shape: The shape of one example.
        function: A function of the inputs that uses the weights of `model`, to run instead of `model`.
        eager: Whether to skip tracing, which is faster for a few examples.
    """

    def __init__(
        self, model: Any, shape: Tuple[int, ...], function: Optional[Forward] = None, eager: bool = False
    ) -> None:
        if not callable(model):
            raise PgdlError(f"`model` must be a Keras model or a callable, got a {type(model).__name__}.")
        self._model, self._shape = model, shape
        self._compiled = _compile(function or bind_inference_mode(model), model, shape, eager)
        self._outputs_probabilities = True

    @property
    def on_gpu(self) -> bool:
        """Whether the model, or the model that it wraps, runs on a GPU."""
        return self._compiled.on_gpu or getattr(self._model, "on_gpu", False) is True

    def _get_batch_size(self) -> int:
        value_count = max(int(np.prod(self._shape)), 1)
        if getattr(self._model, "takes_any_batch", False):
            return sys.maxsize
        if len(self._shape) == 1 and value_count <= MAX_VECTOR_LENGTH:
            return VECTOR_BATCH_SIZE
        if self.on_gpu:
            return GPU_BATCH_SIZE
        if _get_keras_backend(self._model) == "jax":  # batches are padded to this size
            return CPU_BATCH_SIZE
        return min(max(MAX_CPU_BATCH_VALUES // value_count, MIN_CPU_BATCH_SIZE), CPU_BATCH_SIZE)

    def _run_batches(self, forward: Forward, x: np.ndarray) -> np.ndarray:
        def run_batch(batch: np.ndarray) -> np.ndarray:
            return np.asarray(forward(batch), np.float32)

        batch_size = self._get_batch_size()
        batches = [x[start : start + batch_size] for start in range(0, len(x), batch_size)]
        try:
            with _preserve_last_seen_inputs(self._model), ThreadPoolExecutor(self._compiled.thread_count) as executor:
                map_batches: Any = executor.map if min(self._compiled.thread_count, len(batches)) > 1 else map
                outputs = np.concatenate(list(map_batches(run_batch, batches)))
        except (MemoryError, PgdlError):
            raise
        except Exception as error:
            raise PgdlError(f"The model failed on a float32 batch of shape {batches[0].shape}: {error}") from error
        if len(outputs) != len(x):
            raise PgdlError(f"The model must return one row of scores per example, got {len(outputs)} for {len(x)}.")
        return outputs

    def compute_outputs(self, x: np.ndarray, are_scores: bool = False) -> np.ndarray:
        """Return the float32 outputs for `x`, and raise `PgdlError` if any is NaN or +inf.

        With `are_scores`, the outputs are class scores, and those that are far from a tie may be computed in bfloat16.
        """
        forward = functools.partial(self._run_batches, self._compiled.forward)
        if are_scores and self._compiled.forward_bfloat16 and len(x) >= mixed_precision.MIN_ROW_COUNT:
            forward_bfloat16 = functools.partial(self._run_batches, self._compiled.forward_bfloat16)
            outputs = mixed_precision.compute_mixed_scores(x, forward, forward_bfloat16)
        else:
            outputs = forward(x)
        if np.isnan(outputs).any() or np.isposinf(outputs).any():
            raise PgdlError("The model's outputs contain NaN or infinity.")
        return outputs

    def check_determinism(self, examples: Examples) -> None:
        """Run the first 16 `examples` twice, and raise `PgdlError` if the outputs differ beyond the tolerance."""
        x = examples.get_inputs(slice(DETERMINISM_ROW_COUNT))
        first, second = (self.compute_outputs(x.copy()).clip(-1e30) for _ in range(2))
        max_difference = np.abs(first - second).max()
        tolerance = 1e-2 * np.median(np.abs(first).reshape(len(x), -1).max(1)) + 1e-6
        if max_difference > tolerance:
            raise PgdlError(
                f"`model` is not deterministic: it scored one batch differently twice, by {max_difference:.3g} "
                f"(tolerance {tolerance:.3g}), so dropout or augmentation is still on. "
                "Call it in inference mode, such as `lambda x: model(x, training=False)`."
            )

    def compute_scores(self, x: np.ndarray, highest_label: int) -> np.ndarray:
        """Return the model's logits or probabilities for `x`, as float32 of shape (count, class_count).

        A single output is the score of class 1 of two. A probability `p` becomes `(1 - p, p)` and a logit `z` becomes
        `(0, z)`, so the argmax is always the prediction. `class_count` may exceed `highest_label + 1`.
        """
        scores = self.compute_outputs(x, are_scores=True)
        if scores.size == len(x) and highest_label == 1:
            # Small logits resemble probabilities, so one value outside [0, 1] decides for all later calls.
            self._outputs_probabilities = self._outputs_probabilities and mixed_precision.is_probability(scores)
            return mixed_precision.expand_binary_scores(scores, self._outputs_probabilities)
        if scores[0].size != scores.shape[-1] or scores[0].size <= highest_label:
            raise PgdlError(
                f"The model's outputs have shape {scores.shape[1:]}, but the labels go up to {highest_label}."
            )
        return scores.reshape(len(x), -1)

    def predict_classes(self, x: np.ndarray, highest_label: int) -> np.ndarray:
        """Return the predicted class of each row of `x`."""
        return self.compute_scores(x, highest_label).argmax(1)

    def compute_accuracy(self, examples: Examples) -> float:
        """Return the fraction of `examples` whose label the model predicts."""
        highest_label = int(examples.classes[-1])
        predictions = [
            self.predict_classes(examples.get_inputs(indices), highest_label) for indices in examples.iter_slices()
        ]
        return float(np.mean(np.concatenate(predictions) == examples.labels))


def check_model(model: Any, examples: Examples) -> None:
    """Raise `PgdlError` if `model` fails on the first `examples`, has too few outputs or is not deterministic."""
    classifier = Classifier(model, examples.shape, eager=True)
    classifier.predict_classes(examples.get_inputs(slice(2)), int(examples.classes[-1]))
    classifier.check_determinism(examples)
