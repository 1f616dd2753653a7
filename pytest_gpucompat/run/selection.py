"""Choose a run's cases: by level, by id, by keyword, and by the libraries that the user cares about."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Callable, Collection, NoReturn, Sequence

from ..model.findings import did_you_mean
from ..model.reports import ID_PREFIX
from ..model.words import DeviceKind, Kind, Level
from ..options import OptionError
from .baseline import BASELINE, Expectations, floor_cases
from .environment import Environment
from .libraries import WantedLibraries
from .plan import Case, detection_cases, id_matches, requirement_cases
from .settings import Settings

# Given cases, it returns those that the user's expressions keep.
CaseFilter = Callable[[Sequence[Case]], Collection[Case]]
# Given a case's name, it tells whether that matches.
Matcher = Callable[[str], bool]

# For parsing an expression of -k.
_WORD = re.compile(r"[\w:+\-.\[\]\\/]+")
_TOKEN = re.compile(rf"{_WORD.pattern}|[^ \t]")
_END_TOKEN = ""
_MOST_NESTING = 100


@dataclass(frozen=True)
class CheckChoice:
    """Which checks the user named on the command line."""

    # Without "gpucompat::". Each is a whole id, its leading parts, or a glob.
    ids: tuple[str, ...] = ()
    # The expression of -k.
    keywords: str = ""


@dataclass
class Selection:
    """What a run will check, and what it leaves out."""

    chosen: list[Case]
    # The cases that only the filter left out, which pytest counts as deselected.
    filtered_out: list[Case] = field(default_factory=list)
    # All ids that are left out on purpose, so that a baseline does not miss them.
    left_out: list[str] = field(default_factory=list)
    # The installed libraries that only a higher level would check.
    unchecked: list[str] = field(default_factory=list)


def select(
    environment: Environment, choice: CheckChoice, expected: Expectations, keep: CaseFilter | None = None
) -> Selection:
    """Choose the cases of a run. Raise OptionError for an id that names none.

    `keep` is pytest's filter, which knows more than -k. Without it, the keywords filter the cases.
    """
    settings = environment.settings
    keep = keep or _keyword_filter(choice.keywords)
    checks = environment.cases()
    opening = requirement_cases(settings.required, needs_gpu=settings.device == DeviceKind.CUDA)
    opening += detection_cases(environment.matrix, environment.device)
    # These judge the checks, and so come after them.
    closing = floor_cases(settings.floors)
    if expected.covered is not None:
        closing.append(BASELINE)
    names = [case.name for case in (*opening, *checks, *closing)]
    _refuse_unknown_ids(choice.ids, [*names, BASELINE.name], environment.device)

    libraries = WantedLibraries(environment.matrix, checks, settings.required, environment.startup().preload)
    scope = _Scope(settings, choice, libraries, set(expected.covered or ()))
    in_scope, out_of_scope = [], []
    for case in checks:
        if scope.includes(case):
            in_scope.append(case)
        else:
            out_of_scope.append(case)
    # A baseline's check that no longer exists is lost, unless this run would not have selected it anyway.
    gone = _vanished_cases(expected.covered or (), set(names))
    kept = set(keep([*in_scope, *filter(scope.includes, gone)]))

    chosen = [case for case in in_scope if case in kept]
    selection = Selection([*opening, *chosen, *closing])
    selection.filtered_out = [case for case in in_scope if case not in kept]
    selection.left_out = [case.id for case in (*out_of_scope, *in_scope, *gone) if case not in kept]
    if not choice.ids:
        selection.unchecked = _unchecked_libraries(libraries, in_scope, out_of_scope, chosen, keep)
    return selection


def within_level(case: Case, settings: Settings) -> bool:
    """Tell whether the run's level includes a case. A burn belongs to no level, and runs if it is given a length."""
    if case.check and case.check.burn:
        return settings.burn is not None
    return settings.level == Level.FULL or case.variant is None or case.variant.level == Level.QUICK


@dataclass(frozen=True)
class _Scope:
    """The cases that a run has before any filter."""

    settings: Settings
    choice: CheckChoice
    libraries: WantedLibraries
    in_baseline: set[str]

    def includes(self, case: Case) -> bool:
        ids = self.choice.ids
        if case.name in ids:  # A whole id runs at any level.
            return True
        if ids and not any(id_matches(pattern, case.name) for pattern in ids):
            return False
        return within_level(case, self.settings) or self._is_demanded(case)

    def _is_demanded(self, case: Case) -> bool:
        if not _is_on_demand(case):
            return False
        for pattern in self.choice.ids:
            if not pattern.startswith("*") and id_matches(pattern, case.name):
                return True
        if _is_named_by_keyword(case, self.choice.keywords) or self.libraries.includes(case):
            return True
        # Else the loss of a GPU build would look like a check that the level leaves out.
        return case.id in self.in_baseline and self.libraries.runs_with_another_build(case)


