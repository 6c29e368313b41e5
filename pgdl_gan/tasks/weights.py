"""HDF5 weight files: Keras 2's, which the competition uses, and those of Keras 3's `save_weights`."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import open_atomic

MAX_BYTES = 4 * 2**30


def _get_member(group: h5py.Group, name: str) -> Any:
    """Return the member `name` of `group`. Links and external storage are refused, because the file is untrusted."""
    for part in name.strip("/").split("/"):
        if not isinstance(group.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} is missing or is a link")
        group = group[part]
    if isinstance(group, h5py.Dataset) and (group.external or group.is_virtual):
        raise ValueError(f"{name} is stored in another file")
    return group


def _read_names(group: h5py.Group, key: str) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else name for name in group.attrs[key]]


def _find_keras_2_arrays(file: h5py.File) -> list[Any]:
    root = file if "layer_names" in file.attrs else _get_member(file, "model_weights")
    groups = [_get_member(root, name) for name in _read_names(root, "layer_names")]
    return [_get_member(group, name) for group in groups for name in _read_names(group, "weight_names")]


def _find_keras_3_arrays(file: h5py.File, layer_types: Sequence[str]) -> list[Any]:
    """Return the weight datasets. A layer's group has its class name in snake case, numbered from the second on."""
    names = {name.replace("_", ""): name for name in _get_member(file, "layers")}
    arrays = []
    for index, layer_type in enumerate(layer_types):
        expected_name = f"{layer_type.lower()}{layer_types[:index].count(layer_type) or ''}"
        if expected_name not in names:
            raise ValueError(f"it lacks the {layer_type} layer of its config")
        group = _get_member(file, f"layers/{names.pop(expected_name)}/vars")
        arrays += [_get_member(group, str(weight_index)) for weight_index in range(len(group))]
    if extra_names := [name for name in names.values() if len(_get_member(file, f"layers/{name}/vars"))]:
        raise ValueError(f"its config lacks its layer {extra_names[0]}")
    return arrays


def read_weights(path: Path, layer_types: Sequence[str]) -> list[np.ndarray]:
    """Return the float32 arrays in `path`. `layer_types` has the class name of each layer with weights, in order."""
    if not path.is_file():
        raise PgdlError(f"{path} is missing.")
    try:
        with h5py.File(path, "r", locking=False) as file:
            arrays = (
                _find_keras_3_arrays(file, layer_types)
                if "vars" in file and "layers" in file
                else _find_keras_2_arrays(file)
            )
            if sum(array.nbytes for array in arrays) > MAX_BYTES:
                raise ValueError(f"it holds more than the limit of {MAX_BYTES // 2**30} GB")
            return [np.asarray(array, np.float32) for array in arrays]
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise PgdlError(f"Cannot read {path} as HDF5 weights: {error}.") from error


def write_weights(path: Path, layers: Iterable[Any]) -> None:
    """Write the weights of Keras `layers` to `path`, in order, in Keras 2's format."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        layers_by_name = {f"{type(layer).__name__.lower()}_{i}": layer for i, layer in enumerate(layers)}
        file.attrs.update(
            layer_names=np.array(list(layers_by_name), "S"),
            backend=np.bytes_("tensorflow"),
            keras_version=np.bytes_("2.3.0-tf"),
        )
        for name, layer in layers_by_name.items():
            group, weights = file.create_group(name), {f"{name}/{weight.name}:0": weight for weight in layer.weights}
            group.attrs["weight_names"] = np.array(list(weights), "S")
            for key, weight in weights.items():
                group[key] = weight.numpy()
    with open_atomic(path) as output:
        output.write(buffer.getvalue())
