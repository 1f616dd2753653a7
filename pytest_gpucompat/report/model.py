"""The result model that every report is rendered from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable

SCHEMA = 1
ID_PREFIX = "gpucompat::"
BASELINE_ID = ID_PREFIX + "baseline"
OUTCOMES = ("failed", "passed", "xpassed", "xfailed", "skipped")
CONFIDENCES = ("certain", "likely", "possible")


@dataclass
class Finding:
    cause: str
    severity: str = "error"
    confidence: str = "certain"
    blame: str | None = None
    culprit: str | None = None
    evidence: list[str] = field(default_factory=list)
    fix: str | None = None
    fix_verified: bool = False


@dataclass
class Row:
    """One check on one device of one host."""

    id: str
    host: str
    device: str
    outcome: str
    seconds: float = 0.0
    # "kernel", "audit" or "requirement": only a kernel can prove a GPU, and a requirement proves nothing.
    kind: str = "kernel"
    reason: str | None = None
    intermittent: bool = False
    findings: list[Finding] = field(default_factory=list)
    # What ran: dtype, shape, relative_error, ranks, backend.
    details: dict[str, Any] = field(default_factory=dict)
    # The traceback or stack dump, and the captured output.
    error: str | None = None
    reproduce: str | None = None

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Row:
        findings = [Finding(**_known(Finding, finding)) for finding in data.get("findings") or ()]
        return cls(**{**_known(cls, data), "findings": findings})

    @property
    def verified(self) -> bool:
        return self.outcome in ("passed", "xpassed") and self.kind != "requirement"

    @property
    def verified_on_gpu(self) -> bool:
        return self.verified and self.kind == "kernel" and self.device.startswith("cuda")


@dataclass
class Report:
    # By host name, the matrix as `Matrix.to_dict` gives it.
    hosts: dict[str, dict[str, Any]] = field(default_factory=dict)
    checks: list[Row] = field(default_factory=list)
    interrupted: bool = False
    # Ids that this run left out on purpose.
    deselected: list[str] = field(default_factory=list)
    created: str | None = None
    # How many of the project's marked tests ran, and how many were skipped for each reason.
    marked_tests: dict[str, int] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        return verdict(self.checks, self.interrupted or bool(self.unverified_hosts))

    @property
    def unverified_hosts(self) -> list[str]:
        verified = {row.host for row in self.checks if row.verified}
        return [name for name in self.hosts if name not in verified]


def verdict(rows: Iterable[Row], interrupted: bool = False) -> str:
    rows = list(rows)
    if any(row.outcome == "failed" for row in rows):
        return "failed"
    if interrupted or not any(row.verified for row in rows):
        return "incomplete"
    return "passed" if any(row.verified_on_gpu for row in rows) else "cpu-only"


def overall_outcome(rows: Iterable[Row]) -> str:
    """One outcome for a check that has a row for each GPU."""
    outcomes = {row.outcome for row in rows}
    return next(outcome for outcome in ("failed", "xfailed", *OUTCOMES) if outcome in outcomes)


def _known(model: Any, data: dict[str, Any]) -> dict[str, Any]:
    names = model.__dataclass_fields__.keys()
    return data if data.keys() <= names else {name: value for name, value in data.items() if name in names}
