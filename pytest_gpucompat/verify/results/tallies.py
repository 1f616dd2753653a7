"""Count how much was verified, and say so. Every pytest session with checks loads this, so it imports little."""

from __future__ import annotations

from typing import Iterable, Sequence, TypedDict

from ...model.reports import ID_PREFIX, Row
from ...model.words import percent

VERIFY_PREFIX = ID_PREFIX + "verify-"

# Less unverified time than this is within the noise of timing, and decides no verdict.
_NOISE_SECONDS = 1e-3
_MOST_NAMED = 3
# By a part of the reason that work was not verified: how to cover it. The first that fits is given.
_WAYS_TO_COVER = {
    "CUDA graph": "Run one step without CUDA graphs.",
    "compiled": "TORCH_COMPILE_DISABLE=1 verifies the same model in eager mode.",
    "only zeros": "Run more steps, or give it other values.",
    "infinity": "Run more steps, or give it finite values.",
    "random": "Run it with a dropout of 0.",
}
_GIVE_A_REFERENCE = "Say in plain torch what it should compute, with @reference_for."
_ON_A_GPU = "On the CPU, only types narrower than float64 have a reference: run it in float32, or on a GPU."


class WorkTally(TypedDict):
    """What is known of all the calls of one name."""

    # How many of its distinct calls were compared
    compared: int
    # Of device time
    seconds: float
    verified_seconds: float


class Tally(TypedDict):
    """A row's `details.operators`. Where too little was verified, it also has `min_coverage`, from 0 to 1."""

    # The share of device time that was verified, from 0 to 1
    coverage: float
    calls: int
    distinct: int
    compared: int
    sampled: int
    mismatched: int
    # By name, the reason
    unverified: dict[str, str]
    by_name: dict[str, WorkTally]


def coverage_of(by_name: dict[str, WorkTally]) -> float:
    seconds = sum(work["seconds"] for work in by_name.values())
    if not seconds:  # It only copied or drew numbers.
        return float(any(work["compared"] for work in by_name.values()))
    return min(1.0, sum(work["verified_seconds"] for work in by_name.values()) / seconds)


def total_of(tallies: Iterable[Tally]) -> Tally:
    total = Tally(coverage=0.0, calls=0, distinct=0, compared=0, sampled=0, mismatched=0, unverified={}, by_name={})
    for tally in tallies:
        for count in ("calls", "distinct", "compared", "sampled", "mismatched"):
            total[count] += tally[count]
        total["unverified"].update(tally["unverified"])
        for name, work in tally["by_name"].items():
            summed = total["by_name"].setdefault(name, WorkTally(compared=0, seconds=0.0, verified_seconds=0.0))
            summed["compared"] += work["compared"]
            summed["seconds"] += work["seconds"]
            summed["verified_seconds"] += work["verified_seconds"]
    total["coverage"] = coverage_of(total["by_name"])
    return total


def shortfall_of(tally: Tally, device: str, least_percent: float, option: str) -> str | None:
    """Say what is missing, if less of a device's time was verified than `option` asks for."""
    missing = {name: work["seconds"] - work["verified_seconds"] for name, work in tally["by_name"].items()}
    if tally["coverage"] * 100 >= least_percent or not any(missing.values()):
        return None
    if sum(missing.values()) < _NOISE_SECONDS and least_percent < 100 and tally["coverage"]:
        return None
    seconds = sum(work["seconds"] for work in tally["by_name"].values())
    largest = sorted(filter(missing.__getitem__, missing), key=missing.__getitem__, reverse=True)[:_MOST_NAMED]
    names = []
    for name in largest:
        names.append(f"{name} ({percent(missing[name] / seconds)}: {tally['unverified'].get(name, 'in part')})")
    way = _way_to_cover(largest[0], tally["unverified"].get(largest[0], ""))
    advice = f"and {option} asks for {least_percent:g}%. Not verified: {', '.join(names)}. {way}"
    headline = f"only {share_words(tally, device)}".replace("only under", "under")
    return f"{headline}, {advice} Or lower {option}."


def _way_to_cover(name: str, reason: str) -> str:
    if name.startswith("aten.") and "its own reference" in reason:
        return _ON_A_GPU
    return next((way for words, way in _WAYS_TO_COVER.items() if words in reason), _GIVE_A_REFERENCE)


def share_words(tally: Tally, device: str) -> str:
    return f"{percent(tally['coverage'])} of the {'CPU' if device == 'cpu' else 'GPU'}'s time was verified"


def tally_lines(rows: Sequence[Row]) -> list[str]:
    """Return a line for each device, summed over its rows, and a line for each reason that work was not verified."""
    tallies: dict[str, list[Tally]] = {}
    for row in rows:
        if "by_name" in row.details.get("operators", ()):
            tallies.setdefault(row.device, []).append(row.details["operators"])

    lines = []
    names_by_reason: dict[str, dict[str, None]] = {}
    for device, of_device in tallies.items():
        total = total_of(of_device)
        lines.append(f"{device}: {share_words(total, device)}")
        lines.append(f"{device}: {tally_words(total)}")
        for name, reason in total["unverified"].items():
            names_by_reason.setdefault(reason, {})[name] = None
    for reason, names in names_by_reason.items():
        lines.append(f"not verified ({reason}): {', '.join(names)}")
    return lines


def tally_words(tally: Tally) -> str:
    counts = f"compared {tally['compared']:,} of {tally['distinct']:,} distinct calls, out of {tally['calls']:,} made"
    notes = []
    if tally["sampled"]:
        notes.append(f"{tally['sampled']} sampled")
    if tally["mismatched"]:
        notes.append(f"{tally['mismatched']} wrong")
    return f"{counts} ({', '.join(notes)})" if notes else counts
