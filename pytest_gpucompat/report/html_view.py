"""What the HTML page shows, as plain values in the order of showing. The markup is all in the template."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from ..model.findings import Finding
from ..model.reports import Report
from ..model.words import Verdict
from .diff import Difference
from .fleet import Summary, hosts_to_drain, summaries
from .grouping import Story, stories
from .hosts import Spread, is_gpu_stack, labels_in, machine_facts, spread
from .html_checks import MARK_WORDS, Family, Grid, Mark, families_of, grid_of
from .plots import Histogram, histogram
from .wording import INTERMITTENT, date_words, marked_test_lines, notes, some, verdict_words

_MOST_CAUSES = 200
_MOST_VALUES_OF_A_FACT = 12


class Cause(NamedTuple):
    finding: Finding
    where: str
    error: str | None
    repeats: str | None
    reproduce: str | None
    # The other findings of the same rows, such as less likely candidates.
    others: list[Finding]


class FactLine(NamedTuple):
    fact: str
    value: str
    where: str
    # Fewer hosts have this value than the first one.
    is_odd: bool


class Page(NamedTuple):
    verdict: Verdict
    meaning: str
    date: str
    machine: dict[str, str]
    labels: dict[str, str]
    drain: dict[str, str]
    causes: list[Cause]
    untold_causes: int
    since_baseline: list[str]
    notes: list[str]
    # With a histogram where several devices were measured.
    figures: list[tuple[Summary, Histogram | None]]
    grid: Grid | None
    key: dict[Mark, str]
    families: list[Family]
    main_facts: list[FactLine]
    other_facts: list[FactLine]


def page_of(report: Report, difference: Difference | None) -> Page:
    table, told = spread(report), stories(report.checks)
    main = {fact: values for fact, values in table.items() if len(values) > 1 or is_gpu_stack(fact)}
    rest = {fact: values for fact, values in table.items() if fact not in main}
    marked_tests = marked_test_lines(report.marked_tests) if report.marked_tests else []
    return Page(
        verdict=report.verdict,
        meaning=verdict_words(report),
        date=date_words(report.created),
        machine=machine_facts(report),
        labels=labels_in(report),
        drain=hosts_to_drain(report),
        causes=list(_causes(told[:_MOST_CAUSES], len(report.hosts))),
        untold_causes=len(told[_MOST_CAUSES:]),
        since_baseline=difference.lines() if difference else [],
        notes=[*notes(report), *marked_tests],
        figures=[(each, histogram(each) if len(each.figures) > 1 else None) for each in summaries(report)],
        grid=grid_of(report) if len(report.hosts) > 1 else None,
        key=MARK_WORDS,
        families=families_of(report),
        main_facts=list(_fact_lines(main, len(report.hosts))),
        other_facts=list(_fact_lines(rest, len(report.hosts))),
    )


def _causes(told: list[Story], host_count: int) -> Iterator[Cause]:
    seen = {(each.finding.cause, each.finding.culprit, each.finding.fix) for each in told}
    for story in told:
        others = []
        for finding in (each for row, _ in story.sources for each in row.findings if each.is_error):
            if story.finding.is_error and (finding.cause, finding.culprit, finding.fix) not in seen:
                seen.add((finding.cause, finding.culprit, finding.fix))
                others.append(finding)
        where = some(story.checks, 4) + (f" on {some(story.hosts)}" if host_count > 1 else "")
        row = story.first
        if story.finding.is_error:
            error = None if row.reason in story.finding.evidence else row.reason
            yield Cause(story.finding, where, error, INTERMITTENT if row.intermittent else None, row.reproduce, others)
        else:
            yield Cause(story.finding, where, None, None, None, [])


def _fact_lines(table: Spread, host_count: int) -> Iterator[FactLine]:
    """The facts in which hosts differ come first."""
    for fact, values in sorted(table.items(), key=lambda entry: len(entry[1]) == 1):
        for position, (value, hosts) in enumerate(list(values.items())[:_MOST_VALUES_OF_A_FACT]):
            is_odd = position > 0 and len(hosts) < len(next(iter(values.values())))
            if host_count == 1:
                where = ""
            elif len(hosts) == host_count:
                where = "all hosts"
            else:
                where = some(hosts, 12 if is_odd else 3)
            yield FactLine(fact, value, where, is_odd)
        if len(values) > _MOST_VALUES_OF_A_FACT:
            yield FactLine(fact, f"and {len(values) - _MOST_VALUES_OF_A_FACT} more values", "", is_odd=False)
