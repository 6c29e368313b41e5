"""Any model as a function from a dataset's float32 examples to one score per class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgdl_gan.data.datasets import Dataset
from pgdl_gan.data.images import Normalization, get_normalizer
from pgdl_gan.data.library_errors import summarize_error
from pgdl_gan.evaluation.adapters import Inputs, ModelAdapter, ModelOutputError
from pgdl_gan.evaluation.input_converters import Converter, list_converters
from pgdl_gan.evaluation.output_decoder import OutputDecoder, create_output_decoder, match_output_names
from pgdl_gan.portable.errors import PgdlError

PROBE_SIZE = 8
"""The number of examples with which a converter is tried."""
LARGE_PROBE_SIZE = 256
"""The number for tables, and for a model with one output, whose range shows whether it is a probability."""
PARSING_PROBE_SIZE = 4_096
"""The number on which the parsings of a CSV file are compared."""


@dataclass(frozen=True)
class ModelOptions:
    """The user's options for calling a model."""

    normalize: Normalization | None = None
    output: str | int | None = None
    classes: Sequence[Any] | None = None
    """The labels in the order of the model's outputs."""

    def __post_init__(self) -> None:
        if self.normalize:
            get_normalizer(self.normalize)


class _Pipeline(NamedTuple):
    convert_inputs: Converter
    decode_outputs: OutputDecoder
    probe_accuracy: float


def _describe_inputs(inputs: Inputs) -> str:
    if isinstance(inputs, np.ndarray):
        return f"a batch of shape {inputs.shape} and dtype {inputs.dtype}"
    return f"the dataset's rows as a {type(inputs).__name__}"


class PreprocessedModel:
    """Calls a model with the user's own form of each example, and orders its scores by the dataset's class indices."""

    takes_any_batch = True

    def __init__(self, adapter: ModelAdapter, dataset: Dataset, model_options: ModelOptions) -> None:
        self.adapter, self.dataset, self.model_options = adapter, dataset, model_options
        self._output_order = match_output_names(adapter, dataset, model_options.classes)

    @property
    def on_gpu(self) -> bool:
        return self.adapter.on_gpu

    def _run_model(self, convert_inputs: Converter, x: np.ndarray) -> np.ndarray:
        inputs = x
        try:
            inputs = convert_inputs(x)
            outputs = self.adapter.predict_batch(inputs)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, PgdlError) and not error.__cause__:
                raise
            cause = error.__cause__ if isinstance(error, PgdlError) else error
            raise PgdlError(
                f"The model failed on {_describe_inputs(inputs)}: {summarize_error(cause or error)} Pass the inputs "
                "as the model takes them."
            ) from error
        if outputs.shape[:1] != (len(x),):
            raise PgdlError(f"Expected one row of outputs for each of {len(x)} examples, got shape {outputs.shape}.")
        return outputs

    def _probe(self, convert_inputs: Converter, example_count: int) -> _Pipeline:
        examples = self.dataset.examples
        outputs = self._run_model(convert_inputs, examples.get_inputs(slice(example_count)))
        if outputs[:1].size == 1 and example_count < LARGE_PROBE_SIZE:
            return self._probe(convert_inputs, LARGE_PROBE_SIZE)
        if outputs.dtype.kind == "f" and np.isnan(outputs).any():
            raise PgdlError("The model's outputs contain NaN. If it takes no missing values, pass the imputed data.")
        decode_outputs = create_output_decoder(outputs, self.dataset, self._output_order)
        is_correct = decode_outputs(outputs).argmax(1) == examples.labels[:example_count]
        return _Pipeline(convert_inputs, decode_outputs, float(is_correct.mean()))

    @cached_property
    def _pipeline(self) -> _Pipeline:
        """The first converter that the model accepts. Among the parsings of a file, the most accurate is used."""
        parsings = list_converters(self.adapter, self.dataset, self.model_options.normalize)
        example_count = (
            PARSING_PROBE_SIZE if parsings[1:] else LARGE_PROBE_SIZE if self.dataset.encoding else PROBE_SIZE
        )
        pipelines, errors = [], []
        for converters in parsings:
            for convert_inputs in converters:
                try:
                    pipelines.append(self._probe(convert_inputs, example_count))
                    break
                except PgdlError as error:
                    errors.append(error)
        if not pipelines:
            raise next((error for error in errors if isinstance(error, ModelOutputError)), errors[0])
        return max(pipelines, key=lambda pipeline: pipeline.probe_accuracy)

    def get_training_data(self) -> tuple[Any, np.ndarray]:
        """Return `(inputs, labels)` in the user's row order, as a scikit-learn model's `fit` takes them."""
        assert self._output_order is not None
        examples = self.dataset.examples
        indices = np.argsort(examples.source_indices)
        labels = np.asarray(self.adapter.model.classes_)[self._output_order[examples.labels[indices]]]
        return self._pipeline.convert_inputs(examples.get_inputs(indices)), labels

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return scores of shape (len(x), at least the highest class index + 1) for float32 examples."""
        return self._pipeline.decode_outputs(self._run_model(self._pipeline.convert_inputs, x))
