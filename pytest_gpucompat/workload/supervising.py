"""Running the user's program to its end, with their terminal, and finding out how it ended."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

from . import processes
from .folder import Phase, Reading
from .launcher import Peers
from .ledger import Ledger, Unreturned
from .messages import Exited

_POLL_SECONDS = 0.05
# For a program to end by itself, once it has been told to or has made its steps.
_GRACE_SECONDS = 5.0
_SECONDS_FOR_LATE_WORKERS = 120.0
# A user who interrupts a call that has lasted this long has met a hang.
_STUCK_SECONDS = 5.0


@dataclass
class Ending:
    # The first that is not 0, where a launcher started several copies.
    code: int = 0
    pid: int = 0
    interrupted_by: signal.Signals | None = None
    interrupted_in: Sequence[Unreturned] = ()
    hung: Unreturned | None = None
    hung_seconds: float = 0.0
    # It made all the steps that were asked for, so what it did afterwards does not count.
    made_its_steps: bool = False


class Supervisor:
    def __init__(self, ledger: Ledger, peers: Peers, timeout: float, on_progress: Callable[[], None]) -> None:
        self._ledger, self._peers, self._timeout, self._on_progress = ledger, peers, timeout, on_progress
        self._ending = Ending()
        # By process id: its latest reading, and since when that has stood.
        self._still: dict[int, tuple[Reading, float]] = {}
        self._since: dict[str, float] = {}
        self._looked_at = time.monotonic()

    def run(self, command: Sequence[str], environ: dict[str, str]) -> Ending:
        folder, ending = self._ledger.folder, self._ending
        with self._catching_signals():
            environ = {**environ, **folder.variables(environ)}
            child = subprocess.Popen(command, env=environ, close_fds=False, preexec_fn=processes.die_with_parent)
            ending.pid = child.pid
            try:
                self._wait(child)
            finally:
                child.kill()
                if self._peers.leads and self._ends_early:
                    processes.send_to(processes.watched_processes(folder), signal.SIGKILL)
                child.wait()
        self._ledger.read()
        ending.code = next(filter(None, [*self._ledger.exits, child.returncode]), 0)
        ending.made_its_steps = self._made_its_steps()
        return ending

    def _made_its_steps(self) -> bool:
        ledger = self._ledger
        failed = {*ledger.failed_workers, *processes.crashes(ledger.folder)}
        failed.update(each.pid for each in ledger.uncaught if not each.in_thread)
        return bool(ledger.finished) and not {*ledger.steps, *failed} - ledger.finished - ledger.launchers

    @property
    def _ends_early(self) -> bool:
        """What a program that succeeded has left running is its own affair."""
        return bool(self._ending.interrupted_by) or self._ledger.exits != [0] * self._peers.count

    def _wait(self, child: subprocess.Popen[bytes]) -> None:
        ledger, has_exited = self._ledger, False
        while True:
            # Before a new reading: Ctrl-C may have ended the call that the program was in.
            if self._ending.interrupted_by:
                self._interrupt(child, self._ending.interrupted_by)
                return
            if not has_exited and child.poll() is not None:
                has_exited = True
                ledger.folder.send(Exited(os.getpid(), child.returncode))
            ledger.read()
            self._on_progress()
            if len(ledger.exits) >= self._peers.count or (has_exited and not self._peers.leads):
                return
            if self._peers.leads and self._must_end():
                return
            time.sleep(_POLL_SECONDS)

    def _must_end(self) -> bool:
        ledger = self._ledger
        self._note_stillness()
        if self._find_hang(self._timeout, [Phase.FIRST_CALL]):
            processes.dump_stacks(ledger.folder, ledger.readings)
            return True
        if ledger.refusals or (any(ledger.exits) and self._seconds_since("a rank failed") > _GRACE_SECONDS):
            return True
        return bool(ledger.finished) and self._all_have_finished() and self._seconds_since("done") > _GRACE_SECONDS

    def _all_have_finished(self) -> bool:
        """A process that spawned the workers does not count, and may go on for ever."""
        ledger = self._ledger
        working = set(processes.watched_processes(ledger.folder)).intersection(ledger.readings)
        late = working - ledger.finished - ledger.launchers
        return not late or (late.isdisjoint(ledger.steps) and self._seconds_since("first") > _SECONDS_FOR_LATE_WORKERS)

    def _seconds_since(self, event: str) -> float:
        return time.monotonic() - self._since.setdefault(event, time.monotonic())

    def _note_stillness(self) -> None:
        if time.monotonic() - self._looked_at > _STUCK_SECONDS:  # The job was suspended.
            self._still.clear()
        self._looked_at = time.monotonic()
        for pid, reading in self._ledger.readings.items():
            if pid not in self._still or self._still[pid][0] != reading:
                self._still[pid] = reading, time.monotonic()

    def _find_hang(self, seconds: float, phases: Sequence[Phase]) -> bool:
        for each in self._ledger.unreturned():
            lasted = time.monotonic() - self._still[each.pid][1]
            if each.phase in phases and lasted > seconds and os.path.exists(f"/proc/{each.pid}"):
                self._ending.hung, self._ending.hung_seconds = each, lasted
                return True
        return False

    def _interrupt(self, child: subprocess.Popen[bytes], number: signal.Signals) -> None:
        self._ending.interrupted_in = self._ledger.unreturned()
        self._note_stillness()
        self._find_hang(_STUCK_SECONDS, [Phase.FIRST_CALL, Phase.REPEATED_CALL])
        processes.dump_stacks(self._ledger.folder, self._ledger.readings)
        # Ctrl-C has reached the program already, and a second one would cut its cleanup short.
        if not (number == signal.SIGINT and _is_in_the_foreground()):
            child.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0 if self._ending.hung else _GRACE_SECONDS)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def interrupted(number: int, frame: object) -> None:
            self._ending.interrupted_by = self._ending.interrupted_by or signal.Signals(number)

        # One that is ignored, as under nohup, stays so for the program too.
        numbers = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if not _is_ignored(each)]
        before = {number: signal.signal(number, interrupted) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _is_ignored(number: signal.Signals) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


def _is_in_the_foreground() -> bool:
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except OSError:
        return False
