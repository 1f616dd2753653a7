"""Adding the checks to a session, ahead of the project's tests."""

from __future__ import annotations

from typing import Any, Generator, Iterator

import pytest

from ..errors import did_you_mean
from ..report.model import ID_PREFIX
from ..suite.accepted import names
from ..suite.coverage import BASELINE
from ..suite.plan import Case, requirement_cases
from .items import NODE, CheckItem, Checks
from .results import Results
from .runtime import Runtime

_MARKS_THAT_EXCUSE = ("skip", "skipif", "xfail")


class Collection:
    def __init__(self, runtime: Runtime, results: Results, checks_on: bool) -> None:
        self._runtime = runtime
        self._results = results
        self._checks_on = checks_on
        self._only = runtime.settings.only
        self._pasted: list[str] = []
        self._items: list[CheckItem] = []
        self._dropped_openly: set[pytest.Item] = set()
        self._left_out: list[str] = []
        # Stand-ins for the baseline's checks that no longer exist, to learn whether this run would select them.
        self._gone: list[CheckItem] = []

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, None, None]:
        arguments = session.config.args
        self._pasted = [str(each)[len(ID_PREFIX) :] for each in arguments if str(each).startswith(ID_PREFIX)]
        arguments[:] = [each for each in arguments if not str(each).startswith(ID_PREFIX)]
        self._only = self._only or bool(self._pasted and not arguments)
        yield

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_make_collect_report_without_the_project(self, collector: pytest.Collector) -> Any:
        if self._only and isinstance(collector, pytest.Session):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if isinstance(collector, pytest.Session) and report.passed:
            # Collected last, when every conftest has registered its checks.
            checks = Checks.from_parent(collector, name=NODE, nodeid=NODE)
            checks.make_items = self._make_items
            report.result = [*report.result, checks]

    def _make_items(self, parent: Checks) -> Iterator[CheckItem]:
        try:
            cases = self._select()
        except pytest.UsageError as error:
            raise parent.CollectError(str(error)) from None
        self._items = [CheckItem.create(parent, case, self._results.rows) for case in cases]
        known = {*self._left_out, *(case.id for case in cases)}
        for name in (self._runtime.covered_by_baseline or ()) if self._checks_on else ():
            if name not in known:
                self._gone.append(CheckItem.create(parent, Case(name[len(ID_PREFIX) :], "cpu"), self._results.rows))
        yield from self._items

    def _select(self) -> list[Case]:
        runtime = self._runtime
        required = runtime.settings.required if self._checks_on else ()
        requirements = requirement_cases(required, needs_gpu=runtime.settings.device == "cuda")
        if not self._checks_on:
            return requirements
        cases = runtime.cases(runtime.device)
        known = [case.name for case in (*requirements, *cases, BASELINE)]
        for pattern in self._pasted:
            if not any(names(pattern, name) for name in known):
                problem = f"no check is named {ID_PREFIX}{pattern} with device {runtime.device}."
                raise pytest.UsageError(problem + did_you_mean(pattern, known))
        chosen = [case for case in cases if self._wanted(case)]
        self._left_out = [case.id for case in cases if case not in chosen]
        return requirements + chosen + [BASELINE] * (runtime.covered_by_baseline is not None)

    def _wanted(self, case: Case) -> bool:
        within_level = self._runtime.within_level(case)
        if not self._pasted:
            return within_level
        return case.name in self._pasted or (within_level and any(names(each, case.name) for each in self._pasted))

    @pytest.hookimpl(tryfirst=True)
    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._dropped_openly.update(items)
        if isinstance(items, list):  # Requirements come back and stand-ins never ran, so pytest counts neither.
            ours = [item for item in items if isinstance(item, CheckItem)]
            uncounted = {item for item in ours if item.case.required or item in self._gone}
            items[:] = [item for item in items if item not in uncounted]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        kept = set(session.items)
        # A project's hook that keeps only its own kind of test did not mean to switch the checks off.
        lost = [item for item in self._items if item not in kept and item not in self._dropped_openly]
        only_last_failed = session.config.getoption("lf", False) and self._dropped_openly
        gone = [item for item in self._gone if self._wanted(item.case) and not only_last_failed]
        kept.update(_selected([*lost, *gone], session.config))
        checks = [item for item in self._items if item in kept or item.case.required]
        for item in checks:
            if item.case.required:
                item.own_markers[:] = [mark for mark in item.own_markers if mark.name not in _MARKS_THAT_EXCUSE]
        session.items[:] = [*checks, *(item for item in session.items if not isinstance(item, CheckItem))]
        dropped = [item for item in (*self._items, *self._gone) if item not in kept and not item.case.required]
        runnable = [item.case for item in checks if not item.get_closest_marker("skip")]
        self._results.expect(runnable, self._left_out + [item.case.id for item in dropped])


def _selected(items: list[pytest.Item], config: pytest.Config) -> list[pytest.Item]:
    """Those that -k, -m and --deselect leave."""
    for selector in ("mark", "main") if items else ():
        plugin: Any = config.pluginmanager.get_plugin(selector)
        plugin.pytest_collection_modifyitems(items=items, config=config)
    return items
