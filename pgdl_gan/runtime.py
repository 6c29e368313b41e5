"""Initializes the Keras backend in the package's own processes: the command line and the training worker."""

from __future__ import annotations

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def _exclude_from_garbage_collection() -> Iterator[None]:
    """Freeze the objects that exist after the block. Scanning Keras's modules takes seconds, at import and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_backend() -> None:
    """Import Keras with oneDNN enabled and TensorFlow's logging silenced, unless Keras is already imported."""
    if "keras" in sys.modules:
        return
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AMD, where it is over twice as fast
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":  # the user asked for the full log
        return
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE"}
    # Some of TensorFlow's C++ logs are written before it reads its log level, so the descriptor is redirected.
    original_stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 2)
        with _exclude_from_garbage_collection():
            import keras

        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            tf.config.list_physical_devices()
            tf.get_logger().setLevel(logging.ERROR)
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
