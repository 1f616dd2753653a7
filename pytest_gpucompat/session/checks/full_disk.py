"""A full temporary folder ends the run with one line. It is no fault of the stack, nor an internal error."""

from __future__ import annotations

import errno
import tempfile
from typing import Any, Generator

import pytest

from ...model.reports import Row
from ...report.terminal import printable
from .items import CheckItem
from .row_source import Results

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def no_room(error: BaseException | None) -> str | None:
    """The line to print, if that is what the error means."""
    if not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        return None
    where = f"gpucompat cannot write its temporary files in {tempfile.gettempdir()}"
    return printable(f"{where}: {error.strerror}. Make room, or set TMPDIR to another folder.")


class FullDisk:
    def __init__(self, results: Results, in_worker: bool) -> None:
        self._results = results
        self._in_worker = in_worker
        self._problem: str | None = None

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()
        problem = no_room(call.excinfo.value) if call.excinfo else None
        if problem and isinstance(item, CheckItem):
            from ...model.causes import finding

            report.longrepr = item.session.shouldstop = problem
            case = item.case
            row = Row(case.id, self._results.runtime.host, case.device, "failed", kind=case.kind, reason=problem)
            row.findings = [finding("disk-full", None, [problem])]
            self._results.finished[case.id] = [row]

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, None]:
        outcome = yield
        self._problem = no_room(outcome.excinfo[1]) if outcome.excinfo else None
        if self._problem:
            session.shouldstop = self._problem  # pytest prints this, and xdist stops the other workers.
            outcome.force_result(True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._problem and not self._in_worker:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
