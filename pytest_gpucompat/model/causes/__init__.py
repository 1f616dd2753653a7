"""The catalogue of causes, and findings that take their blame and fix from it.

A cause with error texts is one file in this folder, ID.toml. Any other is a table [ID] in _without_texts.toml.
Its keys are the fields of `KnownCause`, and those of its [[errors]] and [[advice]] tables are the fields of
`ErrorTexts` and `AdviceRule`. docs/causes.md is generated from these files.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Mapping

from ..findings import Finding
from ..words import Blame, Confidence, Severity

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FOLDER = Path(__file__).parent
_WITHOUT_TEXTS = _FOLDER / "_without_texts.toml"


@dataclass(frozen=True)
class ErrorTexts:
    """Texts that point to a cause, in the pattern language of diagnosis/text/matching.py."""

    texts: tuple[str, ...]
    # In place of texts, a family of messages: regular expressions that must all be found in an exception's message, in
    # lower case. They are tried only if no text is found in it.
    all_of: tuple[str, ...]
    # Left out, it is "likely", or "possible" where there are other candidates.
    confidence: Confidence
    # An ambiguous text stands with its most common cause, and names the others here, most common first.
    other_candidates: tuple[str, ...]
    # A match is harmless if it contains one of `unless`, or closely follows one of `unless_after`.
    unless: tuple[str, ...]
    unless_after: tuple[str, ...]
    culprit: str | None
    # In place of the cause's own fix.
    fix: str | None
    # Programs print these texts and carry on, so they count as warnings.
    survivable: bool


@dataclass(frozen=True)
class AdviceRule:
    """A fix for the errors of a cause that say a certain thing. The first rule that fits counts."""

    # A regular expression, in any case, for the error's text on one line and without its quotes.
    when: str
    # It may use {culprit}, and the named groups of `when`.
    fix: str
    # A regular expression for the culprit, if only some are meant.
    culprit: str
    # The requirement that the fix installs, for its command. It may use the same names as the fix.
    needs: str


@dataclass(frozen=True)
class KnownCause:
    """One cause of the catalogue."""

    # The name of its file or its table
    id: str
    meaning: str
    fix: str
    source: str
    blame: Blame | None
    # How to tell it from the other candidates for an ambiguous text.
    test: str | None
    # Names of the facts that diagnosis/facts.py gathers.
    confirmed_by: tuple[str, ...]
    ruled_out_by: tuple[str, ...]
    errors: tuple[ErrorTexts, ...]
    advice: tuple[AdviceRule, ...]
    # The numbers by which CUDA reports it, before and since CUDA 10.1 renumbered them.
    cuda_codes: tuple[int, ...]
    # For an error with no known text: regular expressions in lower case, each with its weight. One of weight 3 points
    # to the cause by itself, and a negative one away from it.
    # In a hint or a family, <package> stands for any well-known package, and <compiled> for any compiled module.
    hints: Mapping[str, int]


@functools.lru_cache(maxsize=None)
def cause_ids() -> tuple[str, ...]:
    """Return the ids of all causes, without reading the files of their error texts."""
    with_texts = [path.stem for path in _FOLDER.glob("*.toml") if path != _WITHOUT_TEXTS]
    return tuple(sorted([*with_texts, *_causes_without_texts()]))


@functools.lru_cache(maxsize=None)
def cause_named(cause_id: str) -> KnownCause:
    """Return one cause, reading only its own error texts. Raise KeyError if there is none."""
    if cause_id not in cause_ids():
        raise KeyError(cause_id)
    return _causes_without_texts().get(cause_id) or read_cause(_FOLDER / f"{cause_id}.toml")


@functools.lru_cache(maxsize=None)
def causes() -> Mapping[str, KnownCause]:
    """Return all causes by id."""
    return {cause_id: cause_named(cause_id) for cause_id in cause_ids()}


def finding(
    cause: str,
    culprit: str | None,
    evidence: Iterable[str],
    fix: str | None = None,
    severity: Severity = Severity.ERROR,
    confidence: Confidence = Confidence.CERTAIN,
) -> Finding:
    """Make a finding with the catalogue's blame, and with its fix unless a more specific one is given."""
    entry = cause_named(cause)
    return Finding(cause, severity, confidence, entry.blame, culprit, list(evidence), fix or entry.fix)


