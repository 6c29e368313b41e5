"""Exceptions that are reported to the user as one message, without a traceback."""

import contextlib
import io
import sys
from typing import Iterator

from pgdl_gan.portable.console import log_message


class PgdlError(Exception):
    """An error that the user can fix. The message names the cause."""


class CorruptFileError(PgdlError):
    """A stored file is truncated, fails its checksum or has invalid content."""


class UnsupportedFormatError(PgdlError):
    """A stored file has the format of a later release, and must not be modified."""


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an expected failure into one message and a non-zero exit status. Use it in a program's entry point."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters that the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (PgdlError, OSError) as error:
        log_message(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        log_message("Error: Out of memory. No stored file was changed. Free some memory and repeat the command.")
        sys.exit(1)
    except KeyboardInterrupt:
        log_message("Interrupted. Repeat the command to resume.")
        sys.exit(130)
