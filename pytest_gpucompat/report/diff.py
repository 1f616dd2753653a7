"""What changed between two reports. Checks match by id, since host names change every night."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Collection

from ..matrix.package_names import normalise, without_build
from ..model.reports import BASELINE_ID, Report, Row, overall_outcome
from ..model.words import Kind, Outcome
from .extent import extents, fails_more_widely, runs_less_widely, same_hosts, vanished_hosts
from .figures import SLOW_DEVICE, References, figures_of
from .hosts import ABSENT, LOADED, Importance, importance, spread
from .slowdowns import Slowdown, slowdowns, worst_of
from .wording import some

_WORST_FIRST = (Outcome.FAILED, Outcome.XFAILED, Outcome.SKIPPED, Outcome.XPASSED, Outcome.PASSED)
_PASSING = (Outcome.PASSED, Outcome.XPASSED)
_MOST_CHANGES = 25
_MOST_CULPRITS = 100
_MOST_VALUES = 12


@dataclass(frozen=True)
class Change:
    what: str
    before: str
    after: str
    suspect: bool

    def __str__(self) -> str:
        return f"{'suspect' if self.suspect else 'changed'}: {self.what} {self.before} -> {self.after}"


@dataclass
class Difference:
    newly_failing: list[str] = field(default_factory=list)
    newly_skipped: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    newly_passing: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    failing_less: list[str] = field(default_factory=list)
    # By id, for a check that changed on some hosts or devices only: on how many.
    extents: dict[str, str] = field(default_factory=dict)
    fewer_hosts: int = 0
    vanished_hosts: list[str] = field(default_factory=list)
    # The hosts of a fleet that verified nothing, if there are more of them than before.
    unverified_hosts: list[str] = field(default_factory=list)
    # No regression: a timing fails a run only under a floor.
    slower: list[Slowdown] = field(default_factory=list)

    @property
    def regression(self) -> bool:
        return bool(self.newly_failing or self.newly_skipped or self.gone or self.fewer_hosts or self.unverified_hosts)

    def lines(self) -> list[str]:
        labelled = {
            "newly fail": self.newly_failing,
            "newly skip": self.newly_skipped,
            "gone": self.gone,
            "newly pass": self.newly_passing,
            "still fail, on fewer hosts": self.failing_less,
        }
        lines = [f"{label}: {some(map(self._with_extent, ids), 10)}" for label, ids in labelled.items() if ids]
        if self.fewer_hosts:
            names = some(self.vanished_hosts, 10) or "names have changed, so which is not known"
            lines.insert(0, f"vanished: {self.fewer_hosts} of the hosts ({names})")
        if self.unverified_hosts:
            lines.append(f"nothing was verified on: {some(self.unverified_hosts, 10)}")
        lines += self._slower_lines()
        lines = lines or ["no check changed"]
        lines += map(str, self.changes[:_MOST_CHANGES])
        more = len(self.changes) - _MOST_CHANGES
        if more > 0:
            lines.append(f"and {more} more changes; gpucompat diff --json lists all")
        return lines

    def _slower_lines(self) -> list[str]:
        groups: dict[tuple[str, str], list[Slowdown]] = {}
        for each in self.slower:
            groups.setdefault((each.id, each.name), []).append(each)
        lines = [f"slower: {name} {worst_of(group)}" for (name, _), group in list(groups.items())[:_MOST_CHANGES]]
        if len(groups) > _MOST_CHANGES:
            lines.append(f"and {len(groups) - _MOST_CHANGES} more slowdowns; gpucompat diff --json lists all")
        return lines

    def _with_extent(self, name: str) -> str:
        return f"{name} ({self.extents[name]})" if name in self.extents else name


def _by_host(report: Report) -> dict[str, dict[str, list[Row]]]:
    rows: dict[str, dict[str, list[Row]]] = {}
    for row in report.checks:
        rows.setdefault(row.id, {}).setdefault(row.host, []).append(row)
    return rows


def outcomes(report: Report) -> dict[str, Outcome]:
    """Each check's worst outcome over the hosts."""
    return {
        name: min(map(overall_outcome, hosts.values()), key=_WORST_FIRST.index)
        for name, hosts in _by_host(report).items()
    }


def covered_everywhere(report: Report) -> list[str]:
    """The checks that every host really ran, and so that no host may lose."""
    return [
        name
        for name, hosts in _by_host(report).items()
        if len(hosts) == len(report.hosts)
        and all(
            rows[0].kind != Kind.REQUIREMENT and overall_outcome(rows) != Outcome.SKIPPED for rows in hosts.values()
        )
    ]


