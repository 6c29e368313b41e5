"""Collects a model's predictions on views of the training set and of the generated samples."""

import math
import time
from typing import Any, Callable, Dict, List, NamedTuple

import numpy as np

from pgdl_gan.portable.console import log_message
from pgdl_gan.portable.data.examples import Examples
from pgdl_gan.portable.data.test_set import SyntheticTestSet
from pgdl_gan.portable.data.views import View, get_view_reader
from pgdl_gan.portable.inference.classifier import Classifier

MAX_ROUND_EXAMPLES = 4096
MAX_ROUND_VALUES = 2**24
MIN_LOGIT, MIN_MARGIN = -1e29, 1e-37
"""Lower scores mark classes that the model lacks, and the margin of a tie is not 0, so that it has a sign."""


class Predictions(NamedTuple):
    """One model's results on the first examples of each view."""

    labels: Dict[str, np.ndarray]
    """For each dataset, the class index of each of its examples."""
    source: str
    """The name of the generator with the most samples, or "" if there are none."""
    is_mirrored: np.ndarray
    """For each class, whether the views flip its images."""
    margins: Dict[View, np.ndarray]
    """For each example, the logit of its label minus the highest other one. It is positive if the model is correct."""


def compute_raw_margins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's score for its label, minus its highest other score."""
    is_label = labels[:, None] == np.arange(scores.shape[1])
    return np.asarray(scores[is_label] - np.where(is_label, -np.inf, scores).max(1))


def compute_margins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the margins of `scores`, logits or probabilities of shape (count, classes). Ties follow the argmax."""
    is_correct = scores.argmax(1) == labels
    is_probability = ((scores >= 0) | (scores < MIN_LOGIT)).all() and np.allclose(scores.clip(0).sum(1), 1, atol=1e-2)
    logits = np.log(scores.clip(MIN_MARGIN)) if is_probability else scores.clip(MIN_LOGIT)
    distances = np.abs(compute_raw_margins(logits, labels))
    return np.where(is_correct, 1, -1) * distances.clip(MIN_MARGIN)


class PredictionCollector:
    """Advances through all views in rounds, so that stopping early leaves an unbiased sample of each."""

    def __init__(self, model: Any, training: Examples, test_set: SyntheticTestSet) -> None:
        self.classifier, self.training, self.test_set = Classifier(model, training.shape), training, test_set
        self.classifier.check_determinism(training)
        self.reader = get_view_reader(training, test_set)
        self.margins: Dict[View, np.ndarray] = {}

    def _collect_round(self, stops: Dict[View, int]) -> None:
        """Evaluate each view up to its index in `stops`, in one call of the model."""
        starts = {view: len(self.margins.get(view, ())) for view in stops}
        views = [view for view in stops if stops[view] > starts[view]]
        if not views:
            return
        inputs: List[np.ndarray] = [self.reader.read_inputs(view, starts[view], stops[view]) for view in views]
        scores = self.classifier.compute_scores(np.concatenate(inputs), int(self.training.classes[-1]))
        labels = [self.reader.labels[v.dataset].take(np.arange(starts[v], stops[v]), mode="wrap") for v in views]
        margins = compute_margins(scores, self.training.classes[np.concatenate(labels)])
        for view, part in zip(views, np.split(margins, np.cumsum([len(batch) for batch in inputs]))):
            self.margins[view] = np.concatenate([self.margins.get(view, part[:0]), part])

    def collect(self, counts: Dict[View, int], get_seconds_left: Callable[[], float] = lambda: math.inf) -> Predictions:
        """Return predictions for the first `counts` examples of each view, or for fewer if time runs out."""
        round_size = min(MAX_ROUND_EXAMPLES, max(MAX_ROUND_VALUES // int(np.prod(self.training.shape)), 32))
        missing = {view: max(count - len(self.margins.get(view, ())), 0) for view, count in counts.items()}
        round_count = math.ceil(sum(missing.values()) / round_size)
        for completed in range(1, round_count + 1):
            start_time = time.monotonic()
            self._collect_round(
                {
                    view: count - missing[view] * (round_count - completed) // round_count
                    for view, count in counts.items()
                }
            )
            if completed < round_count and get_seconds_left() < 1.5 * (time.monotonic() - start_time):
                log_message(f"To meet the time limit, this model saw {completed / round_count:.0%} of the examples.")
                break
        margins = {view: self.margins[view][:count] for view, count in counts.items()}
        return Predictions(self.reader.labels, self.reader.source, self.reader.is_mirrored, margins)
