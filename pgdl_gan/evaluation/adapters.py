"""One interface to the models of every framework. Only the framework that a model comes from is imported."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pgdl_gan.data.labels import format_label
from pgdl_gan.data.streams import has_base_class, to_numpy
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import CPU_BATCH_SIZE, GPU_BATCH_SIZE, Classifier, bind_inference_mode

VECTOR_BATCH = 2048
MAX_VECTOR_SIZE = 4096
MAX_TOKENS = 16
"""Longer rows of integers may be sequences, which need as much memory as images."""

Shape = tuple[int | None, ...]
Inputs = Any
"""An array or a dict of arrays; with `accepts_any_container`, also a DataFrame, a sparse matrix or a list."""


class ModelOutputError(PgdlError):
    """The model ran, but its outputs cannot be read as predictions."""


def select_output(outputs: Any, output: str | int | None, names: list[str] | None = None) -> Any:
    """Return the output that the option `output` names, or else the only one, or else the one named "logits"."""
    if isinstance(outputs, list | tuple) and len(getattr(outputs[0], "shape", ())) > 0:
        names = names or getattr(outputs, "_fields", None)
        outputs = dict(zip(names or map(str, range(len(outputs))), outputs, strict=True))
    if not isinstance(outputs, Mapping):
        return outputs
    keys = list(outputs)
    keys_by_name = {str(index): key for index, key in enumerate(keys)} | {key: key for key in keys}
    requested = str(output) if output is not None else "0" if len(keys) == 1 else "logits"
    if requested not in keys_by_name:
        raise ModelOutputError(
            f"Set `output` (--output) to the model's output with the class scores: {', '.join(keys)}."
        )
    return outputs[keys_by_name[requested]]


def map_inputs(function: Callable[[Any], Any], inputs: Inputs) -> Inputs:
    """Apply `function` to an array, or to each array of a dict."""
    return {name: function(array) for name, array in inputs.items()} if isinstance(inputs, dict) else function(inputs)


def cast_array(array: np.ndarray, dtype: str) -> np.ndarray:
    """Cast to the dtype that a model declares. Floats are rounded to integers, and a missing string is empty."""
    if dtype == "string":
        texts = [value if isinstance(value, str | bytes) else format_label(value) for value in array.flat]
        return np.where(array == array, np.array(texts, object).reshape(array.shape), "")
    if array.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        array = np.rint(array).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return array.astype(dtype, copy=False)


def _convert_shape(dimensions: Any) -> Shape:
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in dimensions)


class ModelAdapter:
    """A Keras model of any version, or any callable. Subclasses override what differs in their framework."""

    antialias = False
    """Whether the framework's loaders apply a low-pass filter when they downscale an image."""
    channels_first = False
    """Whether the framework expects channels-first images, for models that declare no shape."""
    accepts_any_container = False
    """Whether the model can take a DataFrame, a sparse matrix or a list."""
    classes: list[str] | None = None
    """The class name of each output, if the model declares them."""
    fixed_batch_size: int | None = None
    """The only batch size that the model accepts, if it has one."""

    def __init__(self, model: Any, output: str | int | None) -> None:
        self.model, self.output = model, output
        self.shapes: dict[str | None, Shape] = {}
        """The declared shape of one example of each input. The key of a single unnamed input is None."""
        self.dtypes: dict[str | None, str] = {}
        self._classifiers: dict[tuple[str | None, Shape], Classifier] = {}
        self._inspect_model()

    @property
    def on_gpu(self) -> bool:
        return any(classifier.on_gpu for classifier in self._classifiers.values())

    def _declare_input(self, name: str | None, dimensions: Any, dtype: str) -> None:
        """Record an input. `dimensions` include the batch axis, and are None if the rank is unknown."""
        batch_size, *shape = _convert_shape(dimensions or [None])
        self.shapes[name], self.dtypes[name] = tuple(shape), dtype
        self.fixed_batch_size = self.fixed_batch_size or batch_size

    def _inspect_model(self) -> None:
        if not callable(self.model):
            raise PgdlError(
                f"`model` must be a callable or a model of a supported framework, got a {type(self.model).__name__}."
            )
        self.accepts_any_container = not hasattr(self.model, "trainable_variables")
        with suppress(AttributeError, TypeError, ValueError, RuntimeError):  # it was not built from an Input
            tensors = self.model.input if isinstance(getattr(self.model, "input", None), dict) else self.model.inputs
            if not isinstance(tensors, dict):
                tensors = {tensor.name if len(tensors) > 1 else None: tensor for tensor in tensors}
            for name, tensor in tensors.items():
                self._declare_input(name, list(tensor.shape), getattr(tensor.dtype, "name", tensor.dtype))
            if has_base_class(self.model, "Sequential"):  # one that was built by a call declares that call's batch size
                self.fixed_batch_size = None

    def _cast_inputs(self, inputs: Inputs) -> Inputs:
        """Cast each input to its declared dtype. An undeclared float input is cast to float32."""

        def cast_input(name: str | None, array: np.ndarray) -> np.ndarray:
            default = "float32" if array.dtype.kind == "f" else "string" if array.dtype.kind in "OSU" else array.dtype
            return cast_array(array, self.dtypes.get(name, str(default)))

        if isinstance(inputs, dict):
            return {name: cast_input(name, array) for name, array in inputs.items()}
        return cast_input(None, inputs)

    def _call_model(self, batch: Inputs) -> Any:
        if isinstance(batch, dict) and len(self.shapes) > 1 and not isinstance(self.model.input, dict):
            batch = [batch[name] for name in self.shapes]
        outputs = bind_inference_mode(self.model)(batch)
        return select_output(outputs, self.output, getattr(self.model, "output_names", None))

    def _run_batches(
        self, function: Callable[[Inputs], Any], inputs: Inputs, image_batch_size: int = CPU_BATCH_SIZE
    ) -> np.ndarray:
        """Apply `function` in batches. A batch is padded with repeated rows to `fixed_batch_size`."""
        first = next(iter(inputs.values())) if isinstance(inputs, dict) else inputs
        if not isinstance(first, np.ndarray):
            return to_numpy(function(inputs))
        is_vector = first.ndim <= 2 and first[:1].size <= (MAX_VECTOR_SIZE if first.dtype.kind == "f" else MAX_TOKENS)
        batch_size = self.fixed_batch_size or (VECTOR_BATCH if is_vector else image_batch_size)

        def run_batch(start: int) -> np.ndarray:
            count = min(batch_size, len(first) - start)
            padded_count = self.fixed_batch_size or max(count, 2)  # a model may squeeze a batch axis of size 1
            rows = slice(start, start + count) if count == padded_count else start + np.arange(padded_count) % count
            outputs = to_numpy(function(map_inputs(lambda array: array[rows], inputs)))
            return np.atleast_1d(outputs)[: count if count < padded_count else None]

        return np.concatenate([run_batch(start) for start in range(0, len(first), batch_size)])

    def _call_keras_eagerly(self, batch: Inputs) -> Any:
        if has_base_class(self.model, "TorchLayer"):
            with sys.modules["torch"].no_grad():
                return self._call_model(batch)
        if hasattr(self.model, "stateless_call") and sys.modules["keras"].backend.backend() != "tensorflow":
            return self._call_model(batch)
        return self._call_model(map_inputs(sys.modules["tensorflow"].constant, batch))

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        """Return the model's output for a batch of any size: class scores, or one predicted label per example."""
        if self.accepts_any_container:
            return self._run_batches(self._call_model, inputs)
        inputs = self._cast_inputs(inputs)
        (name, x), *other_inputs = inputs.items() if isinstance(inputs, dict) else [(None, inputs)]
        if self.dtypes and x.dtype.itemsize <= 2:  # Keras casts it back, and the traced graph takes float32
            x = x.astype(np.float32)
        if other_inputs or x.dtype != np.float32 or self.fixed_batch_size:
            return self._run_batches(self._call_keras_eagerly, inputs)
        if (key := (name, x.shape[1:])) not in self._classifiers:
            call = self._call_model if name is None else lambda batch: self._call_model({name: batch})
            self._classifiers[key] = Classifier(self.model, x.shape[1:], call)
        return self._classifiers[key].compute_outputs(x, are_scores=True)