def compare(old: Report, new: Report) -> Difference:
    before, after, difference = outcomes(old), outcomes(new), Difference()
    requirements = {row.id for row in (*old.checks, *new.checks) if row.kind == Kind.REQUIREMENT}
    for name, outcome in after.items():
        earlier = before.get(name)
        if name == BASELINE_ID:
            continue  # It fails for lost coverage, which is listed under its own name.
        if outcome == Outcome.FAILED and earlier != Outcome.FAILED:
            difference.newly_failing.append(name)
        elif outcome == Outcome.SKIPPED and earlier not in (None, Outcome.SKIPPED):
            difference.newly_skipped.append(name)
        elif outcome in _PASSING and earlier not in _PASSING and (earlier or name not in requirements):
            difference.newly_passing.append(name)
    excused = {*after, *new.deselected, *requirements}
    difference.gone = [name for name, outcome in before.items() if outcome != Outcome.SKIPPED and name not in excused]
    _add_partial_changes(old, new, difference, excused={*new.deselected, *requirements})
    difference.fewer_hosts, difference.vanished_hosts = vanished_hosts(old, new)
    if len(new.hosts) > 1 and len(new.unverified_hosts) > len(old.unverified_hosts):
        difference.unverified_hosts = new.unverified_hosts
    difference.slower = _slower(old, new)
    worse = {*difference.newly_failing, *difference.newly_skipped, *difference.gone}
    difference.changes = changes(old, new, worse.union(each.id for each in difference.slower))
    return difference


def _slower(old: Report, new: Report) -> list[Slowdown]:
    # A slow night's report passes a better figure on, but is no slower than itself.
    unchanged = {(each.quantity, each.seat, each.value) for each in figures_of(old) if each.is_sound}
    fresh = (each for each in figures_of(new) if (each.quantity, each.seat, each.value) not in unchanged)
    return list(slowdowns(fresh, References.of(old)))


def _add_partial_changes(old: Report, new: Report, difference: Difference, excused: set[str]) -> None:
    """What the worst outcome hides: it is the same whether one host has it or all."""
    earlier, later, same = extents(old), extents(new), same_hosts(old, new)
    told = {BASELINE_ID, *difference.newly_failing, *difference.newly_skipped, *difference.gone}
    for name, before in earlier.items():
        if name in told:
            continue
        if name not in later:
            if before.ran and name not in excused:
                difference.gone.append(name)
            continue
        after = later[name]
        if extent := fails_more_widely(before, after, same):
            difference.newly_failing.append(name)
        elif after.listed - after.ran and (extent := runs_less_widely(before, after, same)):
            difference.newly_skipped.append(name)
        elif name not in excused and (extent := runs_less_widely(before, after, same)):
            difference.gone.append(name)
        elif after.failed and len(after.failed) < len(before.failed):
            extent = f"on {len(after.failed)} of {after.hosts} hosts, was {len(before.failed)} of {before.hosts}"
            difference.failing_less.append(name)
        if extent:
            difference.extents[name] = extent


def changes(old: Report, new: Report, worse: Collection[str]) -> list[Change]:
    """In the hosts, most suspect first. `worse`: the ids of the checks that they may have harmed."""
    rows = (row for row in new.checks if row.id in worse)
    findings = [each for row in rows for each in row.findings if each.is_error or each.cause == SLOW_DEVICE]
    culprits = Counter(each.culprit for each in findings if each.culprit).most_common(_MOST_CULPRITS)
    named = [normalise(name).replace("::", "-") for name in (*worse, *dict(culprits))]
    before, after = spread(old), spread(new)
    ranked = []
    for fact in dict.fromkeys([*before, *after]):
        values = [sorted(table.get(fact, [ABSENT])) for table in (before, after)]
        if values[0] == values[1] or (fact.startswith(LOADED) and [ABSENT] in values):
            continue
        was, now = _without_the_common_bulk(*values)
        rank = Importance.BLAMED if _is_named(fact, now, named) else importance(fact)
        ranked.append((rank, Change(fact, was, now, suspect=bool(worse) and rank <= Importance.CORE)))
    return [change for _, change in sorted(ranked, key=lambda entry: entry[0])]


def _without_the_common_bulk(was: list[str], now: list[str]) -> tuple[str, str]:
    """A label may have a value for each of a thousand hosts."""
    if max(len(was), len(now)) <= _MOST_VALUES:
        return ", ".join(was), ", ".join(now)
    common = set(was).intersection(now)
    return some(sorted(was, key=common.__contains__), _MOST_VALUES), some(
        sorted(now, key=common.__contains__), _MOST_VALUES
    )


def _is_named(fact: str, value: str, names: list[str]) -> bool:
    """Whether a check's id or a culprit names this fact's library, or a path in its value."""
    stem = without_build(fact).replace("nvidia-", "").replace(f"{LOADED}lib", "").lstrip("$")
    paths = normalise(value)
    return any(f"-{stem}-" in f"-{name}-" or (name.startswith("/") and name in paths) for name in names)
