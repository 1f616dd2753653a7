"""Run cases and turn their outcomes into report rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Callable, Generator, Iterator, List, Sequence, Tuple

from ..isolation.engine import Engine
from ..isolation.hangs import AFTER_A_HANG, Hangs
from ..isolation.jobs import Boot, Job, JobResult, Join, startup_environ
from ..matrix.conditions import Condition, gpu_obstacle, unmet
from ..matrix.facts import Matrix
from ..model.errors import DetectionError
from ..model.findings import Finding
from ..model.reports import Row
from .accepted_failures import Accepted
from .placement import Placement, place
from .plan import Case

if TYPE_CHECKING:
    from ..diagnosis.failed_jobs import Diagnosis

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
    outcomes: dict[Job, JobResult] = field(default_factory=dict)

    def run(self, cases: Sequence[Case]) -> Generator[Finished, None, None]:
        """Give each case's rows as soon as they are final."""
        placed = {case: place(case, self.matrix, self.boot, self.join) for case in cases if case.check}
        for case in cases:
            if not case.check:
                yield case, [self._requirement_row(case)]
        yield from self.run_placed(placed)

    def run_placed(self, placed: dict[Case, list[Placement]]) -> Iterator[Finished]:
        waiting = dict(placed)
        cases_of: dict[Job, list[Case]] = {}
        for case, placements in placed.items():
            for job in _jobs(placements):
                cases_of.setdefault(job, []).append(case)
        jobs = [job for job in cases_of if job not in self.outcomes]
        yield from self._take_unfailed(list(waiting), waiting)
        self.engine.hangs = Hangs()
        for job, outcome in self.engine.run(jobs, self.matrix.hardware.gpus):
            self.outcomes[job] = outcome
            yield from self._take_unfailed(cases_of[job], waiting)
        # Failures wait for the rest, since one may be the root of others.
        diagnoses = self._diagnose(waiting) if waiting else {}
        roots = self._hung(waiting)
        told: dict[object, str] = {}
        for case, placements in waiting.items():
            rows = self._rows(case, placements, roots, diagnoses)
            _refer_to_the_first_alike(rows, told)
            yield case, rows

    def _hung(self, failed: dict[Case, list[Placement]]) -> dict[str, str]:
        """By message, the check that waited out its deadline, to which those that were given up refer."""
        hung: dict[str, str] = {}
        for case, placements in failed.items():
            for outcome in (self.outcomes[job] for job in _jobs(placements)):
                if outcome.failure == "hang" and not outcome.root and not self._acceptance(case):
                    hung.setdefault(outcome.message, case.id)
        return hung

    def _diagnose(self, failed: dict[Case, list[Placement]]) -> dict[Job, Diagnosis]:
        from ..diagnosis.experiments import Laboratory
        from ..diagnosis.failed_jobs import diagnose

        failures: dict[Job, JobResult] = {}
        to_try: dict[object, Job] = {}
        for case, placements in failed.items():
            for job in _jobs(placements):
                outcome = self.outcomes[job]
                if outcome.status == "failed":
                    failures[job] = outcome
                    # An audit has confirmed itself, and other hosts would not join a second attempt.
                    if not self._acceptance(case) and _worth_another_try(job, outcome):
                        to_try.setdefault(outcome.message if outcome.root else job, job)
        audits = [outcome for job, outcome in self.outcomes.items() if job.audit and not outcome.root]
        audited = [Finding(**each) for outcome in audits for each in outcome.findings if each["severity"] == "error"]
        laboratory = None
        if to_try and self.experiment_seconds:
            seconds = min(self.experiment_seconds, self.engine.hangs.seconds_left)
            if seconds > 0:
                self.announce(f"trying {len(to_try)} failed again, for up to {round(seconds, 2):g} s")
            gpus = self.matrix.hardware.gpus
            laboratory = Laboratory(self.engine, gpus, self.experiment_seconds, startup_environ())
        return diagnose(failures, audited, self.matrix, laboratory, list(to_try.values()))

    def _acceptance(self, case: Case) -> Accepted | None:
        return next((entry for entry in self.accepted if entry.covers(case, self.matrix)), None)

    def _take_unfailed(self, cases: Sequence[Case], waiting: dict[Case, list[Placement]]) -> Iterator[Finished]:
        for case in cases:
            outcomes = [self.outcomes.get(job) for job in _jobs(waiting.get(case, []))]
            if case in waiting and all(outcome and outcome.status != "failed" for outcome in outcomes):
                yield case, self._rows(case, waiting.pop(case), {}, {})

    def _rows(
        self, case: Case, placements: list[Placement], roots: dict[str, str], diagnoses: dict[Job, Diagnosis]
    ) -> list[Row]:
        rows, accepted = [], self._acceptance(case)
        for placement in placements:
            outcome = self.outcomes[placement.job] if placement.job else JobResult("skipped", placement.skip or "")
            row = Row(case.id, self.host, "", outcome.status, round(outcome.seconds, 3), case.kind)
            row.reason, row.details = outcome.message or None, dict(outcome.details)
            row.findings = [Finding(**each) for each in outcome.findings]
            row.details["loaded"] = outcome.facts.get("loaded", [])
            optional = row.details.pop("optional", placement.optional)
            if outcome.root and not accepted and roots.setdefault(outcome.message, case.id) != case.id:
                row.outcome, row.reason, row.findings = "skipped", f"{BLOCKED}{roots[outcome.message]}", []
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
            if obstacle := gpu_obstacle(case.conditions[0], self.matrix):
                from ..model.causes import finding

                row.findings = [finding(obstacle.cause, obstacle.culprit, problems)]
        return row


def _worth_another_try(job: Job, outcome: JobResult) -> bool:
    # An audit has confirmed itself, and other hosts would not join a second attempt.
    if job.join or (job.audit and not outcome.root):
        return False
    explained = outcome.facts.get("disk_full") or (outcome.root == "import" and outcome.findings)
    return not explained and outcome.root != AFTER_A_HANG


def _refer_to_the_first_alike(rows: Sequence[Row], told: dict[object, str]) -> None:
    """So that the terminal can tell one failure once. Only a named culprit shows that two failures are one."""
    for row in rows:
        if row.outcome == "failed" and row.findings and row.findings[0].culprit:
            first = row.findings[0]
            story = (first.cause, first.culprit, first.fix, first.fix_verified, row.intermittent, row.reason)
            if first.fix_verified:
                story = (*story[:-1], None)
            if told.setdefault(story, row.id) != row.id:
                row.details["same_as"] = told[story]


def _jobs(placements: list[Placement]) -> list[Job]:
    return [placement.job for placement in placements if placement.job]
