"""The words of a report: the closed sets, such as outcomes and verdicts, and the phrases for ranks and shares."""

from __future__ import annotations

import math
from enum import Enum
from typing import Iterable, TypeVar, cast

W = TypeVar("W", bound="Word")

# How many ranks, or ranges of them, a sentence names.
_MOST_RANK_RANGES = 8


class Word(str, Enum):
    """A member of a closed set of words, which prints, compares and is written to reports as its plain string."""

    def __str__(self) -> str:
        return str.__str__(self)

    def __repr__(self) -> str:
        return str.__repr__(self)

    @classmethod
    def stored(cls: type[W], text: str) -> W:
        """Return the member for a word from a report. An unknown word, as from a later release, stays plain text."""
        return cast(W, cls._value2member_map_.get(text, text))


class Level(Word):
    """How thorough a run is."""

    QUICK = "quick"
    FULL = "full"


class DeviceKind(Word):
    """The kind of device that checks run on."""

    CUDA = "cuda"
    CPU = "cpu"


class Kind(Word):
    """What a row can prove: a kernel proves its device, an audit the install, and a requirement nothing."""

    KERNEL = "kernel"
    AUDIT = "audit"
    REQUIREMENT = "requirement"


class Outcome(Word):
    """How one row ended. The x forms are for a failure that the user has accepted."""

    FAILED = "failed"
    PASSED = "passed"
    XPASSED = "xpassed"
    XFAILED = "xfailed"
    SKIPPED = "skipped"


class Verdict(Word):
    """What a whole report proves."""

    FAILED = "failed"
    INCOMPLETE = "incomplete"
    PASSED = "passed"
    CPU_ONLY = "cpu-only"

    @property
    def is_green(self) -> bool:
        """Whether the run counts as a success."""
        return self in (Verdict.PASSED, Verdict.CPU_ONLY)


class Severity(Word):
    """Whether a finding fails its check."""

    ERROR = "error"
    WARNING = "warning"


class Confidence(Word):
    """How sure a diagnosis is, surest first."""

    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Blame(Word):
    """Who has to act: whoever runs the machine, builds the environment, or writes the project."""

    HOST = "host"
    IMAGE = "image"
    PROJECT = "project"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return words such as "rank 5" or "ranks 0-4, 6, 7"."""
    numbers = sorted(ranks)
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = []
    for run in runs[:_MOST_RANK_RANGES]:
        words.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)))
    others = sum(len(run) for run in runs[_MOST_RANK_RANGES:])
    text = f"rank{'s' if len(numbers) > 1 else ''} {', '.join(words)}"
    return f"{text} and {others} more" if others else text


def name_culprits(ranks: Iterable[int]) -> str:
    """Name the few ranks that are to blame so that a search for "rank 5" finds each: "rank 3, rank 5"."""
    numbers = sorted(ranks)
    if len(numbers) > _MOST_RANK_RANGES:
        return name_ranks(numbers)
    return ", ".join(f"rank {number}" for number in numbers)


def percent(share: float) -> str:
    """Write a share, rounded down so that 89.96% does not read as the 90% that was asked for, nor 99.9% as all."""
    if 0 < share < 0.01:
        return "under 1%"
    return f"{math.floor(share * 100 + 1e-9)}%"
