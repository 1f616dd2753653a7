"""The script that runs one `gpucompat_isolated` test, with the options of the pytest that started it."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
from typing import Any, Generator

if __name__ == "__main__":
    with open(os.path.join(sys.argv[1], "order")) as stream:
        sys.path[:] = json.load(stream)["path"]

import pytest

from pytest_gpucompat.session.early_arguments import ISOLATED_CHILD

# What belongs to the session as a whole, and not to one test of it.
_SWITCHED_OFF: dict[str, Any] = {
    **dict.fromkeys(("numprocesses", "xmlpath", "htmlpath", "report_log", "pastebin"), None),
    **dict.fromkeys(("lf", "failedfirst", "stepwise", "cacheclear", "usepdb", "trace", "distload", "pyargs"), False),
    **dict.fromkeys(("gpucompat", "gpucompat_only", "gpucompat_require", "gpucompat_report"), None),
    **dict.fromkeys(("gpucompat_baseline", "gpucompat_target"), None),
    "dist": "no",
    "tx": [],
    "maxfail": 0,
}


class OneTest:
    def __init__(self, folder: str, order: dict[str, Any]) -> None:
        self.__name__ = ISOLATED_CHILD  # What pytest registers it as.
        self.folder, self.order = folder, order
        self._item: pytest.Item | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        from pytest_gpucompat.isolation.journal import Journal
        from pytest_gpucompat.session.project_tests.failure_causes import FailureCauses

        self._config, self._journal = config, Journal(self.folder)
        vars(config.option).update({name: value for name, value in _SWITCHED_OFF.items() if name in config.option})
        config.option.log_file = os.devnull
        config.option.basetemp = os.path.join(self.folder, "tmp")
        config.option.no_header = True
        config.option.gpucompat_isolated_seat = self.order["seat"]
        config.args[:] = [self.order["file"]]
        if self.order["explain"]:
            config.pluginmanager.register(FailureCauses())
        yield

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.nodeid.split("@")[0] == self.order["nodeid"].split("@")[0] and self.order["nodeid"].startswith(
            item.nodeid
        ):
            self._item = item  # xdist's loadgroup appends "@group" to an id.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.__stderr__)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if self._item is None:
            print(f"{self.order['nodeid']} was not collected in a fresh process; is its id the same every time?")
            os._exit(4)
        self._journal.write("started")
        self._config.hook.pytest_runtest_protocol(item=self._item, nextitem=None)
        self._journal.write("finished")
        os._exit(0)  # Ending the session would overwrite the caller's caches and report files.

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._journal.write("report", report={**data, "nodeid": self.order["nodeid"]})


def main(folder: str) -> int:
    with open(os.path.join(folder, "order")) as stream:
        order = json.load(stream)
    faulthandler.register(signal.SIGUSR1, os.dup(2))
    # What is captured dies with the process, unless it is passed on too.
    without_coverage = ["--no-cov"] if order["without_coverage"] else []
    arguments = ["--capture=tee-sys", *without_coverage, *order["arguments"]]
    return pytest.main(arguments, plugins=[OneTest(folder, order)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
