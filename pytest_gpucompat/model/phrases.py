"""Write ranks and shares for a sentence."""

from __future__ import annotations

import math
from typing import Iterable

_MOST_RUNS = 8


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
    for run in runs[:_MOST_RUNS]:
        words.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)))
    others = sum(len(run) for run in runs[_MOST_RUNS:])
    text = f"rank{'s' if len(numbers) > 1 else ''} {', '.join(words)}"
    return f"{text} and {others} more" if others else text


def name_culprits(ranks: Iterable[int]) -> str:
    """Name the few ranks that are to blame so that a search for "rank 5" finds each: "rank 3, rank 5"."""
    numbers = sorted(ranks)
    if len(numbers) > _MOST_RUNS:
        return name_ranks(numbers)
    return ", ".join(f"rank {number}" for number in numbers)


def percent(share: float) -> str:
    """Write a share, rounded down so that 89.96% does not read as the 90% that was asked for, nor 99.9% as all."""
    if 0 < share < 0.01:
        return "under 1%"
    return f"{math.floor(share * 100 + 1e-9)}%"
