"""Run cases and turn their outcomes into report rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Callable, Generator, Iterator, List, Sequence, Tuple

from ..errors import DetectionError
from ..isolation.engine import Engine
from ..isolation.jobs import Boot, Job, Join, Outcome, startup_environ
from ..matrix.conditions import Condition, unmet
from ..matrix.facts import Matrix
from ..report.model import Finding, Row
from .accepted import Accepted
from .placement import Placement, place
from .plan import Case

if TYPE_CHECKING:
    from ..diagnosis.doctor import Diagnosis

BLOCKED = "not run: see "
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
    experiment_seconds: float = 0.0
    announce: Callable[[str], None] = print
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
        jobs = dict.fromkeys(job for case in placed for job in _jobs(placed[case]) if job not in self.outcomes)
        yield from self._take_unfailed(waiting)
        for job, outcome in self.engine.run(list(jobs), self.matrix.hardware.gpus):
            self.outcomes[job] = outcome
            yield from self._take_unfailed(waiting)
        # Failures wait for the rest, since one may be the root of others.
        diagnoses = self._diagnose(waiting) if waiting else {}
        roots: dict[str, str] = {}
        for case, placements in waiting.items():
            yield case, self._rows(case, placements, roots, diagnoses)

    def _diagnose(self, failed: dict[Case, list[Placement]]) -> dict[Job, Diagnosis]:
        from ..diagnosis.doctor import diagnose
        from ..diagnosis.experiments import Laboratory

        failures: dict[Job, Outcome] = {}
        to_try: dict[object, Job] = {}
        for case, placements in failed.items():
            for job in _jobs(placements):
                outcome = self.outcomes[job]
                if outcome.status == "failed":
                    failures[job] = outcome
                    # An audit has confirmed itself, and other hosts would not join a second attempt.
                    if not (job.join or self._acceptance(case) or (job.audit and not outcome.root)):
                        to_try.setdefault(outcome.message if outcome.root else job, job)
        audits = [outcome for job, outcome in self.outcomes.items() if job.audit and not outcome.root]
        audited = [Finding(**each) for outcome in audits for each in outcome.findings if each["severity"] == "error"]
        laboratory = None
        if to_try and self.experiment_seconds:
            self.announce(f"trying {len(to_try)} failed again, for up to {self.experiment_seconds:g} s")
            gpus = self.matrix.hardware.gpus
            laboratory = Laboratory(self.engine, gpus, self.experiment_seconds, startup_environ())
        return diagnose(failures, audited, self.matrix, laboratory, list(to_try.values()))

    def _acceptance(self, case: Case) -> Accepted | None:
        return next((entry for entry in self.accepted if entry.covers(case, self.matrix)), None)

    def _take_unfailed(self, waiting: dict[Case, list[Placement]]) -> Iterator[Finished]:
        for case, placements in list(waiting.items()):
            outcomes = [self.outcomes.get(job) for job in _jobs(placements)]
            if all(outcome and outcome.status != "failed" for outcome in outcomes):
                yield case, self._rows(case, waiting.pop(case), {}, {})

    def _rows(
        self, case: Case, placements: list[Placement], roots: dict[str, str], diagnoses: dict[Job, Diagnosis]
    ) -> list[Row]:
        rows, accepted = [], self._acceptance(case)
        for placement in placements:
            outcome = self.outcomes[placement.job] if placement.job else Outcome("skipped", placement.skip or "")
            row = Row(case.id, self.host, "", outcome.status, round(outcome.seconds, 3), case.kind)
            row.reason, row.details = outcome.message or None, dict(outcome.details)
            row.findings = [Finding(**each) for each in outcome.findings]
            row.details["loaded"] = outcome.facts.get("loaded", [])
            optional = row.details.pop("optional", placement.optional)
            if outcome.root and not accepted and roots.setdefault(outcome.message, case.id) != case.id:
                row.outcome, row.reason, row.findings = (
                    "skipped",
                    f"{BLOCKED}{roots[outcome.message]}",
                    [],
                )
            elif placement.job and outcome.status == "failed":
                diagnosis = diagnoses[placement.job]
                row.findings, row.intermittent = diagnosis.findings, diagnosis.intermittent
                row.error, row.details["loaded"] = outcome.raw_error or None, diagnosis.loaded
                row.details["facts"] = diagnosis.facts.lines()
            elif outcome.status == "skipped" and not optional:
                self._refuse_required_skip(case, row)
            if row.outcome == "failed":
                row.reproduce = self.reproduce(case)
            if accepted and outcome.status == "failed":
                row.outcome, row.reason = "xfailed", f"{accepted.reason} ({row.reason})"
            elif accepted and outcome.status == "passed":
                row.outcome, row.reason = "xpassed", accepted.reason
            rows += [replace(row, device=device) for device in placement.devices]
        return rows

    def _refuse_required_skip(self, case: Case, row: Row) -> None:
        # An absent library has already failed its requirement, and once is enough.
        required = {self.matrix.library(each.name) for each in self.required if each.is_library and not each.negated}
        for condition in case.conditions:
            library = self.matrix.library(condition.name) if condition.is_library else None
            if library and library in required:
                evidence = [
                    f"{library.name} is required, so its checks may not skip",
                    f"skipped: {row.reason}",
                ]
                fix = f"Provide what the check needs, or stop requiring {condition.name}."
                row.findings = [Finding("requirement-unmet", culprit=library.name, evidence=evidence, fix=fix)]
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
            if "gpus=0" in row.reason:
                from ..diagnosis.catalogue import finding

                cause = "cpu-only-build" if "CPU-only" in row.reason else "no-device"
                row.findings = [finding(cause, "torch" if "torch" in row.reason else None, problems)]
        return row


def _jobs(placements: list[Placement]) -> list[Job]:
    return [placement.job for placement in placements if placement.job]
