"""How many marked tests ran, so that a suite cannot skip its way to green unseen."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...plugin import is_marked
from ...report.terminal import RAN


def count_marked_tests(terminalreporter: Any) -> dict[str, int]:
    fates = {}
    for reports in getattr(terminalreporter, "stats", {}).values():
        for report in reports:
            if is_marked(report) and (report.when == "call" or report.skipped):
                fate = report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else RAN
                fates[report.nodeid, getattr(report, "node", None)] = fate.replace("Skipped", "skipped", 1)
    return dict(Counter(fates.values()))
