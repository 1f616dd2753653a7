"""What a run is held to: the coverage and the speeds of an earlier report, and the user's floors."""

from __future__ import annotations

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Iterable, Mapping, Sequence

from ..model.findings import Finding, ReportError, did_you_mean
from ..model.reports import BASELINE_ID, BLOCKED_BY, FLOOR_PREFIX, ID_PREFIX, HostRecord, Report, Row, overall_outcome
from ..model.words import Blame, DeviceKind, Outcome
from ..options import OptionError, spelled
from ..report.diff import covered_everywhere
from ..report.measurements import MeasuredValue, Quantity, References, format_amount, measurements_of_row
from ..report.reading import read_report
from ..report.slowdowns import Floor, judge_against_baseline, judge_against_floor, judge_against_peers
from ..report.wording import list_some, short_id
from ..report.workload_calls import STEP_RATE, EarlierSteps, change_warnings, replayed_step, replayed_steps
from .environment import Environment
from .plan import Case
from .report_files import path_for_host
from .settings import Settings

# It fails when a check that ran in the baseline now skips or is gone.
BASELINE = Case(BASELINE_ID[len(ID_PREFIX) :], DeviceKind.CPU, required=True)
# These rows are no checks, and are held to the baseline when the project's tests have run.
_OF_THE_PROJECTS_TESTS = ID_PREFIX + "verify-"
_MOST_LOST_LISTED = 12


def baseline_path(settings: Settings, host: str) -> Path | None:
    return path_for_host(settings.baseline, host) if settings.baseline else None


def read_baseline(settings: Settings, host: str) -> Report | None:
    """Return the baseline, or None if there is none yet. Raise OptionError if it cannot be used."""
    path = baseline_path(settings, host)
    if settings.accept and not (path and path.suffix.lower() == ".json"):
        raise OptionError(f"{spelled('accept')} needs {spelled('baseline')}=PATH.json, the file to replace")
    if not path and any(floor.is_share for floor in settings.floors):
        raise OptionError(f"{spelled('floor')}: a percentage needs {spelled('baseline')}=PATH")
    if not (path and os.path.lexists(path)):
        return None
    try:
        return read_report(path)
    except ReportError as error:
        raise OptionError(f"{spelled('baseline')}: {error}") from None


@dataclass(frozen=True)
class Expectations:
    """What the baseline expects of the checks. It is sent to where they run, which may be far from its file."""

    # The ids that this run has to cover too, or None if it is held to no baseline.
    covered: list[str] | None = None
    # The best measurements so far.
    references: References = field(default_factory=References)
    # The time and the error of each call of the baseline's workloads.
    workloads: EarlierSteps = field(default_factory=EarlierSteps)

    @classmethod
    def of(cls, baseline: Report | None, accept: bool = False) -> Expectations:
        if baseline is None:
            return cls()
        covered = [name for name in covered_everywhere(baseline) if not name.startswith(_OF_THE_PROJECTS_TESTS)]
        return cls(None if accept else covered, References.of(baseline), EarlierSteps(replayed_steps(baseline)))

    def to_json(self) -> str:
        references = self.references
        return json.dumps([self.covered, list(references.entries()), references.conditions, self.workloads.to_data()])

    @classmethod
    def from_json(cls, text: str) -> Expectations:
        covered, entries, conditions, workloads = json.loads(text)
        references = References((Quantity(*what), (host, device), value) for what, (host, device), value in entries)
        references.conditions = conditions
        return cls(covered, references, EarlierSteps.from_data(workloads))


def coverage_row(covered: Sequence[str], rows: Mapping[str, list[Row]], host: str) -> Row:
    """Make the baseline's row. `rows` are this run's, by id. A check that another's failure blocked is not lost."""
    lost = []
    for name in covered:
        if name not in rows:
            lost.append(f"{name} is gone")
        elif overall_outcome(rows[name]) == Outcome.SKIPPED and BLOCKED_BY not in rows[name][0].details:
            lost.append(f"{name} now skips: {rows[name][0].reason}")
    if not lost:
        return Row.requirement_met(BASELINE_ID, host)
    from ..model.causes import finding  # A green run does not load the causes.

    evidence = lost[:_MOST_LOST_LISTED]
    if len(lost) > _MOST_LOST_LISTED:
        evidence.append(f"and {len(lost) - _MOST_LOST_LISTED} more")
    reason = f"lost coverage: {len(lost)} of the baseline's checks did not run"
    return Row.failure(BASELINE_ID, host, reason, [finding("coverage-lost", None, evidence)])