class TorchAdapter(ModelAdapter):
    """A `torch.nn.Module`, including Hugging Face, TorchScript and `torch.export` modules."""

    antialias = channels_first = True

    @property
    def on_gpu(self) -> bool:
        return any(weight.is_cuda for weight in self.model.parameters())

    def _inspect_model(self) -> None:
        if has_base_class(self.model, "ExportedProgram"):
            self.model = self.model.module()
        self._placeholders = self._find_exported_inputs()
        if self._placeholders:
            return self._inspect_exported_inputs()
        config = getattr(self.model, "config", None)
        if names := getattr(config, "id2label", None):
            self.classes = [str(names[index]) for index in sorted(names, key=int)]
        first = next((module for module in self.model.modules() if list(module.parameters(recurse=False))), None)
        is_convolution = has_base_class(first, "Conv2d") or getattr(first, "original_name", None) == "Conv2d"
        channels = first.weight.shape[1] * getattr(first, "groups", 1) if first is not None and is_convolution else None
        if channels := getattr(config, "num_channels", channels):
            size = getattr(config, "image_size", None)
            self.shapes[None] = (channels, *(size if isinstance(size, list | tuple) else (size, size)))
        return None

    def _find_exported_inputs(self) -> dict[str | None, Any]:
        """Return the example tensor of each input of a `torch.export` module, or nothing for another module."""
        nodes = self.model.graph.nodes if has_base_class(self.model, "GraphModule") else ()
        tensors = {node.name: node.meta.get("val") for node in nodes if node.op == "placeholder"}
        tensors = {name: tensor for name, tensor in tensors.items() if hasattr(tensor, "shape")}
        return {None: next(iter(tensors.values()))} if len(tensors) == 1 else tensors

    def _inspect_exported_inputs(self) -> None:
        for name, tensor in self._placeholders.items():
            self._declare_input(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for symbol, value_range in dict(getattr(self.model, "range_constraints", ())).items():
                if str(symbol) == str(tensor.shape[0]) and value_range.upper < VECTOR_BATCH:
                    self.fixed_batch_size = int(value_range.upper)

    def _call_model(self, batch: Inputs) -> Any:
        if isinstance(batch, dict):
            if self._placeholders:
                return self.model(*(batch[name] for name in self._placeholders))
            with suppress(ValueError):  # a TorchScript method has no signature
                parameters = inspect.signature(self.model.forward).parameters
                if hasattr(self.model, "config") or batch.keys() <= parameters.keys():
                    return self.model(**batch)
        return self.model(batch)

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        torch = sys.modules["torch"]
        reference = next((weight for weight in self.model.parameters() if weight.is_floating_point()), torch.zeros(0))

        def convert_to_tensor(array: np.ndarray) -> Any:
            dtype = {"f": reference.dtype, "b": torch.bool}.get(array.dtype.kind, torch.int64)
            return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=reference.device)

        def run_batch(batch: Inputs) -> Any:
            return select_output(self._call_model(map_inputs(convert_to_tensor, batch)), self.output)

        inputs = self._cast_inputs(inputs) if self._placeholders and "bfloat16" not in self.dtypes.values() else inputs
        training_modules = [module for module in self.model.modules() if getattr(module, "training", False)]
        try:
            with suppress(NotImplementedError):  # the mode of an exported module is fixed
                self.model.eval()
            with torch.no_grad():
                return self._run_batches(run_batch, inputs, CPU_BATCH_SIZE if reference.is_cpu else GPU_BATCH_SIZE // 4)
        finally:
            for module in training_modules:
                module.training = True


class OnnxAdapter(ModelAdapter):
    """An ONNX Runtime session. The label output of a converted scikit-learn model is its prediction."""

    @property
    def on_gpu(self) -> bool:
        return "CUDAExecutionProvider" in self.model.get_providers()

    def _inspect_model(self) -> None:
        for node in self.model.get_inputs():
            dtype = node.type.removeprefix("tensor(").removesuffix(")")
            self._declare_input(node.name, node.shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))
        # Channels-first graphs are exported from PyTorch.
        self.antialias = any(len(shape) == 3 and shape[0] in (1, 3) for shape in self.shapes.values())
        outputs = {node.name: node for node in self.model.get_outputs()}
        label_names = [
            name
            for name, node in outputs.items()
            if node.type in ("tensor(int64)", "tensor(int32)", "tensor(string)", "tensor(bool)")
            and node.shape[1:] in ([], [1])
        ]
        is_label_output = self.output is None and len(label_names) == 1 and "logits" not in outputs
        self._output_name = select_output(outputs, label_names[0] if is_label_output else self.output).name
        self._run_options = sys.modules["onnxruntime"].RunOptions()
        self._run_options.log_severity_level = 4  # errors are raised, and need not be logged too

    def _call_model(self, batch: Inputs) -> Any:
        (outputs,) = self.model.run([self._output_name], batch, self._run_options)
        if isinstance(outputs, list):  # ZipMap: one dict from labels to scores per example
            return [max(scores, key=scores.get) for scores in outputs]
        return outputs

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        return self._run_batches(self._call_model, self._cast_inputs(inputs))


