"""Joining the reports of several hosts into one, in which each run counts once."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Container, Iterable

from ..model import causes
from ..model.reports import ID_PREFIX, STARTUP_ID, HostRecord, Report, Row, RunRecord, unknown_host
from ..model.words import DeviceKind, Kind, Outcome
from .measurements import SLOW_DEVICE
from .slowdowns import judge_fleet

# The row of a host whose results are missing.
HOST_ID = ID_PREFIX + "host"
_NUMBER_SUFFIX = re.compile(r"(#\d+){1,9}$")


def free_name(name: str, taken: Container[str], number: int = 1) -> str:
    """Return `name`, or if that is taken the first free one of `name#2`, `name#3` and so on.

    Pass `number` to start the search after it, if the lower numbers are known to be taken.
    """
    candidate = name
    while candidate in taken:
        number += 1
        candidate = f"{name}#{number}"
    return candidate


def without_number(name: str) -> str:
    """Return a host's name without the `#2` that `free_name` added."""
    return _NUMBER_SUFFIX.sub("", name)


def lost_host(host: str, why: str) -> Row:
    """Make the failed row that stands for a host whose results are missing."""
    findings = [causes.finding("host-lost", None, [why])]
    return Row(HOST_ID, host, DeviceKind.CPU, Outcome.FAILED, kind=Kind.REQUIREMENT, reason=why, findings=findings)


class Merger:
    """Builds a merged report.

    Call `add` for each report, and then `report` once. The rows are taken over and changed, not copied. A run that
    comes a second time (as a copy, saved again, or inside a merged report) is left out, and its host's name is
    appended to `repeated`.
    """

    def __init__(self) -> None:
        self.repeated: list[str] = []
        self._merged = Report(merged=True)
        self._start_times_by_fingerprint: dict[int, set[str | None]] = {}
        self._runs: dict[str, RunRecord] = {}
        self._uses_of_name: Counter[str] = Counter()
        self._deselected: dict[str, None] = {}
        self._marked_tests: Counter[str] = Counter()

    def add(self, report: Report) -> None:
        """Add the hosts of a report that have not been added before."""
        hosts = report.hosts or {"(unnamed)": unknown_host()}
        rows = [*report.checks, *_rows_for_lost_hosts(report, hosts)]
        rows_by_host: dict[str, list[Row]] = {name: [] for name in hosts}
        for row in rows:
            rows_by_host[row.host].append(row)

        # A report's own date and counts describe a host's run only if it has no other host.
        default_run: RunRecord = {}
        if len(hosts) == 1:
            default_run = {"created": report.created, "marked_tests": report.marked_tests}

        marked_tests = Counter(report.marked_tests)
        new_names: dict[str, str] = {}
        new_runs = []
        for name, host in hosts.items():
            run = host.get("run", default_run)
            fingerprint = _fingerprint(name, host, rows_by_host[name])
            if self._has_seen(fingerprint, run.get("created")):
                self.repeated.append(name)
                marked_tests.subtract(run.get("marked_tests", {}))
            else:
                new_names[name] = self._add_host(name, host, run)
                new_runs.append((fingerprint, run.get("created")))
        # Remember the runs only now, because the hosts of one report are never copies of each other.
        for fingerprint, start_time in new_runs:
            self._start_times_by_fingerprint.setdefault(fingerprint, set()).add(start_time)

        for row in rows:
            if row.host in new_names:
                row.host = new_names[row.host]
                self._merged.checks.append(row)
        if new_names:
            self._marked_tests.update(marked_tests)
        self._deselected.update(dict.fromkeys(report.deselected))
        if report.created:
            self._merged.created = max(report.created, self._merged.created or "")

    def report(self) -> Report:
        """Return the merged report, with each device's speed judged against the whole fleet."""
        merged = self._merged
        merged.deselected = list(self._deselected)
        merged.marked_tests = dict(self._marked_tests)
        if len(merged.hosts) > 1:
            for name, run in self._runs.items():
                merged.hosts[name]["run"] = run
        judge_fleet(merged)
        return merged

    def _has_seen(self, fingerprint: int, start_time: str | None) -> bool:
        """Whether this run was added before. An unknown start time matches any other."""
        start_times = self._start_times_by_fingerprint.get(fingerprint)
        if not start_times:
            return False
        return start_time is None or start_time in start_times or None in start_times

    def _add_host(self, wanted_name: str, host: HostRecord, run: RunRecord) -> str:
        """Add a host under a free name, and return that name."""
        name = free_name(wanted_name, self._merged.hosts, max(self._uses_of_name[wanted_name], 1))
        self._uses_of_name[wanted_name] += 1
        self._merged.hosts[name] = {**unknown_host(), **host}
        self._runs[name] = run
        return name


def _rows_for_lost_hosts(report: Report, hosts: dict[str, HostRecord]) -> list[Row]:
    """Make a failed row for each unfinished host of an interrupted run, unless a row says why it ended."""
    if not report.interrupted:
        return []
    explained = {row.host for row in report.checks if row.id in (HOST_ID, STARTUP_ID)}
    if explained and not any("task" in host for host in hosts.values()):
        return []  # One run, which knows what stopped it: xdist has named the hosts that it lost.
    rows = []
    for name, host in hosts.items():
        if name not in explained and not host.get("task", {}).get("finished"):
            rows.append(lost_host(name, "its run ended before all checks had reported"))
    return rows


def _fingerprint(name: str, host: HostRecord, rows: Iterable[Row]) -> int:
    """Hash one host's run, to recognise a copy of it.

    Two hosts can agree in name, facts and outcomes, but two runs never take the same time for every check.
    """
    facts = {key: value for key, value in host.items() if value and key != "run"}
    results = set()
    for row in rows:
        # Merging itself may have added a slow-device finding.
        row_causes = [finding.cause for finding in row.findings if finding.cause != SLOW_DEVICE]
        values = sorted(measurement["value"] for measurement in row.measurements.values())
        results.add((row.id, row.device, row.outcome, row.seconds, row.reason, row.error, *row_causes, *values))
    return hash((without_number(name), json.dumps(facts, sort_keys=True), frozenset(results)))
