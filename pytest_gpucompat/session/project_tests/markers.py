"""The markers, each read by calling a function with its signature."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import pytest

from ...matrix.conditions import Condition, gpu_named, met_on_any_gpu, parse_condition, unmet
from ...model.errors import ConditionError, DetectionError, did_you_mean
from ...suite.accepted_failures import names
from ...suite.plan import Case
from ..state import UNSUPPORTED, Runtime, runtime_of


@dataclass(frozen=True)
class Decision:
    skip: str | None = None
    xfail: pytest.MarkDecorator | None = None
    error: str | None = None
    checks: tuple[Case, ...] = ()


def apply_marks(item: pytest.Item, marks: Sequence[pytest.Mark]) -> None:
    runtime = runtime_of(item.config)
    decisions = [_decide(runtime, mark) for mark in marks]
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
        _require_checks(runtime, cases)


def _decide(runtime: Runtime, mark: pytest.Mark) -> Decision:
    # A parametrized test's items share one mark object. It is kept, so that its id stays its own.
    if id(mark) not in runtime.decisions:
        runtime.decisions[id(mark)] = mark, _decide_once(runtime, mark)
    return runtime.decisions[id(mark)][1]


def _decide_once(runtime: Runtime, mark: pytest.Mark) -> Decision:
    key = (mark.name, repr(mark.args), repr(mark.kwargs), runtime.matrix)
    if key not in runtime.decisions:
        try:
            runtime.decisions[key] = _reader_for(runtime, mark.name)(runtime, *mark.args, **mark.kwargs)
        except (ConditionError, DetectionError, TypeError) as error:
            message = str(error).replace(f"_{mark.name.partition('_')[2]}() ", "")
            runtime.decisions[key] = Decision(error=f"{mark.name}: {message}")
    return runtime.decisions[key]


def skip_at_the_test(reason: str) -> BaseException:
    skip = pytest.skip.Exception(reason)
    skip._use_item_location = True  # Otherwise the summary points into the plugin.
    return skip


def _requires(
    runtime: Runtime,
    /,
    *conditions: str,
    gpu: str | None = None,
    check: str | Sequence[str] = (),
    reason: str | None = None,
) -> Decision:
    parsed = _parse(runtime, conditions, gpu, allow_none=bool(check))
    cases = [case for family in ([check] if isinstance(check, str) else check) for case in _family(runtime, family)]
    problems = unmet(parsed, runtime.matrix)
    if check and (UNSUPPORTED or runtime.device == "cpu"):
        found = "--gpucompat-device=cpu" if runtime.settings.device == "cpu" else "no GPU"
        problems.append(UNSUPPORTED or f"needs the {check} check to pass on a GPU, found {found}")
    if problems:
        return Decision(skip=_with_reason(reason, "; ".join(problems)))
    return Decision(checks=tuple(cases))


def _skipif(runtime: Runtime, /, *conditions: str, gpu: str | None = None, reason: str | None = None) -> Decision:
    found = met_on_any_gpu(_parse(runtime, conditions, gpu), runtime.matrix)
    return Decision(skip=_with_reason(reason, found)) if found else Decision()


def _xfail(
    runtime: Runtime,
    /,
    *conditions: str,
    gpu: str | None = None,
    reason: str | None = None,
    raises: Any = None,
    strict: bool | None = None,
    run: bool = True,
) -> Decision:
    found = met_on_any_gpu(_parse(runtime, conditions, gpu), runtime.matrix)
    if not found:
        return Decision()
    strictness: dict[str, Any] = {} if strict is None else {"strict": strict}
    return Decision(xfail=pytest.mark.xfail(reason=_with_reason(reason, found), raises=raises, run=run, **strictness))


_READERS: dict[str, Callable[..., Decision]] = {
    "gpucompat_requires": _requires,
    "gpucompat_skipif": _skipif,
    "gpucompat_xfail": _xfail,
    "gpucompat_isolated": lambda *args, **kwargs: Decision(),
}


def _reader_for(runtime: Runtime, name: str) -> Callable[..., Decision]:
    if name in _READERS:
        return _READERS[name]
    registered = [line.split(":")[0].split("(")[0].strip() for line in runtime.config.getini("markers")]
    close = difflib.get_close_matches(name, _READERS, n=1, cutoff=0.85)
    if close and name not in registered:
        raise ConditionError(f"no such marker. Did you mean {close[0]!r}?")
    return lambda *args, **kwargs: Decision()


def _parse(runtime: Runtime, texts: Sequence[str], gpu: str | None, allow_none: bool = False) -> list[Condition]:
    conditions = [parse_condition(text, runtime.matrix) for text in texts]
    if gpu is not None:
        conditions.append(gpu_named(gpu))
    if not conditions and not allow_none:
        raise ConditionError("give at least one condition, such as 'gpus>=1'")
    return conditions


def _with_reason(reason: str | None, facts: str) -> str:
    return f"{reason} ({facts})" if reason else facts


def _family(runtime: Runtime, family: str) -> list[Case]:
    cases = runtime.cases("cuda")
    chosen = [case for case in cases if names(str(family), case.name)]
    if not chosen:
        families = sorted({case.name.partition("-")[0] for case in cases})
        raise ConditionError(f"no check is named {family!r}.{did_you_mean(str(family), families)}")
    return [case for case in chosen if runtime.within_level(case)] or chosen


def _require_checks(runtime: Runtime, cases: list[Case]) -> None:
    from ...report.terminal import failure_text

    key = tuple(case.id for case in cases)
    if key not in runtime.decisions:
        runtime.decisions[key] = [row for _, rows in runtime.suite().run(cases) for row in rows]
    rows = runtime.decisions[key]
    failed = [row for row in rows if row.outcome == "failed"]
    if failed:
        pytest.fail(f"this test needs {failed[0].id}, which failed: {failure_text(failed[:1])}", pytrace=False)
    for family in dict.fromkeys(case.id.partition("-")[0] for case in cases):
        own = [row for row in rows if row.id.partition("-")[0] == family]
        if not any(row.verified for row in own):
            raise skip_at_the_test(f"needs {family} to pass, but it skipped: {own[0].reason}")
