"""Turn an exception, or the death of a process, into a failed result."""

from __future__ import annotations

import traceback
from typing import Mapping, TypeVar

from ..model.findings import CheckFailed, Finding
from ..model.masking import masked
from ..model.words import Blame, Confidence, Outcome, Severity, Word
from .child_process import describe_exit
from .jobs import Failure, JobResult

_Word = TypeVar("_Word", bound=Word)
_LONGEST_MESSAGE = 300
_LONGEST_TRACEBACK = 32 << 10


def failure_from_exit(who: str, code: int) -> JobResult:
    failure = Failure.CRASH if code < 0 else Failure.EXIT
    return JobResult(Outcome.FAILED, f"{who} {describe_exit(code)}", failure)


def failure_from(error: BaseException) -> JobResult:
    # Masked before they are cut, since a part of a secret is not recognised.
    message = masked(_headline(error))
    text = masked("".join(traceback.format_exception(type(error), error, error.__traceback__)))
    findings = []
    if isinstance(error, CheckFailed):
        findings = [_as_finding(given) for given in error.findings]
        if error.__cause__ is None and any(finding.cause != "unknown" for finding in findings):
            text = ""  # The findings say it all, and the stack is only ours.
    else:
        message = f"{type(error).__name__}: {message}"
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]}\n[...]\n{text[-_LONGEST_TRACEBACK // 2 :]}"
    failure = Failure.EXIT if isinstance(error, SystemExit) else Failure.ERROR
    return JobResult(Outcome.FAILED, message[:_LONGEST_MESSAGE], failure, text, findings=findings)


def _headline(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return "(its message cannot be printed)"
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    # A first line that only announces the next says nothing alone.
    return " ".join(lines[:3]) if lines[0].endswith(":") else lines[0]


def _as_finding(given: object) -> Finding:
    """Make a finding that the report's schema allows from whatever a project's check gave as one."""

    def field(name: str) -> object:
        return given.get(name) if isinstance(given, Mapping) else getattr(given, name, None)

    def text(name: str) -> str | None:
        return None if field(name) is None else str(field(name))

    cause = text("cause")
    if not cause:
        return Finding("unknown", confidence=Confidence.POSSIBLE, evidence=[str(given)])
    evidence = field("evidence") or []
    lines = evidence if isinstance(evidence, (list, tuple)) else [evidence]
    return Finding(
        cause,
        _word_for(text("severity"), Severity) or Severity.ERROR,
        _word_for(text("confidence"), Confidence) or Confidence.CERTAIN,
        _word_for(text("blame"), Blame),
        text("culprit"),
        [str(line) for line in lines],
        text("fix"),
    )


def _word_for(text: str | None, words: type[_Word]) -> _Word | None:
    for word in words:
        if word == text:
            return word
    return None
