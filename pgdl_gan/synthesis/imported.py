"""Imports another generator's samples as a cache entry."""

from __future__ import annotations

import time

import numpy as np

from pgdl_gan.cache.entries import Cache, CacheEntry, format_entry_name
from pgdl_gan.data.training_set import describe_training_set, describe_untrained_set, encode_training_set
from pgdl_gan.portable import archive
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.pixels import fit_ranges
from pgdl_gan.portable.data.test_set import Samples, SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.schema import IMPORTED
from pgdl_gan.synthesis.copies import remove_copies
from pgdl_gan.synthesis.quality import CHECK_SAMPLES, TrainingSetComparator, find_quality_fault


def _get_mean_and_std(examples: Examples) -> tuple[float, float]:
    x = examples.get_inputs(slice(CHECK_SAMPLES))
    return float(x.mean()), float(x.std())


def import_samples(cache: Cache, samples: Examples, training: Examples) -> CacheEntry:
    """Cache another generator's `samples`, which must have the shape, range and classes of `training`."""
    pixels = fit_ranges(samples)._replace(shape=list(training.shape), standardized=False)
    if tuple(n for n in samples.shape if n > 1) != tuple(n for n in training.shape if n > 1):
        raise PgdlError(
            f"{samples.name} has images of shape {samples.shape}, and the training set's are {training.shape}."
        )
    if len(unmatched := np.setxor1d(samples.classes, training.classes)):
        raise PgdlError(
            f"{samples.name} must have the training set's classes. Only one of the two has the label {unmatched[0]}."
        )
    (mean, std), (real_mean, real_std) = _get_mean_and_std(samples), _get_mean_and_std(training)
    if abs(mean - real_mean) > real_std / 2 or not 0.6 < std / max(real_std, 1e-12) < 1.6:
        raise PgdlError(
            f"{samples.name} has values of {mean:.3g} ± {std:.3g}, and the training set's are {real_mean:.3g} ± "
            f"{real_std:.3g}. Give the images in the range that the classifiers take."
        )
    if len(samples) * np.prod(samples.shape) > archive.MAX_BYTES // 4:
        raise PgdlError(f"{samples.name} is past the limit of {archive.MAX_BYTES // 4:,} numbers in a set.")
    codes = np.concatenate([pixels.encode(samples.get_inputs(rows)) for rows in samples.iter_slices()])
    meta = describe_untrained_set(
        describe_training_set(training, training.fingerprint, pixels), {"name": IMPORTED}, "elsewhere"
    )
    data = encode_training_set(training, meta)
    comparator, checked_codes = TrainingSetComparator(data.codes.__getitem__, data.is_repeat), codes[:CHECK_SAMPLES]
    fault = find_quality_fault(comparator.measure_copy_rate(checked_codes), comparator.measure_diversity(checked_codes))
    if fault and not data.has_chance_duplicates:
        raise PgdlError(f"{samples.name} cannot stand for test data, because {fault}.")
    meta["imported_at"] = time.time()
    labels = np.searchsorted(training.classes, samples.labels).astype(np.int32)
    test_set = SyntheticTestSet(meta, {IMPORTED: remove_copies(Samples(codes, labels), data)})
    entry = cache.get_entry(format_entry_name(training.fingerprint, samples.fingerprint, 0))
    with entry.acquire_lock():
        test_set.save(entry.test_set_file)
    return entry
