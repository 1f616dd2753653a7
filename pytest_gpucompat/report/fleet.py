"""What the rows of many devices come to: each measurement's spread, and the hosts to drain."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Iterable, Iterator

from ..model.reports import Report, Row
from ..model.words import Blame, Outcome
from .figures import SLOW_DEVICE, Figure, Quantity, amount, by_quantity, figures_of, is_number, percent_under, typical
from .slowdowns import UNDER_PEERS
from .wording import UNKNOWN_CAUSE, short, some

# A smaller gap to the baseline is noise.
_WORTH_A_REMARK = 1.05


@dataclass
class Summary:
    """All the figures of one quantity."""

    label: str
    quantity: Quantity
    # Slowest first.
    figures: list[Figure]
    median: Figure
    outliers: list[Figure]

    @property
    def amount(self) -> str:
        return amount(self.median.value, self.quantity.unit)

    @property
    def extremes(self) -> str:
        return f"{amount(self.figures[0].value)} to {amount(self.figures[-1].value)}"

    @property
    def share_of_peak(self) -> float | None:
        shares = self.median.row.details.get("share_of_peak")
        share = shares.get(self.quantity.name) if isinstance(shares, dict) else None
        return share if is_number(share) else None

    @property
    def baseline(self) -> float | None:
        """Known only where it was not reached."""
        kept = {(it["name"], it["unit"], it["card"], it["problem"]): it["value"] for it in self.median.row.best}
        return kept.get(self.quantity[1:])

    @property
    def is_slow(self) -> bool:
        return self.median.is_slow_against(self.baseline or 0)

    def remarks(self) -> Iterator[str]:
        if self.share_of_peak is not None:
            yield f"{self.share_of_peak:.0%} of peak"
        if self.baseline and 0 < self.baseline >= self.median.value * _WORTH_A_REMARK:
            yield f"{percent_under(self.median.value, self.baseline)} the baseline"
        if busy := sum(each.is_busy for each in self.figures):
            yield "GPU busy" if len(self.figures) == 1 else f"{busy} busy"

    def outlier_words(self, most: int) -> str:
        return some((f"{each.row.host} {each.row.device} at {amount(each.value)}" for each in self.outliers), most)


def summaries(report: Report) -> list[Summary]:
    groups = by_quantity(figures_of(report))
    found = []
    for quantity, label in labels_of(groups).items():
        figures = sorted(groups[quantity], key=lambda each: each.value)
        sound = [each for each in figures if each.is_sound]
        median = typical(sound or figures)
        outliers = [each for each in sound if each.is_slow_against(median.value)]
        found.append(Summary(label, quantity, figures, median, outliers))
    return found


def labels_of(quantities: Iterable[Quantity]) -> dict[Quantity, str]:
    """Each one's name, and whatever else sets it apart from its namesakes."""
    namesakes: dict[str, list[Quantity]] = {}
    for quantity in quantities:
        namesakes.setdefault(quantity.name, []).append(quantity)
    labels = {}
    for name, group in namesakes.items():
        traits = {each: (short(each.check), each.card, each.problem) for each in group}
        differs = [len(set(column)) > 1 for column in zip(*traits.values())]
        for quantity, own in traits.items():
            apart = ", ".join(trait for trait, wanted in zip(own, differs) if wanted and trait)
            labels[quantity] = f"{name} [{apart}]" if apart else name
    return labels


def hosts_to_drain(report: Report) -> dict[str, str]:
    """With the reason. A fault of the image or the project goes wherever the job goes, so draining does not help."""
    if len(report.hosts) < 2:
        return {}
    healthy = Counter(row.id for row in report.checks if row.verified and not row.findings)
    troubled = [row for row in report.checks if row.findings or row.outcome == Outcome.FAILED]
    unhealthy = Counter(row.id for row in troubled)
    causes: dict[str, dict[str, dict[str, None]]] = {}
    for row in sorted(troubled, key=lambda row: row.outcome != Outcome.FAILED):
        if cause := _reason_to_drain(row, is_exception=healthy[row.id] >= unhealthy[row.id]):
            causes.setdefault(row.host, {}).setdefault(cause, {})[short(row.id)] = None
    return {
        host: "; ".join(f"{cause} in {some(checks, 2)}" for cause, checks in own.items())
        for host, own in causes.items()
    }


def _reason_to_drain(row: Row, is_exception: bool) -> str | None:
    if row.outcome == Outcome.FAILED:
        finding = next((each for each in row.findings if each.is_error), None)
        if finding is None:
            return UNKNOWN_CAUSE if is_exception else None
        return finding.cause if finding.blame == Blame.HOST or (is_exception and not finding.blame) else None
    is_slow = any(each.cause == SLOW_DEVICE and each.blame in (Blame.HOST, None) for each in row.findings)
    return SLOW_DEVICE if is_slow and (is_exception or UNDER_PEERS in row.details) else None
