"""Divides the competition's time budget, which a task's models share. A submission that exceeds it scores 0."""

import time
import weakref
from typing import Any, Callable, NamedTuple, Optional, Tuple

SECONDS_PER_MODEL = 300
MIN_TASK_MODEL_COUNT = 32
"""The number of models in the competition's smallest task."""
USABLE_FRACTION = 0.9
"""The remainder covers model loading and timing variance."""
TRAINING_FRACTION = 0.5
MIN_EVALUATION_SECONDS, MAX_EVALUATION_SECONDS = 20, 240


class Allowance(NamedTuple):
    """The time limits for one model."""

    clock: Callable[[], float]
    task_deadline: float
    remaining_model_count: int
    training_seconds: float

    def start_evaluation_timer(self) -> Callable[[], float]:
        """Return a function that gives the seconds left of this model's equal fraction of the task's remaining time."""
        seconds = (self.task_deadline - self.clock()) / self.remaining_model_count
        deadline = self.clock() + min(max(seconds, MIN_EVALUATION_SECONDS), MAX_EVALUATION_SECONDS)
        return lambda: deadline - self.clock()


class TimeBudget:
    """The ingestion program passes one dataset for all models of a task, so a new training set starts a new task.

    Without `num_models`, the budget is that of `MIN_TASK_MODEL_COUNT` models, and each further model extends it.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._training_reference: Callable[[], Any] = lambda: None
        self._start_time, self._started_count = 0.0, 0

    def start_model(self, read_training: Callable[[], Any], num_models: Optional[int]) -> Tuple[Any, Allowance]:
        """Return the training set and the next model's limits. The time of `read_training` counts against them."""
        call_time, training = self.clock(), read_training()
        if self._training_reference() is not training:
            self._training_reference, self._start_time, self._started_count = weakref.ref(training), call_time, 0
        model_count = max(num_models or MIN_TASK_MODEL_COUNT, self._started_count + 1)
        remaining_count, seconds = model_count - self._started_count, USABLE_FRACTION * SECONDS_PER_MODEL * model_count
        self._started_count += 1
        return training, Allowance(self.clock, self._start_time + seconds, remaining_count, TRAINING_FRACTION * seconds)
