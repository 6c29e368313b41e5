"""A CodaLab submission: our code and the tasks' synthetic sets, within the upload limit."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from pgdl_gan.cache.transfer import strip_private_samples
from pgdl_gan.competition.packing import VENDORED_LIBRARIES, Files, collect_package_files, write_zip
from pgdl_gan.data.training_set import encode_training_set
from pgdl_gan.portable import schema
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.synthesis.copies import remove_copies

MIN_SAMPLES = 100

ENTRY_POINT = '''"""A pgdl-gan submission. It needs no install and no network."""

import importlib
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(_HERE))
sys.path.append(str(_HERE / "vendor"))

from pgdl_gan.portable.submission import Submission

_submission = Submission(_HERE, lambda: importlib.import_module("pgdl_gan.competition.fallback"))


def complexity(model, dataset, num_models=None):
    return _submission.complexity(model, dataset, num_models)
'''


def _encode_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, indent=1).encode()


def _get_code_files(options: Mapping[str, Any]) -> Files:
    metadata = f"description: pgdl-gan, measure {options['measure']}\n"
    bundle_files: Files = {
        "complexity.py": ENTRY_POINT.encode(),
        "metadata": metadata.encode(),
        schema.BUNDLE_OPTIONS_FILE: _encode_json(options),
    }
    return collect_package_files(VENDORED_LIBRARIES) | bundle_files


def get_shareable_test_set(test_set: SyntheticTestSet, training: Examples) -> SyntheticTestSet:
    """Return `test_set` without any copy of an example of `training`. Sets of formats 1 and 2 were not filtered."""
    data = encode_training_set(training, test_set.meta)
    sources = {name: remove_copies(samples, data) for name, samples in test_set.sources.items()}
    return strip_private_samples(SyntheticTestSet(test_set.meta, sources))


def _get_set_files(fingerprint: str, test_set: SyntheticTestSet) -> Files:
    """Return plain .npy files, because a submission may hold no inner zip."""
    directory = f"{schema.BUNDLE_SETS_DIRECTORY}/{fingerprint}"
    files: Files = {f"{directory}/{schema.BUNDLE_METADATA_FILE}": _encode_json(test_set.get_estimator_metadata())}
    for name, array in test_set.to_arrays().items():
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        files[f"{directory}/{name}.npy"] = buffer.getvalue()
    return files


def _estimate_compressed_size(test_set: SyntheticTestSet) -> float:
    """Estimate the size in bytes from the first rows of each array."""
    prefixes = [(array, array[:256].tobytes()) for array in test_set.to_arrays().values() if array.size]
    return sum(array.nbytes * len(zlib.compress(prefix)) / len(prefix) for array, prefix in prefixes) + 1


def allocate_fractions(sizes: Mapping[str, float], available_bytes: float) -> dict[str, float]:
    """Return the fraction of each set to keep. Small sets stay complete, and the others share what is left equally."""
    fractions = {}
    for index, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        fractions[name] = min(1.0, available_bytes / (len(sizes) - index) / sizes[name])
        available_bytes -= fractions[name] * sizes[name]
    return fractions


def write_submission(
    file: IO[bytes], options: Mapping[str, Any], sets: Mapping[str, SyntheticTestSet], max_bytes: int
) -> dict[str, float]:
    """Write the bundle with `sets`, keyed by fingerprint. Return the fraction of each that fits `max_bytes`."""
    code, sizes, available_bytes = (
        _get_code_files(options),
        {name: _estimate_compressed_size(test_set) for name, test_set in sets.items()},
        float(max_bytes),
    )
    while True:
        fractions, files = allocate_fractions(sizes, max(available_bytes, 1)), dict(code)
        for fingerprint, test_set in sets.items():
            subset = test_set.subsample(fractions[fingerprint])
            is_too_small = any(len(samples.labels) < MIN_SAMPLES for samples in subset.sources.values())
            if fractions[fingerprint] < 1 and (is_too_small or not subset.sources):
                raise PgdlError(
                    f"These sets do not fit in {max_bytes / 1e6:g} MB. Bundle fewer tasks, or raise --max-mb."
                )
            files |= _get_set_files(fingerprint, subset)
        file.seek(0)
        file.truncate()
        write_zip(file, files)
        if (excess := file.tell() - max_bytes) <= 0:
            return fractions
        available_bytes = min(available_bytes, sum(sizes.values())) - excess - max_bytes / 100
