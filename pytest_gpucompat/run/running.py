"""A run of the checks, from settings to rows. It prints nothing and writes no report."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from itertools import chain
from typing import Callable, Generator, Mapping, Sequence, Union

from ..binaries.discovery import plan_audits
from ..matrix.facts import host_name
from ..model.masking import mask_rows
from ..model.reports import HostRecord, Row
from ..model.words import DeviceKind
from .baseline import BASELINE, Expectations, SpeedLimits, coverage_row
from .environment import Environment
from .plan import Case
from .registry import built_in_checks
from .runner import Finished
from .selection import CheckChoice, Selection, select
from .settings import GivenValues, read_settings


@dataclass(frozen=True)
class HostDescribed:
    """The first event: the GPUs, driver and libraries are known."""

    record: HostRecord


@dataclass(frozen=True)
class ChecksSelected:
    """The second event: these ids will be checked. The other fields are those of `Selection`."""

    ids: list[str]
    left_out: list[str]
    unchecked: list[str]


@dataclass(frozen=True)
class CheckProgress:
    """A line for the user, about something that takes long."""

    text: str


@dataclass(frozen=True)
class CheckFinished:
    """The final rows of one id."""

    id: str
    rows: list[Row]


RunEvent = Union[HostDescribed, ChecksSelected, CheckProgress, CheckFinished]


def run_checks(
    environment: Environment, choice: CheckChoice, expected: Expectations, send: Callable[[RunEvent], None]
) -> None:
    """Select and run the checks, and send an event for each step. Raise OptionError for a bad id or check."""
    _prepare_while_gpus_are_detected(environment)
    send(HostDescribed(environment.describe_host()))
    selection = select(environment, choice, expected)
    send(ChecksSelected([case.id for case in selection.chosen], selection.left_out, selection.unchecked))
    arrivals = run_selection(environment, selection, expected, lambda text: send(CheckProgress(text)))
    with contextlib.closing(arrivals):
        for case, rows in arrivals:
            send(CheckFinished(case.id, rows))


def _prepare_while_gpus_are_detected(environment: Environment) -> None:
    """Do the slow parts of planning that need no GPU facts. Both keep their results, and no check starts before."""
    built_in_checks()
    next(plan_audits(environment.matrix, (), DeviceKind.CPU), None)  # It reads the headers of all installed binaries.


def run_selection(
    environment: Environment,
    selection: Selection,
    expected: Expectations,
    announce: Callable[[str], None],
    finished: Mapping[str, list[Row]] | None = None,
) -> Generator[Finished, None, None]:
    """Run the chosen cases, and yield each with its rows as soon as they are final and free of secrets.

    `finished` has the rows, by id, of the cases that need not run again.
    """
    rows_by_id = dict(finished or {})
    limits = SpeedLimits(environment, expected)
    waiting = [case for case in selection.chosen if case.id not in rows_by_id]
    checks = [case for case in waiting if case is not BASELINE and not limits.is_floor(case)]
    planned = {_as_it_runs(case, expected): case for case in checks}
    for case_that_ran, rows in environment.runner_for_checks(announce).run(list(planned)):
        case = planned[case_that_ran]
        limits.apply(case, rows)
        mask_rows(rows)
        rows_by_id[case.id] = rows
        yield case, rows
    for case in filter(limits.is_floor, waiting):
        yield case, [limits.floor_row(case, chain.from_iterable(rows_by_id.values()))]
    if BASELINE in waiting:
        left_out = set(selection.left_out)
        covered = [name for name in expected.covered or () if name not in left_out]
        yield BASELINE, [coverage_row(covered, rows_by_id, environment.host)]


def _as_it_runs(case: Case, expected: Expectations) -> Case:
    """A workload that the baseline has is compared with it, and so does not try alternatives."""
    if case.workload and any(step.check == case.id and step.timed_on for step in expected.workloads.steps):
        from .workloads import without_advice

        return without_advice(case)
    return case


# What `OtherPython.call` is given, for `gpucompat check --python`.


def send_host_name(send: Callable[[str], None]) -> None:
    send(host_name())


def start_and_run_checks(
    given: GivenValues,
    program: Sequence[str],
    choice: CheckChoice,
    expected: Expectations,
    send: Callable[[RunEvent], None],
) -> None:
    """Make the whole run in this Python. The settings are read here, since conditions depend on what is installed."""
    with contextlib.closing(Environment(read_settings(given), os.getcwd(), program)) as environment:
        environment.start()
        run_checks(environment, choice, expected, send)
