"""The markers: decide each in the process that runs the test, and count the marked tests that ran."""

from __future__ import annotations

import difflib
from collections import Counter
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import pytest

from ...matrix.conditions import Condition, gpu_named, met_on_any_gpu, parse_condition, unmet
from ...matrix.facts import Matrix
from ...model.findings import ConditionError, DetectionError, did_you_mean
from ...model.reports import Row
from ...model.words import DeviceKind, Outcome
from ...report.terminal import failure_text
from ...report.wording import RAN, marked_test_lines
from ...run.plan import Case, id_matches
from ..state import UNSUPPORTED, SessionState, once_per_session, skip_at_the_test, state_of


def apply_marks(item: pytest.Item, marks: Sequence[pytest.Mark]) -> None:
    evaluator = _evaluator_of(item.config)
    decisions = [evaluator.decide(mark) for mark in marks]
    for decision in decisions:
        if decision.error:
            pytest.fail(decision.error, pytrace=False)
    for decision in decisions:
        if decision.skip:
            raise skip_at_the_test(decision.skip)
        if decision.xfail:
            item.add_marker(decision.xfail)
    cases = [case for decision in decisions for case in decision.checks]
    if cases and not item.get_closest_marker("skip"):
        _require_checks(cases, evaluator.rows_of(cases))


def count_marked_tests(terminalreporter: pytest.TerminalReporter | None) -> dict[str, int]:
    """In the process that talks to the user: count the marked tests that ran, and those skipped for each reason.

    The counts are shown so that none skips its way to green unseen.
    """
    if terminalreporter is None:
        return {}
    outcomes, names = {}, set(READERS)
    for reports in terminalreporter.stats.values():
        for report in reports:
            marked = isinstance(report, pytest.TestReport) and not names.isdisjoint(report.keywords)
            if marked and (report.when == "call" or report.skipped):
                outcome = report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else RAN
                outcomes[report.nodeid, getattr(report, "node", None)] = outcome.replace("Skipped", "skipped", 1)
    return dict(Counter(outcomes.values()))


