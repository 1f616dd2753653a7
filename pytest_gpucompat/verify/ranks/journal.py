"""Each rank's journal of the collectives that it has entered, and what the journals show of who waits for whom.

A job has a folder in the run directory, with these files:

    rank.R          the process of rank R, and whether it has left or waits
    group.G         the ranks of a process group
    entered.G.R     the latest collective of rank R in group G, and then a ring of the recent ones
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import time
import weakref
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Collection, Mapping, NamedTuple, Sequence

from ...model.words import name_culprits, name_ranks
from .. import process_tree
from ..directory import RunDirectory

# On a GPU, a rank may launch this many collectives beyond the one that it is stuck in.
_RING_SLOTS = 512
_SLOT_BYTES = 384
_STATE_BYTES = 2048
_MOST_OPEN_FILES = 32

_PAIRED_CALLS = ("send", "recv")
_MOST_STANDOFF_LINES = 6


@dataclass(frozen=True)
class Group:
    """Ranks that must enter the same collectives in the same order. A sender and its receiver are such a group too."""

    key: str
    # Their numbers in the whole job
    ranks: tuple[int, ...]
    # "nccl" or "gloo"
    backend: str
    timeout: float


class Entry(NamedTuple):
    """One rank's entry into a collective."""

    # Counted from 1 in each group
    number: int
    # By `time.monotonic`, which all processes of a host share
    at: float
    name: str
    # What the ranks must agree on, such as the size
    terms: str
    source: str


@dataclass
class RankState:
    """What a rank is doing, apart from entering collectives."""

    pid: int
    # The group in which its main thread is blocked
    blocked_in: str | None = None
    # It has begun to destroy its process groups, in which NCCL may wait for the other ranks.
    has_left: bool = False
    is_shutting_down: bool = False
    # The exception that it was handling then
    left_with: str = ""
    # The group in which its latest wait raised, when, and with what words
    failed_in: str | None = None
    failed_at: float = 0.0
    error: str = ""


class Journal:
    """Writes one rank's part of a job's folder, from when it joins the job until it leaves. It raises no OSError."""

    def __init__(self, directory: RunDirectory, address: str, rank: int) -> None:
        """Join the job whose ranks meet at `address`."""
        self.rank = rank
        self.state = RankState(os.getpid())
        self._directory = directory
        self._counts: dict[str, int] = {}
        self._open = functools.lru_cache(_MOST_OPEN_FILES)(lambda name: _JournalFile(self.folder / name))
        self.folder = directory.path / f"job.{address}"
        directory.attempt(functools.partial(self._join, address))
        self.save_state()

    def _join(self, address: str) -> None:
        """Take this rank's place in the first job at the address that has it free and is not over."""
        for attempt in itertools.count():
            self.folder = self._directory.path / f"job.{address}.{attempt}"
            self.folder.mkdir(exist_ok=True)
            if all(process_tree.state(state.pid) for state in read_states(self.folder).values()):
                with contextlib.suppress(FileExistsError):
                    (self.folder / f"rank.{self.rank}").touch(exist_ok=False)
                    return

    def save_state(self) -> None:
        self._write(f"rank.{self.rank}", json.dumps(vars(self.state)).encode().ljust(_STATE_BYTES), 0)

    def enter(self, group: Group, name: str, terms: str, source: str) -> int:
        """Note that this rank enters a collective, and return its number."""
        if group.key not in self._counts:
            self._directory.write(f"{self.folder.name}/group.{group.key}", json.dumps(asdict(group)))
        number = self._counts[group.key] = self._counts.get(group.key, 0) + 1
        head = f"{number}\t{time.monotonic():.3f}\t{name}\t{terms}\t".encode()
        line = head + os.fsencode(source)[len(head) - _SLOT_BYTES :]
        slot = 1 + (number - 1) % _RING_SLOTS
        self._write(f"entered.{group.key}.{self.rank}", line.ljust(_SLOT_BYTES), slot * _SLOT_BYTES, 0)
        if self.state.failed_in:  # It has got over that.
            self.state.failed_in = None
            self.save_state()
        return number

    def count(self, group: Group) -> int:
        """Return how many collectives this rank has entered in a group."""
        return self._counts.get(group.key, 0)

    def _write(self, name: str, data: bytes, *offsets: int) -> None:
        def write() -> None:
            file = self._open(name)
            for offset in offsets:
                os.pwrite(file.descriptor, data, offset)

        self._directory.attempt(write)


class _JournalFile:
    """A file to write to, which is closed when the object is dropped. Opening it for each collective would be slow."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


def job_folders(directory: RunDirectory) -> list[Path]:
    return sorted(directory.path.glob("job.*"))


def local_ranks(folder: Path) -> set[int]:
    """Return the ranks that have joined the job under this verification."""
    return {int(path.suffix[1:]) for path in folder.glob("rank.*")}


def read_states(folder: Path) -> dict[int, RankState]:
    states = {}
    for rank in local_ranks(folder):
        with contextlib.suppress(ValueError):  # It is being written.
            states[rank] = RankState(**json.loads((folder / f"rank.{rank}").read_bytes()))
    return states


def read_groups(folder: Path) -> list[Group]:
    groups = []
    for path in sorted(folder.glob("group.*")):
        if path.name.count(".") == 1:  # Any other is a draft.
            fields = json.loads(path.read_bytes())
            groups.append(Group(**{**fields, "ranks": tuple(fields["ranks"])}))
    return groups


def read_entries(folder: Path, group: Group, rank: int, latest_only: bool = False) -> list[Entry]:
    """Return a rank's recent entries in a group, oldest first."""
    try:
        with open(folder / f"entered.{group.key}.{rank}", "rb") as stream:
            data = stream.read(_SLOT_BYTES if latest_only else -1)
    except FileNotFoundError:
        return []
    entries = set()
    for start in range(0, len(data), _SLOT_BYTES):
        with contextlib.suppress(ValueError):  # It is being written.
            number, at, name, terms, source = data[start : start + _SLOT_BYTES].decode(errors="replace").split("\t", 4)
            entries.add(Entry(int(number), float(at), name, terms, source.rstrip()))
    return sorted(entries)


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
            return f"rank {culprits[0]} called {_call_words(odd)} where rank {others[0]} called {_call_words(usual)}"
        return f"rank {culprits[0]} called {odd.name} where {name_ranks(others)} called {usual.name}"

    def describe(self) -> list[str]:
        """Return a line for each place at which ranks have entered it."""
        places: dict[str, list[int]] = {}
        for rank, entry in sorted(self.entered.items()):
            places.setdefault(f"{_call_words(entry)} at {entry.source}", []).append(rank)
        lines = []
        for place, ranks in sorted(places.items(), key=lambda pair: len(pair[1]))[:_MOST_STANDOFF_LINES]:
            lines.append(f"{name_ranks(ranks)}: {place}")
        group = self.group
        return [*lines, f"that is call {self.number} between {name_ranks(group.ranks)}, over {group.backend}"]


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


def _call_words(entry: Entry) -> str:
    return f"{entry.name}({entry.terms})" if entry.terms else entry.name


def _agree(entries: Sequence[Entry], group: Group) -> bool:
    if entries[0].name in _PAIRED_CALLS:
        return True
    calls = {(entry.name, entry.terms) for entry in entries}
    if group.backend == "nccl" and ("barrier", "") in calls:
        # NCCL's barrier is an all-reduce of one value, and meets one.
        return all(name == "barrier" or (name == "all_reduce" and "[1]" in terms) for name, terms in calls)
    return len(calls) == 1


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