class SavedModelAdapter(ModelAdapter):
    """The result of `tf.saved_model.load`, called through its serving signature."""

    @property
    def on_gpu(self) -> bool:
        return bool(sys.modules["tensorflow"].config.get_visible_devices("GPU"))

    def _inspect_model(self) -> None:
        signatures = self.model.signatures
        if "serving_default" not in signatures and len(signatures) != 1:
            raise PgdlError(
                f"Expected the signature serving_default in the SavedModel, found {list(signatures)}. "
                "Save it with `model.export`, or pass `signatures` to `tf.saved_model.save`."
            )
        self._signature = signatures["serving_default" if len(signatures) > 1 else next(iter(signatures))]
        for name, spec in self._signature.structured_input_signature[1].items():
            self._declare_input(name, spec.shape.rank and spec.shape.as_list(), spec.dtype.name)

    def _call_model(self, batch: Inputs) -> Any:
        return select_output(self._signature(**map_inputs(sys.modules["tensorflow"].constant, batch)), self.output)

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        return self._run_batches(self._call_model, self._cast_inputs(inputs))


class EstimatorAdapter(ModelAdapter):
    """The base for models that are called through `predict`, with a DataFrame if they have feature names."""

    accepts_any_container = True

    def _declare_features(self, names: Any, feature_count: int | None) -> None:
        # LightGBM invents names for the columns of an array.
        if names is None or all(re.fullmatch(r"Column_\d+", name) for name in names):
            self.shapes[None] = (feature_count,)
        else:
            self.shapes = dict.fromkeys(map(str, names), ())


