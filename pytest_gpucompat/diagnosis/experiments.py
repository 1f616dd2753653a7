"""Diagnose failed jobs as any other failures, then add what experiments on them show.

An experiment runs a job again in a fresh child: does the failure repeat, which import brings it, and what fixes it?
"""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from dataclasses import dataclass, field, replace
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence

from ..matrix.facts import Matrix
from ..matrix.hardware import Gpu
from ..model.causes import cause_ids, cause_named, finding
from ..model.findings import Finding
from ..model.words import Outcome
from ..options import spelled
from ..processes.engine import Engine
from ..processes.jobs import Failure, Job, JobResult, Root
from .failures import SHOWN_WHEN_UNDECIDED, Diagnosis, ObservedFailure, diagnose_failures
from .remedies import Remedy, Suspects, remedies_for, remedies_for_import

# A check that hung for minutes need not be given as long to hang again.
_SHORTEST_HANG_SECONDS = 4.0
_LONGEST_HANG_SECONDS = 30.0


def diagnose(
    failures: Mapping[Job, JobResult],
    audited: Sequence[Finding],
    matrix: Matrix,
    experiment_runner: ExperimentRunner | None,
    to_try: Sequence[Job] = (),
) -> dict[Job, Diagnosis]:
    """Diagnose each failed job. `audited` is what the audit found wrong, and `to_try` the jobs to experiment on."""
    observed = [_observed_failure(job, result) for job, result in failures.items()]
    diagnoses = dict(zip(failures, diagnose_failures(observed, matrix, audited)))
    if experiment_runner and to_try:
        _experiment(experiment_runner, failures, to_try, diagnoses)
    for job, diagnosis in diagnoses.items():
        _advise_on_wrong_result(job, diagnosis, several_gpus=len(matrix.hardware.gpus) > 1)
    return diagnoses


@dataclass
class ExperimentResult:
    """What the experiments showed about one job."""

    intermittent: bool = False
    # The import that makes it fail, and the preload that leads to that import. They may be the same.
    culprit: str | None = None
    preload: str | None = None
    # The job passed with this remedy, and failed again without it.
    remedy: Remedy | None = None
    notes: list[str] = field(default_factory=list)


class FailedJob(NamedTuple):
    """A job to experiment on, with its failure and what the evidence points at."""

    job: Job
    result: JobResult
    suspects: Suspects


class _Trial(NamedTuple):
    """Some jobs to run again from one fresh start, with a remedy or unchanged."""

    remedy: Remedy | None
    failures: Sequence[FailedJob]


class _ExperimentsOutOfTime(Exception):
    """The time for experiments ended before a trial did."""


