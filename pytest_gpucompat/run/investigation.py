"""Hand a run's failures to the diagnosis, and choose those that it may try again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Container, Mapping

from ..diagnosis.experiments import ExperimentRunner, diagnose
from ..diagnosis.failures import Diagnosis
from ..matrix.facts import Matrix
from ..matrix.loaded_libraries import startup_environ
from ..model.findings import Finding
from ..processes.engine import Engine
from ..processes.jobs import Job, JobResult, Root, child_environ
from .placement import Placed, jobs_of
from .plan import Case


@dataclass
class Investigation:
    """What the diagnosis of one run's failures may use."""

    engine: Engine
    matrix: Matrix
    experiment_seconds: float
    announce: Callable[[str], None]

    def diagnose(
        self, failed: Placed, results: Mapping[Job, JobResult], accepted: Container[Case]
    ) -> dict[Job, Diagnosis]:
        """Explain each failed job. An `accepted` failure is explained too, but gets no experiments."""
        failures: dict[Job, JobResult] = {}
        # One job stands for all that share a root.
        to_try: dict[Job | str, Job] = {}
        for case, placements in failed.items():
            for job in jobs_of(placements):
                result = results[job]
                if result.failed:
                    failures[job] = result
                    if case not in accepted and _worth_another_try(job, result):
                        to_try.setdefault(result.message if result.root else job, job)
        audited = _audit_findings(results)
        return diagnose(failures, audited, self.matrix, self._experiment_runner(len(to_try)), list(to_try.values()))

    def _experiment_runner(self, jobs: int) -> ExperimentRunner | None:
        if not (jobs and self.experiment_seconds and self.matrix.torch_build):
            return None
        seconds = min(self.experiment_seconds, self.engine.hangs.seconds_left)
        if seconds > 0:
            self.announce(f"trying {jobs} failed again, for up to {round(seconds, 2):g} s")
        original_environ = child_environ(startup_environ().items())
        return ExperimentRunner(self.engine, self.matrix.hardware.gpus, self.experiment_seconds, original_environ)


def _audit_findings(results: Mapping[Job, JobResult]) -> list[Finding]:
    """Return what the audits found that could explain another check's failure."""
    findings = []
    for job, result in results.items():
        if job.audit and not result.root:
            findings += [found for found in result.findings if found.is_error or found.cause == "package-mismatch"]
    return findings


def _worth_another_try(job: Job, result: JobResult) -> bool:
    # What a burn or a thermometer found will not come again on demand, and no setting cures it.
    if job.burn or any(found.cause == "slow-device" and found.is_error for found in result.findings):
        return False
    # Other hosts would not join a second attempt, and an audit has confirmed itself.
    if job.join or (job.audit and not result.root):
        return False
    explained = result.facts.disk_full or (result.root == Root.IMPORT and result.findings)
    return not explained and result.root != Root.EARLIER_HANG
