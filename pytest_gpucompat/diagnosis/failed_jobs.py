"""Explain failed jobs: their text, the facts of their process, the audit's result and the experiments."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Mapping, Sequence

from ..isolation.jobs import Job, JobResult
from ..matrix.facts import Matrix
from ..model.causes import finding
from ..model.findings import Finding
from .clues import Facts, Host
from .experiments import Laboratory, Lesson
from .hung_jobs import explain_hang
from .reasoning import explain
from .remedies import Lead
from .text.matching import hits_in_text
from .text.signatures import catalogue

_BUILT_IN = "pytest_gpucompat."
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded")
_SHOWN_WHEN_UNDECIDED = ("shadowed", "memory_low", "memory_plenty", "shm_small", "all_libraries_pinned")


@dataclass
class Diagnosis:
    findings: list[Finding]
    facts: Facts
    intermittent: bool = False
    # Each CUDA library that the process had loaded, and the package that owns that copy.
    loaded: dict[str, str] = field(default_factory=dict)

    @property
    def lead(self) -> Lead:
        return Lead({each.cause for each in self.findings}, self.facts.suspects)


def diagnose(
    failures: Mapping[Job, JobResult],
    audited: Sequence[Finding],
    matrix: Matrix,
    laboratory: Laboratory | None,
    to_try: Sequence[Job] = (),
) -> dict[Job, Diagnosis]:
    """`audited`: what the audit found wrong. `to_try`: the jobs to experiment on."""
    host = Host(matrix)
    diagnoses = {job: _from_the_evidence(job, outcome, audited, host) for job, outcome in failures.items()}
    if laboratory and to_try:

        def kind(job: Job) -> Any:
            first = diagnoses[job].findings[0]
            return first.cause, first.culprit, job.backend, job.group if first.culprit is None else None

        leads = {job: diagnoses[job].lead for job in to_try}
        for job, lesson in laboratory.investigate({job: failures[job] for job in to_try}, kind, leads).items():
            _learn(diagnoses[job], lesson)
    return diagnoses


def _from_the_evidence(job: Job, outcome: JobResult, audited: Sequence[Finding], host: Host) -> Diagnosis:
    facts = host.facts(job.devices[0], outcome.facts, dict(job.boot.environ).get("LD_PRELOAD", ""))
    if job.module.startswith(_BUILT_IN) and outcome.root != "import" and '"files": [' not in job.params:
        facts.holding["built_in_check"] = []
    declared = [Finding(**each) for each in outcome.findings]
    findings = [each for each in declared if each.severity == "error"]
    for each in findings:
        each.evidence = [each.evidence] if isinstance(each.evidence, str) else list(map(str, each.evidence or ()))
        if each.cause in catalogue():  # A project's check may name a cause of its own.
            each.fix = each.fix or catalogue()[each.cause].fix
    findings = findings or _from_the_outcome(job, outcome, facts, audited)
    first = findings[0]
    if first.cause in ("unknown", "wrong-result") or first.confidence == "possible":
        first.evidence += [line for name in _SHOWN_WHEN_UNDECIDED for line in facts.holding.get(name, [])[:2]]
    if not job.audit:
        first.evidence += facts.context
    loaded = {path: host.owner(path) for path in outcome.facts.get("loaded", ())}
    return Diagnosis([*findings, *(each for each in declared if each.severity != "error")], facts, loaded=loaded)


def _from_the_outcome(job: Job, outcome: JobResult, facts: Facts, audited: Sequence[Finding]) -> list[Finding]:
    if outcome.facts.get("disk_full"):
        return [finding("disk-full", None, [outcome.facts["disk_full"]])]
    findings = _from_the_text(outcome, facts, audited)
    if outcome.failure == "hang":
        return explain_hang(job, outcome, facts, findings)
    if findings[0].cause == "unknown" and _NO_ROOM.search(outcome.message):
        return [finding("disk-full", None, [outcome.message], confidence="likely")]
    return findings


def _from_the_text(outcome: JobResult, facts: Facts, audited: Sequence[Finding]) -> list[Finding]:
    text = "\n".join([outcome.output, outcome.traceback, outcome.message])
    hits = hits_in_text(text)
    if "built_in_check" in facts.holding:  # None of the project's code ran, whatever the text suggests.
        hits = [hit for hit in hits if "built_in_check" not in catalogue()[hit.signature.cause].ruled_out_by]
    findings = explain(hits, facts)
    # The audit has read the binary itself, which beats any reading of an error that came out of it.
    for known in audited:
        module = re.sub(r"-cu\d+$", "", known.culprit or "").replace("-", "_")
        agrees = any(each.cause == known.cause for each in findings)
        if re.search(rf"/{re.escape(module)}/", outcome.traceback) and (agrees or module != "torch"):
            return [replace(known, evidence=list(known.evidence))]
    missing = re.search(r"ModuleNotFoundError: No module named '([\w.]+)'", outcome.message)
    if missing:
        return [finding("missing-package", missing[1], [outcome.message])]
    if not findings or findings[0].confidence == "possible":
        # A context that will not open, or a full GPU, can say anything at all.
        for fact, cause in (
            ("no_gpu", "no-device"),
            ("nvml_mismatch", "driver-mismatch"),
            ("memory_low", "out-of-memory"),
        ):
            if fact in facts.holding and outcome.root != "import":
                return [finding(cause, None, [outcome.message, *facts.holding[fact]], confidence="likely")]
    culprit = outcome.facts.get("failed_import")
    findings = findings or [finding("unknown", None, [outcome.message], confidence="possible")]
    findings[0].culprit = findings[0].culprit or culprit
    return findings


def _learn(diagnosis: Diagnosis, lesson: Lesson) -> None:
    diagnosis.intermittent = lesson.intermittent
    first, remedy = diagnosis.findings[0], lesson.remedy
    if remedy and lesson.verified:
        if remedy.cause and first.cause != "wrong-result" and first.cause in catalogue():
            # The experiment has chosen among the candidates.
            agreeing = next((each for each in diagnosis.findings if each.cause == remedy.cause), first)
            beside_the_point = [
                line for name in _SHOWN_WHEN_UNDECIDED for line in diagnosis.facts.holding.get(name, [])
            ]
            lines = dict.fromkeys(agreeing.evidence + first.evidence)
            evidence = [line for line in lines if not line.startswith("to tell") and line not in beside_the_point]
            known = (diagnosis.facts.holding.get(name, []) for name in catalogue()[remedy.cause].confirmed_by)
            evidence += [line for lines in known for line in lines[:3] if line not in evidence]
            first = finding(remedy.cause, agreeing.culprit, evidence)
            diagnosis.findings = [first, *(each for each in diagnosis.findings if each.severity != "error")]
        first.culprit, first.blame = remedy.culprit or first.culprit, remedy.blame or first.blame
        first.fix, first.fix_verified = remedy.fix, True
        first.evidence.append("it passed with the fix, and failed again without it")
    if lesson.culprit:
        first.culprit = lesson.culprit
        through = f", which {lesson.through} imports" * (lesson.through != lesson.culprit)
        first.evidence.append(f"it passes without the preloads, and fails from the import of {lesson.culprit}{through}")
    first.evidence += lesson.notes
