"""What changed between two reports. Checks are matched by id, because host names often change from night to night."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Collection

from ..matrix.requirements import normalise, without_build
from ..model.reports import BASELINE_ID, Report, Row, overall_outcome
from ..model.words import Kind, Outcome
from .hosts import ABSENT, LOADED, Importance, fact_table, importance
from .measurements import SLOW_DEVICE, References, measurements_of_report, trusted_only
from .merging import without_number
from .slowdowns import Slowdown, describe_worst, slowdowns
from .wording import list_some
from .workload_calls import CallChange, changed_calls

_WORST_FIRST = (Outcome.FAILED, Outcome.XFAILED, Outcome.SKIPPED, Outcome.XPASSED, Outcome.PASSED)
_PASSING = (Outcome.PASSED, Outcome.XPASSED)
_MAX_CHANGES = 25
_MAX_CALLS = 8
_MAX_CULPRITS = 100
_MAX_VALUES = 12


@dataclass(frozen=True)
class Change:
    """A fact of the hosts, such as the driver's version, that differs between two reports."""

    what: str
    before: str
    after: str
    # It may explain why a check got worse.
    suspect: bool

    def __str__(self) -> str:
        label = "suspect" if self.suspect else "changed"
        return f"{label}: {self.what} {self.before} -> {self.after}"


@dataclass
class Difference:
    """The result of comparing two reports. Its fields are the keys of `gpucompat diff --json`."""

    newly_failing: list[str] = field(default_factory=list)
    newly_skipped: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    newly_passing: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    failing_less: list[str] = field(default_factory=list)
    # For each check that changed on only some hosts or devices, a phrase that says on how many.
    extents: dict[str, str] = field(default_factory=dict)
    # When the older report was made.
    since: str | None = None
    fewer_hosts: int = 0
    vanished_hosts: list[str] = field(default_factory=list)
    # The hosts of a fleet that verified nothing, if there are more of them than before.
    unverified_hosts: list[str] = field(default_factory=list)
    # These are not regressions: a slow measurement fails a run only when it is under a floor.
    slower: list[Slowdown] = field(default_factory=list)
    # The calls of workloads that got slower or less accurate. These are not regressions either.
    changed_calls: list[CallChange] = field(default_factory=list)

    @property
    def regression(self) -> bool:
        """Whether something newly fails, or is no longer checked."""
        return bool(self.newly_failing or self.newly_skipped or self.gone or self.fewer_hosts or self.unverified_hosts)

    def lines(self) -> list[str]:
        """Describe the difference: first the checks, and then what changed on the hosts."""
        lines = self._outcome_lines() + self._slowdown_lines() + self._call_lines()
        if not lines:
            lines.append("no check changed")
        for change in self.changes[:_MAX_CHANGES]:
            lines.append(str(change))
        if len(self.changes) > _MAX_CHANGES:
            lines.append(f"and {len(self.changes) - _MAX_CHANGES} more changes; gpucompat diff --json lists all")
        return lines

    def _outcome_lines(self) -> list[str]:
        lines = []
        if self.fewer_hosts:
            names = list_some(self.vanished_hosts, 10) or "names have changed, so which is not known"
            lines.append(f"vanished: {self.fewer_hosts} of the hosts ({names})")
        checks_by_label = {
            "newly fail": self.newly_failing,
            "newly skip": self.newly_skipped,
            "gone": self.gone,
            "newly pass": self.newly_passing,
            "still fail, on fewer hosts": self.failing_less,
        }
        for label, checks in checks_by_label.items():
            if checks:
                lines.append(f"{label}: {list_some(map(self._with_host_count, checks), 10)}")
        if self.unverified_hosts:
            lines.append(f"nothing was verified on: {list_some(self.unverified_hosts, 10)}")
        return lines

    def _slowdown_lines(self) -> list[str]:
        groups: dict[tuple[str, str], list[Slowdown]] = {}
        for slowdown in self.slower:
            groups.setdefault((slowdown.id, slowdown.name), []).append(slowdown)
        lines = []
        for group in list(groups.values())[:_MAX_CHANGES]:
            lines.append(f"slower: {group[0].id} {describe_worst(group)}")
        if len(groups) > _MAX_CHANGES:
            lines.append(f"and {len(groups) - _MAX_CHANGES} more slowdowns; gpucompat diff --json lists all")
        return lines

    def _call_lines(self) -> list[str]:
        lines = []
        for label, is_slowdown in (("slower call", True), ("less accurate call", False)):
            groups: dict[tuple[str, str], list[CallChange]] = {}
            for change in self.changed_calls:
                if change.is_slowdown == is_slowdown:
                    groups.setdefault((change.id, change.after.key), []).append(change)
            for group in list(groups.values())[:_MAX_CALLS]:
                devices = list_some([f"{change.host} {change.device}" for change in group])
                lines.append(f"{label}: {group[0].id} on {devices}: {max(group, key=lambda change: change.factor)}")
            if len(groups) > _MAX_CALLS:
                lines.append(f"and {len(groups) - _MAX_CALLS} more such calls; gpucompat diff --json lists all")
        return lines

    def _with_host_count(self, check: str) -> str:
        if check in self.extents:
            return f"{check} ({self.extents[check]})"
        return check


