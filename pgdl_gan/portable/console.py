"""Log messages on standard error."""

import sys


def log_message(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded, as `45s`, `20m` or `1m05s`."""
    minutes, remainder = divmod(round(seconds), 60)
    if not minutes:
        return f"{remainder}s"
    return f"{minutes}m{remainder:02}s" if remainder else f"{minutes}m"
