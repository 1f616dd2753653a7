"""How many marked tests ran, so that a suite cannot skip its way to green unseen."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..plugin import is_marked
from ..report.terminal import RAN


def count_marked_tests(terminalreporter: Any) -> dict[str, int]:
    fates = {}
    for reports in getattr(terminalreporter, "stats", {}).values():
        for report in filter(is_marked, reports):
            if report.skipped and isinstance(report.longrepr, (tuple, list)):
                fate = report.longrepr[2].replace("Skipped", "skipped", 1)
            elif report.when == "call":
                fate = RAN
            else:
                continue
            fates[report.nodeid, getattr(report, "node", None)] = fate
    return dict(Counter(fates.values()))
