"""`gpucompat_isolated`: run one test in a pytest of its own, and replay that run's reports here."""

from __future__ import annotations

import json
import math
import os
import signal
import sys
import time
from pathlib import Path
from typing import Literal, Sequence

import pytest

from ...isolation.jobs import IMPORT_ALLOWANCE
from ...isolation.journal import Journal, describe_exit
from ...report.text_safety import printable
from ..isolated_messages import Finished, Order, Reported, Started
from ..state import UNSUPPORTED, state_of


def run_isolated(item: pytest.Item, nextitem: pytest.Item | None, mark: pytest.Mark, switches: Sequence[str]) -> None:
    hooks = item.ihook
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports: list[pytest.TestReport] = []
    run = pytest.CallInfo.from_call(lambda: _run_child(item, mark, switches, reports), "call", (KeyboardInterrupt,))
    if run.excinfo:
        phases = {report.when: report for report in reports}
        ended = "call" in phases or ("setup" in phases and not phases["setup"].passed)
        reports.append(_report(item, "teardown" if ended else "call", str(run.excinfo.value), run.duration))
    cleanup = pytest.CallInfo.from_call(lambda: _tear_down_fixtures(item, nextitem), "teardown")
    if cleanup.excinfo:
        reports.append(pytest.TestReport.from_item_and_call(item, cleanup))
    if reports[-1].when != "teardown":
        reports.append(_report(item, "teardown", None, 0))
    for report in reports:
        _keep_as_text(report)
        hooks.pytest_runtest_logreport(report=report)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _tear_down_fixtures(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """The previous test left fixtures standing for this one, and the next may not want them."""
    # Only pytest's runner is called: the other plugins saw no setup here, and had their teardown in the child.
    runner = item.config.pluginmanager.get_plugin("runner")
    assert runner
    runner.pytest_runtest_teardown(item=item, nextitem=nextitem)


def _keep_as_text(report: pytest.TestReport) -> None:
    report.sections = [(title, printable(text)) for title, text in report.sections]
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = (path, line, printable(reason))
    elif printable(report.longreprtext) != report.longreprtext:
        report.longrepr = printable(report.longreprtext)


def _report(
    item: pytest.Item, when: Literal["call", "teardown"], failure: str | None, seconds: float
) -> pytest.TestReport:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    outcome: Literal["failed", "passed"] = "failed" if failure else "passed"
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when, duration=seconds)


def _run_child(item: pytest.Item, mark: pytest.Mark, switches: Sequence[str], reports: list[pytest.TestReport]) -> None:
    """Raises unless the child went through the whole test."""
    if UNSUPPORTED:
        raise RuntimeError(UNSUPPORTED)
    from ...isolation.workspace import dump_stacks, signal_group  # Late, since it does not import on Windows.

    config, state = item.config, state_of(item.config)
    if mark.args or set(mark.kwargs) - {"timeout"}:
        raise TypeError("gpucompat_isolated takes only timeout=SECONDS")
    seconds = mark.kwargs.get("timeout", state.settings.timeout)
    if not (isinstance(seconds, (int, float)) and 0 < seconds < math.inf):
        raise ValueError(f"gpucompat_isolated: timeout must be a positive number of seconds, not {seconds!r}")
    journal = state.engine.workspace.journal()
    (journal.folder / "order").write_text(json.dumps(_order(item, switches)))
    script = str(Path(__file__).parents[1] / "child" / "one_test.py")
    child = state.engine.workspace.start(
        [script, str(journal.folder)], journal, os.environ, str(config.invocation_params.dir)
    )
    deadline = time.monotonic() + state.settings.timeout * IMPORT_ALLOWANCE
    problem, finished = None, False
    try:
        while not (problem or finished):
            code = child.poll()
            for message in journal.receive():
                if isinstance(message, Started):
                    deadline = time.monotonic() + seconds
                elif isinstance(message, Reported):
                    reports.append(message.restored(config))
                finished = isinstance(message, Finished)
            if code is not None and not finished:
                problem = describe_exit(code)
            elif time.monotonic() > deadline and not finished:
                dump_stacks([child.pid])
                problem = f"hung: no result within {seconds:g} s"
            time.sleep(0.01)
    finally:
        signal_group(child.pid, signal.SIGKILL)
        child.wait()
    _conclude(journal, reports, problem)


def _conclude(journal: Journal, reports: list[pytest.TestReport], problem: str | None) -> None:
    if problem or not reports:
        raise RuntimeError(f"the isolated test's process {problem or 'ran nothing'}\n\n{journal.read_output()}")
    for report in reports:
        if report.failed and journal.read_output().strip():
            report.sections.append(("Captured output of the isolated process", journal.read_output()))


def _order(item: pytest.Item, switches: Sequence[str]) -> Order:
    config = item.config
    without_coverage = ["--no-cov"] if config.pluginmanager.hasplugin("_cov") else []
    ini = ["-c", str(config.inipath)] if config.inipath else []
    return Order(
        nodeid=item.nodeid,
        file=str(item.path),
        path=list(map(str, sys.path)),
        arguments=[*without_coverage, *ini, f"--rootdir={config.rootpath}", *map(str, config.invocation_params.args)],
        switches=list(switches),
        explain=config.pluginmanager.hasplugin("gpucompat-failure-causes"),
        seat=state_of(config).seat,
    )
