"""Each rank's journal of the collectives that it has entered, in files of a fixed size.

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
from typing import NamedTuple

from .. import process_tree
from ..directory import RunDirectory

# On a GPU, a rank may launch this many collectives beyond the one that it is stuck in.
_RING_SLOTS = 512
_SLOT_BYTES = 384
_STATE_BYTES = 2048
_MOST_OPEN_FILES = 32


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


class _JournalFile:
    """A file to write to, which is closed when the object is dropped. Opening it for each collective would be slow."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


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
