"""Run cases and turn their outcomes into report rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Generator, Iterator, List, Sequence, Tuple

from ..errors import DetectionError
from ..isolation.engine import Engine
from ..isolation.jobs import Boot, Job, Join, Outcome
from ..matrix.conditions import Condition, unmet
from ..matrix.facts import Matrix
from ..report.model import Finding, Row
from .accepted import Accepted
from .placement import Placement, place
from .plan import Case

Finished = Tuple[Case, List[Row]]


@dataclass
class Suite:
    engine: Engine
    matrix: Matrix
    boot: Boot
    host: str
    reproduce: Callable[[Case], str]
    required: Sequence[Condition] = ()
    accepted: Sequence[Accepted] = ()
    join: Join | None = None
    # Every outcome so far. A job that is in here does not run again.
    outcomes: dict[Job, Outcome] = field(default_factory=dict)

    def run(self, cases: Sequence[Case]) -> Generator[Finished, None, None]:
        """Give each case's rows as soon as they are final."""
        placed = {case: place(case, self.matrix, self.boot, self.join) for case in cases if case.check}
        for case in cases:
            if not case.check:
                yield case, [self._requirement_row(case)]
        yield from self.run_placed(placed)

    def run_placed(self, placed: dict[Case, list[Placement]]) -> Iterator[Finished]:
        waiting = dict(placed)
        jobs = dict.fromkeys(
            job for case in placed for job in _jobs(placed[case]) if job not in self.outcomes
        )
        yield from self._take_unfailed(waiting)
        for job, outcome in self.engine.run(list(jobs), self.matrix.hardware.gpus):
            self.outcomes[job] = outcome
            yield from self._take_unfailed(waiting)
        # Failures wait for the rest, since one may be the root of others.
        roots: dict[str, str] = {}
        for case, placements in waiting.items():
            yield case, self._rows(case, placements, roots)

    def _take_unfailed(self, waiting: dict[Case, list[Placement]]) -> Iterator[Finished]:
        for case, placements in list(waiting.items()):
            outcomes = [self.outcomes.get(job) for job in _jobs(placements)]
            if all(outcome and outcome.status != "failed" for outcome in outcomes):
                yield case, self._rows(case, waiting.pop(case), {})

    def _rows(self, case: Case, placements: list[Placement], roots: dict[str, str]) -> list[Row]:
        accepted = next((entry for entry in self.accepted if entry.covers(case, self.matrix)), None)
        return [
            self._row(case, placement, device, accepted, roots)
            for placement in placements
            for device in placement.devices
        ]

    def _row(
        self, case: Case, placement: Placement, device: str, accepted: Accepted | None, roots: dict[str, str]
    ) -> Row:
        outcome = self.outcomes[placement.job] if placement.job else Outcome("skipped", placement.skip or "")
        row = Row(case.id, self.host, device, outcome.status, round(outcome.seconds, 3), case.kind)
        row.reason, row.details = outcome.message or None, dict(outcome.details)
        row.findings = [Finding(**finding) for finding in outcome.findings]
        optional = row.details.pop("optional", placement.optional)
        if outcome.status == "failed":
            if outcome.root and not accepted and roots.setdefault(outcome.message, case.id) != case.id:
                row.outcome, row.reason, row.findings = (
                    "skipped",
                    f"not run: see {roots[outcome.message]}",
                    [],
                )
                return row
            row.findings = row.findings or [
                Finding("unknown", confidence="possible", evidence=[outcome.message])
            ]
            row.error = outcome.raw_error or None
        elif outcome.status == "skipped" and not optional:
            self._refuse_required_skip(case, row)
        if row.outcome == "failed":
            row.reproduce = self.reproduce(case)
        if accepted and outcome.status == "failed":
            row.outcome, row.reason = "xfailed", f"{accepted.reason} ({row.reason})"
        elif accepted and outcome.status == "passed":
            row.outcome, row.reason = "xpassed", accepted.reason
        return row

    def _refuse_required_skip(self, case: Case, row: Row) -> None:
        # An absent library has already failed its requirement, and once is enough.
        required = {
            self.matrix.library(each.name) for each in self.required if each.is_library and not each.negated
        }
        for condition in case.conditions:
            library = self.matrix.library(condition.name) if condition.is_library else None
            if library and library in required:
                evidence = [
                    f"{library.name} is required, so its checks may not skip",
                    f"skipped: {row.reason}",
                ]
                fix = f"Provide what the check needs, or stop requiring {condition.name}."
                row.findings = [
                    Finding("requirement-unmet", culprit=library.name, evidence=evidence, fix=fix)
                ]
                row.outcome, row.reason = "failed", f"{evidence[0]}: {row.reason}"
                return

    def _requirement_row(self, case: Case) -> Row:
        row = Row(case.id, self.host, "cpu", "passed", kind=case.kind)
        try:
            problems = unmet(case.conditions, self.matrix)
        except DetectionError as error:
            problems = [f"needs {case.conditions[0]}, but {error}"]
        if problems:
            row.outcome, row.reason, row.reproduce = "failed", "; ".join(problems), self.reproduce(case)
            fix = f"Run where {case.conditions[0]} holds, or drop the requirement."
            row.findings = [Finding("requirement-unmet", evidence=problems, fix=fix)]
        return row


def _jobs(placements: list[Placement]) -> list[Job]:
    return [placement.job for placement in placements if placement.job]
