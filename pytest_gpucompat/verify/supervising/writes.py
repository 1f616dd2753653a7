"""Tell a write that is under way, such as a checkpoint, from a file that is merely held open, such as a log.

Linux shows which files a process has open for writing, but not whether it has more to write. So a file is waited for
until it is closed, within the limits below.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, Iterable, Sequence

# How long a file may stay unchanged, and how long it may trickle on, before it counts as held open.
_SECONDS_UNCHANGED = 20.0
_SECONDS_TRICKLING = 60.0
_SECONDS_FOR_A_LOG = 0.3
# A file that has grown by this much is no log, whatever its name.
_BULK_BYTES = 1 << 20
LONGEST_WAIT_SECONDS = 600.0
# A checkpoint is often several files, or a file and then a rename.
_SECONDS_BETWEEN_FILES = 1.5

# With the logs go locks, and SQLite's files, which survive a kill at any moment.
_LOG_NAME = re.compile(r"\.(log|out|err|lock|pid|wandb|db|sqlite3?)(-wal|-shm)?$|\.tfevents\.")
# The kernel's own files, and shared memory. A user may keep a checkpoint in /dev/shm too.
_NOT_DATA = re.compile(r"/proc/|/sys/|/dev/shm/(torch_|nccl|cuda\.|sem\.|psm_)")


@dataclass(frozen=True)
class OpenFile:
    path: str
    size: int
    modified: int
    is_log: bool


def open_for_writing(pids: Iterable[int], logs: Collection[str] = ()) -> list[OpenFile]:
    """List the regular files that these processes can write to. `logs` are paths that are known to be logs."""
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            is_tee = Path(f"/proc/{pid}/comm").read_bytes() == b"tee\n"
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    link = f"/proc/{pid}/fd/{descriptor}"
                    status, path = os.stat(link), os.readlink(link)
                    if not stat.S_ISREG(status.st_mode) or not status.st_nlink:
                        continue
                    flags = _open_flags(pid, descriptor)
                    if flags & (os.O_WRONLY | os.O_RDWR) and path.startswith("/") and not _NOT_DATA.match(path):
                        is_log = bool(is_tee or flags & os.O_APPEND or path in logs or _LOG_NAME.search(path))
                        found.append(OpenFile(path, status.st_size, status.st_mtime_ns, is_log))
    return found


def _open_flags(pid: int, descriptor: str) -> int:
    details = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text()
    return int(details.partition("flags:")[2].split()[0], 8)


@dataclass
class _FileHistory:
    first: OpenFile
    latest: OpenFile
    opened_at: float
    changed_at: float

    @property
    def is_bulky(self) -> bool:
        return self.latest.size - self.first.size > _BULK_BYTES

    @property
    def is_log(self) -> bool:
        return self.latest.is_log and not self.is_bulky

    def is_under_way(self, now: float) -> bool:
        if self.is_log:
            return False
        is_moving = now - self.changed_at < _SECONDS_UNCHANGED
        return is_moving and (self.is_bulky or now - self.opened_at < _SECONDS_TRICKLING)


class WriteTracker:
    """Decides when a program can be ended. Make one when the wait begins, and call `look` until it `is_quiet`."""

    def __init__(self, now: float) -> None:
        self._began_at = self._now = now
        self._quiet_from = now + _SECONDS_FOR_A_LOG
        self._open: dict[str, _FileHistory] = {}
        self._closed: set[str] = set()
        self._saves_in_a_loop = False

    def look(self, files: Sequence[OpenFile], now: float) -> None:
        self._now = now
        before, self._open = self._open, {}
        for file in files:
            history = before.get(file.path) or _FileHistory(file, file, now, now)
            if (file.size, file.modified) != (history.latest.size, history.latest.modified):
                history.changed_at = now
            history.latest = file
            self._open[file.path] = history
            if file.path in self._closed:
                self._saves_in_a_loop = True
        for path, history in before.items():
            if path not in self._open and not history.is_log:
                self._closed.add(path)
                self._quiet_from = now + _SECONDS_BETWEEN_FILES

    @property
    def under_way(self) -> list[str]:
        return [path for path, history in self._open.items() if history.is_under_way(self._now)]

    @property
    def still_open(self) -> list[str]:
        """The files that are not known to be logs, whether or not they are still waited for."""
        return [path for path, history in self._open.items() if not history.is_log]

    @property
    def is_quiet(self) -> bool:
        waited = self._now - self._began_at
        if waited > LONGEST_WAIT_SECONDS:
            return True
        # A program that never stops saving is ended between two saves.
        any_gap_will_do = self._saves_in_a_loop or waited > _SECONDS_TRICKLING
        return not self.under_way and (any_gap_will_do or self._now >= self._quiet_from)
