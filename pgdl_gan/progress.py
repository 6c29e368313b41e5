"""Progress on standard error: a bar in a terminal, and a line every 30 seconds in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from pgdl_gan.portable.console import format_duration, log_message

LOG_INTERVAL_SECONDS = 30


@dataclass
class EtaTracker:
    """Estimates the duration of the work that a run has not started. Measured durations replace the defaults."""

    test_set_count: int = 0
    model_count: int = 0
    seconds_per_test_set: float = 0.0
    seconds_per_model: float = 5.0
    timed_model_count: int = 0

    @contextmanager
    def time_test_set(self) -> Iterator[None]:
        self.test_set_count, start = max(self.test_set_count - 1, 0), time.monotonic()
        yield
        self.seconds_per_test_set = time.monotonic() - start

    def record_model(self, seconds: float) -> None:
        self.model_count = max(self.model_count - 1, 0)
        self.timed_model_count += 1
        self.seconds_per_model += (seconds - self.seconds_per_model) / self.timed_model_count

    @property
    def remaining_seconds(self) -> float:
        return self.test_set_count * self.seconds_per_test_set + self.model_count * self.seconds_per_model


_active_tracker: ContextVar[EtaTracker] = ContextVar("eta_tracker")


@contextmanager
def track_eta(test_set_count: int, model_count: int, budget_seconds: float) -> Iterator[None]:
    """Within the block, progress displays include the time that this many test sets and models will take."""
    token = _active_tracker.set(EtaTracker(test_set_count, model_count, budget_seconds))
    try:
        yield
    finally:
        _active_tracker.reset(token)


def get_eta_tracker() -> EtaTracker:
    """Return the tracker of the enclosing `track_eta` block, or an empty one."""
    return _active_tracker.get(EtaTracker())


@contextmanager
def show_progress(
    label: str, get_remaining_seconds: Callable[[], float] = lambda: 0.0
) -> Iterator[Callable[[float, str], None]]:
    """Yield `update_progress(fraction, detail)`. `get_remaining_seconds` is for the test set that is being built."""
    label_column, detail_column = (
        TextColumn(template, markup=False) for template in ("  {task.description}", "{task.fields[detail]}")
    )
    columns = label_column, BarColumn(20), TaskProgressColumn(), detail_column
    is_terminal, last_log_time, tracker = sys.stderr.isatty(), time.monotonic(), get_eta_tracker()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False)
    task_id = bar.add_task(label, total=1, detail="")

    def update_progress(fraction: float, detail: str) -> None:
        nonlocal last_log_time
        if remaining_seconds := get_remaining_seconds() + tracker.remaining_seconds:
            detail += f"  about {format_duration(remaining_seconds)} remaining in total"
        bar.update(task_id, completed=fraction, detail=detail)
        if not is_terminal and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log_message(f"  {label} {fraction:4.0%}  {detail}")

    with bar if is_terminal else nullcontext():
        yield update_progress
