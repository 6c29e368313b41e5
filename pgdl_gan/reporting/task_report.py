"""The data that the terminal summary and the HTML report show for one task."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from pgdl_gan.evaluation.cmi import compute_cmi_by_pair, compute_kendall_tau
from pgdl_gan.evaluation.ranking import create_ranking_table
from pgdl_gan.evaluation.results import Result, Results
from pgdl_gan.evaluation.task_evaluator import TaskEvaluator
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.errors import PgdlError
from pgdl_gan.portable.estimate import SYNTHETIC
from pgdl_gan.synthesis.quality import TrainingSetComparator
from pgdl_gan.tasks.discovery import has_ground_truth, load_ground_truth
from pgdl_gan.tasks.ground_truth import GroundTruth

DISPLAYED_IMAGE_COUNT = 16
DISPLAYED_VECTOR_COUNT = 300
MAX_LISTED_TIES = 10


@dataclass
class TaskReport:
    """The template reads these attributes by name, so it must be edited whenever one is renamed."""

    task_name: str
    measure_label: str
    results: dict[str, Result]
    test_set_seconds: float
    test_set: SyntheticTestSet | None = None
    sample_counts: str = ""
    has_images: bool = False
    nearest_neighbours: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """For each generator, some quantized samples and their nearest training examples."""
    ground_truth: GroundTruth | None = None
    true_accuracies: dict[str, float] = field(default_factory=dict)
    unscored_reason: str = "This task has no ground truth, so it has no score."
    conditional_scores: dict[tuple[str, ...], float] = field(default_factory=dict)
    """CMI times 100 for each pair of hyperparameters. Constant hyperparameters are omitted from the keys."""
    tau: float | None = None
    mean_absolute_error: float | None = None
    interval_coverage: float | None = None
    """The fraction of intervals that contain the test accuracy."""
    frechet_distances: dict[str, Result] = field(default_factory=dict)

    @property
    def has_estimates(self) -> bool:
        """Whether the results are estimates of accuracy, as opposed to the values of a baseline measure."""
        return all("accuracy" in result for result in self.results.values())

    @property
    def model_names(self) -> list[str]:
        """In the order of the ground truth, if there is one."""
        return list(self.true_accuracies or self.results)

    @property
    def evaluation_seconds(self) -> float:
        return sum(result["seconds"] for result in self.results.values())

    @property
    def cmi_score(self) -> float | None:
        return min(self.conditional_scores.values(), default=None)

    @cached_property
    def ranking(self) -> pd.DataFrame:
        return create_ranking_table(self.results)

    @property
    def mean_source_weights(self) -> dict[str, float]:
        weights = [result.get("sources", {}) for result in self.results.values()]
        names = dict.fromkeys(name for model_weights in weights for name in model_weights)
        return {name: sum(model_weights.get(name, 0) for model_weights in weights) / len(weights) for name in names}

    @property
    def verdict_summary(self) -> str:
        counts = Counter(result["verdict"] for result in self.results.values())
        half_width = np.median(self.get_column("high") - self.get_column("low")) / 2
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        return f"Of {len(self.results)} estimates: {verdicts}. The median interval is ±{half_width:.3f}."

    @property
    def reason_counts(self) -> list[tuple[str, int]]:
        """Each distinct reason, with the number of models that have it."""
        return Counter(reason for result in self.results.values() for reason in result["reasons"]).most_common()

    @property
    def best_model_summary(self) -> str:
        best, *ties = self.ranking.query("tied_with_best").model
        if len(self.results) == 1:
            return f"The only model is {best}."
        if not ties:
            return f"The best is {best}. All other models are significantly worse."
        remainder = f" and {len(ties) - MAX_LISTED_TIES} more" * (len(ties) > MAX_LISTED_TIES)
        return f"The best is {best}. Statistically tied with it: {', '.join(ties[:MAX_LISTED_TIES])}{remainder}."

    def get_column(self, key: str) -> np.ndarray:
        """Return the field `key` of every result, in the order of `model_names`."""
        return np.array([self.results[name][key] for name in self.model_names])

    def add_test_set(self, test_set: SyntheticTestSet, training: Examples) -> None:
        pixels = test_set.pixels
        self.test_set, self.sample_counts, self.has_images = test_set, test_set.describe(), pixels.is_image
        search = TrainingSetComparator(lambda indices: pixels.encode(training.get_inputs(indices)), training.is_repeat)
        for name in test_set.sources:
            samples = test_set.sources[name].codes[
                : DISPLAYED_IMAGE_COUNT if pixels.is_image else DISPLAYED_VECTOR_COUNT
            ]
            self.nearest_neighbours[name] = (
                samples,
                pixels.encode(training.get_inputs(search.find_nearest_indices(samples))),
            )

    def add_ground_truth(self, ground_truth: GroundTruth) -> None:
        """Score the results against `ground_truth`, which must have the same models."""
        self.ground_truth, accuracies = ground_truth, ground_truth.test_accuracy
        self.true_accuracies = dict(zip(ground_truth.models, accuracies, strict=True))
        self.unscored_reason = "The models are not a grid of hyperparameters, so there is no CMI."
        self.tau = compute_kendall_tau(self.get_column("value"), ground_truth.gaps)
        if self.has_estimates:
            self.mean_absolute_error = float(np.abs(self.get_column("accuracy") - accuracies).mean())
            is_covered = (self.get_column("low") <= accuracies) & (accuracies <= self.get_column("high"))
            self.interval_coverage = float(is_covered.mean())
        if names := list(ground_truth.possible):
            scores = compute_cmi_by_pair(
                self.get_column("value"), ground_truth.gaps, ground_truth.compute_grid_indices()
            )
            self.conditional_scores = {
                tuple(names[index] for index in pair if len(ground_truth.possible[names[index]]) > 1): 100 * score
                for pair, score in scores.items()
            }


def build_task_report(evaluator: TaskEvaluator, measure: str, results: Results) -> TaskReport:
    task = evaluator.task
    report = TaskReport(task.name, evaluator.get_measure_label(measure), results.models, evaluator.set_seconds)
    if measure == SYNTHETIC:
        report.add_test_set(evaluator.test_set, evaluator.training)
    try:
        if has_ground_truth(task):
            ground_truth = load_ground_truth(task)
            ground_truth.align_predictions(results.get_values(), results.path)
            report.add_ground_truth(ground_truth)
    except PgdlError as error:
        report.unscored_reason = str(error)
    return report