def compare(old: Report, new: Report) -> Difference:
    """Find the checks, hosts and measurements that changed from `old` to `new`."""
    difference = Difference(since=old.created)
    requirements = {row.id for row in (*old.checks, *new.checks) if row.kind == Kind.REQUIREMENT}
    _add_outcome_changes(difference, old, new, requirements)
    _add_partial_changes(difference, old, new, may_be_absent={*new.deselected, *requirements})

    difference.fewer_hosts = max(len(old.hosts) - len(new.hosts), 0)
    missing_hosts = [name for name in old.hosts if name not in new.hosts]
    if len(missing_hosts) == difference.fewer_hosts:  # Otherwise names have changed, and any host may be the lost one.
        difference.vanished_hosts = missing_hosts
    if len(new.hosts) > 1 and len(new.unverified_hosts) > len(old.unverified_hosts):
        difference.unverified_hosts = new.unverified_hosts

    difference.slower = _new_slowdowns(old, new)
    difference.changed_calls = changed_calls(old, new)
    worse = {*difference.newly_failing, *difference.newly_skipped, *difference.gone}
    worse.update(slowdown.id for slowdown in difference.slower)
    worse.update(change.id for change in difference.changed_calls)
    difference.changes = host_changes(old, new, worse)
    return difference


def worst_outcomes(report: Report) -> dict[str, Outcome]:
    """Return each check's worst outcome over all hosts."""
    outcomes = {}
    for check, rows_by_host in _rows_by_check_and_host(report).items():
        outcomes[check] = min(map(overall_outcome, rows_by_host.values()), key=_WORST_FIRST.index)
    return outcomes


def covered_everywhere(report: Report) -> list[str]:
    """Return the ids of the checks that really ran on every host. No host of a later run may lose them."""
    covered = []
    for check, rows_by_host in _rows_by_check_and_host(report).items():
        if len(rows_by_host) == len(report.hosts) and all(map(_really_ran, rows_by_host.values())):
            covered.append(check)
    return covered


def _really_ran(rows: list[Row]) -> bool:
    return rows[0].kind != Kind.REQUIREMENT and overall_outcome(rows) != Outcome.SKIPPED


def _rows_by_check_and_host(report: Report) -> dict[str, dict[str, list[Row]]]:
    rows: dict[str, dict[str, list[Row]]] = {}
    for row in report.checks:
        rows.setdefault(row.id, {}).setdefault(row.host, []).append(row)
    return rows


