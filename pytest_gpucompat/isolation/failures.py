"""In a child: an exception as the fields of a failed outcome."""

from __future__ import annotations

import traceback
from dataclasses import asdict
from typing import Any, Mapping

from ..model.errors import CheckFailed
from ..model.findings import Finding
from ..model.words import Confidence

_LONGEST_MESSAGE = 300
_LONGEST_TRACEBACK = 32 << 10


def describe_exception(error: BaseException) -> dict[str, Any]:
    lines = [line.strip() for line in _text_of(error).splitlines() if line.strip()] or [""]
    # A first line that only announces the next says nothing alone.
    message = " ".join(lines[:3]) if lines[0].endswith(":") else lines[0]
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    findings = []
    if isinstance(error, CheckFailed):
        findings = [asdict(_as_finding(finding)) for finding in error.findings]
        if error.__cause__ is None and any(each["cause"] != "unknown" for each in findings):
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


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"


def _as_finding(given: object) -> Finding:
    """A project's check may give anything, and the report takes only what its schema allows."""

    def field(name: str) -> Any:
        return given.get(name) if isinstance(given, Mapping) else getattr(given, name, None)

    def text(name: str) -> str | None:
        return None if field(name) is None else str(field(name))

    cause = text("cause")
    if not cause:
        return Finding("unknown", confidence="possible", evidence=[str(given)])
    evidence = field("evidence") or []
    return Finding(
        cause,
        "warning" if text("severity") == "warning" else "error",
        field("confidence") if text("confidence") in list(Confidence) else "certain",
        text("blame") if text("blame") in ("host", "image", "project") else None,
        text("culprit"),
        [str(line) for line in (evidence if isinstance(evidence, (list, tuple)) else [evidence])],
        text("fix"),
    )
