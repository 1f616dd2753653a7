"""Run cases, and give each one's report rows as soon as they are final."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Callable, Generator, Iterator, List, Mapping, Sequence, Tuple

from ..matrix.conditions import Condition
from ..matrix.facts import Matrix
from ..model.reports import Row
from ..processes.batch import Hangs
from ..processes.engine import Engine
from ..processes.jobs import Job, JobResult, Join, Startup
from .accepted_failures import AcceptedFailure
from .placement import Placed, jobs_of, place
from .plan import Case
from .rows import CheckRowMaker

if TYPE_CHECKING:
    from ..diagnosis.failures import Diagnosis
    from .pair_findings import PairFindings

Finished = Tuple[Case, List[Row]]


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
