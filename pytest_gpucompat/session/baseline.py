"""The earlier report that this run is held to. The process that talks to the user reads it, and tells the workers."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from ..model.reports import Report
from ..report.diff import covered_everywhere
from ..report.reading import ReportError, read_report
from .messages import briefing_of, in_xdist_worker
from .settings import for_host
from .stash import once_per_session
from .state import state_of


def baseline_path(config: pytest.Config) -> Path | None:
    state = state_of(config)
    return for_host(state.settings.baseline, state.host) if state.settings.baseline else None


@once_per_session
def baseline_of(config: pytest.Config) -> Report | None:
    path = baseline_path(config)
    try:
        return read_report(path) if path and os.path.lexists(path) else None
    except ReportError as error:
        raise pytest.UsageError(f"--gpucompat-baseline: {error}") from None


def covered_by_baseline(config: pytest.Config) -> list[str] | None:
    """The ids that this run has to cover too, or None without a baseline."""
    if in_xdist_worker(config):
        return briefing_of(config).get("gpucompat_covered")
    baseline = baseline_of(config)
    return covered_everywhere(baseline) if baseline else None
