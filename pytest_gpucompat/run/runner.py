"""Run cases, and give each one's report rows as soon as they are final."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Callable, Generator, Hashable, Iterator, List, Mapping, Sequence, Tuple

from ..matrix.conditions import Condition, gpu_obstacle, unmet
from ..matrix.facts import Matrix
from ..model.findings import DetectionError, Finding
from ..model.reports import BLOCKED_BY, Row
from ..model.words import Outcome, Severity
from ..processes.batch import Hangs
from ..processes.engine import Engine
from ..processes.jobs import Failure, Job, JobResult, Join, Startup
from .accepted_failures import AcceptedFailure
from .libraries import libraries_in, library_key
from .placement import Placed, Placement, jobs_of, place
from .plan import Case

if TYPE_CHECKING:
    from ..diagnosis.failures import Diagnosis
    from .pair_findings import PairFindings

Finished = Tuple[Case, List[Row]]

_FAULTS_OF_A_PACKAGE = frozenset(
    "abi-mismatch arch-unsupported cpu-only-build missing-library numpy-abi package-mismatch stale-build "
    "unknown".split()
)


@dataclass
class CheckRunner:
    """Runs cases on an engine. It may be used any number of times, and runs no job twice."""

    engine: Engine
    matrix: Matrix
    startup: Startup
    host: str
    # The command that runs a case again.
    reproduce: Callable[[Case], str]
    required: Sequence[Condition] = ()
    accepted: Sequence[AcceptedFailure] = ()
    join: Join | None = None
    experiment_seconds: float = 0.0
    announce: Callable[[str], None] = print
    # Every result so far. A job that is in here does not run again.
    results: dict[Job, JobResult] = field(default_factory=dict)
    # What the commands of a fix must fit, besides this machine.
    targets: Sequence[str] = ()
    target_driver: str | None = None

    def run(self, cases: Sequence[Case]) -> Generator[Finished, None, None]:
        """Place and run the cases, and yield each with its rows."""
        placed = {case: place(case, self.matrix, self.startup, self.join) for case in cases if case.check}
        maker = self._row_maker()
        for case in cases:
            if not case.check:
                yield case, self._with_commands([maker.requirement_row(case)])
        yield from self.run_placed(placed)

    def run_placed(self, placed: Placed) -> Iterator[Finished]:
        """Run cases that are placed already. Those that fail come last, with their diagnosis."""
        maker = self._row_maker()
        waiting = dict(placed)
        cases_by_job: dict[Job, list[Case]] = {}
        for case, placements in placed.items():
            for job in jobs_of(placements):
                cases_by_job.setdefault(job, []).append(case)
        jobs = [job for job in cases_by_job if job not in self.results]
        yield from self._finish_if_passed(list(waiting), waiting, maker)
        self.engine.hangs, self.engine.announce = Hangs(), self.announce
        for job, result in self.engine.run(jobs, self.matrix.hardware.gpus):
            self.results[job] = result
            if not job.join:
                yield from self._finish_if_passed(cases_by_job[job], waiting, maker)
        # A joint check's rows wait for the pair tests, which may name the node that made it fail or slow.
        joint = {job: self.results[job] for job in jobs if job.join}
        pairs = self._test_pairs(joint) if joint else None
        for case, rows in self._finish_if_passed(list(waiting), waiting, maker):
            if pairs:
                pairs.explain(rows)
            yield case, rows
        # Failures wait for the rest, since one may be the root of others.
        if waiting:
            for case, rows in maker.rows_of_failed(waiting, self._diagnose(waiting, maker)):
                if pairs and any(job.join for job in jobs_of(waiting[case])):
                    pairs.explain(rows)
                yield case, self._with_commands(rows)

    def _test_pairs(self, joint: Mapping[Job, JobResult]) -> PairFindings | None:
        from .pair_findings import run_pair_tests  # Only a joined run loads this.

        return run_pair_tests(self.engine, self.matrix.hardware.gpus, joint)

    def _row_maker(self) -> CheckRowMaker:
        return CheckRowMaker(self.matrix, self.host, self.reproduce, self.required, self.accepted, self.results)

    def _finish_if_passed(self, cases: Sequence[Case], waiting: Placed, maker: CheckRowMaker) -> Iterator[Finished]:
        for case in cases:
            results = [self.results.get(job) for job in jobs_of(waiting.get(case, []))]
            if case in waiting and all(result and not result.failed for result in results):
                yield case, self._with_commands(maker.rows(case, waiting.pop(case)))

    def _with_commands(self, rows: list[Row]) -> list[Row]:
        """Add to each finding the commands that carry out its fix."""
        if any(row.findings for row in rows):
            from ..diagnosis.fixes import with_commands  # A run without findings does not load the fixes.
            from ..diagnosis.fixes.setups import setup_here

            setup = setup_here(self.matrix, self.targets, self.target_driver)
            for row in rows:
                row.findings = with_commands(row.findings, setup)
        return rows

    def _diagnose(self, failed: Placed, maker: CheckRowMaker) -> dict[Job, Diagnosis]:
        from .investigation import Investigation  # A green run does not load the diagnosis.

        investigation = Investigation(self.engine, self.matrix, self.experiment_seconds, self.announce)
        return investigation.diagnose(failed, self.results, {case for case in failed if maker.acceptance(case)})


@dataclass
class CheckRowMaker:
    """Makes the rows of one run of cases.

    Life cycle: call `rows` for each case whose jobs all ended well, as they do, and then `rows_of_failed` once for the
    rest. It remembers which case has reported a failure that several share.
    """

    matrix: Matrix
    host: str
    reproduce: Callable[[Case], str]
    required: Sequence[Condition]
    accepted: Sequence[AcceptedFailure]
    results: Mapping[Job, JobResult]
    _diagnoses: Mapping[Job, Diagnosis] = field(default_factory=dict, init=False)
    # By the message of a failure that stopped several checks, the id of the one that reports it.
    _reported_by: dict[str, str] = field(default_factory=dict, init=False)

    def acceptance(self, case: Case) -> AcceptedFailure | None:
        """Return the line that accepts this case's failure, if there is one."""
        for entry in self.accepted:
            if entry.covers(case, self.matrix):
                return entry
        return None

    def rows(self, case: Case, placements: Sequence[Placement]) -> list[Row]:
        """Make a row for each device. A case with a failed job goes through `rows_of_failed`."""
        rows = []
        for placement in placements:
            row = self._row(case, placement)
            by_device = self.results[placement.job].by_device if placement.job else {}
            for device in placement.devices:
                rows.append(replace(row, device=device))
                if device in by_device:
                    own = JobResult.from_json(by_device[device])
                    rows[-1].details = {**row.details, **own.details}
                    rows[-1].findings = own.findings
        return rows

    def rows_of_failed(self, failed: Placed, diagnoses: Mapping[Job, Diagnosis]) -> Iterator[tuple[Case, list[Row]]]:
        """Make the rows of all cases with a failed job."""
        self._diagnoses = diagnoses
        # A hang is reported by the check that waited out its deadline, and not by one that was given up.
        for case, placements in failed.items():
            for job in jobs_of(placements):
                result = self.results[job]
                if result.failure == Failure.HANG and not result.root and not self.acceptance(case):
                    self._reported_by.setdefault(result.message, case.id)
        told: dict[Hashable, str] = {}
        for case, placements in failed.items():
            rows = self.rows(case, placements)
            _refer_to_the_first_alike(rows, told)
            yield case, rows

    def requirement_row(self, case: Case) -> Row:
        """Decide a required condition."""
        condition = case.conditions[0]
        try:
            problems = unmet(case.conditions, self.matrix)
        except DetectionError as error:
            problems = [f"needs {condition}, but {error}"]
        if not problems:
            return Row.requirement_met(case.id, self.host)
        fix = f"Run where {condition} holds, or drop the requirement."
        cause = Finding("requirement-unmet", evidence=problems, fix=fix)
        obstacle = gpu_obstacle(condition, self.matrix)
        if obstacle:
            from ..model.causes import finding  # A green run does not load the causes.

            cause = finding(obstacle.cause, obstacle.culprit, problems)
        row = Row.failure(case.id, self.host, "; ".join(problems), [cause])
        row.reproduce = self.reproduce(case)
        return row

    def _row(self, case: Case, placement: Placement) -> Row:
        if placement.job:
            result = self.results[placement.job]
        else:
            result = JobResult(Outcome.SKIPPED, placement.skip or "", optional=placement.optional)
        row = Row(case.id, self.host, "", result.status, round(result.seconds, 3), case.kind, result.message or None)
        row.details = {**result.details, "loaded": list(result.facts.loaded)}
        row.measurements = copy.deepcopy(result.measurements)
        row.findings = copy.deepcopy(result.findings)  # Several cases may share one result.
        accepted = self.acceptance(case)
        reporter = case.id
        if result.root and not accepted:
            reporter = self._reported_by.setdefault(result.message, case.id)
        if reporter != case.id:
            row.outcome, row.reason, row.findings = Outcome.SKIPPED, f"not run: see {reporter}", []
            row.details[BLOCKED_BY] = reporter
        elif placement.job and result.failed:
            _explain(row, result, self._diagnoses[placement.job])
            self._blame_its_library(case, row)
        elif result.status == Outcome.SKIPPED and not result.optional:
            self._refuse_required_skip(case, row)
        if row.outcome == Outcome.FAILED:
            row.reproduce = self.reproduce(case)
        if accepted and result.failed:
            row.outcome, row.reason = Outcome.XFAILED, f"{accepted.reason} ({row.reason})"
        elif accepted and result.status == Outcome.PASSED:
            row.outcome, row.reason = Outcome.XPASSED, accepted.reason
        return row

    def _blame_its_library(self, case: Case, row: Row) -> None:
        """Name the library as the culprit of its own check's failure, since an error's text seldom does."""
        first = row.findings[0]
        libraries = libraries_in(case.conditions, self.matrix)
        is_its_own = case.name.startswith("import-") or (case.variant and case.variant.on_demand)
        if is_its_own and len(libraries) == 1 and first.cause in _FAULTS_OF_A_PACKAGE:
            row.findings = [replace(first, culprit=first.culprit or libraries.pop()), *row.findings[1:]]

    def _refuse_required_skip(self, case: Case, row: Row) -> None:
        """Fail a skipped check of a required library."""
        # An absent library has already failed its requirement, and once is enough.
        required = libraries_in(self.required, self.matrix)
        for condition in case.conditions:
            library = self.matrix.library(condition.name) if condition.is_library else None
            if library and library_key(condition.name, self.matrix) in required:
                rule = f"{library.name} is required, so its checks may not skip"
                evidence = [rule, f"skipped: {row.reason}"]
                fix = f"Provide what the check needs, or stop requiring {condition.name}."
                refusal = Finding("requirement-unmet", culprit=library.name, evidence=evidence, fix=fix)
                # A check that warned as it skipped has said what is in the way.
                row.findings = [replace(warning, severity=Severity.ERROR) for warning in row.findings] or [refusal]
                row.outcome, row.reason = Outcome.FAILED, f"{rule}: {row.reason}"
                return


def _explain(row: Row, failure: JobResult, diagnosis: Diagnosis) -> None:
    row.findings, row.intermittent = diagnosis.findings, diagnosis.intermittent
    row.error = failure.raw_error or None
    row.details.update(loaded=diagnosis.loaded, facts=diagnosis.facts.lines())


def _refer_to_the_first_alike(rows: Sequence[Row], told: dict[Hashable, str]) -> None:
    """Point a repeated failure to its first row, so that it is shown once. Only a named culprit proves a repeat."""
    for row in rows:
        if row.outcome == Outcome.FAILED and row.findings and row.findings[0].culprit:
            first = row.findings[0]
            reason = None if first.fix_verified else row.reason
            story = (first.cause, first.culprit, first.fix, first.fix_verified, row.intermittent, reason)
            if told.setdefault(story, row.id) != row.id:
                row.details["same_as"] = told[story]
