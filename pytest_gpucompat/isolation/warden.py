"""A script that ends a run's processes and removes its folder, however pytest ends.

It waits in a session of its own, out of reach of Ctrl-C, until pytest says so or is gone.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import sys
import time

MARK = "GPUCOMPAT_RUN"
# The one entry of the folder that can be a link to another place.
BYTECODE = "bytecode"
_GRACE_SECONDS = 0.5
_GIVE_UP_SECONDS = 10.0


def _wait_for_the_end(parent: int) -> set[int]:
    """Returns the sessions that pytest started meanwhile."""
    heard = b""
    while os.getppid() == parent and not heard.endswith(b"end\n"):
        # A fork of pytest can hold the pipe open, so end-of-file is not enough.
        if select.select([0], [], [], 0.2)[0]:
            data = os.read(0, 1 << 16)
            if not data:
                break
            heard += data
    sessions: set[int] = set()
    for word in heard.replace(b"end", b"").split():
        number = int(word)
        (sessions.add if number > 0 else sessions.discard)(abs(number))
    return sessions


def _survivors(sessions: set[int], mark: bytes) -> list[int]:
    """The mark in the environment finds a daemon that left its session."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stream:
                fields = stream.read().rpartition(b")")[2].split()
            state, session, threads = fields[0], int(fields[3]), int(fields[17])
            if state == b"Z" and threads <= 1:
                continue
            if session not in sessions:
                with open(f"/proc/{name}/environ", "rb") as stream:
                    if mark not in stream.read().split(b"\0"):
                        continue
        except (OSError, IndexError):
            continue
        found.append(int(name))
    return found


def main(folder: str, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    sessions = _wait_for_the_end(parent)
    start = time.monotonic()
    while time.monotonic() - start < _GIVE_UP_SECONDS:
        survivors = _survivors(sessions, os.fsencode(f"{MARK}={folder}"))
        if not survivors:
            break
        # SIGTERM first: multiprocessing's resource tracker outlives it and clears /dev/shm.
        number = signal.SIGTERM if time.monotonic() - start < _GRACE_SECONDS else signal.SIGKILL
        for pid in survivors:
            try:
                os.kill(pid, number)
            except OSError:
                continue
        time.sleep(0.01)
    shutil.rmtree(os.path.realpath(os.path.join(folder, BYTECODE)), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
