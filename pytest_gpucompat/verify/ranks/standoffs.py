"""Work out from the ranks' journals who waits for whom, and whether the wait can ever end. All plain functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Mapping, Sequence

from ...model.phrases import name_culprits, name_ranks
from .journal import Entry, Group, RankState

_PAIRED = ("send", "recv")
_MOST_LINES = 6


@dataclass(frozen=True)
class Standoff:
    """The first collective of a group that not all ranks have entered alike."""

    group: Group
    number: int
    # By rank
    entered: Mapping[int, Entry]
    # The ranks on this host that have not entered it
    absent: tuple[int, ...]

    @property
    def since(self) -> float:
        return min(entry.at for entry in self.entered.values())

    @property
    def differs(self) -> bool:
        """Whether ranks have entered different collectives."""
        return not _agree(list(self.entered.values()), self.group)

    @property
    def culprits(self) -> list[int]:
        """The ranks that did something other than most, or else those that did not come."""
        if not self.differs:
            return list(self.absent)
        sides: dict[tuple[str, str], list[int]] = {}
        for rank, entry in sorted(self.entered.items()):
            sides.setdefault((entry.name, entry.terms), []).append(rank)
        most = max(sides.values(), key=len)
        return sorted(set(self.entered) - set(most))

    def headline(self) -> str:
        culprits = self.culprits
        others = sorted(set(self.entered) - set(culprits))
        usual = self.entered[others[0]]
        if not self.differs:
            verb = "waits" if len(others) == 1 else "wait"
            return f"{name_ranks(others)} {verb} for {name_culprits(culprits)} in {usual.name} at {usual.source}"
        odd = self.entered[culprits[0]]
        if odd.name == usual.name:
            return f"rank {culprits[0]} called {_call(odd)} where rank {others[0]} called {_call(usual)}"
        return f"rank {culprits[0]} called {odd.name} where {name_ranks(others)} called {usual.name}"

    def describe(self) -> list[str]:
        """Return a line for each place at which ranks have entered it."""
        places: dict[str, list[int]] = {}
        for rank, entry in sorted(self.entered.items()):
            places.setdefault(f"{_call(entry)} at {entry.source}", []).append(rank)
        lines = []
        for place, ranks in sorted(places.items(), key=lambda pair: len(pair[1]))[:_MOST_LINES]:
            lines.append(f"{name_ranks(ranks)}: {place}")
        group = self.group
        return [*lines, f"that is call {self.number} between {name_ranks(group.ranks)}, over {group.backend}"]


def _call(entry: Entry) -> str:
    return f"{entry.name}({entry.terms})" if entry.terms else entry.name


def _agree(entries: Sequence[Entry], group: Group) -> bool:
    if entries[0].name in _PAIRED:
        return True
    calls = {(entry.name, entry.terms) for entry in entries}
    if group.backend == "nccl" and ("barrier", "") in calls:
        # NCCL's barrier is an all-reduce of one value, and meets one.
        return all(name == "barrier" or (name == "all_reduce" and "[1]" in terms) for name, terms in calls)
    return len(calls) == 1


def find_standoff(group: Group, journals: Mapping[int, Sequence[Entry]]) -> Standoff | None:
    """Find where a group's ranks part ways. `journals` has the recent entries of each rank on this host."""
    by_number: dict[int, dict[int, Entry]] = {}
    for rank, entries in journals.items():
        for entry in entries:
            by_number.setdefault(entry.number, {})[rank] = entry
    counts = {rank: entries[-1].number if entries else 0 for rank, entries in journals.items()}
    for number, entered in sorted(by_number.items()):
        absent = tuple(rank for rank, count in sorted(counts.items()) if count < number)
        standoff = Standoff(group, number, entered, absent)
        if absent or standoff.differs:
            return standoff
    return None


def stuck_ranks(standoff: Standoff, states: Mapping[int, RankState]) -> list[int]:
    """Return the ranks that wait for the standoff to end. Any other has only started a collective early."""
    stuck = []
    for rank in standoff.entered:
        # NCCL blocks the GPU and not the caller, who then stops at some later line.
        if standoff.group.backend == "nccl" or states[rank].blocked_in == standoff.group.key:
            stuck.append(rank)
    return stuck


def _needed_ranks(standoff: Standoff, rank: int) -> set[int]:
    """Return the absent ranks without which this one surely cannot finish its part."""
    entry, absent = standoff.entered[rank], set(standoff.absent)
    if "root " in entry.terms:
        root = standoff.group.ranks[int(entry.terms.rpartition("root ")[2])]
        if entry.name in ("broadcast", "scatter") and rank != root:
            return absent & {root}
        if entry.name in ("broadcast", "scatter") or rank != root:  # It only sends.
            return _receivers_needed(standoff)
    return _receivers_needed(standoff) if entry.name == "send" else absent


def _receivers_needed(standoff: Standoff) -> set[int]:
    # NCCL leaves a small message in a buffer. gloo waits for its receiver, who in a larger group may be any rank.
    is_needed = standoff.group.backend == "gloo" and len(standoff.group.ranks) == 2
    return set(standoff.absent) if is_needed else set()


def find_deadlock(
    standoffs: Sequence[Standoff], states: Mapping[int, RankState], finished: Collection[int]
) -> list[Standoff]:
    """Return standoffs of one job that can never end, if there are any. `finished` ranks have ended without an error.

    That is proven where ranks are in different collectives, where a rank waits for one that has finished, and where
    ranks are blocked on each other in a circle. Waiting for any other rank proves nothing, however long it takes.
    """
    needs: dict[int, set[int]] = {}
    waits: dict[int, Standoff] = {}
    for standoff in standoffs:
        for rank in stuck_ranks(standoff, states):
            needed = _needed_ranks(standoff, rank)
            if standoff.differs or needed.intersection(finished):
                return [standoff]
            if states[rank].blocked_in == standoff.group.key:
                needs[rank], waits[rank] = needed, standoff
    while free := [rank for rank, needed in needs.items() if not needed.intersection(needs)]:
        for rank in free:
            del needs[rank]
    in_circle = [waits[rank] for rank in needs]
    return [standoff for standoff in standoffs if standoff in in_circle]
