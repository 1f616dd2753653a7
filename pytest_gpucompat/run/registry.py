"""Finding the checks that are built in, installed, or declared by a project."""

from __future__ import annotations

from typing import Iterable

from ..api.declaring import Check, checks_in
from ..checks import check_modules, starting_place
from ..matrix.facts import Matrix

ENTRY_POINT_GROUP = "pytest_gpucompat.checks"


def all_checks(matrix: Matrix, conftests: Iterable[object]) -> list[Check]:
    """Find every check. Raise ValueError for checks that do not load, or that would never run."""
    return list(dict.fromkeys([*built_in_checks(), *entry_point_checks(matrix), *checks_in(conftests)]))


def built_in_checks() -> list[Check]:
    return sorted(checks_in(check_modules()), key=lambda check: starting_place(check.family))


def entry_point_checks(matrix: Matrix) -> list[Check]:
    """Load the checks that installed packages offer."""
    loaded = []
    for name, (_, distribution) in matrix.installed.distributions.items():
        if ENTRY_POINT_GROUP not in (distribution.read_text("entry_points.txt") or ""):
            continue
        for entry in distribution.entry_points:
            if entry.group == ENTRY_POINT_GROUP:
                try:
                    loaded.append(entry.load())
                except Exception as error:
                    raise ValueError(f"the checks of {name} ({entry.value}) do not load: {error!r}") from error
    return checks_in(loaded)