def print_marked_tests(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.section("gpucompat")
    terminalreporter.line("\n".join(marked_test_lines(count_marked_tests(terminalreporter))))


@dataclass(frozen=True)
class _Decision:
    skip: str | None = None
    xfail: pytest.MarkDecorator | None = None
    error: str | None = None
    checks: tuple[Case, ...] = ()


class _MarkEvaluator:
    """Evaluates marks and caches the results, so that ten thousand tests with one mark cost one evaluation."""

    def __init__(self, config: pytest.Config) -> None:
        self._state = state_of(config)
        # A parametrized test's items share one mark object. It is kept, so that its id stays its own.
        self._by_id: dict[int, tuple[pytest.Mark, _Decision]] = {}
        self._by_text: dict[tuple[str, str, str, Matrix], _Decision] = {}
        self._rows: dict[tuple[str, ...], list[Row]] = {}

    def decide(self, mark: pytest.Mark) -> _Decision:
        if id(mark) not in self._by_id:
            key = (mark.name, repr(mark.args), repr(mark.kwargs), self._state.matrix)
            if key not in self._by_text:
                self._by_text[key] = _read_mark(self._state, mark)
            self._by_id[id(mark)] = mark, self._by_text[key]
        return self._by_id[id(mark)][1]

    def rows_of(self, cases: list[Case]) -> list[Row]:
        key = tuple(case.id for case in cases)
        if key not in self._rows:
            self._rows[key] = [row for _, rows in self._state.runner().run(cases) for row in rows]
        return self._rows[key]


_evaluator_of = once_per_session(_MarkEvaluator)


def _read_mark(state: SessionState, mark: pytest.Mark) -> _Decision:
    """Decide a mark by calling the function that has its signature."""
    try:
        return _reader_for(state, mark.name)(state, *mark.args, **mark.kwargs)
    except (ConditionError, DetectionError, TypeError) as error:
        message = str(error).replace(f"_{mark.name.partition('_')[2]}() ", "")  # Python names the reader.
        return _Decision(error=f"{mark.name}: {message}")


def _requires(
    state: SessionState,
    /,
    *conditions: str,
    gpu: str | None = None,
    check: str | Sequence[str] = (),
    reason: str | None = None,
) -> _Decision:
    parsed = _parse(state, conditions, gpu, allow_none=bool(check))
    cases = [case for family in ([check] if isinstance(check, str) else check) for case in _family(state, family)]
    problems = unmet(parsed, state.matrix)
    if check and (UNSUPPORTED or state.device == DeviceKind.CPU):
        found = "--gpucompat-device=cpu" if state.settings.device == DeviceKind.CPU else "no GPU"
        problems.append(UNSUPPORTED or f"needs the {check} check to pass on a GPU, found {found}")
    if problems:
        return _Decision(skip=_with_reason(reason, "; ".join(problems)))
    return _Decision(checks=tuple(cases))


def _skipif(state: SessionState, /, *conditions: str, gpu: str | None = None, reason: str | None = None) -> _Decision:
    found = met_on_any_gpu(_parse(state, conditions, gpu), state.matrix)
    return _Decision(skip=_with_reason(reason, found)) if found else _Decision()


def _xfail(
    state: SessionState,
    /,
    *conditions: str,
    gpu: str | None = None,
    reason: str | None = None,
    raises: type[BaseException] | tuple[type[BaseException], ...] | None = None,
    strict: bool | None = None,
    run: bool = True,
) -> _Decision:
    found = met_on_any_gpu(_parse(state, conditions, gpu), state.matrix)
    if not found:
        return _Decision()
    options: dict[str, Any] = {"reason": _with_reason(reason, found), "raises": raises, "run": run}
    if strict is not None:  # Otherwise the project's own default holds.
        options["strict"] = strict
    return _Decision(xfail=pytest.mark.xfail(**options))


def _verify(state: SessionState, /, *, save_tensors: bool = False) -> _Decision:
    from .verified_tests import register_verification  # Late, since no other marker needs it.

    register_verification(state.config)
    return _Decision()


def _nothing_to_decide(*arguments: object, **options: object) -> _Decision:
    return _Decision()


READERS: dict[str, Callable[..., _Decision]] = {
    "gpucompat_requires": _requires,
    "gpucompat_skipif": _skipif,
    "gpucompat_xfail": _xfail,
    "gpucompat_verify": _verify,
    "gpucompat_isolated": _nothing_to_decide,
    "gpucompat_distributed": _nothing_to_decide,
}


def _reader_for(state: SessionState, name: str) -> Callable[..., _Decision]:
    if name in READERS:
        return READERS[name]
    registered = [line.split(":")[0].split("(")[0].strip() for line in state.config.getini("markers")]
    close = difflib.get_close_matches(name, READERS, n=1, cutoff=0.85)
    if close and name not in registered:
        raise ConditionError(f"no such marker. Did you mean {close[0]!r}?")
    return _nothing_to_decide


def _parse(state: SessionState, texts: Sequence[str], gpu: str | None, allow_none: bool = False) -> list[Condition]:
    conditions = [parse_condition(text, state.matrix) for text in texts]
    if gpu is not None:
        conditions.append(gpu_named(gpu))
    if not conditions and not allow_none:
        raise ConditionError("give at least one condition, such as 'gpus>=1'")
    return conditions


def _with_reason(reason: str | None, facts: str) -> str:
    return f"{reason} ({facts})" if reason else facts


def _family(state: SessionState, family: str) -> list[Case]:
    from ...run.selection import within_level  # Late, since most marks name no check.

    cases = state.cases(DeviceKind.CUDA)
    chosen = [case for case in cases if id_matches(str(family), case.name)]
    if not chosen:
        families = sorted({case.name.partition("-")[0] for case in cases})
        raise ConditionError(f"no check is named {family!r}.{did_you_mean(str(family), families)}")
    return [case for case in chosen if within_level(case, state.settings)] or chosen


def _require_checks(cases: list[Case], rows: list[Row]) -> None:
    failed = [row for row in rows if row.outcome == Outcome.FAILED]
    if failed:
        pytest.fail(f"this test needs {failed[0].id}, which failed: {failure_text(failed[:1])}", pytrace=False)
    for family in dict.fromkeys(case.id.partition("-")[0] for case in cases):
        own = [row for row in rows if row.id.partition("-")[0] == family]
        if not any(row.verified for row in own):
            raise skip_at_the_test(f"needs {family} to pass, but it skipped: {own[0].reason}")
