"""The closed sets of words. Each is a string too, and is written to reports as that string."""

from __future__ import annotations

from enum import Enum
from typing import TypeVar, cast

W = TypeVar("W", bound="Word")


class Word(str, Enum):
    def __str__(self) -> str:
        return str.__str__(self)

    def __repr__(self) -> str:
        return str.__repr__(self)

    @classmethod
    def stored(cls: type[W], text: str) -> W:
        """A report from a later release may hold a word that this one lacks, which stays the text that it is."""
        return cast(W, cls._value2member_map_.get(text, text))


class Level(Word):
    QUICK = "quick"
    FULL = "full"


class DeviceKind(Word):
    CUDA = "cuda"
    CPU = "cpu"


class Kind(Word):
    """What a row can prove: a kernel proves its device, an audit the install, and a requirement nothing."""

    KERNEL = "kernel"
    AUDIT = "audit"
    REQUIREMENT = "requirement"


class Outcome(Word):
    FAILED = "failed"
    PASSED = "passed"
    XPASSED = "xpassed"
    XFAILED = "xfailed"
    SKIPPED = "skipped"


class Verdict(Word):
    FAILED = "failed"
    INCOMPLETE = "incomplete"
    PASSED = "passed"
    CPU_ONLY = "cpu-only"

    @property
    def is_green(self) -> bool:
        return self in (Verdict.PASSED, Verdict.CPU_ONLY)


class Severity(Word):
    ERROR = "error"
    WARNING = "warning"


class Confidence(Word):
    """Surest first."""

    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Blame(Word):
    """Who has to act: whoever runs the machine, builds the environment, or writes the project."""

    HOST = "host"
    IMAGE = "image"
    PROJECT = "project"
