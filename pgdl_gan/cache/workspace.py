"""The working directory of an unfinished entry. A repeated command resumes from what is saved there."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from itertools import dropwhile
from pathlib import Path

from pgdl_gan.portable import archive
from pgdl_gan.portable.console import log_message
from pgdl_gan.portable.errors import CorruptFileError, PgdlError
from pgdl_gan.portable.files import remove_partial_files

WORK_DIRECTORY = "work"


def quarantine_file(path: Path, error: CorruptFileError) -> None:
    """Rename the corrupt file `path` to *.damaged-*, so that it is rebuilt but not lost."""
    new_path = path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}")
    try:
        path.rename(new_path)
    except FileNotFoundError:
        return
    except OSError as rename_error:
        raise PgdlError(f"{error} It cannot be renamed: {rename_error.strerror}.") from rename_error
    log_message(f"{error} It was renamed to {new_path.name}, and will be rebuilt.")


class Workspace:
    """Checkpoints and the time budget. A resumed run counts the time up to its last save. Needs the entry's lock."""

    def __init__(
        self, entry_directory: Path, budget: float, stage_weights: dict[str, float], elapsed_seconds: float = 0.0
    ) -> None:
        self.directory, self.budget, self._stage_weights = entry_directory / WORK_DIRECTORY, budget, stage_weights
        for directory in (entry_directory, self.directory):
            remove_partial_files(directory)
        journal = self.load("journal")
        self.resumed = journal is not None
        self._deadlines: dict[str, float] = journal[0]["ends"] if journal else {}
        self._start_time = time.monotonic() - (journal[0]["spent"] if journal else elapsed_seconds)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The remaining seconds, less 2% of the budget for writing the test set."""
        return max(0.98 * self.budget - self.elapsed_seconds, 0)

    def start_timer(self, name: str, seconds: float) -> Callable[[], float]:
        """Return a function that counts down from `seconds`. A resumed run keeps the deadline saved as `name`."""
        deadline = self._deadlines.setdefault(name, self.elapsed_seconds + seconds)
        return lambda: deadline - self.elapsed_seconds

    def start_stage_timer(self, stage: str) -> Callable[[], float]:
        """Return a countdown of the stage's fraction of the remaining time, which it divides with later stages."""
        weights = [self._stage_weights[name] for name in dropwhile(stage.__ne__, self._stage_weights)]
        return self.start_timer(stage, self.remaining_seconds * weights[0] / sum(weights))

    def reset_deadlines(self) -> None:
        """Forget the saved deadlines, so that the remaining time is divided anew."""
        self._deadlines.clear()
        self._save_journal()

    def load(self, name: str) -> tuple[archive.Meta, archive.Arrays] | None:
        path = self.directory / f"{name}.npz"
        try:
            return archive.load(path)
        except FileNotFoundError:
            return None
        except CorruptFileError as error:
            quarantine_file(path, error)
            return None

    def save(self, name: str, meta: archive.Meta, arrays: archive.Arrays) -> None:
        archive.save(self.directory / f"{name}.npz", meta, arrays)
        self._save_journal()

    def _save_journal(self) -> None:
        archive.save(self.directory / "journal.npz", {"spent": self.elapsed_seconds, "ends": self._deadlines}, {})
