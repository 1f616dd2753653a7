"""Failures of checks that the project accepts: the `gpucompat_xfail` ini key."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..errors import ConditionError, DetectionError
from ..matrix.conditions import Condition, met_on_any_gpu, parse_condition
from ..matrix.facts import Matrix
from ..report.model import ID_PREFIX
from .plan import Case


@dataclass(frozen=True)
class Accepted:
    pattern: str
    conditions: tuple[Condition, ...]
    reason: str

    @classmethod
    def parse(cls, line: str, matrix: Matrix) -> Accepted:
        pattern, *rest = (part.strip() for part in line.split("|"))
        if not pattern or " " in pattern or not rest or not rest[-1] or _is_comparison(rest[-1], matrix):
            raise ConditionError(
                f"bad line {line!r}: write 'ID-PATTERN | CONDITION | ... | REASON', "
                "such as 'inverse-cuda-* | sm==8.9 | cuda<11.8 | waiting for the new image'"
            )
        conditions = tuple(parse_condition(text, matrix) for text in rest[:-1])
        return cls(pattern.replace(ID_PREFIX, "", 1), conditions, rest[-1])

    def covers(self, case: Case, matrix: Matrix) -> bool:
        if case.required or not names(self.pattern, case.name):
            return False
        try:
            return met_on_any_gpu(self.conditions, matrix) is not None
        except DetectionError:
            return False  # The failure stands.


def names(pattern: str, name: str) -> bool:
    """Whether a glob, or the leading parts of an id such as a family, names this check."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}-*")


def _is_comparison(text: str, matrix: Matrix) -> bool:
    try:
        return bool(parse_condition(text, matrix).clauses)
    except ConditionError:
        return False
