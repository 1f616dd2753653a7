"""The processes of a program that this one started: finding them, reading their stacks and ending them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import time
from pathlib import Path
from typing import Iterable

from .folder import DUMP_SIGNAL, VARIABLE, Folder

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_DUMP = 0.3
_LONGEST_STACKS = 16 << 10


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def watched_processes(folder: Folder) -> list[int]:
    """The live ones. Only the program and what it started have the folder in their environment."""
    entry = os.fsencode(f"{VARIABLE}={folder.path}")
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if entry in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return sorted(found)


def ancestors(pid: int) -> set[int]:
    found = set()
    with contextlib.suppress(OSError):
        while pid > 1:
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            found.add(pid)
    return found


def send_to(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def dump_stacks(folder: Folder, pids: Iterable[int]) -> None:
    send_to([pid for pid in watched_processes(folder) if pid in pids], DUMP_SIGNAL)
    time.sleep(_SECONDS_TO_DUMP)


def crashes(folder: Folder) -> dict[int, str]:
    """By process id, how it crashed, such as "Segmentation fault"."""
    found = {pid: re.search("Fatal Python error: (.*)", text) for pid, text in read_stacks(folder).items()}
    return {pid: match[1] for pid, match in found.items() if match}


def read_stacks(folder: Folder) -> dict[int, str]:
    """By process id, what a crash or a request made it write."""
    texts = {
        int(path.name.partition("-")[2]): path.read_text(errors="replace") for path in folder.path.glob("stacks-*")
    }
    return {pid: text[:_LONGEST_STACKS] for pid, text in sorted(texts.items()) if text}