class ScikitLearnAdapter(EstimatorAdapter):
    """Any classifier with `predict` and `classes_`."""

    def _inspect_model(self) -> None:
        if not hasattr(self.model, "classes_"):
            raise PgdlError(f"The {type(self.model).__name__} is not a fitted classifier: it has no classes_.")
        self.classes = [format_label(label) for label in self.model.classes_]
        self._declare_features(
            getattr(self.model, "feature_names_in_", None), getattr(self.model, "n_features_in_", None)
        )

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        predictions = np.asarray(self.model.predict(inputs))
        return (predictions.reshape(-1, 1) == np.asarray(self.model.classes_)).astype(np.float32)


class BoosterAdapter(EstimatorAdapter):
    """A `Booster` of LightGBM or XGBoost."""

    def _inspect_model(self) -> None:
        if hasattr(self.model, "inplace_predict"):
            self._declare_features(self.model.feature_names, self.model.num_features())
        else:
            self._declare_features(self.model.feature_name(), self.model.num_feature())

    def predict_batch(self, inputs: Inputs) -> np.ndarray:
        return np.asarray(getattr(self.model, "inplace_predict", self.model.predict)(inputs))


def create_adapter(model: Any, output: str | int | None) -> ModelAdapter:
    """Return the adapter for the framework of `model`. `output` selects one of several outputs."""
    is_torch_module = hasattr(model, "named_parameters") and not hasattr(model, "trainable_weights")
    if is_torch_module and has_base_class(model, "Module", "ExportedProgram"):
        return TorchAdapter(model, output)
    if has_base_class(model, "InferenceSession"):
        return OnnxAdapter(model, output)
    if has_base_class(model, "Booster"):
        return BoosterAdapter(model, output)
    if hasattr(model, "signatures") and not hasattr(model, "layers"):
        return SavedModelAdapter(model, output)
    if hasattr(model, "predict") and not callable(model):
        return ScikitLearnAdapter(model, output)
    return ModelAdapter(model, output)
