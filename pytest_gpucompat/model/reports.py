"""The result of a run, with its hosts and rows, from which every format is rendered."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Iterable, Mapping, TypedDict

from .findings import Finding
from .words import Blame, Confidence, Kind, Outcome, Severity, Verdict

SCHEMA = 1
ID_PREFIX = "gpucompat::"
BASELINE_ID = ID_PREFIX + "baseline"
FLOOR_PREFIX = ID_PREFIX + "floor-"
# The row of a run that ended before it came to the checks.
STARTUP_ID = ID_PREFIX + "startup"
# In a row's details: the id of the check whose failure kept this one from running.
BLOCKED_BY = "blocked_by"
# In a joint check's details: what testing the nodes in pairs showed.
PAIR_TESTS = "pair_tests"


class GpuRecord(TypedDict, total=False):
    """One GPU of a host. `memory` is in GiB."""

    index: int
    name: str
    uuid: str
    sm: str
    memory: int | None
    memory_mib: int | None
    free_mib: int | None
    exclusive: bool
    mig: bool


class RunRecord(TypedDict, total=False):
    """What a host's own report said of its run, kept when that report is merged."""

    created: str | None
    marked_tests: dict[str, int]


class TaskRecord(TypedDict, total=False):
    """Which task of which job a host was, in a report that the tasks wrote together."""

    job: str
    number: int
    finished: bool


class HostRecord(TypedDict, total=False):
    """A host's hardware, software and settings. Any key, here or in its parts, may be absent from a stored report."""

    # The machine's own name, as a scheduler knows it.
    machine: str
    gpus: list[GpuRecord]
    # How many more there are than CUDA_VISIBLE_DEVICES shows.
    hidden_gpus: int
    driver: str | None
    driver_cuda: str | None
    python: str
    platform: str
    torch: str | None
    cuda: str | None
    hip: str | None
    cudnn: str | None
    nccl: str | None
    libraries: dict[str, str]
    notes: list[str]
    warnings: list[str]
    labels: dict[str, str]
    # The GPU libraries that are installed, but that this level does not check.
    unchecked: list[str]
    device: str
    preload: list[str]
    environment: dict[str, str]
    # The path of each CUDA library that a check loaded.
    loaded: dict[str, str]
    run: RunRecord
    task: TaskRecord


def unknown_host() -> HostRecord:
    """Make the record of a host that nothing is known of."""
    return {"gpus": [], "libraries": {}}


class Measurement(TypedDict):
    """A measured value. Higher is always better."""

    value: float
    unit: str


class Best(Measurement):
    """An earlier run's measurement that this run did not reach, and what it was measured on."""

    name: str
    card: str
    problem: str


@dataclass
class Row:
    """One check on one device of one host."""

    id: str
    host: str
    device: str
    outcome: Outcome
    seconds: float = 0.0
    kind: Kind = Kind.KERNEL
    reason: str | None = None
    intermittent: bool = False
    findings: list[Finding] = field(default_factory=list)
    # What ran: dtype, shape, relative_error, ranks, backend, and whatever the check adds.
    details: dict[str, Any] = field(default_factory=dict)
    # The traceback or stack dump, and the captured output.
    error: str | None = None
    reproduce: str | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)
    # With these, a report that becomes the baseline does not lower it.
    best: list[Best] = field(default_factory=list)

    @classmethod
    def requirement_met(cls, id: str, host: str, reason: str | None = None) -> Row:
        """Make the row of a requirement that holds. It proves nothing about a device."""
        return cls(id, host, "cpu", Outcome.PASSED, kind=Kind.REQUIREMENT, reason=reason)

    @classmethod
    def failure(
        cls,
        id: str,
        host: str,
        reason: str,
        findings: Iterable[Finding],
        *,
        device: str = "cpu",
        kind: Kind = Kind.REQUIREMENT,
    ) -> Row:
        """Make a failed row with its explanation. By default it is that of a requirement."""
        return cls(id, host, device, Outcome.FAILED, kind=kind, reason=reason, findings=list(findings))

    @classmethod
    def skip(cls, id: str, host: str, reason: str, *, device: str, kind: Kind = Kind.KERNEL) -> Row:
        """Make the row of something that was not checked."""
        return cls(id, host, device, Outcome.SKIPPED, kind=kind, reason=reason)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Row:
        """Make a row from JSON data, ignoring the fields of later releases."""
        row = cls(**{name: value for name, value in data.items() if name in _ROW_FIELDS})
        row.outcome, row.kind = Outcome.stored(row.outcome), Kind.stored(row.kind)
        row.findings = [finding_from_dict(finding) for finding in data.get("findings") or ()]
        return row

    @property
    def verified(self) -> bool:
        return self.outcome in (Outcome.PASSED, Outcome.XPASSED) and self.kind != Kind.REQUIREMENT

    @property
    def covers_too_little(self) -> bool:
        """Whether it was skipped for verifying less of the user's work than they asked for."""
        tally = self.details.get("operators")
        return self.outcome == Outcome.SKIPPED and isinstance(tally, dict) and "min_coverage" in tally

    @property
    def verified_on_gpu(self) -> bool:
        return self.verified and self.kind == Kind.KERNEL and self.device.startswith("cuda")


_ROW_FIELDS = frozenset(member.name for member in fields(Row))
_FINDING_FIELDS = frozenset(member.name for member in fields(Finding))


def finding_from_dict(data: Mapping[str, Any]) -> Finding:
    found = Finding(**{name: value for name, value in data.items() if name in _FINDING_FIELDS})
    found.severity, found.confidence = Severity.stored(found.severity), Confidence.stored(found.confidence)
    found.blame = Blame.stored(found.blame) if found.blame else None
    return found


@dataclass
class Report:
    """The hosts and rows of one run, or of several that were merged."""

    hosts: dict[str, HostRecord] = field(default_factory=dict)
    checks: list[Row] = field(default_factory=list)
    interrupted: bool = False
    # Ids that this run left out on purpose.
    deselected: list[str] = field(default_factory=list)
    created: str | None = None
    # How many of the project's marked tests ran, and how many were skipped for each reason.
    marked_tests: dict[str, int] = field(default_factory=dict)
    # `gpucompat merge` made it, and so may replace it.
    merged: bool = False

    @property
    def verdict(self) -> Verdict:
        return verdict(self.checks, self.interrupted or bool(self.unverified_hosts))

    @property
    def unverified_hosts(self) -> list[str]:
        verified = {row.host for row in self.checks if row.verified}
        return [name for name in self.hosts if name not in verified]


def verdict(rows: Iterable[Row], interrupted: bool = False) -> Verdict:
    """Sum rows up in one word."""
    rows = list(rows)
    if any(row.outcome == Outcome.FAILED for row in rows):
        return Verdict.FAILED
    if interrupted or not any(row.verified for row in rows) or any(row.covers_too_little for row in rows):
        return Verdict.INCOMPLETE
    return Verdict.PASSED if any(row.verified_on_gpu for row in rows) else Verdict.CPU_ONLY


def overall_outcome(rows: Iterable[Row]) -> Outcome:
    """One outcome for a check that has a row for each GPU."""
    outcomes = {row.outcome for row in rows}
    order = (Outcome.FAILED, Outcome.XFAILED, Outcome.PASSED, Outcome.XPASSED, Outcome.SKIPPED)
    return next(outcome for outcome in order if outcome in outcomes)
