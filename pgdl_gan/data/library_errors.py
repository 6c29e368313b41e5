"""One-line summaries of the exceptions that other libraries raise."""

from __future__ import annotations

import re

MAX_SUMMARY_LENGTH = 300
_CONTEXT_LINE = re.compile(
    r"Exception encountered when|Graph execution error|The following operation failed|Traceback|in user code|\s|$"
)


def summarize_error(error: BaseException) -> str:
    """Return the line of `error` that states its cause, without stack frames or terminal escape codes."""
    lines = re.sub(r"\x1b\[\d+m|\{\{.*?\}\} ", "", str(error).strip()).splitlines()
    cause = next((line for line in lines if not _CONTEXT_LINE.match(line)), lines[0] if lines else repr(error))
    return cause[:MAX_SUMMARY_LENGTH].rstrip(".: ") + "."
