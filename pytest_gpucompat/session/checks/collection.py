"""In the process that collects: add the chosen checks ahead of the project's tests, even if those fail to collect."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Generator, Sequence

import pytest

from ...model.reports import ID_PREFIX
from ...model.words import DeviceKind
from ...options import OptionError
from ...run.plan import Case, requirement_cases
from ...run.selection import CheckChoice, Selection, select
from ..state import SessionState, expectations_of
from .items import NODE, CheckItem, Checks, RowSource

if TYPE_CHECKING:
    from pluggy import Result

_MARKS_THAT_EXCUSE = ("skip", "skipif", "xfail")

# In an expression of -k or -m.
_NEGATES_THE_CHECKS = re.compile(rf"\bnot\b.*\b{NODE}\b", re.IGNORECASE | re.DOTALL)
_NAMES_THE_CHECKS = re.compile(rf"\b{NODE}\b", re.IGNORECASE)


class Collection:
    """Makes an item of each selected case, and keeps other plugins from dropping or reordering them.

    Life cycle: it takes the checks' ids off the command line, collects the checks after the project's tests, puts them
    first, and at the end of the collection tells the `RowSource` what to run.
    """

    def __init__(self, state: SessionState, source: RowSource, checks_on: bool) -> None:
        self._state = state
        self._source = source
        self._checks_on = checks_on
        self._only = state.settings.only
        self._ids: list[str] = []
        self._collected = False
        self._chosen: list[CheckItem] = []
        self._dropped: list[CheckItem] = []
        self._selection = Selection([])
        self._counting_dropped = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, None, None]:
        arguments = session.config.args
        for argument in list(arguments):
            if str(argument).startswith(ID_PREFIX):
                self._ids.append(str(argument)[len(ID_PREFIX) :])
                arguments.remove(argument)
        self._only = self._only or bool(self._ids and not arguments)
        yield

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_make_collect_report_without_the_project(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if self._only and isinstance(collector, pytest.Session):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, Result[pytest.CollectReport], None]:
        report = (yield).get_result()
        if isinstance(collector, pytest.Session) and report.passed:
            # Collected last, when every conftest has registered its checks.
            report.result = [*report.result, self._collector(collector)]

    def _collector(self, session: pytest.Session) -> Checks:
        checks: Checks = Checks.from_parent(session, name=NODE, nodeid=NODE)
        checks.make_items = self._make_items
        return checks

    def _make_items(self, parent: Checks) -> list[CheckItem]:
        self._collected = True
        items: dict[Case, CheckItem] = {}

        def item_for(case: Case) -> CheckItem:
            if case not in items:
                items[case] = CheckItem.create(parent, case, self._source.rows)
            return items[case]

        def keep(cases: Sequence[Case]) -> list[Case]:
            return [item.case for item in _selected_by_options(list(map(item_for, cases)), parent.config, self._only)]

        if self._checks_on:
            choice = CheckChoice(tuple(self._ids), parent.config.getoption("keyword"))
            try:
                self._selection = select(self._state, choice, expectations_of(parent.config), keep)
            except (OptionError, pytest.UsageError) as error:
                raise parent.CollectError(str(error)) from None
        else:
            self._selection = Selection(requirement_cases((), self._state.settings.device == DeviceKind.CUDA))
        self._chosen = list(map(item_for, self._selection.chosen))
        self._dropped = list(map(item_for, self._selection.filtered_out))
        return [*self._chosen, *self._dropped]

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        if self._state.config.getoption("stepwise", False):  # It drops what stands before the last failure.
            self._put_checks_first(items)
        yield
        self._put_checks_first(items)  # For --lf, which looks next.

    def _put_checks_first(self, items: list[pytest.Item]) -> None:
        items[:] = [*self._chosen, *(item for item in items if not isinstance(item, CheckItem))]

    @pytest.hookimpl(tryfirst=True)
    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        if isinstance(items, list) and not self._counting_dropped:  # What others drop comes back.
            items[:] = [item for item in items if not isinstance(item, CheckItem)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._collected and session.testsfailed:  # An error ended the collection before the checks' turn.
            with contextlib.suppress(Checks.CollectError):
                self._collector(session).collect()
        elif self._dropped:
            self._counting_dropped = True
            session.config.hook.pytest_deselected(items=self._dropped)
        for item in self._chosen:
            if item.case.required:
                item.own_markers[:] = [mark for mark in item.own_markers if mark.name not in _MARKS_THAT_EXCUSE]
        self._put_checks_first(session.items)
        self._source.expect(self._selection, self._checks_on)


class CollectionErrors:
    """Runs the checks although the project's tests fail to collect, since a broken stack is a likely reason.

    It holds back what would end the session during collection, runs the checks, and then lets it end.
    """

    def __init__(self, in_worker: bool) -> None:
        self._in_worker = in_worker
        self._maxfail = 0
        self._usage_error: BaseException | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Result[object], None]:
        # pytest's own -x would end the session here, and cannot be taken back.
        option = session.config.option
        maxfail, option.maxfail = option.maxfail, 0
        self._maxfail = maxfail or 0
        outcome = yield
        option.maxfail = maxfail
        error = outcome.excinfo[1] if outcome.excinfo else None
        if isinstance(error, pytest.UsageError) and session.testsfailed and not self._in_worker:
            self._usage_error = error  # An id on the command line, in a module that does not import.
            session.testscollected = len(session.items)
            outcome.force_result(True)

    def _had_enough(self, session: pytest.Session) -> bool:
        return 0 < self._maxfail <= session.testsfailed

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if isinstance(collector, pytest.File) and self._had_enough(collector.session):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self._had_enough(session):
            session.items[:] = [item for item in session.items if isinstance(item, CheckItem)]
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        errors, option = session.testsfailed, session.config.option
        if self._in_worker or not errors or option.collectonly:
            return
        had_enough = self._had_enough(session)
        if option.continue_on_collection_errors and not (had_enough or self._usage_error):
            return
        count = sum(isinstance(item, CheckItem) for item in session.items)
        session.testscollected = count
        for place in range(count):
            following = session.items[place + 1] if place + 1 < count else None
            session.config.hook.pytest_runtest_protocol(item=session.items[place], nextitem=following)
            if session.shouldfail or session.shouldstop:
                break
        ending = session.Failed if had_enough else session.Interrupted
        raise self._usage_error or ending(f"{errors} {'error' if errors == 1 else 'errors'} during collection")


def asks_to_leave_checks_out(config: pytest.Config) -> bool:
    expressions = (config.getoption("keyword"), config.getoption("markexpr"))
    return bool(_deselected_prefixes(config)) or any(map(_NEGATES_THE_CHECKS.search, expressions))


def _selected_by_options(checks: Sequence[CheckItem], config: pytest.Config, only: bool) -> list[CheckItem]:
    """Return the checks that the run's own -k, -m, --deselect and --lf choose. Other plugins and hooks have no say.

    An expression that matches none was meant for the project's tests, if the run has any.
    """
    mark = config.pluginmanager.get_plugin("mark")
    assert mark  # pytest cannot run without it, and offers no other way to evaluate its expressions.
    kept = set(checks)
    for option, deselect in (("keyword", mark.deselect_by_keyword), ("markexpr", mark.deselect_by_mark)):
        matching = list(checks)
        try:
            deselect(matching, config)
        except pytest.UsageError:
            continue  # pytest reports the bad expression itself.
        if matching or only or _NAMES_THE_CHECKS.search(config.getoption(option)):
            kept.intersection_update(matching)
    prefixes = _deselected_prefixes(config)
    chosen = [item for item in checks if item in kept and not item.nodeid.startswith(prefixes)]
    if config.getoption("lf", False) and config.cache:
        failed = config.cache.get("cache/lastfailed", {})
        return [item for item in chosen if item.nodeid in failed] or chosen
    return chosen


def _deselected_prefixes(config: pytest.Config) -> tuple[str, ...]:
    """Return the values of --deselect that mean checks. `gpu` is a prefix of every id too, but means a folder."""
    prefixes = config.getoption("deselect") or ()
    return tuple(prefix for prefix in prefixes if prefix == NODE or prefix.startswith(ID_PREFIX))
