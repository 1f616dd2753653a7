"""Compare what NCCL's watchdog wrote on each rank, to tell a mismatch of collectives from a broken network."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

from ..model.causes import finding
from ..model.findings import Finding
from ..model.words import Confidence, name_culprits, name_ranks

# The rank in front, if there is one, counts in the whole job. The one after it counts in the process group.
_PREFIX = rb"(?:\[rank(\d+)\]: ?\[[^\[\]]{0,100}\] ?)?"
_TIMEOUT = re.compile(
    _PREFIX + rb"\[Rank (\d+)\] (?:Watchdog caught collective operation timeout:|Work) WorkNCCL\("
    rb"(?:SeqNum=(\d+), )?OpType=(\w+)(?:, NumelIn=(\d+))?"
)
_STATUS = re.compile(
    _PREFIX + rb"\[PG (?:ID \d+ PG GUID )?(\w+)[^\[\]]{0,80}? Rank (\d+)\] "
    rb"(?:[^\[\]]{0,80}?(?:at work:|sequence id:|at NCCL work:) (\d+)"
    rb"|Received a (?:global )?dump signal[^\[\]]{0,200}?Last enqueued NCCL work: (-?\d+))"
)
_TRACEBACK = re.compile(rb"\[rank(\d+)\]: ?Traceback")
# Sends and receives have numbers of their own, and a coalesced call may hold anything.
_NOT_COMPARABLE = ("SEND", "RECV", "COALESCED", "UNKNOWN")
_SAME_SIZE_ON_ALL_RANKS = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_DEFAULT_GROUP = "0"
_MOST_LINES = 100_000
_MOST_SIDES = 4
# A gap in the ranks means something only if so many others have written for each that has not.
_PRESENT_FOR_EACH_MISSING = 3
# What the same lines are taken for when they are read one at a time
_OTHER_READINGS = ("nccl-transport", "unknown")


class TimedOut(NamedTuple):
    """One rank's collective that ran out of time."""

    rank: int
    rank_in_group: int
    number: int | None
    operation: str
    size: int | None

    @property
    def call(self) -> str:
        has_fixed_size = self.size is not None and self.operation in _SAME_SIZE_ON_ALL_RANKS
        return f"{self.operation} of {self.size} values" if has_fixed_size else self.operation


@dataclass
class WatchdogLines:
    """What a log says of each rank. `feed` it each part of the log, and then pass it to `with_rank_mismatch`."""

    # In the order of the log, each once
    timeouts: dict[TimedOut, None] = field(default_factory=dict)
    # By rank and collective's number
    groups: dict[tuple[int, int], str] = field(default_factory=dict)
    # By rank: the last collective that it had started in the default group when another rank timed out
    last_started: dict[int, int] = field(default_factory=dict)
    with_traceback: set[int] = field(default_factory=set)

    def feed(self, text: bytes) -> None:
        """Read a part of the cleaned log. Parts may overlap."""
        if b"Traceback" in text:
            self.with_traceback.update(int(rank) for rank in _TRACEBACK.findall(text))
        if not (b"WorkNCCL" in text or b"[PG " in text) or len(self.timeouts) + len(self.groups) > _MOST_LINES:
            return
        text = b" ".join(text.split())
        for match in _TIMEOUT.finditer(text):
            in_job, in_group, number, operation, size = match.groups()
            # A line that the end of this part has cut comes whole in the next.
            rest = text[match.end() : match.end() + 200]
            is_whole = rest[:1] in (b",", b")") and b")" in rest
            if is_whole and operation.decode() not in _NOT_COMPARABLE:
                rank = int(in_job or in_group)
                timeout = TimedOut(rank, int(in_group), _number(number), operation.decode(), _number(size))
                self.timeouts[timeout] = None
        for in_job, group, in_group, number, started in _STATUS.findall(text):
            rank = int(in_job or in_group)
            if number:
                self.groups[rank, int(number)] = group.decode()
            elif group.decode() == _DEFAULT_GROUP:
                self.last_started[rank] = max(int(started), 0)

    def by_group(self) -> dict[str, list[TimedOut]]:
        """Sort the timeouts by process group. One whose group cannot be told is left out."""
        has_subgroups = any(timeout.rank != timeout.rank_in_group for timeout in self.timeouts)
        named = set(self.groups.values())
        usual = None if has_subgroups or len(named) > 1 else next(iter(named), _DEFAULT_GROUP)
        groups: dict[str, list[TimedOut]] = {}
        for timeout in self.timeouts:
            group = self.groups.get((timeout.rank, timeout.number or 0), usual)
            if group is not None:
                groups.setdefault(group, []).append(timeout)
        return groups


