"""The item that fails when a check that ran in the baseline now skips or is gone."""

from __future__ import annotations

from typing import Mapping, Sequence

from ..model.reports import BASELINE_ID, ID_PREFIX, Row, overall_outcome
from .plan import Case
from .runner import BLOCKED

BASELINE = Case(BASELINE_ID[len(ID_PREFIX) :], "cpu", required=True)
_MOST_LISTED = 12


def coverage_row(covered: Sequence[str], rows: Mapping[str, list[Row]], host: str) -> Row:
    lost = []
    for name in covered:
        if name not in rows:
            lost.append(f"{name} is gone")
        elif overall_outcome(rows[name]) == "skipped" and not (rows[name][0].reason or "").startswith(BLOCKED):
            lost.append(f"{name} now skips: {rows[name][0].reason}")
    row = Row(BASELINE_ID, host, "cpu", "failed" if lost else "passed", kind="requirement")
    if lost:
        from ..model.causes import finding

        row.reason = f"lost coverage: {len(lost)} of the baseline's checks did not run"
        more = [f"and {len(lost) - _MOST_LISTED} more"] * (len(lost) > _MOST_LISTED)
        row.findings = [finding("coverage-lost", None, lost[:_MOST_LISTED] + more)]
    return row
