"""In pytest's process: follow one worker, or one team of ranks, through its jobs."""

from __future__ import annotations

import json
import signal
import subprocess
import time
from dataclasses import asdict, fields
from typing import Any, Sequence

from ..matrix.loaded_libraries import loaded_cuda_libraries
from .hangs import Hangs, given_up
from .jobs import IMPORT_ALLOWANCE, Job, JobResult
from .journal import Journal, describe_exit
from .launcher import Launcher
from .starvation import Starvation
from .stuck_calls import Call, native_call, preloaded_libraries, whole_call
from .workspace import signal_group

_GRACE_SECONDS = 1.0
_GIVE_UP_SECONDS = 10.0
# A failure sends the rest to a new worker, so a worker is not told of more than this.
_MOST_FOR_A_WORKER = 256
_BEFORE_THE_CHECKS = {
    "start": "starting a worker",
    "spawn": "starting the ranks",
    "context": "opening {device}",
    "rendezvous": "waiting for all ranks to join",
}


class Batch:
    def __init__(
        self,
        jobs: Sequence[Job],
        alone: bool = False,
    ) -> None:
        self.jobs = list(jobs)
        # The hang that ended the worker which these jobs were first meant for.
        self.behind: JobResult | None = None
        self._share = len(jobs) if jobs[0].backend else min(len(jobs), _MOST_FOR_A_WORKER)
        self.largest = max(jobs[: self._share], key=lambda job: job.gpu_memory)
        # `alone`: nothing else may run meanwhile. `crowded`: something else did.
        self.alone = alone
        self.crowded = False
        self.started = False
        self.gone = False
        self._answered = 0
        self._fresh: list[tuple[Job, JobResult]] = []
        self._ended_at: float | None = None
        self._leader: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pids: dict[int, int] = {}
        self._deadlines: dict[int, float] = {}
        self._phases: dict[int, str] = {0: "start"}
        self._job_started: dict[int, tuple[float, int]] = {}
        self._facts: dict[str, Any] = {}
        self._starvation = Starvation()
        self._looked_at = time.monotonic()

    @property
    def unanswered(self) -> list[Job]:
        return self.jobs[self._answered :]

    @property
    def ended(self) -> bool:
        return self._ended_at is not None

    def start(self, launcher: Launcher, journal: Journal, hangs: Hangs) -> None:
        self._launcher, self._journal, self._hangs = launcher, journal, hangs
        names = [each.name for each in fields(Job) if each.name != "boot"]
        specs = [{name: getattr(job, name) for name in names} for job in self.jobs[: self._share]]
        (journal.folder / "jobs").write_text(json.dumps(specs, default=asdict))
        self._set_deadline(0, "start")
        self._process = launcher.launch(journal)
        self._leader = self._process.pid if self._process else None
        self.started = True

    def poll(self) -> list[tuple[Job, JobResult]]:
        """The outcomes since the last call."""
        # Read before the events, so that a result written just before an exit is not missed.
        code = self._process.poll() if self._process else self._launcher.exit_code
        for event in self._journal.read():
            self._handle(event)
        if code is not None:
            self._handle({"event": "exit", "code": code})
        now = time.monotonic()
        if self._ended_at is None:
            self._watch(now)
        elif not self.gone and now - self._ended_at > _GRACE_SECONDS:
            self._kill()
            self.gone = now - self._ended_at > _GIVE_UP_SECONDS
        fresh, self._fresh = self._fresh, []
        return fresh

    def abandon(self) -> None:
        if not self.ended:
            self._ended_at = time.monotonic()
            self._kill(signal.SIGTERM)

    def _kill(self, number: int = signal.SIGKILL) -> None:
        if self._leader:
            signal_group(self._leader, number)

    def _handle(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "forked":
            self._leader = event["pid"]
        elif kind == "facts":
            self._facts.update(event["facts"])
        elif kind in ("phase", "spawned"):
            if event["pid"]:
                self._pids[event["slot"]] = event["pid"]
            if kind == "phase":
                self._set_deadline(event["slot"], event["phase"])
                if event["job"] is not None:
                    self._job_started.setdefault(event["job"], (time.monotonic(), event["offset"]))
        elif kind == "result" and event["job"] in (None, self._answered):
            self._answer(JobResult(**event["outcome"]), event["slot"])
        elif kind in ("exit", "rank-exit"):
            who = f"rank {event['slot']}" if kind == "rank-exit" else "the process"
            failure = "crash" if event["code"] < 0 else "exit"
            outcome = JobResult("failed", f"{who} {describe_exit(event['code'])}", failure)
            self._answer(outcome, event.get("slot", 0))
            if kind == "exit":
                self._kill(signal.SIGTERM)  # Whatever the check left running.
                self.gone = True

    def _seconds_for(self, phase: str) -> float:
        job = self.jobs[0]
        if phase in ("start", "spawn", "import"):
            return job.boot.timeout * IMPORT_ALLOWANCE
        return job.timeout if job.timeout and phase == "check" else job.boot.timeout

    def _set_deadline(self, slot: int, phase: str) -> None:
        self._phases[slot] = phase
        self._deadlines[slot] = time.monotonic() + self._seconds_for(phase)
        self._starvation, self._looked_at = Starvation(), time.monotonic()

    def _watch(self, now: float) -> None:
        slot = max(self._deadlines, key=self._deadlines.__getitem__)
        seconds, overdue = self._seconds_for(self._phases[slot]), now - self._deadlines[slot]
        credit = self._starvation.credit(self._working_pids, seconds)
        if overdue > credit:
            self._time_out(slot, seconds, overdue)
        elif self.behind and self.jobs[0].backend and not self._job_started and self._hangs.seconds_left + credit < 0:
            # With a short deadline, starting ranks anew can take longer than the hang may cost.
            self._answer_with([given_up(self.behind)] * len(self.jobs))
        elif self._phases[slot] == "check" and now - self._looked_at > self._hangs.leash(self.jobs[0]):
            known = self._hangs.like(self._calls(with_python=self._hangs.need_python))
            self._looked_at = time.monotonic()
            if known:
                self._answer_with([given_up(known)])

    @property
    def _working_pids(self) -> list[int]:
        return [pid for _, pid in sorted(self._pids.items())] or list(filter(None, [self._leader]))

    def _calls(self, with_python: bool) -> list[Call]:
        preloaded = preloaded_libraries(self.jobs[0].boot.environ)
        calls = {pid: native_call(pid, preloaded) for pid in self._working_pids}
        return [whole_call(pid, call, self._journal) if with_python else call for pid, call in calls.items()]

    def _time_out(self, slot: int, seconds: float, overdue: float) -> None:
        pids = self._working_pids
        facts: dict[str, Any] = {"loaded": loaded_cuda_libraries(pids[0])} if pids else {}
        calls = self._calls(with_python=True)
        facts["stuck"] = list(map(asdict, calls))
        seen = [call for call in calls if call.file or call.library]
        message = f"hung: no result within {seconds:g} s"
        if seen:
            message += f", in {max(seen, key=lambda call: bool(call.preloaded))}"
        outcome = JobResult("failed", message, "hang", facts=facts)
        self._answer(outcome, slot)
        self._hangs.add(outcome, calls if seen and not outcome.root else [], seconds, overdue)

    def _answer(self, outcome: JobResult, slot: int) -> None:
        if self.ended:
            return
        job = self.jobs[self._answered]
        self._facts.update(outcome.facts)
        outcome.facts = {**self._launcher.facts, **self._facts}
        if outcome.status == "failed":
            started, offset = self._job_started.get(self._answered, (time.monotonic(), 0))
            outcome.seconds = outcome.seconds or time.monotonic() - started
            outcome.output = self._journal.read_output(offset)
            if not self._process:
                outcome.output = self._launcher.import_output + outcome.output
            phase, device = self._phases[slot], job.devices[slot]
            if phase in _BEFORE_THE_CHECKS:
                outcome.message = f"{_BEFORE_THE_CHECKS[phase].format(device=device)}: {outcome.message}"
                outcome.facts["phase"] = phase
                outcome.root = device if phase == "context" else phase
        self._answer_with([outcome] * (len(self.jobs) - self._answered if outcome.root else 1))

    def _answer_with(self, outcomes: Sequence[JobResult]) -> None:
        self._fresh += zip(self.jobs[self._answered : self._answered + len(outcomes)], outcomes)
        self._answered += len(outcomes)
        failed = outcomes[0].status == "failed"
        if failed or self._answered >= self._share:
            self._ended_at = time.monotonic()
        if failed:
            self._kill(signal.SIGTERM)
