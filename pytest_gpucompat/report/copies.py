"""Knowing a host's run again when it comes a second time: as a copy, re-saved, or inside a merged report."""

from __future__ import annotations

import json
import re
from typing import Iterable

from ..model.hosts import HostRecord
from ..model.reports import Row
from .figures import SLOW_DEVICE

_NUMBERING = re.compile(r"(#\d+){1,9}$")


def given_name(name: str) -> str:
    """Without the #2 that keeps namesakes apart."""
    return _NUMBERING.sub("", name)


def fingerprint(name: str, host: HostRecord, rows: Iterable[Row]) -> int:
    """Namesakes can agree in every fact and outcome, but two runs never take the same time for every check."""
    facts = json.dumps({key: value for key, value in host.items() if value and key != "run"}, sort_keys=True)
    results = frozenset(
        (row.id, row.device, row.outcome, row.seconds, row.reason, row.error, *_causes(row), *_values(row))
        for row in rows
    )
    return hash((given_name(name), facts, results))


def _causes(row: Row) -> list[str]:
    """But for the one that merging itself may have added."""
    return [each.cause for each in row.findings if each.cause != SLOW_DEVICE]


def _values(row: Row) -> list[float]:
    return sorted(each["value"] for each in row.measurements.values())


class SeenRuns:
    def __init__(self) -> None:
        self._starts: dict[int, set[str | None]] = {}

    def add(self, fingerprint: int, start: str | None) -> None:
        self._starts.setdefault(fingerprint, set()).add(start)

    def has(self, fingerprint: int, start: str | None) -> bool:
        """A start that is not known matches any."""
        starts = self._starts.get(fingerprint, set())
        return bool(starts) and (start is None or start in starts or None in starts)