def _add_outcome_changes(difference: Difference, old: Report, new: Report, requirements: set[str]) -> None:
    """Add the checks whose worst outcome changed."""
    before = worst_outcomes(old)
    after = worst_outcomes(new)
    for check, outcome in after.items():
        if check == BASELINE_ID:
            continue  # It fails when another check is lost, and that check is listed itself.
        earlier = before.get(check)
        is_new_requirement = earlier is None and check in requirements
        if outcome == Outcome.FAILED and earlier != Outcome.FAILED:
            difference.newly_failing.append(check)
        elif outcome == Outcome.SKIPPED and earlier not in (None, Outcome.SKIPPED):
            difference.newly_skipped.append(check)
        elif outcome in _PASSING and earlier not in _PASSING and not is_new_requirement:
            difference.newly_passing.append(check)
    accounted_for = {*after, *new.deselected, *requirements}
    for check, outcome in before.items():
        if outcome != Outcome.SKIPPED and check not in accounted_for:
            difference.gone.append(check)


def _new_slowdowns(old: Report, new: Report) -> list[Slowdown]:
    # A slow run's report keeps the better value of an earlier run, but must not count as slower than itself.
    unchanged = set()
    for measurement in trusted_only(measurements_of_report(old)):
        unchanged.add((measurement.quantity, measurement.location, measurement.value))
    changed = []
    for measurement in measurements_of_report(new):
        if (measurement.quantity, measurement.location, measurement.value) not in unchanged:
            changed.append(measurement)
    return list(slowdowns(changed, References.of(old)))


@dataclass
class _HostTally:
    """The hosts on which one check is listed, ran and failed, in one report."""

    fleet_size: int
    listed: set[str] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    rows: int = 0
    failed_rows: int = 0


def _host_tallies(report: Report) -> dict[str, _HostTally]:
    tallies: dict[str, _HostTally] = {}
    for row in report.checks:
        if row.id not in tallies:
            tallies[row.id] = _HostTally(len(report.hosts))
        tally = tallies[row.id]
        tally.rows += 1
        tally.listed.add(row.host)
        if row.outcome != Outcome.SKIPPED:
            tally.ran.add(row.host)
        if row.outcome == Outcome.FAILED:
            tally.failed.add(row.host)
            tally.failed_rows += 1
    return tallies


def _add_partial_changes(difference: Difference, old: Report, new: Report, may_be_absent: set[str]) -> None:
    """Add the checks that changed on only some hosts. The worst outcome is the same whether one host has it or all."""
    new_tallies = _host_tallies(new)
    same_hosts = _same_hosts(old, new)
    already_listed = {BASELINE_ID, *difference.newly_failing, *difference.newly_skipped, *difference.gone}
    for check, before in _host_tallies(old).items():
        if check in already_listed:
            continue
        if check not in new_tallies:
            if before.ran and check not in may_be_absent:
                difference.gone.append(check)
            continue
        after = new_tallies[check]
        more_failures = _describe_more_failures(before, after, same_hosts)
        fewer_runs = _describe_fewer_runs(before, after, same_hosts)
        is_skipped_somewhere = bool(after.listed - after.ran)
        if more_failures:
            difference.newly_failing.append(check)
            difference.extents[check] = more_failures
        elif fewer_runs and is_skipped_somewhere:
            difference.newly_skipped.append(check)
            difference.extents[check] = fewer_runs
        elif fewer_runs and check not in may_be_absent:
            difference.gone.append(check)
            difference.extents[check] = fewer_runs
        elif 0 < len(after.failed) < len(before.failed):
            difference.failing_less.append(check)
            difference.extents[check] = _describe_failing_hosts(before, after)


def _same_hosts(old: Report, new: Report) -> set[str]:
    """Return the names that mean the same host in both reports.

    Hosts that share a name are numbered in the order of merging, so their names cannot be trusted.
    """
    old_uses = Counter(map(without_number, old.hosts))
    new_uses = Counter(map(without_number, new.hosts))
    return {name for name in old.hosts if name in new.hosts and old_uses[name] == new_uses[name] == 1}


def _grew(count_before: int, total_before: int, count: int, total: int) -> bool:
    """Whether a count grew both in number and as a share. A fleet that only changed its size then shows no change."""
    return count > count_before and count * total_before > count_before * total


