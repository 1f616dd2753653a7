"""Failures of checks that the project accepts, with the ini key `gpucompat_xfail`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..matrix.conditions import Condition, met_on_any_gpu, parse_condition
from ..matrix.facts import Matrix
from ..matrix.known_libraries import names_a_gpu_library
from ..matrix.misspellings import FACTS, intended_name
from ..matrix.requirements import normalise
from ..model.findings import ConditionError, DetectionError
from ..model.reports import ID_PREFIX
from .plan import Case, id_matches

_ONE_CONDITION = re.compile(r"(?:not\s+)?(?P<name>[a-z][\w.-]*)\s*(?P<comparison>\(?\s*[<>=!~]+\s*\w*\d.*)?")
# Reasons that look like libraries: "torch-issue-123", and packages that are named after a common reason.
_PLAIN_WORDS = frozenset(("bug", "issue", "upstream", "flaky", "future"))


@dataclass(frozen=True)
class AcceptedFailure:
    """One line of the ini key."""

    pattern: str
    conditions: tuple[Condition, ...]
    reason: str

    @classmethod
    def parse(cls, line: str, matrix: Matrix) -> AcceptedFailure:
        pattern, *rest = (part.strip() for part in line.split("|"))
        if not pattern or " " in pattern or not rest or not rest[-1]:
            raise ConditionError(
                f"bad line {line!r}: write 'ID-PATTERN | CONDITION | ... | REASON', "
                "such as 'inverse-cuda-* | sm==8.9 | cuda<11.8 | waiting for the new image'"
            )
        if _is_condition(rest[-1], matrix):
            raise ConditionError(
                f"bad line {line!r}: {rest[-1]!r} reads as a condition, but the last part is the reason. "
                f"Write '{line} | REASON', or give the reason in more words"
            )
        conditions = tuple(parse_condition(text, matrix) for text in rest[:-1])
        return cls(pattern.replace(ID_PREFIX, "", 1), conditions, rest[-1])

    def covers(self, case: Case, matrix: Matrix) -> bool:
        """Tell whether a failure of this case is accepted on this host."""
        if case.required or not id_matches(self.pattern, case.name):
            return False
        try:
            return met_on_any_gpu(self.conditions, matrix) is not None
        except DetectionError:
            return False  # The failure stands.


def _is_condition(text: str, matrix: Matrix) -> bool:
    """Tell a condition from a reason such as "broken". Any word parses as a library, so what it names decides."""
    return all(_is_one_condition(part, matrix) for part in re.split(r"\s+(?:and|or)\s+", text.lower()))


def _is_one_condition(text: str, matrix: Matrix) -> bool:
    shape = _ONE_CONDITION.fullmatch(text)
    if not shape:
        return False
    name = normalise(shape["name"])
    fact = name.replace("-", "_")
    numbered_slip = re.search(r"\d", fact) and intended_name(fact)  # Such as sm89.
    if shape["comparison"] or fact in FACTS or numbered_slip:
        return True
    if _PLAIN_WORDS.intersection(name.split("-")):
        return False
    # These count where they are not installed too, so that one ini reads the same on every machine.
    if name == "gpu" or names_a_gpu_library(name):
        return True
    library = matrix.library(name)
    return bool(library and library.version)
