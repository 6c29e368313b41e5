"""Finds and loads model files. Nothing is unpickled, and no Python code in a file is run."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pgdl_gan.data.library_errors import summarize_error
from pgdl_gan.evaluation.file_safety import check_keras2_config, check_saved_model
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.files import list_visible_files

MODEL_SUFFIXES = (".keras", ".h5", ".hdf5", ".onnx")
PICKLE_SUFFIXES = (".pt", ".pt2", ".pth", ".pkl", ".pickle", ".joblib", ".ckpt", ".bin")
MAX_MODELS = 5_000


def _is_saved_model(path: Path) -> bool:
    return (path / "saved_model.pb").is_file()


def _is_model(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() in MODEL_SUFFIXES
    is_unzipped_keras = (path / "config.json").is_file() and any(path.glob("model.weights.*"))
    return _is_saved_model(path) or is_unzipped_keras


def _iter_models(directory: Path) -> Iterator[Path]:
    for path in list_visible_files(directory):
        if _is_model(path):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _iter_models(path)


def _list_models(path: Path) -> list[Path]:
    """Return `path` if it is a model, and otherwise the models under it."""
    if not path.exists():
        raise PgdlError(f"There is no file or directory {path}.")
    if path.is_file() and path.suffix.lower() in PICKLE_SUFFIXES:
        raise PgdlError(
            f"{path} can hold a pickle, which can run any code. Export the model to ONNX, or load it yourself and pass "
            "the object to pgdl_gan.rank."
        )
    models = [path] if _is_model(path) else list(_iter_models(path)) if path.is_dir() else []
    if not models:
        raise PgdlError(
            f"{path} {'is' if path.is_file() else 'holds'} no model. Expected a .keras, .h5 or .onnx file, or the "
            "directory of a SavedModel or an unzipped Keras model."
        )
    return models


def find_models(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the models in `paths` by name. A name has a suffix and parent directories only if stems collide."""
    files = list(dict.fromkeys(Path(os.path.abspath(file)) for path in paths for file in _list_models(path)))
    if len(files) > MAX_MODELS:
        raise PgdlError(f"Found {len(files):,} models. The limit is {MAX_MODELS:,}.")
    names = [file.name if file.is_dir() else file.stem for file in files]
    if len(set(names)) < len(names):
        names = [file.relative_to(os.path.commonpath(files)).as_posix() for file in files]
    return dict(zip(names, files, strict=True))


def _read_keras_config(path: Path) -> tuple[str, Any]:
    """Return the Keras version that wrote a file or directory, and its model config."""
    if path.is_dir() or zipfile.is_zipfile(path):
        root = path if path.is_dir() else zipfile.Path(path)
        metadata, config = (json.loads((root / name).read_bytes()) for name in ("metadata.json", "config.json"))
        return metadata["keras_version"], config
    import h5py

    if not h5py.is_hdf5(path):
        raise PgdlError(f"Cannot load {path}: it is neither a zip archive nor an HDF5 file. Save the model again.")
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise PgdlError(f"{path} holds only weights. Save the whole model with `model.save`.")
        version = file.attrs.get("keras_version", "2")
        return version.decode() if isinstance(version, bytes) else version, json.loads(file.attrs["model_config"])


def _load_keras_model(path: Path) -> Any:
    """Load a model with the major version of Keras that saved it: Keras 3 rejects or alters many Keras 2 layers."""
    version, config = _read_keras_config(path)
    if version.startswith("2"):
        check_keras2_config(config, path)
        import tf_keras as keras
    else:
        import keras
    if path.is_dir() or zipfile.is_zipfile(path):
        return keras.models.load_model(str(path), compile=False, safe_mode=True)
    import h5py

    with h5py.File(path) as file:  # Keras 2 also wrote HDF5 under the suffix .keras
        return keras.models.load_model(file if version.startswith("2") else path, compile=False, safe_mode=True)


def _load_onnx_model(path: Path) -> Any:
    import onnxruntime

    providers = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    if "CUDAExecutionProvider" in providers:
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
    return onnxruntime.InferenceSession(str(path), providers=providers)


def load_model_file(path: Path) -> Any:
    """Load the model at `path`, or the only one under it."""
    path, *other_paths = _list_models(path)
    if other_paths:
        raise PgdlError(f"{other_paths[0].parent} holds several models. Name one, or use `rank`.")
    try:
        if _is_saved_model(path):
            import tensorflow as tf

            check_saved_model(path)
            return tf.saved_model.load(str(path))
        return _load_onnx_model(path) if path.suffix.lower() == ".onnx" else _load_keras_model(path)
    except (MemoryError, PgdlError):
        raise
    except Exception as error:  # each library raises many types
        if isinstance(error, ImportError) and error.name in ("onnxruntime", "tf_keras"):
            raise PgdlError(f"{path} needs a missing package: pip install {error.name.replace('_', '-')}") from error
        cause = "it has a Lambda layer, which can run any code." if "Lambda" in str(error) else summarize_error(error)
        raise PgdlError(
            f"Cannot load {path}: {cause} If you trust it and it needs custom code, load it yourself and pass the "
            "object to pgdl_gan.rank."
        ) from error
