"""Evaluates a model on the views that the estimator needs."""

import math
import sys
from typing import Any, Callable, Dict, Optional

import numpy as np

from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.readers import read_examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.data.views import GENERATED, MIRROR, PAIRED_AUGMENTATIONS, STRONG, TRAINING, View, ViewReader
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import Estimate
from pgdl_gan.portable.estimation.estimator import compute_estimate
from pgdl_gan.portable.estimation.symmetry import SYMMETRY_VIEWS, select_mirrored_classes
from pgdl_gan.portable.estimation.tables import estimate_table_accuracy
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.portable.inference.predictions import PredictionCollector, Predictions
from pgdl_gan.portable.inference.time_budget import TimeBudget

MAX_TRAINING_COUNT = 10_000
"""The training accuracy is exact up to this many examples, and measured on a sample of at most this size beyond."""
PILOT_TRAINING_COUNT, TRAINING_STANDARD_ERROR = 2048, 0.0015
"""The accuracy on a pilot sample sets the size of that sample, so that it has this standard error."""
READING_COUNT, RANKING_COUNT = 2048, 4096
"""The number of examples in each paired view, for one estimate and for ranking."""
MIRROR_FACTOR = 2.5
"""The mirror view has this many times as many, because one term carries its whole reading."""
STRONG_DIVISOR = 4
"""The strongly augmented views have this many times fewer, because their readings get little weight."""
PILOT_TIME_FRACTION = 0.15
"""Under a time limit, the fraction of it for the pilot sample and for selecting the mirrored classes."""
MAX_REPEATS = 4
"""Further random draws on the same example hardly reduce the noise."""
FULL_COUNT_VALUES = 64 * 64 * 3
"""Larger images get proportionally fewer examples for each reading, down to a quarter."""


def _get_training_count(example_count: int, pilot_accuracy: float) -> int:
    if example_count <= MAX_TRAINING_COUNT:
        return example_count
    count = pilot_accuracy * (1 - pilot_accuracy) / TRAINING_STANDARD_ERROR**2
    return int(np.clip(count, PILOT_TRAINING_COUNT, MAX_TRAINING_COUNT))


def get_view_counts(reader: ViewReader, is_paired: bool, for_ranking: bool = False) -> Dict[View, int]:
    """Return the most examples to evaluate in each view. Without `is_paired`, all samples are used unchanged."""
    training_count, sample_count = (len(reader.labels.get(dataset, ())) for dataset in (TRAINING, GENERATED))
    counts = {View(TRAINING): min(training_count, MAX_TRAINING_COUNT), View(GENERATED): sample_count}
    if is_paired:
        scale = min(max(FULL_COUNT_VALUES / np.prod(reader.training.shape), 0.25), 1)
        count = int(scale * (RANKING_COUNT if for_ranking else READING_COUNT))
        counts[View(GENERATED)] = min(count, sample_count)
        counts[View(TRAINING, MIRROR)] = min(int(MIRROR_FACTOR * count), training_count) * bool(
            reader.is_mirrored.any()
        )
        for name in PAIRED_AUGMENTATIONS:
            paired_count = count // STRONG_DIVISOR if name == STRONG else count
            counts[View(TRAINING, name)] = min(paired_count, MAX_REPEATS * training_count)
            counts[View(GENERATED, name)] = min(paired_count, sample_count)
    return {view: count for view, count in counts.items() if count}


def _run_pilot(collector: PredictionCollector, is_paired: bool, get_seconds_left: Callable[[], float]) -> None:
    """Evaluate the pilot sample of the training set, and select the classes that are mirrored for this model."""
    counts = get_view_counts(collector.reader, is_paired)
    has_mirror = all(view in counts for view in SYMMETRY_VIEWS)
    pilot_counts = {view: counts[view] for view in SYMMETRY_VIEWS if has_mirror}
    pilot_counts[View(TRAINING)] = min(counts[View(TRAINING)], PILOT_TRAINING_COUNT)
    reserved_seconds = (1 - PILOT_TIME_FRACTION) * min(get_seconds_left(), sys.float_info.max)
    predictions = collector.collect(pilot_counts, lambda: get_seconds_left() - reserved_seconds)
    if has_mirror:
        collector.reader = collector.reader.replace_mirrored_classes(select_mirrored_classes(predictions))


def collect_predictions(
    collector: PredictionCollector, for_ranking: bool, get_seconds_left: Callable[[], float] = lambda: math.inf
) -> Predictions:
    """Evaluate the model of `collector`. `for_ranking` uses more examples, for less sampling noise."""
    is_paired = collector.test_set.meta["relabel"]
    if not is_paired and not collector.test_set.sources:
        raise PgdlError(
            "This set has `relabel: false` and no samples, which exports and bundles omit where they may repeat "
            "training rows. Remove it with `pgdl-gan cache remove`, and train it here."
        )
    if not collector.margins:
        _run_pilot(collector, is_paired, get_seconds_left)
    pilot_accuracy = float(np.mean(collector.margins[View(TRAINING)][:PILOT_TRAINING_COUNT] > 0))
    counts = get_view_counts(collector.reader, is_paired, for_ranking)
    counts[View(TRAINING)] = _get_training_count(len(collector.reader.labels[TRAINING]), pilot_accuracy)
    return collector.collect(counts, get_seconds_left)


def run_estimator(
    collector: PredictionCollector, for_ranking: bool = False, get_seconds_left: Callable[[], float] = lambda: math.inf
) -> Estimate:
    """Return the estimate for the model of `collector`."""
    return compute_estimate(collector.test_set.meta, collect_predictions(collector, for_ranking, get_seconds_left))


def estimate_accuracy(
    model: Any, training: Examples, test_set: SyntheticTestSet, get_seconds_left: Callable[[], float] = lambda: math.inf
) -> Estimate:
    """Return the estimate for `model`, at the precision that ranking needs."""
    if test_set.meta["relabel"] and not test_set.pixels.is_image:
        return estimate_table_accuracy(Classifier(model, training.shape), training)
    return run_estimator(PredictionCollector(model, training, test_set), True, get_seconds_left)


def compute_gap_within_budget(
    model: Any,
    dataset: Any,
    num_models: Optional[int],
    time_budget: TimeBudget,
    get_test_set: Callable[[Examples, float], SyntheticTestSet],
) -> float:
    """Return the predicted gap within `time_budget`. `get_test_set` takes the training set and a limit in seconds."""
    training, allowance = time_budget.start_model(lambda: read_examples(dataset), num_models)
    test_set = get_test_set(training, allowance.training_seconds)
    return estimate_accuracy(model, training, test_set, allowance.start_evaluation_timer()).gap
