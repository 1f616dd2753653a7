"""The report in Prometheus' text format, for node_exporter's textfile collector."""

from __future__ import annotations

import re
from typing import Mapping

from ..model.reports import Report, Row, verdict
from ..model.words import Outcome, Verdict
from .diff import Difference
from .fleet import machine_of, machines_to_drain
from .measurements import is_number
from .text_safety import without_controls
from .wording import parse_timestamp, short_id

# All are gauges. The collector refuses two files that describe one metric differently, so these texts must not change.
_HELP = {
    "gpucompat_verdict": "1 for the verdict of the host's run, and 0 for the other verdicts.",
    "gpucompat_drain": "1 if the host's machine is at fault and should take no more jobs.",
    "gpucompat_run_timestamp_seconds": "When the host's run started.",
    "gpucompat_host_info": "The host's versions and labels. Always 1.",
    "gpucompat_check_passed": "1 if the check passed on the device, and 0 if it failed. Absent if it was skipped.",
    "gpucompat_finding": "A cause of a failure, or a warning. Always 1.",
    "gpucompat_measurement": "A measured speed. Higher is better.",
}


class _Samples:
    """Collects samples with `add`, and then gives the `lines` of the file. A repeated series keeps its first value."""

    def __init__(self) -> None:
        self._values: dict[str, dict[str, float]] = {metric: {} for metric in _HELP}

    def add(self, metric: str, labels: Mapping[str, object], value: float) -> None:
        text = ",".join(f'{name}="{_escape(str(label))}"' for name, label in labels.items() if label)
        self._values[metric].setdefault(text, value)

    def lines(self) -> list[str]:
        lines = []
        for metric, values in self._values.items():
            if values:
                lines += [f"# HELP {metric} {_HELP[metric]}", f"# TYPE {metric} gauge"]
            for labels, value in values.items():
                lines.append(f"{metric}{{{labels}}} {value!r}")
        return lines


def render_prometheus(report: Report, difference: Difference | None = None) -> str:
    """Render a report as metrics. `difference` is ignored, and is there because all renderers are called alike."""
    rows_by_host: dict[str, list[Row]] = {name: [] for name in report.hosts}
    for row in report.checks:
        rows_by_host.setdefault(row.host, []).append(row)
    drained = {machine.name for machine in machines_to_drain(report)}

    samples = _Samples()
    for host, rows in rows_by_host.items():
        machine = machine_of(report, host)
        labels = {"host": host, "machine": machine}
        _add_host(samples, report, host, labels)
        samples.add("gpucompat_drain", labels, int(machine in drained))
        is_unfinished = report.interrupted and not report.hosts.get(host, {}).get("task", {}).get("finished")
        hosts_verdict = verdict(rows, is_unfinished)
        for word in Verdict:
            samples.add("gpucompat_verdict", {**labels, "verdict": word}, int(word == hosts_verdict))
        for row in rows:
            _add_row(samples, row, labels)

    # files.py recognises the file by this comment.
    heading = f"# gpucompat {'merge' if report.merged else 'run'}: {report.verdict}"
    return "\n".join([heading, *samples.lines()]) + "\n"


def _add_host(samples: _Samples, report: Report, host: str, labels: Mapping[str, str]) -> None:
    record = report.hosts.get(host, {})
    started = parse_timestamp(record.get("run", {}).get("created") or report.created)
    if started:
        samples.add("gpucompat_run_timestamp_seconds", labels, int(started.timestamp()))
    info: dict[str, object] = {**labels, "driver": record.get("driver"), "torch": record.get("torch")}
    for key, value in record.get("labels", {}).items():
        info["label_" + re.sub(r"[^A-Za-z0-9_]", "_", key)] = value
    samples.add("gpucompat_host_info", info, 1)


def _add_row(samples: _Samples, row: Row, host_labels: Mapping[str, str]) -> None:
    labels = {**host_labels, "check": short_id(row.id), "device": row.device}
    if row.outcome != Outcome.SKIPPED:
        samples.add("gpucompat_check_passed", labels, int(row.outcome in (Outcome.PASSED, Outcome.XPASSED)))
    for finding in row.findings:
        words = {"cause": finding.cause, "severity": finding.severity, "blame": finding.blame}
        samples.add("gpucompat_finding", {**labels, **words}, 1)
    for name, measurement in row.measurements.items():
        if is_number(measurement["value"]):
            samples.add(
                "gpucompat_measurement", {**labels, "name": name, "unit": measurement["unit"]}, measurement["value"]
            )


def _escape(label: str) -> str:
    return without_controls(label).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
