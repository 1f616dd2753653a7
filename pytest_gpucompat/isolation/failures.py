"""In a child: an exception as the fields of a failed outcome."""

from __future__ import annotations

import traceback
from dataclasses import asdict
from typing import Any

from ..errors import CheckFailed

_LONGEST_MESSAGE = 300
_LONGEST_TRACEBACK = 32 << 10


def describe_exception(error: BaseException) -> dict[str, Any]:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # A first line that only announces the next says nothing alone.
    message = " ".join(lines[:3]) if lines[0].endswith(":") else lines[0]
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    findings = []
    if isinstance(error, CheckFailed):
        findings = [asdict(finding) for finding in error.findings]
        if findings and error.__cause__ is None:
            text = ""  # The findings say it all, and the stack is only ours.
    else:
        message = f"{type(error).__name__}: {message}"
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]}\n[...]\n{text[-_LONGEST_TRACEBACK // 2 :]}"
    return {
        "status": "failed",
        "failure": "exit" if isinstance(error, SystemExit) else "error",
        "message": message[:_LONGEST_MESSAGE],
        "traceback": text,
        "findings": findings,
    }