def read_cause(path: Path) -> KnownCause:
    """Read a cause's file. Raise ValueError, with its name, for a key that is missing, misspelt or mistyped."""
    try:
        return _cause(path.stem, _Table(tomllib.loads(path.read_text("utf-8"))))
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


@functools.lru_cache(maxsize=None)
def _causes_without_texts() -> dict[str, KnownCause]:
    tables = tomllib.loads(_WITHOUT_TEXTS.read_text("utf-8"))
    return {cause_id: _cause(cause_id, _Table(table)) for cause_id, table in tables.items()}


def _cause(cause_id: str, table: _Table) -> KnownCause:
    blame = table.optional_text("blame")
    cause = KnownCause(
        id=cause_id,
        meaning=table.text("meaning"),
        fix=table.text("fix"),
        source=table.text("source"),
        blame=Blame(blame) if blame else None,
        test=table.optional_text("test"),
        confirmed_by=table.texts("confirmed_by"),
        ruled_out_by=table.texts("ruled_out_by"),
        errors=tuple(_error_texts(errors) for errors in table.tables("errors")),
        advice=tuple(_advice_rule(advice) for advice in table.tables("advice")),
        cuda_codes=table.numbers("cuda_codes"),
        hints=table.weights("hints"),
    )
    table.refuse_other_keys()
    return cause


def _error_texts(table: _Table) -> ErrorTexts:
    others = table.texts("other_candidates")
    for other in others:
        if other not in cause_ids():
            raise ValueError(f"other_candidates names {other!r}, which is no cause")
    usual_confidence = Confidence.POSSIBLE if others else Confidence.LIKELY
    errors = ErrorTexts(
        texts=table.texts("texts"),
        all_of=table.texts("all_of"),
        confidence=Confidence(table.optional_text("confidence") or usual_confidence),
        other_candidates=others,
        unless=table.texts("unless"),
        unless_after=table.texts("unless_after"),
        culprit=table.optional_text("culprit"),
        fix=table.optional_text("fix"),
        survivable=table.flag("survivable"),
    )
    table.refuse_other_keys()
    if bool(errors.texts) == bool(errors.all_of):
        raise ValueError("each [[errors]] table needs texts or all_of, and not both")
    return errors


def _advice_rule(table: _Table) -> AdviceRule:
    rule = AdviceRule(
        when=table.text("when"),
        fix=table.text("fix"),
        culprit=table.optional_text("culprit") or "",
        needs=table.optional_text("needs") or "",
    )
    table.refuse_other_keys()
    return rule


class _Table:
    """A TOML table whose values are taken out one by one, each as the type that it must have."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._left = dict(values)

    def text(self, key: str) -> str:
        value = self.optional_text(key)
        if not value:
            raise ValueError(f"{key} is missing")
        return value

    def optional_text(self, key: str) -> str | None:
        value = self._left.pop(key, None)
        if value is None or isinstance(value, str):
            return value
        raise ValueError(f"{key} must be a string")

    def flag(self, key: str) -> bool:
        value = self._left.pop(key, False)
        if isinstance(value, bool):
            return value
        raise ValueError(f"{key} must be true or false")

    def texts(self, key: str) -> tuple[str, ...]:
        values = self._left.pop(key, [])
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            return tuple(values)
        raise ValueError(f"{key} must be a list of strings")

    def numbers(self, key: str) -> tuple[int, ...]:
        values = self._left.pop(key, [])
        if isinstance(values, list) and all(isinstance(value, int) for value in values):
            return tuple(values)
        raise ValueError(f"{key} must be a list of whole numbers")

    def weights(self, key: str) -> dict[str, int]:
        values = self._left.pop(key, {})
        if isinstance(values, dict) and all(isinstance(value, int) for value in values.values()):
            return values
        raise ValueError(f"{key} must be a table of whole numbers")

    def tables(self, key: str) -> list[_Table]:
        values = self._left.pop(key, [])
        if isinstance(values, list) and all(isinstance(value, dict) for value in values):
            return [_Table(value) for value in values]
        raise ValueError(f"{key} must be written as [[{key}]] tables")

    def refuse_other_keys(self) -> None:
        if self._left:
            raise ValueError(f"unknown key {', '.join(self._left)}")
