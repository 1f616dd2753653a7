"""What can be wrong: a finding in a report, and the errors that users can catch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping

from .words import Blame, Confidence, Severity


@dataclass
class Finding:
    """A cause of a failure or a warning, with its evidence and its fix."""

    # The id of a cause in the catalogue, or one of the project's own.
    cause: str
    severity: Severity = Severity.ERROR
    confidence: Confidence = Confidence.CERTAIN
    blame: Blame | None = None
    # The package, library, variable or device to change.
    culprit: str | None = None
    evidence: list[str] = field(default_factory=list)
    fix: str | None = None
    # The check passed with the fix, and failed again without it.
    fix_verified: bool = False
    # Shell lines that carry the fix out.
    commands: list[str] = field(default_factory=list)

    @property
    def is_error(self) -> bool:
        """Whether it fails its check, unlike a warning."""
        return self.severity == Severity.ERROR


class CheckFailed(RuntimeError):
    """A kernel failed, gave wrong numbers or refused its input."""

    findings: tuple[Finding, ...] = ()

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        # A project's check may give one finding in place of a list, and in any form.
        given: Any = findings or ()
        is_one = isinstance(given, (str, Mapping)) or not isinstance(given, Iterable)
        self.findings = (given,) if is_one else tuple(given)


class ConditionError(ValueError):
    """A condition is malformed, or is a near miss of a fact."""


class DetectionError(RuntimeError):
    """A fact could not be found out, which is different from its being absent."""


class ReportError(ValueError):
    """A report cannot be read. The message names the file and says why."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Suggest the closest choice, as a sentence to append to an error message. Empty if none is close."""
    import difflib  # Late, since a watched program gets this module before its own imports.

    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