def _number(digits: bytes | None) -> int | None:
    return int(digits) if digits else None


def with_rank_mismatch(findings: Sequence[Finding], lines: WatchdogLines) -> list[Finding]:
    """Return the findings of a log, with what the comparison of its ranks shows in its proper place."""
    for group, timeouts in lines.by_group().items():
        mismatch = _different_calls(timeouts)
        if mismatch is None and group == _DEFAULT_GROUP:
            mismatch = _absent_ranks(timeouts, lines)
        if mismatch is None:
            continue
        # Another error, such as one rank's lack of memory, may be why the ranks parted.
        roots = []
        for found in findings:
            if found.is_error and found.confidence != Confidence.POSSIBLE and found.cause != mismatch.cause:
                roots.append(found)
        others = [found for found in findings if found not in roots and found.cause != mismatch.cause]
        if mismatch.confidence == Confidence.POSSIBLE:
            return [*findings, mismatch]
        if mismatch.confidence == Confidence.CERTAIN:
            roots = [found for found in roots if found.cause not in _OTHER_READINGS]
            others = [found for found in others if found.cause not in (*_OTHER_READINGS, "not-environment")]
        return [*roots, mismatch, *others]
    return list(findings)


def _different_calls(timeouts: Sequence[TimedOut]) -> Finding | None:
    """Find ranks that timed out in different collectives."""
    by_number: dict[int | None, dict[int, TimedOut]] = {}
    for timeout in timeouts:
        by_number.setdefault(timeout.number, {})[timeout.rank] = timeout
    for number, by_rank in by_number.items():
        calls = {timeout.call.replace("ALLREDUCE_BARRIER", "BARRIER") for timeout in by_rank.values()}
        # A barrier is an all-reduce of one value.
        if len(calls) > 1 and calls != {"BARRIER", "ALLREDUCE of 1 values"}:
            return _mismatch(list(by_rank.values()), Confidence.LIKELY if number is None else Confidence.CERTAIN)

    # Under different numbers, one rank may also have been cut off from a collective that the others finished.
    firsts: dict[int, TimedOut] = {}
    for timeout in timeouts:
        firsts.setdefault(timeout.rank, timeout)
    if len({timeout.number for timeout in firsts.values()}) == 1:
        return None
    has_one_operation = len({timeout.operation for timeout in firsts.values()}) == 1
    return _mismatch(list(firsts.values()), Confidence.POSSIBLE if has_one_operation else Confidence.LIKELY)


def _mismatch(timeouts: Sequence[TimedOut], confidence: Confidence) -> Finding:
    sides: dict[str, list[int]] = {}
    for timeout in sorted(timeouts, key=lambda one: one.rank):
        place = timeout.call if timeout.number is None else f"{timeout.call} (SeqNum {timeout.number})"
        sides.setdefault(place, []).append(timeout.rank)
    (usual, most), *odd_sides = sorted(sides.items(), key=lambda side: -len(side[1]))
    evidence = [f"{name_culprits(ranks)} timed out in {place}" for place, ranks in odd_sides[:_MOST_SIDES]]
    evidence.append(f"{name_ranks(most)} timed out in {usual}")
    return finding("collective-mismatch", f"rank {odd_sides[0][1][0]}", evidence, confidence=confidence)


def _absent_ranks(timeouts: Sequence[TimedOut], lines: WatchdogLines) -> Finding | None:
    """Find the ranks that never came to the collective in which all others timed out."""
    first = timeouts[0]
    present = {timeout.rank for timeout in timeouts}
    behind = []
    for rank, started in sorted(lines.last_started.items()):
        if rank not in present and started < (first.number or 0):
            behind.append(rank)
    highest = max(present)
    silent = sorted(set(range(highest)) - present - set(lines.last_started)) if highest < 2 * len(present) else []
    if behind:
        absent, how = behind, f"never came: its last collective was SeqNum {lines.last_started[behind[0]]}"
    elif silent and len(present) >= _PRESENT_FOR_EACH_MISSING * len(silent):
        absent, how = silent, "reports no timeout, so it probably never came"
    else:
        return None
    place = first.call if first.number is None else f"{first.call} (SeqNum {first.number})"
    evidence = [f"{name_culprits(absent)} {how}", f"{name_ranks(present)} waited in {place}"]
    confidence = Confidence.LIKELY
    if lines.with_traceback.intersection(absent):
        confidence = Confidence.POSSIBLE  # Its own error is the cause.
    return finding("collective-mismatch", f"rank {absent[0]}", evidence, confidence=confidence)
