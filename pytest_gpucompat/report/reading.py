"""Reading JSON reports back, and merging them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterable

from .model import ID_PREFIX, OUTCOMES, SCHEMA, Report, Row


class ReportError(ValueError):
    pass


def read_report(path: str | Path) -> Report:
    """Raises ReportError, which says whether the file is unreadable, corrupt, foreign or too new."""
    try:
        data = json.loads(Path(path).read_bytes())  # From bytes, json detects a BOM and UTF-16.
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is corrupt or is not a JSON report: {error}") from None
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is int and schema > SCHEMA:
        raise ReportError(
            f"{path} has the newer schema {schema}, and this version reads {SCHEMA}: upgrade pytest-gpucompat"
        )
    if schema != SCHEMA or not {"hosts", "checks"} & set(data):
        raise ReportError(f"{path} is foreign: it is JSON, but not a gpucompat report")
    try:
        return _report(data)
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ReportError(f"{path} is a corrupt report: {problem}") from None


def _report(data: dict[str, Any]) -> Report:
    report = Report(_typed(data["hosts"], dict, "hosts"), [_row(row) for row in _typed(data["checks"], list, "checks")])
    for name, host in report.hosts.items():
        for gpu in _typed(_typed(host, dict, f"host {name}").get("gpus", []), list, "gpus"):
            _typed(gpu, dict, "a GPU")
        for key in ("libraries", "loaded", "environment"):
            _typed(host.get(key, {}), dict, key)
    for row in report.checks:
        if row.host not in report.hosts:
            report.hosts[row.host] = {"gpus": [], "libraries": {}}
    report.deselected = [_typed(each, str, "a deselected id") for each in data.get("deselected", [])]
    report.created, report.marked_tests = (
        data.get("created"),
        _typed(data.get("marked_tests", {}), dict, "marked_tests"),
    )
    for count in report.marked_tests.values():
        _typed(count, int, "a count of marked tests")
    report.interrupted = bool(data.get("interrupted", data.get("verdict") == "incomplete" and report.checks))
    return report


def _row(data: dict[str, Any]) -> Row:
    row = Row.from_dict(data)
    if not (type(row.id) is type(row.host) is type(row.device) is str and row.outcome in OUTCOMES):
        raise TypeError(f"check {row.id!r} has a bad id, host, device or outcome")
    for text in (row.reason, row.error, row.reproduce):
        if text is not None:
            _typed(text, str, f"a text of {row.id}")
    for finding in row.findings:
        for text in (
            finding.cause,
            finding.fix or "",
            finding.culprit or "",
            *_typed(finding.evidence, list, "evidence"),
        ):
            _typed(text, str, f"a finding of {row.id}")
    if "kind" not in data:
        family = row.id[len(ID_PREFIX) :].partition("-")[0]
        row.kind = {"binary": "audit", "require": "requirement"}.get(family, "kernel")
    return row


def _typed(value: Any, kind: type, what: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{what} is {type(value).__name__}, not {kind.__name__}")
    return value


def free_name(name: str, taken: Any) -> str:
    number, candidate = 1, name
    while candidate in taken:
        number += 1
        candidate = f"{name}#{number}"
    return candidate


def lost_host(host: str, why: str) -> Row:
    from ..diagnosis.catalogue import finding

    findings = [finding("host-lost", None, [why])]
    return Row(ID_PREFIX + "host", host, "cpu", "failed", kind="requirement", reason=why, findings=findings)


def merge(reports: Iterable[Report]) -> Report:
    merged = Report()
    deselected: dict[str, None] = {}
    for report in reports:
        names = {}
        for name, host in report.hosts.items():
            names[name] = free_name(name, merged.hosts)
            merged.hosts[names[name]] = host
        for row in report.checks:
            row.host = names[row.host]
        merged.checks += report.checks
        if report.interrupted and report.verdict != "failed":
            merged.checks += [
                lost_host(name, "its run ended before all checks had reported") for name in names.values()
            ]
        deselected.update(dict.fromkeys(report.deselected))
        for outcome, count in report.marked_tests.items():
            merged.marked_tests[outcome] = merged.marked_tests.get(outcome, 0) + count
        merged.created = max(filter(None, [merged.created, report.created]), default=None, key=str)
    merged.deselected = list(deselected)
    return merged