class ExperimentRunner:
    """Runs the experiments of one run.

    The clock starts when it is made. Call `investigate` once: it repeats every job, searches for a remedy for those
    that fail again, and confirms that remedy on each. No child is left running when it returns.
    """

    def __init__(
        self, engine: Engine, gpus: Sequence[Gpu], seconds: float, original_environ: Mapping[str, str]
    ) -> None:
        """`original_environ` is the environment that the run began with, before any conftest changed it."""
        self._engine = engine
        self._gpus = gpus
        self._startup = original_environ
        seconds_left = engine.hangs.seconds_left
        self._deadline = time.monotonic() + min(seconds, seconds_left)
        self._out_of_time = f"the experiments ran out of their {seconds:g} s ({spelled('diagnose')})"
        if seconds_left < seconds:
            self._out_of_time = f"the experiments were cut short, to end within three deadlines ({spelled('timeout')})"
        self._trial_numbers = itertools.count(1)
        # A job is finished once it has an entry here.
        self._results: dict[Job, ExperimentResult] = {}
        # What a search has found so far, which is still worth telling if the time runs out.
        self._partial: dict[Job, ExperimentResult] = {}

    def investigate(self, groups: Sequence[Sequence[FailedJob]]) -> dict[Job, ExperimentResult]:
        """Experiment on groups of similar failures. A group shares one search, but each job confirms the remedy."""
        try:
            self._first_round(groups)
            for group in groups:
                while unfinished := self._unfinished(group):
                    self._search(unfinished)
        except _ExperimentsOutOfTime:
            for group in groups:
                for failure in self._unfinished(group):
                    partial = self._partial.get(failure.job, ExperimentResult())
                    self._results[failure.job] = replace(partial, notes=[self._out_of_time])
        return self._results

    def _unfinished(self, group: Sequence[FailedJob]) -> list[FailedJob]:
        return [failure for failure in group if failure.job not in self._results]

    def _remedies(self, failure: FailedJob) -> list[Remedy]:
        """Return the remedies to try, starting with those that fit the evidence."""
        remedies = remedies_for(failure.job, failure.result, self._startup)
        return sorted(remedies, key=failure.suspects.priority, reverse=True)

    def _first_round(self, groups: Sequence[Sequence[FailedJob]]) -> None:
        """Repeat each job unchanged, and beside that try the remedy that the evidence points at, if any."""
        failures = list(itertools.chain.from_iterable(groups))
        promising = []
        for group in groups:
            remedies = self._remedies(group[0])
            # A remedy with no culprit would leave the import at fault unnamed.
            if remedies and remedies[0].culprit and group[0].suspects.priority(remedies[0]):
                promising.append(_Trial(remedies[0], group))

        unchanged, *with_remedies = self._run([_Trial(None, failures), *promising])
        for failure, passed in zip(failures, unchanged):
            if passed:
                self._results[failure.job] = ExperimentResult(intermittent=True)
        for trial, outcomes in zip(promising, with_remedies):
            for failure, passed in zip(trial.failures, outcomes):
                if passed and failure.job not in self._results:
                    self._results[failure.job] = ExperimentResult(remedy=trial.remedy)

    def _search(self, group: Sequence[FailedJob]) -> None:
        """Find a remedy for the first job of a group, and finish that job and each other that the remedy fixes."""
        first = group[0]
        found = self._partial[first.job] = ExperimentResult()
        remedies = self._remedies(first)
        passes_without_preloads = False
        if first.job.startup.preload:
            (passes_without_preloads,) = self._passes_with_preloads(first, [()])
        remedy = self._first_that_works(remedies, first)
        if passes_without_preloads:
            preload, culprit = self._find_import_at_fault(first, found)
            if remedy is None:
                remedy = self._first_that_works(remedies_for_import(first.job, first.result, preload, culprit), first)
        if remedy:
            self._confirm(group, replace(found, remedy=remedy))
            return

        notes = [f"it fails again, and no remedy helps ({len(remedies)} tried)"] if remedies else []
        self._results[first.job] = replace(found, notes=notes)
        for failure in group[1:]:
            self._results[failure.job] = ExperimentResult(notes=notes)

    def _confirm(self, group: Sequence[FailedJob], found: ExperimentResult) -> None:
        """Run each job once more with the remedy that was found for the first, and once without."""
        with_remedy, unchanged = self._run([_Trial(found.remedy, group), _Trial(None, group)])
        for failure, passed_with, passed_without in zip(group, with_remedy, unchanged):
            # The first job has passed with the remedy before, so if it fails now, the search proved nothing.
            if passed_without or (failure is group[0] and not passed_with):
                self._results[failure.job] = ExperimentResult(intermittent=True)
            elif passed_with:
                self._results[failure.job] = found

    def _find_import_at_fault(self, failure: FailedJob, found: ExperimentResult) -> tuple[str, str]:
        """Return the preload that makes the job fail, and the import within it. Each goes into `found` when known."""
        preloads = failure.job.startup.preload
        process = failure.result.facts
        # An import that changed the environment, or that raised, is the first suspect.
        chains = [change.by for change in process.changes.values() if change.by]
        suspects = {*itertools.chain.from_iterable(chains), process.failed_import or ""}
        index = self._bisect(failure, (), preloads, suspects)
        preload = preloads[index]
        found.preload = found.culprit = preload

        nested = [name for name in process.brought.get(preload, []) if name != preload.partition(".")[0]]
        nested.append(preload)
        suspects = {chain[-1].partition(".")[0] for chain in chains} | {preload}
        found.culprit = nested[self._bisect(failure, preloads[:index], nested, suspects)]
        return preload, found.culprit

    def _bisect(self, failure: FailedJob, base: tuple[str, ...], modules: Sequence[str], suspects: set[str]) -> int:
        """Return the index of the first module whose import makes the job fail.

        The job is known to pass with the preloads in `base`, and to fail with all of `modules` after them.
        """
        # The job passes with the first `passing` modules, and fails with the first `failing`.
        passing, failing = 0, len(modules)
        suspected = [index for index, name in enumerate(modules) if name in suspects][:2]
        counts = sorted({*suspected, *(index + 1 for index in suspected)})
        while failing - passing > 1:
            counts = [count for count in counts if passing < count < failing] or [(passing + failing) // 2]
            outcomes = self._passes_with_preloads(failure, [(*base, *modules[:count]) for count in counts])
            for count, passed in zip(counts, outcomes):
                if not passed:
                    failing = count
                    break
                passing = count
        return failing - 1

    def _passes_with_preloads(self, failure: FailedJob, choices: Sequence[tuple[str, ...]]) -> list[bool]:
        """Tell for each choice of preloads whether the job passes with it."""
        trials = [_Trial(Remedy("", preload=preloads), [failure]) for preloads in choices]
        return [passed for (passed,) in self._run(trials)]

    def _first_that_works(self, remedies: Sequence[Remedy], failure: FailedJob) -> Remedy | None:
        """Return the first remedy with which the job passes. All start together, and the rest are then dropped."""
        jobs = [self._jobs_of(_Trial(remedy, [failure]))[0] for remedy in remedies]
        passed: dict[Job, bool] = {}
        with self._running(jobs) as arrivals:
            for job, remedy in zip(jobs, remedies):
                while job not in passed:
                    finished, result = next(arrivals)
                    passed[finished] = result.status == Outcome.PASSED
                if passed[job]:
                    return remedy
        return None

    def _run(self, trials: Sequence[_Trial]) -> list[list[bool]]:
        """Run the trials side by side. Return for each trial whether each of its jobs passed."""
        jobs_by_trial = [self._jobs_of(trial) for trial in trials]
        all_jobs = list(itertools.chain.from_iterable(jobs_by_trial))
        with self._running(all_jobs) as arrivals:
            results = dict(itertools.islice(arrivals, len(all_jobs)))
        outcomes = []
        for jobs in jobs_by_trial:
            outcomes.append([results[job].status == Outcome.PASSED for job in jobs])
        return outcomes

    @contextlib.contextmanager
    def _running(self, jobs: Sequence[Job]) -> Iterator[Iterator[tuple[Job, JobResult]]]:
        """Start the jobs, and give their results as they arrive. A late one raises _ExperimentsOutOfTime."""
        arrivals = self._engine.run(jobs, self._gpus, self._deadline - time.monotonic())

        def in_time() -> Iterator[tuple[Job, JobResult]]:
            yield from arrivals
            raise _ExperimentsOutOfTime

        try:
            yield in_time()
        finally:
            arrivals.close()
            self._engine.retire()

    def _jobs_of(self, trial: _Trial) -> list[Job]:
        """Return the jobs of a trial. They share one fresh start, and each gets a process of its own."""
        number = next(self._trial_numbers)
        jobs = []
        for index, failure in enumerate(trial.failures):
            job = trial.remedy.applied_to(failure.job) if trial.remedy else failure.job
            timeout = None
            if failure.result.failure == Failure.HANG:
                timeout = max(job.startup.timeout / 3, _SHORTEST_HANG_SECONDS)
                timeout = min(timeout, _LONGEST_HANG_SECONDS, job.startup.timeout)
            jobs.append(replace(job, startup=replace(job.startup, trial=number), group=str(index), timeout=timeout))
        return jobs


def _observed_failure(job: Job, result: JobResult) -> ObservedFailure:
    during_import = result.root == Root.IMPORT
    reads_project_files = isinstance(json.loads(job.params).get("files"), list)
    return ObservedFailure(
        result.message,
        result.traceback,
        result.findings,
        job.devices[0],
        result.facts,
        output=result.output,
        ld_preload=dict(job.startup.environ).get("LD_PRELOAD", ""),
        preloads=job.startup.preload,
        during_import=during_import,
        hung=result.failure == Failure.HANG,
        only_built_in_code=job.is_built_in and not during_import and not reads_project_files,
        is_audit=job.audit,
    )


def _experiment(
    experiment_runner: ExperimentRunner,
    failures: Mapping[Job, JobResult],
    to_try: Sequence[Job],
    diagnoses: Mapping[Job, Diagnosis],
) -> None:
    groups: dict[Hashable, list[FailedJob]] = {}
    for job in to_try:
        diagnosis = diagnoses[job]
        suspects = Suspects({found.cause for found in diagnosis.findings}, diagnosis.facts.suspects)
        groups.setdefault(_group_key(job, diagnosis), []).append(FailedJob(job, failures[job], suspects))
    for job, result in experiment_runner.investigate(list(groups.values())).items():
        _add_experiments(diagnoses[job], result)


def _group_key(job: Job, diagnosis: Diagnosis) -> Hashable:
    """Return what is equal for failures that probably have one remedy."""
    first = diagnosis.findings[0]
    return first.cause, first.culprit, job.backend, job.group if first.culprit is None else None


def _add_experiments(diagnosis: Diagnosis, result: ExperimentResult) -> None:
    diagnosis.intermittent = result.intermittent
    if result.remedy:
        _add_remedy(diagnosis, result.remedy)
    first = diagnosis.findings[0]
    if result.culprit:
        first.culprit = result.culprit
        line = f"it passes without the preloads, and fails from the import of {result.culprit}"
        if result.preload != result.culprit:
            line += f", which {result.preload} imports"
        first.evidence.append(line)
    first.evidence += result.notes


def _add_remedy(diagnosis: Diagnosis, remedy: Remedy) -> None:
    """Make a remedy that worked the fix. If it shows one cause, that replaces the other candidates."""
    first = diagnosis.findings[0]
    if remedy.cause and first.cause != "wrong-result" and first.cause in cause_ids():
        first = _proven_finding(remedy.cause, diagnosis)
        warnings = [found for found in diagnosis.findings if not found.is_error]
        diagnosis.findings = [first, *warnings]
    first.culprit = remedy.culprit or first.culprit
    first.blame = remedy.blame or first.blame
    first.fix = remedy.fix
    first.fix_verified = True
    first.evidence.append("it passed with the fix, and failed again without it")


def _proven_finding(cause: str, diagnosis: Diagnosis) -> Finding:
    """Return the finding for the cause that an experiment chose, without the lines on telling candidates apart."""
    first = diagnosis.findings[0]
    agreeing = next((found for found in diagnosis.findings if found.cause == cause), first)
    ways_to_tell = tuple(filter(None, [cause_named(agreeing.cause).test, cause_named(first.cause).test]))
    facts = diagnosis.facts.evidence
    no_longer_needed = []
    for name in SHOWN_WHEN_UNDECIDED:
        no_longer_needed += facts.get(name, [])

    evidence = []
    for line in agreeing.evidence + first.evidence:
        if not line.endswith(ways_to_tell) and line not in no_longer_needed:
            evidence.append(line)
    for name in cause_named(cause).confirmed_by:
        evidence += facts.get(name, [])[:3]
    return finding(cause, agreeing.culprit, dict.fromkeys(evidence))


def _advise_on_wrong_result(job: Job, diagnosis: Diagnosis, several_gpus: bool) -> None:
    """Fit the usual fix to where the result was wrong, and to whether it was wrong again."""
    first = diagnosis.findings[0]
    if first.cause != "wrong-result" or first.fix != cause_named("wrong-result").fix:
        return
    on_a_gpu = job.devices[0].startswith("cuda")
    if diagnosis.intermittent and on_a_gpu:
        first.fix = "It was right when run again, so suspect this GPU: drain it, look for Xid lines, and run a burn."
    elif diagnosis.intermittent:
        first.fix = "It was right when run again, so suspect a race between threads, or this host's memory."
    elif not job.is_built_in:
        first.fix = "Look first at this check's own code and its reference, and then try another release of torch."
    elif on_a_gpu and several_gpus:
        first.fix = f"{first.fix} If the same check passes on another GPU, replace this one."
