"""The options that watch every test of the project, with the checks on or off: leaks, and skips that must fail."""

from __future__ import annotations

from typing import Generator

import pytest

from ..state import state_of
from .leaks import Leaks, Peaks
from .markers import READERS


def register_watchers(config: pytest.Config) -> None:
    settings, register = state_of(config).settings, config.pluginmanager.register
    if settings.fail_skips:
        register(SkipsFail(), "gpucompat-skips")
    if settings.leaks:
        register(Leaks(), "gpucompat-leaks")
        register(Peaks(), "gpucompat-peaks")


class SkipsFail:
    # Here and not where reports are made, since those of a test in another process only pass through this hook.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        if report.skipped and not hasattr(report, "wasxfail") and any(name in report.keywords for name in READERS):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            report.outcome = "failed"
            report.longrepr = f"{reason}\nWith --gpucompat-skips=fail, every marked test has to run."
        yield
