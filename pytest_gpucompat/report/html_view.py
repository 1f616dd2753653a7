"""What the HTML page shows, as plain values in the order of showing. The markup is all in the template."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from ..model.findings import Finding
from ..model.reports import STARTUP_ID, Report, Row
from ..model.words import Verdict
from .diff import Difference
from .fleet import DrainedMachine, QuantitySummary, machines_to_drain, summaries
from .grouping import FindingGroup, group_findings
from .hosts import FactTable, describe_place, fact_table, is_gpu_stack, labels_in, machine_facts
from .html_checks import MARK_WORDS, CellMark, Family, Grid, HostEvidence, families_of, grid_of
from .merging import HOST_ID
from .plots import Histogram, histogram
from .verified_work import VerifiedWork, verified_work
from .wording import INTERMITTENT, describe_verdict, format_date, list_some, marked_test_lines, notes

_MAX_CAUSES = 200
_MAX_VALUES_PER_FACT = 12
_MAX_PLACES = 24


class Place(NamedTuple):
    """A device that a cause was found on."""

    # With its host in a fleet, and with the GPU's model and UUID.
    name: str
    link: str | None
    # Its own error, if the hosts' differ.
    error: str | None


class CauseCard(NamedTuple):
    """One cause or warning at the top of the page."""

    finding: Finding
    where: str
    places: Sequence[Place]
    omitted_places: int
    # The host whose evidence is shown, if that does not hold for all.
    evidence_from: str | None
    error: str | None = None
    repeats: str | None = None
    reproduce: str | None = None
    # The other findings of the same rows, such as less likely candidates.
    others: Sequence[Finding] = ()


class FactLine(NamedTuple):
    """One value of one fact in the library matrix, and the hosts that have it."""

    fact: str
    value: str
    where: str
    # Fewer hosts have this value than the first one.
    is_odd: bool


class Page(NamedTuple):
    """All the values that page.html.jinja shows."""

    verdict: Verdict
    meaning: str
    date: str
    machine: dict[str, str]
    labels: dict[str, str]
    # Says so if the run, or a host's, did not finish.
    unfinished: str | None
    drain: list[DrainedMachine]
    # The names for a scheduler's command.
    drain_names: str
    causes: list[CauseCard]
    omitted_causes: int
    since_baseline: list[str]
    baseline_date: str
    verified: list[VerifiedWork]
    notes: list[str]
    # With a histogram where several devices were measured.
    measurements: list[tuple[QuantitySummary, Histogram | None]]
    grid: Grid | None
    evidence: HostEvidence
    key: dict[CellMark, str]
    families: list[Family]
    main_facts: list[FactLine]
    other_facts: list[FactLine]


def build_page(report: Report, difference: Difference | None) -> Page:
    """Work out everything that the page shows of a report."""
    host_count = len(report.hosts)
    groups = group_findings(report.checks)

    main_facts: FactTable = {}
    other_facts: FactTable = {}
    for fact, hosts_by_value in fact_table(report).items():
        if len(hosts_by_value) > 1 or is_gpu_stack(fact):
            main_facts[fact] = hosts_by_value
        else:
            other_facts[fact] = hosts_by_value

    remarks = notes(report)
    if report.marked_tests:
        remarks += marked_test_lines(report.marked_tests)

    measured = summaries(report)
    grid = grid_of(report) if host_count > 1 else None
    evidence = HostEvidence(report, grid.hosts_with_evidence() if grid else (), measured)
    drain = machines_to_drain(report) if grid else []

    measurements = []
    for summary in measured:
        plot = histogram(summary) if len(summary.measurements) > 1 else None
        measurements.append((summary, plot))

    return Page(
        verdict=report.verdict,
        meaning=describe_verdict(report),
        date=format_date(report.created),
        machine=machine_facts(report),
        labels=labels_in(report),
        unfinished=_describe_unfinished(report),
        drain=drain,
        drain_names=",".join(machine.name for machine in drain if machine.can_be_pasted),
        causes=list(_cause_cards(groups[:_MAX_CAUSES], report, evidence)),
        omitted_causes=len(groups[_MAX_CAUSES:]),
        since_baseline=difference.lines() if difference else [],
        baseline_date=format_date(difference.since) if difference else "",
        verified=verified_work(report),
        notes=remarks,
        measurements=measurements,
        grid=grid,
        evidence=evidence,
        key=MARK_WORDS,
        families=families_of(report),
        main_facts=list(_fact_lines(main_facts, host_count)),
        other_facts=list(_fact_lines(other_facts, host_count)),
    )


def _describe_unfinished(report: Report) -> str | None:
    lost = [row.host for row in report.checks if row.id == HOST_ID]
    if lost:
        return f"The run was interrupted on {list_some(lost)}. The checks that it had not finished are missing there."
    if not report.interrupted:
        return None
    if any(row.id == STARTUP_ID for row in report.checks):
        return "The run could not start, so no check ran."
    return "The run was interrupted, or is still going. The checks that it had not finished are missing."


def _cause_cards(groups: list[FindingGroup], report: Report, evidence: HostEvidence) -> Iterator[CauseCard]:
    shown = {_identity(group.finding) for group in groups}
    for group in groups:
        where = list_some(group.checks, 4)
        if len(group.hosts) > 1:
            where += f" on {len(group.hosts):,} hosts"
        differs = group.differs_by_host
        rows = [row for row in group.rows_by_place() if describe_place(row, report)]
        places = [_place(row, report, evidence, differs and group.finding.is_error) for row in rows[:_MAX_PLACES]]
        card = CauseCard(group.finding, where, places, len(rows) - len(places), group.first.host if differs else None)
        if not group.finding.is_error:
            yield card
            continue
        others = []
        for row, _ in group.members:
            for finding in row.findings:
                if finding.is_error and _identity(finding) not in shown:
                    shown.add(_identity(finding))
                    others.append(finding)
        first = group.first
        error = None if differs or first.reason in group.finding.evidence else first.reason
        repeats = INTERMITTENT if first.intermittent else None
        yield card._replace(error=error, repeats=repeats, reproduce=first.reproduce, others=others)


def _place(row: Row, report: Report, evidence: HostEvidence, with_error: bool) -> Place:
    return Place(describe_place(row, report), evidence.link_to_row(row), row.reason if with_error else None)


def _identity(finding: Finding) -> tuple[str, str | None, str | None]:
    return finding.cause, finding.culprit, finding.fix


def _fact_lines(table: FactTable, host_count: int) -> Iterator[FactLine]:
    """Yield a line for each value of each fact. The facts in which hosts differ come first."""
    for fact in sorted(table, key=lambda fact: len(table[fact]) == 1):
        values = list(table[fact].items())
        _, most_hosts = values[0]
        for value, hosts in values[:_MAX_VALUES_PER_FACT]:
            is_odd = len(hosts) < len(most_hosts)
            if host_count == 1:
                where = ""
            elif len(hosts) == host_count:
                where = "all hosts"
            else:
                where = list_some(hosts, 12 if is_odd else 3)
            yield FactLine(fact, value, where, is_odd)
        if len(values) > _MAX_VALUES_PER_FACT:
            yield FactLine(fact, f"and {len(values) - _MAX_VALUES_PER_FACT} more values", "", is_odd=False)
