"""Builds a task's classifiers from their layer lists, as Keras models with the interface of the competition's."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from pgdl_gan.portable.console import log_message
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import read_json
from pgdl_gan.tasks.layout import get_weights_path
from pgdl_gan.tasks.weights import read_weights

LayerList = list[dict[str, Any]]

MAX_ARGUMENT_VALUE = 2**20

# Layers that only compute. Others, such as Lambda or StringLookup, would let a config run code or read files.
_ALLOWED_LAYER_NAME = re.compile(
    r"(Separable|Depthwise)?Conv(olution)?[123]D(Transpose)?|(Global)?(Max|Average|Avg)Pool(ing)?[123]D"
    r"|(ZeroPadding|Cropping|UpSampling|SpatialDropout)[123]D|(Batch|Layer|Group|Unit)Normalization"
    r"|(Alpha|Gaussian)?Dropout|GaussianNoise|(Leaky|P)?ReLU|ELU|Softmax|Activation|Dense|Flatten|Reshape|Permute"
    r"|Rescaling|Identity|ActivityRegularization"
)
_TRAINING_ONLY_OPTION = re.compile(r"\w+_(initializer|regularizer|constraint)")


def define_layer(name: str, **options: Any) -> dict[str, Any]:
    """Return the definition of one layer, as config.json lists it."""
    return {"layer_name": name, **options}


class Sequential(keras.Sequential):
    """A sequential model that takes a `tape`, which then watches the input, as submissions expect."""

    def __call__(self, x: Any, tape: Any = None, *args: Any, **kwargs: Any) -> Any:
        if tape:
            tape.watch(x)
        return super().__call__(x, *args, **kwargs)


class Residual(keras.layers.Layer):
    """The sum of two branches of layers. An empty `shortcut` is the identity."""

    def __init__(self, body: list[keras.layers.Layer], shortcut: list[keras.layers.Layer]) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.call(keras.KerasTensor(input_shape))

    def call(self, x: Any, training: bool = False) -> Any:
        body, shortcut = (
            functools.reduce(lambda h, sublayer: sublayer(h, training=training), branch, x)
            for branch in (self.body, self.shortcut)
        )
        return self.merge_branches(body, shortcut)

    def merge_branches(self, body: Any, shortcut: Any) -> Any:
        return body + shortcut


class Concatenated(Residual):
    """The concatenation of two branches of layers along the channel axis."""

    def merge_branches(self, body: Any, shortcut: Any) -> Any:
        return keras.ops.concatenate([body, shortcut], -1)


class ChannelShuffle(keras.layers.Layer):
    """Interleaves the channels of `groups` groups, as in ShuffleNet."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def call(self, x: Any) -> Any:
        return keras.ops.take(x, np.arange(x.shape[-1]).reshape(self.groups, -1).T.ravel(), axis=-1)


@functools.cache
def _create_recording_class(base: type) -> type:
    """Return a subclass of the layer `base` that stores `_last_seen_input`, which submissions differentiate by."""

    def call(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        vars(self)["_last_seen_input"] = x
        return base.__call__(self, x, *args, **kwargs)

    return type(base.__name__, (base,), {"__call__": call})


def _parse_argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_argument(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"\s*-?\.?\d[\d.]*(e[-+]?\d+)?\s*", value):
        value = float(value)
    if isinstance(value, dict) or isinstance(value, str) and not re.fullmatch(r"[\w-]*", value):
        raise ValueError(f"the argument {value!r} is not a number, a word or a list of them")
    if isinstance(value, int | float) and value > MAX_ARGUMENT_VALUE:
        raise ValueError(f"the argument {value!r} exceeds the limit of {MAX_ARGUMENT_VALUE:,}")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _create_layer(definition: dict[str, Any]) -> keras.layers.Layer:
    options = dict(definition)
    name = options.pop("layer_name")
    if name == "ChannelShuffle":
        return _create_recording_class(ChannelShuffle)(_parse_argument(options["groups"]))
    if branch_class := {"Residual": Residual, "Concatenated": Concatenated}.get(name):
        return _create_recording_class(branch_class)(
            *([_create_layer(sublayer) for sublayer in options.get(key, [])] for key in ("body", "shortcut"))
        )
    if not _ALLOWED_LAYER_NAME.fullmatch(name):
        raise ValueError(f"the layer {name!r} is not one that a task may use")
    options = {
        key: _parse_argument(value)
        for key, value in options.items()
        if key != "fused" and not (_TRAINING_ONLY_OPTION.fullmatch(key) and isinstance(value, dict))
    }
    return _create_recording_class(getattr(keras.layers, name))(**options)


def iter_weighted_layers(layers: Sequence[keras.layers.Layer]) -> Iterator[keras.layers.Layer]:
    """Yield the layers that have weights, nested ones included, in the order of a weights file."""
    for sublayer in layers:
        if isinstance(sublayer, Residual):
            yield from iter_weighted_layers([*sublayer.body, *sublayer.shortcut])
        elif sublayer.weights:
            yield sublayer


def build_model(layers: LayerList, input_shape: Sequence[int], origin: Any) -> Sequential:
    """Return a built model for examples of `input_shape`. `origin` names the definition in error messages."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = Sequential([_create_layer(definition) for definition in layers])
            model.build((None, *_parse_argument(list(input_shape))))
    except Exception as error:  # Keras and its backends raise many exception types
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().splitlines()[0]
        raise PgdlError(f"{origin} does not describe a model: {cause}.") from error
    return model


def assign_weights(model: Sequential, values: Sequence[np.ndarray], origin: Any) -> None:
    """Assign `values`, read from `origin`, to the model's weights by order, as the competition's loader does."""
    variables = [variable for sublayer in iter_weighted_layers(model.layers) for variable in sublayer.weights]
    if len(variables) != len(values):
        raise PgdlError(f"{origin} holds {len(values)} weight arrays, but its model has {len(variables)}.")
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) != value.shape:
            raise PgdlError(
                f"{origin} holds an array of shape {value.shape} where {variable.path} needs {tuple(variable.shape)}."
            )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def load_model(directory: Path, with_initial_weights: bool = False) -> Sequential:
    """Load a model_* `directory`. With `with_initial_weights`, set `initial_weights` from weights_init.hdf5."""
    path, initial_path = directory / "config.json", directory / "weights_init.hdf5"
    config = read_json(path)
    if not all(isinstance(config.get(key), list) for key in ("model_config", "input_shape")):
        raise PgdlError(f"{path} must have the lists 'model_config' and 'input_shape'.")
    model = build_model(config["model_config"], config["input_shape"], path)
    layer_types = [type(sublayer).__name__ for sublayer in iter_weighted_layers(model.layers)]
    if with_initial_weights and initial_path.exists():
        try:
            assign_weights(model, read_weights(initial_path, layer_types), initial_path)
            object.__setattr__(model, "initial_weights", model.get_weights())  # bypasses Keras's tracking of lists
        except PgdlError as error:
            log_message(f"{error} The model has no initial_weights.")
    assign_weights(model, read_weights(get_weights_path(directory), layer_types), get_weights_path(directory))
    return model
