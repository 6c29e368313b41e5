"""Predicts how well a trained classifier generalizes, with no test data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgdl_gan.api import complexity, predict_accuracy, rank
    from pgdl_gan.callback import AccuracyCallback
    from pgdl_gan.evaluation.calibration import Calibration
    from pgdl_gan.evaluation.cmi import conditional_mutual_information
    from pgdl_gan.loaded_test_set import load_test_set
    from pgdl_gan.monitor import AccuracyMonitor
    from pgdl_gan.portable.data.test_set import SyntheticTestSet
    from pgdl_gan.portable.errors import PgdlError
    from pgdl_gan.synthesis.generator_model import Generator

__version__ = "0.10.0"
__all__ = [
    "AccuracyCallback",
    "AccuracyMonitor",
    "Calibration",
    "Generator",
    "PgdlError",
    "SyntheticTestSet",
    "complexity",
    "conditional_mutual_information",
    "load_test_set",
    "predict_accuracy",
    "rank",
]

_DEFINING_MODULES = {
    "AccuracyCallback": "callback",
    "AccuracyMonitor": "monitor",
    "Calibration": "evaluation.calibration",
    "Generator": "synthesis.generator_model",
    "PgdlError": "portable.errors",
    "SyntheticTestSet": "portable.data.test_set",
    "complexity": "api",
    "conditional_mutual_information": "evaluation.cmi",
    "load_test_set": "loaded_test_set",
    "predict_accuracy": "api",
    "rank": "api",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that importing the package imports no framework."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
