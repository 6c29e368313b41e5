"""The implementation of a bundle's complexity.py. With its bundled sets it runs on Python 3.6 with TensorFlow 2.2."""

import functools
import sys
from pathlib import Path
from typing import Any, Callable, Optional

import numpy as np

from pgdl_gan.portable import schema
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.readers import read_examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet, parse_test_set
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.portable.files import read_json
from pgdl_gan.portable.inference.time_budget import TimeBudget
from pgdl_gan.portable.measure import compute_gap_within_budget


@functools.lru_cache(maxsize=1)
def _load_bundled_test_set(directory: Path) -> SyntheticTestSet:
    arrays = {path.stem: np.load(str(path), allow_pickle=False) for path in directory.glob("*.npy")}
    return parse_test_set(read_json(directory / schema.BUNDLE_METADATA_FILE), arrays, directory)


class Submission:
    def __init__(self, directory: Path, import_fallback: Callable[[], Any]) -> None:
        """`import_fallback` returns the module `competition.fallback`, which old Pythons cannot import."""
        self.directory, self.options, self.time_budget = (
            directory,
            read_json(directory / schema.BUNDLE_OPTIONS_FILE),
            TimeBudget(),
        )
        self._import_fallback = import_fallback

    def _require_fallback(self, problem: str) -> Any:
        import tensorflow as tf

        if sys.version_info[:2] < (3, 11) or tuple(map(int, tf.__version__.split(".")[:2])) < (2, 20):
            raise PgdlError(
                f"{problem} needs Python 3.11 and TensorFlow 2.20, and this is TensorFlow {tf.__version__}. On a "
                "machine with pgdl-gan, run `pgdl-gan bundle DATA --out submission.zip`, with this task in DATA."
            )
        return self._import_fallback()

    def complexity(self, model: Any, dataset: Any, num_models: Optional[int]) -> float:
        def get_test_set(training: Examples, max_budget: float) -> SyntheticTestSet:
            set_directory = self.directory / schema.BUNDLE_SETS_DIRECTORY / training.fingerprint
            if set_directory.is_dir():
                return _load_bundled_test_set(set_directory)
            fallback = self._require_fallback(
                "This submission carries no synthetic set for this training set. Making one"
            )
            return fallback.build_test_set(model, dataset, training, self.options, max_budget)

        measure = self.options["measure"]
        if measure == SYNTHETIC:
            return compute_gap_within_budget(model, dataset, num_models, self.time_budget, get_test_set)
        fallback = self._require_fallback(f"The measure {measure}")
        training, allowance = self.time_budget.start_model(lambda: read_examples(dataset), num_models)
        return fallback.measure_baseline(measure, model, training, allowance.start_evaluation_timer())
