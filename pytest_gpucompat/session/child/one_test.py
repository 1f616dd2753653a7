"""The script that runs one `gpucompat_isolated` test, with the options of the pytest that started it."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
from typing import Generator

if __name__ == "__main__":
    with open(os.path.join(sys.argv[1], "order")) as stream:
        sys.path[:] = json.load(stream)["path"]

import pytest

from pytest_gpucompat.isolation.journal import Journal
from pytest_gpucompat.session.early_arguments import ISOLATED_CHILD
from pytest_gpucompat.session.isolated_messages import Finished, Order, Reported, Started
from pytest_gpucompat.session.messages import BRIEFING, Briefing
from pytest_gpucompat.session.project_tests.failure_causes import FailureCauses

# What belongs to the session as a whole, and not to one test of it.
_SWITCHED_OFF: dict[str, object] = {
    **dict.fromkeys(("numprocesses", "xmlpath", "htmlpath", "report_log", "pastebin"), None),
    **dict.fromkeys(("lf", "failedfirst", "stepwise", "cacheclear", "usepdb", "trace", "distload", "pyargs"), False),
    "dist": "no",
    "tx": [],
    "maxfail": 0,
}


class OneTest:
    def __init__(self, folder: str, order: Order) -> None:
        self.__name__ = ISOLATED_CHILD  # What pytest registers it as.
        self.folder, self.order = folder, order
        self._item: pytest.Item | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, None, None]:
        self._config, self._journal = config, Journal(self.folder)
        switched_off = {**_SWITCHED_OFF, **dict.fromkeys(self.order["switches"])}
        vars(config.option).update({name: value for name, value in switched_off.items() if name in config.option})
        config.option.log_file = os.devnull
        config.option.basetemp = os.path.join(self.folder, "tmp")
        config.option.no_header = True
        config.stash[BRIEFING] = Briefing(gpucompat_seat=self.order["seat"])
        config.args[:] = [self.order["file"]]
        if self.order["explain"]:
            config.pluginmanager.register(FailureCauses())
        yield

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        wanted = self.order["nodeid"]
        if item.nodeid.split("@")[0] == wanted.split("@")[0] and wanted.startswith(item.nodeid):
            self._item = item  # xdist's loadgroup appends "@group" to an id.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.__stderr__)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if self._item is None:
            print(f"{self.order['nodeid']} was not collected in a fresh process; is its id the same every time?")
            os._exit(4)
        self._journal.send(Started())
        self._config.hook.pytest_runtest_protocol(item=self._item, nextitem=None)
        self._journal.send(Finished())
        os._exit(0)  # Ending the session would overwrite the caller's caches and report files.

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._journal.send(Reported.of(self._config, report, self.order["nodeid"]))


def main(folder: str) -> int:
    with open(os.path.join(folder, "order")) as stream:
        order: Order = json.load(stream)
    faulthandler.register(signal.SIGUSR1, os.dup(2))
    # What is captured dies with the process, unless it is passed on too.
    arguments = ["--capture=tee-sys", *order["arguments"]]
    return pytest.main(arguments, plugins=[OneTest(folder, order)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