def _is_on_demand(case: Case) -> bool:
    return bool(case.variant and case.variant.on_demand)


def _is_named_by_keyword(case: Case, keywords: str) -> bool:
    """Tell whether a word of -k is aimed at this check: `jax`, `onnx` or `dlpack` is, but `cuda` or `speed` is not."""
    family, *parts = case.name.lower().split("-")
    for word in re.findall(r"[\w.-]+", keywords.lower()):
        if word in ("and", "or", "not", case.device):
            continue
        if family.startswith(word) or word.startswith(f"{family}-") or word in parts:
            return True
    return False


def _refuse_unknown_ids(patterns: Sequence[str], names: Sequence[str], device: DeviceKind) -> None:
    for pattern in sorted(set(patterns).difference(names)):
        if not any(id_matches(pattern, name) for name in names):
            problem = f"no check is named {ID_PREFIX}{pattern} with device {device}."
            raise OptionError(problem + did_you_mean(pattern, names))


def _vanished_cases(covered: Sequence[str], names: set[str]) -> list[Case]:
    """Make an empty case for each of the baseline's ids that no check has any more."""
    cases = []
    for check_id in covered:
        name = check_id[len(ID_PREFIX) :]
        if name not in names:
            cases.append(Case(name, DeviceKind.CPU))
    return cases


def _unchecked_libraries(
    libraries: WantedLibraries, in_scope: list[Case], out_of_scope: list[Case], chosen: list[Case], keep: CaseFilter
) -> list[str]:
    """Name the installed libraries that the level leaves out, but not those that the filter would at any level."""
    dormant = [case for case in out_of_scope if _is_on_demand(case) and libraries.installed_for(case)]
    if not dormant:
        return []
    unchecked = set()
    for case in set(keep([*in_scope, *dormant])).intersection(dormant):
        unchecked |= libraries.installed_for(case)
    for case in chosen:
        if case.kind == Kind.KERNEL:  # Another check runs that library's code.
            unchecked -= libraries.installed_for(case)
    return sorted(unchecked)


def _keyword_filter(keywords: str) -> CaseFilter:
    matches = parse_keywords(keywords)
    return lambda cases: [case for case in cases if matches(case.name)]


def parse_keywords(expression: str) -> Matcher:
    """Compile an expression of `-k`, or raise OptionError. An empty one matches every check.

    It has pytest's grammar and matching, for a run that has no pytest:

        expression:  conjunction ("or" conjunction)*
        conjunction: operand ("and" operand)*
        operand:     "not" operand | "(" expression ")" | word

    A word is true for a check if it is a part of its name, or of "gpucompat", in upper or lower case.
    """
    expression = expression.lstrip()
    if not expression:
        return lambda name: True
    return _KeywordParser(expression).parse()


class _KeywordParser:
    """A recursive-descent parser for one expression. Call `parse` once."""

    def __init__(self, expression: str) -> None:
        self._expression = expression
        # Each with its column. The next one is last.
        self._tokens = [(match[0], match.start()) for match in _TOKEN.finditer(expression)]
        self._tokens.append((_END_TOKEN, len(expression)))
        self._tokens.reverse()

    def parse(self) -> Matcher:
        matcher = self._alternatives(0)
        if self._next != _END_TOKEN:
            self._refuse("'and', 'or' or the end")
        return matcher

    @property
    def _next(self) -> str:
        return self._tokens[-1][0]

    def _take(self, token: str) -> bool:
        if self._next != token:
            return False
        self._tokens.pop()
        return True

    def _alternatives(self, depth: int) -> Matcher:
        matchers = [self._conjunction(depth)]
        while self._take("or"):
            matchers.append(self._conjunction(depth))
        return lambda name: any(matches(name) for matches in matchers)

    def _conjunction(self, depth: int) -> Matcher:
        matchers = [self._operand(depth)]
        while self._take("and"):
            matchers.append(self._operand(depth))
        return lambda name: all(matches(name) for matches in matchers)

    def _operand(self, depth: int) -> Matcher:
        if depth > _MOST_NESTING:
            self._refuse(f"at most {_MOST_NESTING} levels of nesting")
        if self._take("not"):
            negated = self._operand(depth + 1)
            return lambda name: not negated(name)
        if self._take("("):
            inner = self._alternatives(depth + 1)
            if not self._take(")"):
                self._refuse("')'")
            return inner
        if self._next in ("and", "or") or not _WORD.fullmatch(self._next):
            self._refuse("a word, 'not' or '('")
        word = self._tokens.pop()[0].lower()
        return lambda name: word in name.lower() or word in "gpucompat"

    def _refuse(self, expected: str) -> NoReturn:
        token, column = self._tokens[-1]
        found = repr(token) if token else "the end"
        problem = f"at column {column + 1}: expected {expected}, found {found}"
        raise OptionError(f"Wrong expression passed to '-k': {self._expression}: {problem}")