def _describe_failing_hosts(before: _HostTally, after: _HostTally) -> str:
    return f"on {len(after.failed)} of {after.fleet_size} hosts, was {len(before.failed)} of {before.fleet_size}"


def _describe_more_failures(before: _HostTally, after: _HostTally, same_hosts: set[str]) -> str | None:
    if _grew(len(before.failed), before.fleet_size, len(after.failed), after.fleet_size):
        return _describe_failing_hosts(before, after)
    newly_failing_hosts = (after.failed - before.failed) & same_hosts
    if newly_failing_hosts:
        return f"{_describe_failing_hosts(before, after)}; new on {min(newly_failing_hosts)}"
    if _grew(before.failed_rows, before.rows, after.failed_rows, after.rows):
        return f"on {after.failed_rows} of {after.rows} devices, was {before.failed_rows} of {before.rows}"
    return None


def _describe_fewer_runs(before: _HostTally, after: _HostTally, same_hosts: set[str]) -> str | None:
    shrank = _grew(len(after.ran), after.fleet_size, len(before.ran), before.fleet_size)
    stopped_on = (before.ran - after.ran) & same_hosts
    if shrank or stopped_on:
        return f"ran on {len(after.ran)} of {after.fleet_size} hosts, was {len(before.ran)} of {before.fleet_size}"
    return None


def host_changes(old: Report, new: Report, worse: Collection[str]) -> list[Change]:
    """Return the facts of the hosts that changed, those most likely to have harmed the checks in `worse` first."""
    suspects = _suspect_names(new, worse)
    before = fact_table(old)
    after = fact_table(new)
    ranked = []
    for fact in {**before, **after}:
        old_values = sorted(before.get(fact, [ABSENT]))
        new_values = sorted(after.get(fact, [ABSENT]))
        if old_values == new_values:
            continue
        if fact.startswith(LOADED) and [ABSENT] in (old_values, new_values):
            continue  # Whether a library was loaded at all depends only on which checks ran.
        was, now = _describe_values(old_values, new_values)
        rank = Importance.BLAMED if _is_named(fact, now, suspects) else importance(fact)
        is_suspect = bool(worse) and rank <= Importance.CORE
        ranked.append((rank, Change(fact, was, now, is_suspect)))
    ranked.sort(key=lambda entry: entry[0])
    return [change for _, change in ranked]


def _suspect_names(report: Report, worse: Collection[str]) -> list[str]:
    """Return the ids of the checks that got worse and the culprits that their findings name, normalised."""
    culprits: Counter[str] = Counter()
    for row in report.checks:
        if row.id not in worse:
            continue
        for finding in row.findings:
            if finding.culprit and (finding.is_error or finding.cause == SLOW_DEVICE):
                culprits[finding.culprit] += 1
    names = [*worse, *dict(culprits.most_common(_MAX_CULPRITS))]
    return [normalise(name).replace("::", "-") for name in names]


def _describe_values(old_values: list[str], new_values: list[str]) -> tuple[str, str]:
    """Join a fact's old values and its new ones. A label may have a thousand, and then those that differ come first."""
    if max(len(old_values), len(new_values)) > _MAX_VALUES:
        common = set(old_values) & set(new_values)
        old_values = sorted(old_values, key=lambda value: value in common)
        new_values = sorted(new_values, key=lambda value: value in common)
    return list_some(old_values, _MAX_VALUES), list_some(new_values, _MAX_VALUES)


def _is_named(fact: str, value: str, suspects: list[str]) -> bool:
    """Whether one of the suspects names this fact's library, or is a path in its value."""
    library = without_build(fact).replace("nvidia-", "").replace(f"{LOADED}lib", "").lstrip("$")
    paths = normalise(value)
    for suspect in suspects:
        if f"-{library}-" in f"-{suspect}-":
            return True
        if suspect.startswith("/") and suspect in paths:
            return True
    return False
