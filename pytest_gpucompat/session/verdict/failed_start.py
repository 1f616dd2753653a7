"""Why pytest did not get as far as the checks, as a failed row."""

from __future__ import annotations

import os
import traceback

import pytest

from ...diagnosis.facts import FactGatherer
from ...matrix.facts import Matrix
from ...model.causes import finding
from ...model.findings import Finding
from ...model.masking import recorded
from ...model.reports import STARTUP_ID, HostRecord, Row, unknown_host
from ...model.words import Confidence
from ...processes.failures import failure_from
from ...run.endings import refusal_row
from ..project_tests.failure_causes import explain_failure, messages_of

_UNKNOWN_FIX = "Read the traceback. To check the stack without the project's conftests, add --noconftest."


def explain_failed_start(host: str, error: BaseException) -> tuple[Row, HostRecord]:
    """Return the row that explains the error, and what is known of the host."""
    if isinstance(error, pytest.UsageError):
        return refusal_row(host, "pytest", str(error)), unknown_host()
    if type(error).__module__ == "_pytest.config" and error.__cause__:  # Its wrapper around a failed import.
        error = error.__cause__
    matrix = Matrix()
    failure = failure_from(error)
    facts = FactGatherer(matrix).facts(
        "cuda:0" if matrix.hardware.gpus else "cpu", preload=os.environ.get("LD_PRELOAD", "")
    )
    findings = explain_failure(messages_of(error), "", facts) or [_without_a_signature(error, failure.message)]
    imports = _imports_under_way(error)
    if imports:
        findings[0].culprit = findings[0].culprit or imports[-1]
        findings[0].evidence.append(f"no check ran: it failed while pytest imported {' -> '.join(imports)}")
    row = Row.failure(STARTUP_ID, host, f"pytest could not start: {failure.message}", findings)
    row.error = failure.traceback
    return row, {**matrix.to_dict(), "environment": recorded(os.environ)}


def _without_a_signature(error: BaseException, message: str) -> Finding:
    if isinstance(error, ModuleNotFoundError):
        return finding("missing-package", error.name, [message])
    return finding("unknown", None, [message], _UNKNOWN_FIX, confidence=Confidence.POSSIBLE)


def _imports_under_way(error: BaseException) -> list[str]:
    """Return the top-level packages that were being imported, outermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    names = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    return list(dict.fromkeys(names))
