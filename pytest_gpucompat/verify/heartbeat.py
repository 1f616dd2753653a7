"""What each process is doing, in a small file that it overwrites. An event for every call would be too slow."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import weakref
from dataclasses import dataclass
from enum import IntEnum

from .directory import RunDirectory


class CallPhase(IntEnum):
    """Where a process is with respect to its latest call."""

    IDLE = 0
    REPEATED_CALL = 1
    FIRST_CALL = 2
    COMPARING = 3


# The file holds the number of calls on the CPU and on each GPU, the phase, and the name of the latest call.
_DEVICES = 129
_NAME_AT = 8 * (_DEVICES + 1)
_NAME_BYTES = 120
_FILE_BYTES = _NAME_AT + _NAME_BYTES


class Heartbeat:
    """Writes this process's heartbeat. Make one at its first call, and then `count` each call and `enter` its phases.

    After a write has failed it writes no more. The file is closed when the object is dropped.
    The file is not mapped into memory. On a full disk that copies on write, a store to it would be a SIGBUS.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._bytes = bytearray(_FILE_BYTES)
        self._numbers = memoryview(self._bytes)[:_NAME_AT].cast("q")
        self._name = bytes(_NAME_BYTES)
        self._descriptor = -1
        self._is_writable = directory.attempt(self._open)

    def _open(self) -> None:
        # A daemon closes all descriptors. A low number would go to its next file, which we would then overwrite.
        lowest = min(os.sysconf("SC_OPEN_MAX"), 1024) * 3 // 4
        with open(self._directory.path / f"heartbeat.{os.getpid()}", "wb") as stream:
            self._descriptor = fcntl.fcntl(stream, fcntl.F_DUPFD_CLOEXEC, lowest)
        self._closer = weakref.finalize(self, _close, self._descriptor)
        self._closer.atexit = False  # The program's own exit handlers may still call operators.

    def _write(self) -> None:
        try:
            written = os.pwrite(self._descriptor, self._bytes, 0)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            self._closer.detach()  # The program has closed it.
            self._open()
            written = os.pwrite(self._descriptor, self._bytes, 0)
        if written < _FILE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def count(self, gpu: int | None, name: bytes) -> None:
        """Count a call, whose `name` comes from `padded_name`. Readers see it once a phase is entered."""
        self._numbers[0 if gpu is None else gpu + 1] += 1
        self._name = name

    def enter(self, phase: CallPhase) -> None:
        self._numbers[_DEVICES] = phase
        self._bytes[_NAME_AT:] = self._name
        if self._is_writable and not self._directory.attempt(self._write):
            self._is_writable = False
            # A heartbeat that stood still inside a call would be taken for a hang.
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, 0)


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # The program has closed it.
        os.close(descriptor)


def padded_name(name: str) -> bytes:
    return name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES)


@dataclass(frozen=True)
class Activity:
    """One reading of a process's heartbeat."""

    # How many calls it has made, by device
    calls: dict[str, int]
    phase: CallPhase
    # Of its latest call
    name: str


def read_heartbeats(directory: RunDirectory) -> dict[int, Activity]:
    """Return the activity of each process that has computed something, by process id."""
    found = {}
    for path in directory.path.glob("heartbeat.*"):
        data = path.read_bytes()
        if len(data) == _FILE_BYTES:
            found[int(path.suffix[1:])] = _parse(data)
    return found


def _parse(data: bytes) -> Activity:
    *counts, phase = memoryview(data)[:_NAME_AT].cast("q")
    calls = {}
    for slot, count in enumerate(counts):
        if count:
            calls[f"cuda:{slot - 1}" if slot else "cpu"] = count
    return Activity(calls, CallPhase(phase), data[_NAME_AT:].decode(errors="replace").strip(" \0"))
