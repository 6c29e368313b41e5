"""Class-conditional Fréchet distances among training, test and synthetic sets, in a classifier's features."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from pgdl_gan.baselines.probing import compute_last_features
from pgdl_gan.distances import compute_frechet_distance
from pgdl_gan.evaluation.results import Result
from pgdl_gan.evaluation.task_evaluator import TaskEvaluator
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.inference.classifier import Classifier
from pgdl_gan.tasks.layout import compute_file_signature

RESULTS_NAME = "frechet"
MAX_EXAMPLES = 3000
WELL_TRAINED_ACCURACY = 0.97
SPLIT_PAIRS = (("synthetic", "test"), ("train", "test"), ("synthetic", "train"))

Split = tuple[np.ndarray, np.ndarray]
"""Inputs and labels."""


def compute_class_conditional_distances(model: Any, splits: dict[str, Split]) -> dict[str, float]:
    """Sum the distances over classes. Each class is cut to one size in all splits, since the bias depends on it."""
    features = {name: compute_last_features(model, inputs) for name, (inputs, _) in splits.items()}
    totals = {f"{a}_{b}": 0.0 for a, b in SPLIT_PAIRS}
    for label in np.unique(splits["train"][1]):
        class_features = {name: features[name][labels == label] for name, (_, labels) in splits.items()}
        if count := min(map(len, class_features.values())):
            for a, b in SPLIT_PAIRS:
                totals[f"{a}_{b}"] += compute_frechet_distance(class_features[a][:count], class_features[b][:count])
    return totals


def _read_splits(evaluator: TaskEvaluator) -> dict[str, Split]:
    task = evaluator.task
    if task.list_shards() and not task.has_test_set:
        raise PgdlError(f"Fréchet distances need test shards, and {task.directory / 'dataset_1' / 'test'} has none.")
    test_set = evaluator.test_set
    sources = list(test_set.sources.values())
    if not sources:
        raise PgdlError("Fréchet distances need generated samples, and this synthetic test set has none.")
    splits = {
        name: (examples.get_inputs(slice(MAX_EXAMPLES)), examples.labels[:MAX_EXAMPLES])
        for name, examples in (("train", evaluator.training), ("test", evaluator.read_examples("test")))
    }
    count = MAX_EXAMPLES // len(sources)
    splits["synthetic"] = (
        test_set.pixels.decode(np.concatenate([samples.codes[:count] for samples in sources])),
        evaluator.training.classes[np.concatenate([samples.labels[:count] for samples in sources])],
    )
    return {name: (evaluator.preprocess_inputs(inputs), labels) for name, (inputs, labels) in splits.items()}


def compute_task_distances(evaluator: TaskEvaluator, output_directory: Path) -> dict[str, Result]:
    """Return each model's distances, and save them in `output_directory`."""
    splits = _read_splits(evaluator)

    def evaluate_model(directory: Path) -> Result:
        model = evaluator.load_model(directory)
        inputs, labels = (array[:500] for array in splits["train"])
        predicted = Classifier(model, inputs.shape[1:]).predict_classes(inputs, int(evaluator.training.classes[-1]))
        is_well_trained = bool(np.mean(predicted == labels) > WELL_TRAINED_ACCURACY)
        return compute_class_conditional_distances(model, splits) | {"well_trained": is_well_trained}

    results = evaluator.load_results(
        output_directory, RESULTS_NAME, True, compute_file_signature(evaluator.task.list_shards("test"))
    )
    results.complete(evaluate_model)
    results.raise_failures()
    return results.models


def compute_ratios(distances: dict[str, Result], only_well_trained: bool) -> dict[str, np.ndarray]:
    """Return the paper's two ratios for each model. Below 1, the synthetic and test sets are the closer pair."""
    results = [result for result in distances.values() if result["well_trained"] or not only_well_trained]
    return {
        f"d(synthetic, test) / d({a}, {b})": np.array(
            [result["synthetic_test"] / max(result[f"{a}_{b}"], 1e-12) for result in results]
        )
        for a, b in SPLIT_PAIRS[1:]
    }
