"""Run the user's program to its end, with their terminal and their signals, and find out how it ended."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import Callable, Iterator, Mapping, Sequence

from ...processes.child_process import ChildProcess
from ...processes.deadline import polling
from ...processes.stacks import dump_stacks
from .. import process_tree
from ..directory import RunDirectory
from ..event_log import EventLog
from ..events import CommandExited, WatchRefused
from ..heartbeat import CallPhase
from . import policy
from .peers import Peers
from .policy import ProgramEnding, StalledCall, StillnessClock
from .rank_watch import RankWatch
from .stopping import stop_program
from .unwatched import ADVICE, UnwatchedProcesses

_POLL_SECONDS = 0.05
_SECONDS_TO_DUMP = 0.5
# For the rest of a program to notice that one of its processes has ended, and to end by itself
_GRACE_SECONDS = 5.0

# These ask a program to end. The others mean whatever the program makes of them.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGPWR)
# Slurm and systemd signal a job's processes one after another.
_SECONDS_TO_REACH_ALL = 0.2
# The witness of `_SignalRelay`. It has all signals blocked, and answers whether the one asked about is pending.
_WITNESS = """\
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(asked, 0) else b"n")
"""


class Supervisor:
    """Runs one program. Call `run` once.

    It starts the command, and then keeps reading the program's events and passing signals on. When the program has
    ended, has hung or has made its steps, it stops what is left. Under torchrun only the leading copy decides that.

    Unlike a check's process, the program keeps our terminal, streams and process group, and has no deadline as a whole.
    """

    def __init__(
        self,
        directory: RunDirectory,
        log: EventLog,
        peers: Peers,
        timeout: float,
        on_progress: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._directory = directory
        self._log = log
        self._peers = peers
        self._timeout = timeout
        self._on_progress = on_progress
        self._say = say
        self._counts_steps = directory.options().steps is not None
        self._ending = ProgramEnding()
        self._unwatched = UnwatchedProcesses(directory)
        self._clock = StillnessClock(time.monotonic())
        self._ranks = RankWatch(directory, log, say)
        self._first_seen: dict[str, float] = {}
        # The latest signal that was sent to the whole process group
        self._group_signal: signal.Signals | None = None

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> ProgramEnding:
        directory, log, ending = self._directory, self._log, self._ending
        environ = {**environ, **directory.variables(environ)}
        with _relaying_signals(command) as relay:
            child = ChildProcess.in_foreground(
                command, directory.channel, environ, directory.processes, dies_with_parent=not self._peers.leads
            )
            ending.pid = child.pid
            try:
                self._wait(child, relay)
            finally:
                own_code = None if child.is_running() else child.exit_code
                ending.code = next(filter(None, [*log.exit_codes, own_code]), 0)
                if self._peers.leads and self._must_stop_the_rest():
                    ending.stopped = stop_program(
                        directory, log.open_logs, self._say, is_urgent=lambda: signal.SIGINT in relay.pending
                    )
                child.stop()
        log.read(directory)
        ending.stacks = directory.read_stacks()
        gone = [pid for pid in log.activity if process_tree.state(pid) in ("", "Z")]
        policy.complete_ending(ending, log, gone)
        if self._peers.leads:
            self._ranks.conclude(ending)
        return ending

    def _wait(self, child: ChildProcess, relay: _SignalRelay) -> None:
        has_exited = False
        for _ in polling(longest_pause=_POLL_SECONDS):
            # Before the heartbeats are read again: Ctrl-C may have ended the call that the program was in.
            if not self._pass_signals_on(child, relay, has_exited):
                return
            if not has_exited and not child.is_running():
                has_exited = True
                self._directory.send(CommandExited(os.getpid(), child.exit_code or 0))
            self._log.read(self._directory)
            self._clock.look(self._log, time.monotonic())
            if self._peers.leads:
                self._look_for_unwatched_processes()
                self._ranks.look()
                self._clock.excuse(self._ranks.waiting_processes)
                self._on_progress()
            if not relay.pending:
                if has_exited and self._has_ended():
                    return
                if self._peers.leads and self._must_end():
                    return

    def _pass_signals_on(self, child: ChildProcess, relay: _SignalRelay, has_exited: bool) -> bool:
        """Hand the pending signals to the program. Return whether to go on waiting for it."""
        ending = self._ending
        for number in list(relay.pending):
            if number in _ENDING_SIGNALS:
                self._clock.look(self._log, time.monotonic())
                stuck = self._stuck_call(policy.STUCK_SECONDS, [CallPhase.FIRST_CALL, CallPhase.REPEATED_CALL])
                ending.stuck_at_signal = stuck or ending.stuck_at_signal
                is_stuck = bool(stuck or self._ranks.waiting_processes)
                if policy.gives_up_waiting(number, bool(ending.interrupted_by), is_stuck, has_exited):
                    relay.pending.remove(number)  # Writes still get to finish, short of one more Ctrl-C.
                    return False
                if not ending.interrupted_by:
                    self._note_interruption(number, stuck)
            ending.last_signal = number
            if relay.pass_on(number, child):
                self._group_signal = number
        return True

    def _note_interruption(self, number: signal.Signals, stuck: StalledCall | None) -> None:
        """Record where the program is when it is first asked to end."""
        self._ending.interrupted_by = number
        self._ending.interrupted_in = self._log.open_calls()
        if self._peers.leads:
            self._ranks.note_interruption(number)
            self._dump_stacks()
            if stuck and number == signal.SIGINT:
                self._say(f"the program is stuck in {stuck.call.name}; press Ctrl-C again to end it")

    def _dump_stacks(self) -> None:
        """Have the processes that compute write their stacks, which are read once the program is over."""
        alive = self._directory.processes.find()
        dump_stacks(self._directory.path, [pid for pid in alive if pid in self._log.activity], _SECONDS_TO_DUMP)

    def _look_for_unwatched_processes(self) -> None:
        for command in self._unwatched.look():
            self._ending.unwatched.append(command)
            self._say(f"{command} uses torch, and is not being verified: {ADVICE}")

    def _has_ended(self) -> bool:
        """Tell whether the program is over, now that the process that we started is."""
        if not self._peers.leads:
            return True
        remaining = self._directory.processes.find()
        if len(self._log.exit_codes) < self._peers.count:
            return bool(self._ending.interrupted_by) and not remaining  # A copy that was killed sends no code.
        # A shell dies of a signal at once, while the program that it started may still be saving.
        if self._group_signal and any(process_tree.is_handling(pid, self._group_signal) for pid in remaining):
            return False
        return not remaining or not self._must_stop_the_rest() or self._seconds_since("exit") > _GRACE_SECONDS

    def _must_stop_the_rest(self) -> bool:
        was_interrupted = bool(self._ending.interrupted_by)
        return policy.must_stop_the_rest(self._log.exit_codes, self._peers.count, was_interrupted, self._counts_steps)

    def _must_end(self) -> bool:
        """Tell whether to stop a program that still runs."""
        log, ending = self._log, self._ending
        if self._ranks.is_deadlocked:
            return True
        stuck = self._stuck_call(self._timeout, [CallPhase.FIRST_CALL])
        if stuck and not self._ranks.may_wait_for_another_host(stuck.call.pid):
            ending.hang = stuck
            self._dump_stacks()
            return True
        if log.of_type(WatchRefused):
            return True
        if self._counts_steps and ending.unwatched:
            return True  # Nothing would stop it, and it may train for days.
        if self._counts_steps and not self._directory.is_intact():
            return True  # A process that has halted could not say so, and would wait for ever.
        # After a signal, the other ranks are on their own way out.
        a_rank_failed = any(log.exit_codes) and len(log.exit_codes) < self._peers.count and not ending.last_signal
        if a_rank_failed and self._seconds_since("a rank failed") > _GRACE_SECONDS:
            return True
        return bool(log.finished) and self._all_have_finished()

    def _all_have_finished(self) -> bool:
        log = self._log
        alive = set(self._directory.processes.find())
        # A process that spawned the workers does not count, and may go on for ever.
        if any(self._may_yet_finish(pid) for pid in alive - log.finished - log.launchers):
            return False
        # If a worker has died, its parent is about to say how.
        has_lost_one = bool(set(log.activity) - alive)
        return not has_lost_one or self._seconds_since("all have finished") > _GRACE_SECONDS

    def _may_yet_finish(self, pid: int) -> bool:
        log = self._log
        waited = self._seconds_since("one has finished")
        has_stepped = pid in log.steps
        if not has_stepped and process_tree.ancestors(pid) & log.finished:
            return False  # It only served a process that has halted.
        activity = log.activity.get(pid)
        if activity is None and (not self._directory.is_watching(pid) or process_tree.frees_shared_memory(pid)):
            return False
        return policy.may_yet_make_its_steps(activity, has_stepped, self._clock.still_for(pid), waited)

    def _stuck_call(self, seconds: float, phases: Sequence[CallPhase]) -> StalledCall | None:
        for stuck in self._clock.stuck_calls(self._log, seconds, phases):
            if process_tree.state(stuck.call.pid):  # A process that died in a call has left its heartbeat there.
                return stuck
        return None

    def _seconds_since(self, what: str) -> float:
        """Return the time since this was first asked about `what`."""
        return time.monotonic() - self._first_seen.setdefault(what, time.monotonic())


class _SignalRelay:
    """Passes signals on to the program, so that it gets each one once.

    A terminal, `timeout`, torchrun and Slurm signal a whole group of processes, and then the program has the signal
    already. Docker and `kill PID` signal this process alone. A signal does not say which way it was sent, so an idle
    process, the witness, stands beside the program: what has reached the witness has reached the program too.

    Signals are collected while `_relaying_signals` is in force. Each stays in `pending` until it is passed on.
    """

    def __init__(self, witness: subprocess.Popen[bytes]) -> None:
        self._witness = witness
        self.pending: list[signal.Signals] = []

    def receive(self, number: int, frame: object) -> None:
        if number not in self.pending:
            self.pending.append(signal.Signals(number))

    def pass_on(self, number: signal.Signals, child: ChildProcess) -> bool:
        """Send the signal to the child, unless it has it already. Return whether the whole group got it."""
        time.sleep(_SECONDS_TO_REACH_ALL)
        self.pending.remove(number)
        reached_the_group = self._has_reached_the_witness(number)
        if child.is_running() and not (reached_the_group and os.getpgid(child.pid) == os.getpgrp()):
            child.send_signal(number)
        return reached_the_group

    def _has_reached_the_witness(self, number: signal.Signals) -> bool:
        assert self._witness.stdin and self._witness.stdout
        try:
            self._witness.stdin.write(bytes([number]))
        except BrokenPipeError:
            return False
        return self._witness.stdout.read(1) == b"y"


@contextlib.contextmanager
def _relaying_signals(command: Sequence[str]) -> Iterator[_SignalRelay]:
    """Catch the signals that are meant for the program that `command` starts."""
    # One that is ignored, as under nohup, stays so for the program too.
    numbers = [number for number in (*_ENDING_SIGNALS, *_OTHER_SIGNALS) if signal.getsignal(number) != signal.SIG_IGN]
    with subprocess.Popen(
        # With the program's words, `pkill -f train.py` finds the witness as well.
        [sys.executable, "-ISc", _WITNESS, *command[1:]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
    ) as witness:
        relay = _SignalRelay(witness)
        before = {number: signal.signal(number, relay.receive) for number in numbers}
        try:
            yield relay
        finally:
            witness.kill()
            for number, handler in before.items():
                signal.signal(number, handler)
