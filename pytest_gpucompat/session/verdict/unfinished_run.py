"""What the report files and the exit code say until a pytest run has a result, however early it ends."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Sequence

import pytest

from ...matrix.facts import host_name
from ...report.text_safety import printable
from ...run.environment import host_in_job
from ...run.report_files import ReportFiles
from .last_exit import LastExit

_NAME = "gpucompat-unfinished-run"


def unfinished_run_of(config: pytest.Config) -> UnfinishedRun:
    run: UnfinishedRun | None = config.pluginmanager.get_plugin(_NAME)
    if run is None:
        run = UnfinishedRun()
        config.pluginmanager.register(run, _NAME)
        config.pluginmanager.register(LastExit(config, run.code_for_zero), "gpucompat-last-exit")
        config.add_cleanup(run.close)
    return run


class UnfinishedRun:
    """Keeps the report files, from before pytest has parsed its arguments.

    Life cycle: `mark_incomplete` takes the files over. A run that reaches its end sets `verdicts_code` and
    `has_result`. For any other, `close` writes why it did not.
    """

    def __init__(self) -> None:
        # Named once, because the name depends on variables that a conftest may change.
        self._machine = host_name()
        self.files = ReportFiles(self._machine)
        self.has_result = False
        self.verdicts_code: int = pytest.ExitCode.OK
        self._caught: BaseException | None = None
        self._callers_error = sys.exc_info()[1]  # pytest.main() may be called from an except block.

    def mark_incomplete(
        self, reports: Sequence[Path], baselines: Sequence[Path], junit: str | None, rank: object | None
    ) -> list[str]:
        """Take these files over, and return what is wrong with them. `rank` is that in a joined torchrun job."""
        self.files.host = host_in_job(self._machine, rank)
        self.files.use(reports, baselines)
        if junit:
            self.files.junit = Path(os.path.abspath(os.path.expanduser(os.path.expandvars(junit))))
        return self.files.mark_incomplete()

    def code_for_zero(self) -> int:
        """Return the best exit code that agrees with what the files say now."""
        return self.verdicts_code if self.has_result else pytest.ExitCode.INTERRUPTED

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._caught = excinfo.value

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._caught = excinfo.value  # pytest.exit() comes here too.

    def close(self) -> None:
        """Report a failed start. pytest has no hook for one, but runs its cleanups while the exception is under way."""
        error = self._caught or sys.exc_info()[1]
        if isinstance(error, pytest.UsageError):
            error.args = tuple(printable(str(argument)) for argument in error.args)
        if self.has_result or error is None or error is self._callers_error or isinstance(error, KeyboardInterrupt):
            return
        if isinstance(error, SystemExit) and not error.code:
            error.code = int(pytest.ExitCode.TESTS_FAILED)
        # Late, so that torch's import can begin sooner.
        from ...report import terminal
        from .failed_start import explain_failed_start

        row, self.files.host_record = explain_failed_start(self.files.host, error)
        self.files.mark_incomplete([row])
        if not isinstance(error, pytest.UsageError):  # That explains itself.
            report = self.files.new_report([row], interrupted=True)
            with contextlib.suppress(OSError):
                print(*terminal.summary_lines(report), terminal.verdict_line(report), sep="\n", flush=True)
