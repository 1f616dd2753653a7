"""This process as a rank of a job: its journal, its mailbox, and the process groups that it is in."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import threading
import time
from collections import Counter
from typing import Any, Iterator

import torch
import torch.distributed as dist

from .....model.masking import masked
from .....processes.stacks import dump_stacks
from ....directory import RunDirectory
from ....ranks.journal import Group, Journal, read_states
from ....ranks.mailbox import Mailbox

_WATCHED_BACKENDS = ("nccl", "gloo")
_USUAL_TIMEOUT = 600.0
_LONGEST_ERROR = 140
_SECONDS_TO_DUMP = 0.5


class Membership:
    """Made when the default process group is, and dropped with it. It keeps no process group or store alive."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self.journal = Journal(directory, _address(), dist.get_rank())
        self.mailbox = Mailbox(directory, self.journal, dist.get_world_size())
        # How many collectives with values this rank has entered: by group those in a backward pass, and all others
        self.reductions_in_backward: Counter[str] = Counter()
        self.exchanges = 0
        self._groups: dict[tuple[object, ...], Group | None] = {}
        self._has_dumped_stacks = False

    def group(self, process_group: Any, device_type: str, pair: tuple[int, int] | None = None) -> Group | None:
        """Describe a process group, or the sender and receiver at a `pair` of places in it.

        Return None unless NCCL or gloo serves it on that kind of device. A fake backend, for one, computes nothing.
        """
        try:
            key = process_group.group_name, device_type, pair
        except RuntimeError:  # It was made by hand, and has no backend yet.
            return None
        if key not in self._groups:
            self._groups[key] = _describe_group(process_group, device_type, pair)
        return self._groups[key]

    @contextlib.contextmanager
    def waiting_in(self, group: Group) -> Iterator[None]:
        """Note in the journal that the rank waits, and how the wait failed if it does."""
        state = self.journal.state
        is_blocked = group.backend == "gloo" and threading.current_thread() is threading.main_thread()
        if is_blocked:
            state.blocked_in = group.key
            self.journal.save_state()
        try:
            yield
        except RuntimeError as error:
            self._note_failure(group, error)
            raise
        finally:
            if is_blocked:
                state.blocked_in = None
                self.journal.save_state()

    def _note_failure(self, group: Group, error: Exception) -> None:
        state = self.journal.state
        state.failed_in, state.failed_at = group.key, time.monotonic()
        state.error = _first_line(str(error))
        self.journal.save_state()
        if "time" in state.error.lower() and not self._has_dumped_stacks:
            # Once this error is out, the launcher ends the rank that did not come.
            self._has_dumped_stacks = True
            pids = [other.pid for other in read_states(self.journal.folder).values()]
            dump_stacks(self._directory.path, pids, _SECONDS_TO_DUMP)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Note in the journal that the rank destroys its process groups."""
        state, error = self.journal.state, sys.exc_info()[1]
        state.has_left = state.is_shutting_down = True
        if isinstance(error, Exception):
            state.left_with = _first_line(f"{type(error).__name__}: {error}")
        self.journal.save_state()
        try:
            yield
        finally:
            state.is_shutting_down = False
            self.journal.save_state()


def short_name(*parts: object) -> str:
    """Return a name for a file, which is the same on every rank that gives the same parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _address() -> str:
    """Name the place where the job's ranks meet, without a request to its store."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        place = store.port
    elif isinstance(store, dist.FileStore):
        place = os.path.realpath(store.path)
    else:
        place = os.getppid()
    return short_name(place, dist.get_world_size(), os.environ.get("TORCHELASTIC_RESTART_COUNT"))


def _describe_group(process_group: Any, device_type: str, pair: tuple[int, int] | None) -> Group | None:
    try:
        backends = dict(part.split(":") for part in dist.get_backend_config(process_group).split(","))
        ranks = dist.get_process_group_ranks(process_group)
    except (ValueError, KeyError, RuntimeError):  # It was made by hand, and torch.distributed does not know it.
        return None
    backend = backends.get(device_type)
    if backend not in _WATCHED_BACKENDS:
        return None
    timeout = _USUAL_TIMEOUT
    with contextlib.suppress(AttributeError):  # TORCH_DISTRIBUTED_DEBUG puts a wrapper around the backend.
        timeout = process_group._get_backend(torch.device(device_type)).options._timeout.total_seconds()
    key = short_name(process_group.group_name, ranks, backend, pair)
    members = tuple(ranks[place] for place in pair) if pair else tuple(ranks)
    return Group(key, members, backend, timeout)


def _first_line(text: str) -> str:
    line = masked(text).strip().partition("\n")[0]
    # gloo begins with a place in its own source.
    return re.sub(r"^\[\S+\] ", "", line).encode("ascii", "replace").decode()[:_LONGEST_ERROR]
