"""Reading JSON reports back, and merging them."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, Container, Iterable

from ..model.reports import ID_PREFIX, SCHEMA, Report, Row
from .copies import SeenRuns, fingerprint
from .loading import ReportError, load_json, well_typed

__all__ = ["Merger", "ReportError", "free_name", "lost_host", "merge", "read_report"]


def read_report(path: str | Path) -> Report:
    """Raises ReportError, which says whether the file is unreadable, past a limit, corrupt, foreign or too new."""
    data = load_json(path)
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is int and schema > SCHEMA:
        raise ReportError(
            f"{path} has the newer schema {schema}, and this version reads {SCHEMA}: upgrade pytest-gpucompat"
        )
    if schema not in (SCHEMA, str(SCHEMA)) or not {"hosts", "checks"} & set(data):
        raise ReportError(f"{path} is foreign: it is JSON, but not a gpucompat report")
    return _report(well_typed(data, path))


def _report(data: dict[str, Any]) -> Report:
    report = Report(data["hosts"], [_row(row) for row in data["checks"]])
    for row in report.checks:
        if row.host not in report.hosts:
            report.hosts[row.host] = _unknown_host()
    report.deselected = data.get("deselected", [])
    report.created = data.get("created")
    report.marked_tests = data.get("marked_tests", {})
    report.interrupted = bool(data.get("interrupted", data.get("verdict") == "incomplete" and report.checks))
    return report


def _row(data: dict[str, Any]) -> Row:
    row = Row.from_dict(data)
    if "kind" not in data:
        family = row.id[len(ID_PREFIX) :].partition("-")[0]
        row.kind = {"binary": "audit", "require": "requirement"}.get(family, "kernel")
    return row


def _unknown_host() -> dict[str, Any]:
    return {"gpus": [], "libraries": {}}


def free_name(name: str, taken: Container[str], number: int = 1) -> str:
    """`number`: where the search starts, if the lower ones are known to be taken."""
    candidate = name
    while candidate in taken:
        number += 1
        candidate = f"{name}#{number}"
    return candidate


def lost_host(host: str, why: str) -> Row:
    from ..model.causes import finding

    findings = [finding("host-lost", None, [why])]
    return Row(ID_PREFIX + "host", host, "cpu", "failed", kind="requirement", reason=why, findings=findings)


def merge(reports: Iterable[Report]) -> Report:
    merger = Merger()
    for report in reports:
        merger.add(report)
    return merger.report()


class Merger:
    """Takes over the rows of the reports that it is given."""

    def __init__(self) -> None:
        self.repeated: list[str] = []
        self._merged = Report()
        self._seen = SeenRuns()
        self._runs: dict[str, dict[str, Any]] = {}
        self._namesakes: Counter[str] = Counter()
        self._deselected: dict[str, None] = {}
        self._marked_tests: Counter[str] = Counter()

    def add(self, report: Report) -> None:
        hosts = report.hosts or {"(unnamed)": _unknown_host()}
        rows: dict[str, list[Row]] = {name: [] for name in hosts}
        lost = report.interrupted and report.verdict != "failed"
        why = "its run ended before all checks had reported"
        checks = [*report.checks, *(lost_host(name, why) for name in hosts if lost)]
        for row in checks:
            rows[row.host].append(row)
        # Only a report of one host says when that host started and what its marked tests did.
        whole = {"created": report.created, "marked_tests": report.marked_tests} if len(hosts) == 1 else {}
        marked_tests, names, added = Counter(report.marked_tests), {}, []
        for name, host in hosts.items():
            run = host.get("run", whole)
            identity = (fingerprint(name, host, rows[name]), run.get("created"))
            if self._seen.has(*identity):
                self.repeated.append(name)
                marked_tests.subtract(run.get("marked_tests", {}))
            else:
                names[name] = self._admit(name, host, run)
                added.append(identity)
        for identity in added:  # Only now, since the hosts of one report are never copies of each other.
            self._seen.add(*identity)
        for row in checks:
            if row.host in names:
                row.host = names[row.host]
                self._merged.checks.append(row)
        if names:
            self._marked_tests.update(marked_tests)
        self._deselected.update(dict.fromkeys(report.deselected))
        self._merged.created = max(filter(None, [self._merged.created, report.created]), default=None)

    def _admit(self, wish: str, host: dict[str, Any], run: dict[str, Any]) -> str:
        name = free_name(wish, self._merged.hosts, max(self._namesakes[wish], 1))
        self._namesakes[wish] += 1
        self._merged.hosts[name], self._runs[name] = {**_unknown_host(), **host}, run
        return name

    def report(self) -> Report:
        merged = self._merged
        merged.deselected, merged.marked_tests = list(self._deselected), dict(self._marked_tests)
        if len(merged.hosts) > 1:
            for name, run in self._runs.items():
                merged.hosts[name]["run"] = run
        return merged