def floor_cases(floors: Iterable[Floor]) -> list[Case]:
    """Plan a case for each floor, which fails if nothing was measured that it applies to."""
    names = dict.fromkeys(map(_floor_case_name, floors))
    return [Case(name, DeviceKind.CPU, required=True) for name in names]


def _floor_case_name(floor: Floor) -> str:
    return short_id(FLOOR_PREFIX) + re.sub(r"[^!-~]", "-", str(floor))


class SpeedLimits:
    """Holds the measurements of one run's checks to the baseline, to each other and to the user's floors."""

    def __init__(self, environment: Environment, expected: Expectations) -> None:
        self._environment = environment
        self._references = expected.references
        self._workloads = expected.workloads
        self._accepting = environment.settings.accept
        self._floors = {_floor_case_name(floor): floor for floor in environment.settings.floors}

    def is_floor(self, case: Case) -> bool:
        return case.required and case.name in self._floors

    def apply(self, case: Case, rows: Sequence[Row]) -> None:
        """Add warnings to the rows of one check where it was slow, or fail them."""
        measurements = self._measurements(rows)
        if not self._accepting:
            unexplained = [measurement for measurement in measurements if not self._judge_calls(measurement)]
            judge_against_baseline(unexplained, self._references)
        judge_against_peers(measurements, may_fail=True)
        for row in rows:
            own = [measurement for measurement in measurements if measurement.row is row]
            options = self._apply_floors(own)
            if row.outcome == Outcome.FAILED and not row.reproduce:
                row.reproduce = " ".join([self._environment.reproduce(case), *options])
            if not (self._accepting and all(measurement.is_trusted for measurement in own)):
                row.best = self._references.to_keep(row, own)

    def floor_row(self, case: Case, rows: Iterable[Row]) -> Row:
        """Make a floor's own row, from all the run's. A measurement under the floor fails its check's row, not this."""
        floor = self._floors[case.name]
        host = self._environment.host
        measurements = self._measurements(rows)
        named = [measurement for measurement in measurements if measurement.quantity.name == floor.name]
        if not named:
            names = list(dict.fromkeys(measurement.quantity.name for measurement in measurements))
            reason = f"the floor {floor} names nothing that this run measured"
            evidence = [reason, f"measured: {list_some(names, 20) or 'nothing'}.{did_you_mean(floor.name, names)}"]
            fix = f"Correct the name, or run the check that measures it: some need {spelled('level')}=full or a GPU."
            cause = Finding("requirement-unmet", blame=Blame.PROJECT, evidence=evidence, fix=fix)
            return Row.failure(case.id, host, reason, [cause])
        if floor.is_share and any(self._reference(measurement) is None for measurement in named):
            reason = f"the floor {floor} was not applied, because no baseline has a comparable measurement"
            return Row.requirement_met(case.id, host, reason)
        return Row.requirement_met(case.id, host)

    def _judge_calls(self, measurement: MeasuredValue) -> bool:
        """Warn of a workload's calls that changed. Return whether they, and not the device, explain a slower step."""
        row = measurement.row
        step = replayed_step(row, self._host) if measurement.quantity.name == STEP_RATE else None
        changes = self._workloads.changes_in(step) if step else []
        if not (step and changes):
            return False
        warnings = change_warnings(changes)
        row.findings = [*row.findings, *warnings]
        added_ms = sum(change.after.step_ms - change.before.step_ms for change in changes if change.is_slowdown)
        reference = self._reference(measurement)
        if not (reference and 0 < added_ms < step.step_ms):
            return False
        warnings[0].evidence.append(f"{measurement}, and the baseline's is {format_amount(reference)}")
        return not measurement._replace(value=1e3 / (step.step_ms - added_ms)).is_slow_against(reference)

    def _apply_floors(self, measurements: Sequence[MeasuredValue]) -> list[str]:
        """Fail the row of a measurement under a floor. Return the options that would make it fail again."""
        options = []
        for floor in self._floors.values():
            for measurement in measurements:
                reference = self._reference(measurement)
                if judge_against_floor(measurement, floor, reference):
                    # With a number in place of a share, so that the command needs no baseline.
                    absolute = Floor(floor.name, floor.limit(reference) or 0, is_share=False)
                    options.append(f"{spelled('floor')}={shlex.quote(str(absolute))}")
        return options

    def _measurements(self, rows: Iterable[Row]) -> list[MeasuredValue]:
        measurements = []
        for row in rows:
            if row.measurements:
                measurements += measurements_of_row(row, self._host)
        return measurements

    def _reference(self, measurement: MeasuredValue) -> float | None:
        if self._accepting:
            return None
        return self._references.lookup(measurement.quantity, (measurement.row.host, measurement.row.device))

    @cached_property
    def _host(self) -> HostRecord:
        return self._environment.describe_host()
