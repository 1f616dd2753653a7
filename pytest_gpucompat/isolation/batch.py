"""In pytest's process: follow one worker, or one team of ranks, through its jobs."""

from __future__ import annotations

import json
import signal
import subprocess
import time
from dataclasses import asdict, fields
from typing import Any, Sequence

from .jobs import IMPORT_ALLOWANCE, Job, Outcome
from .journal import Journal, describe_exit
from .launcher import Launcher
from .loaded import loaded_cuda_libraries
from .workspace import dump_stacks, signal_group

_GRACE_SECONDS = 1.0
_GIVE_UP_SECONDS = 10.0
_BEFORE_THE_CHECKS = {
    "start": "starting a worker",
    "spawn": "starting the ranks",
    "context": "opening {device}",
    "rendezvous": "waiting for all ranks to join",
}


class Batch:
    def __init__(self, jobs: Sequence[Job], alone: bool = False) -> None:
        self.jobs = list(jobs)
        # `alone`: nothing else may run meanwhile. `crowded`: something else did.
        self.alone = alone
        self.crowded = False
        self.started = False
        self.gone = False
        self._answered = 0
        self._fresh: list[tuple[Job, Outcome]] = []
        self._ended_at: float | None = None
        self._leader: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pids: dict[int, int] = {}
        self._deadlines: dict[int, float] = {}
        self._phases: dict[int, str] = {0: "start"}
        self._job_started: dict[int, tuple[float, int]] = {}
        self._facts: dict[str, Any] = {}

    @property
    def unanswered(self) -> list[Job]:
        return self.jobs[self._answered :]

    @property
    def ended(self) -> bool:
        return self._ended_at is not None

    def start(self, launcher: Launcher, journal: Journal) -> None:
        self._launcher, self._journal, self.started = launcher, journal, True
        specs = [{f.name: getattr(job, f.name) for f in fields(job) if f.name != "boot"} for job in self.jobs]
        (journal.folder / "jobs").write_text(json.dumps(specs, default=asdict))
        self._set_deadline(0, "start")
        self._process = launcher.launch(journal)
        self._leader = self._process.pid if self._process else None

    def poll(self) -> list[tuple[Job, Outcome]]:
        """The outcomes since the last call."""
        # Read before the events, so that a result written just before an exit is not missed.
        code = self._process.poll() if self._process else self._launcher.exit_code
        for event in self._journal.read():
            self._handle(event)
        if code is not None:
            self._handle({"event": "exit", "code": code})
        now = time.monotonic()
        if self._ended_at is None and now > max(self._deadlines.values()):
            self._time_out()
        elif self._ended_at is not None and not self.gone and now - self._ended_at > _GRACE_SECONDS:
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
            self._answer(Outcome(**event["outcome"]), event["slot"])
        elif kind in ("exit", "rank-exit"):
            who = f"rank {event['slot']}" if kind == "rank-exit" else "the process"
            failure = "crash" if event["code"] < 0 else "exit"
            outcome = Outcome("failed", f"{who} {describe_exit(event['code'])}", failure)
            self._answer(outcome, event.get("slot", 0))
            if kind == "exit":
                self._kill(signal.SIGTERM)  # Whatever the check left running.
                self.gone = True

    def _seconds_for(self, phase: str) -> float:
        job = self.jobs[0]
        if phase in ("start", "spawn", "import"):
            return job.boot.timeout * IMPORT_ALLOWANCE
        return job.timeout or job.boot.timeout

    def _set_deadline(self, slot: int, phase: str) -> None:
        self._phases[slot] = phase
        self._deadlines[slot] = time.monotonic() + self._seconds_for(phase)

    def _time_out(self) -> None:
        slot = max(self._deadlines, key=self._deadlines.__getitem__)
        pids = list(self._pids.values()) or list(filter(None, [self._leader]))
        facts = {"loaded": loaded_cuda_libraries(pids[0])} if pids else {}
        dump_stacks(pids)
        message = f"hung: no result within {self._seconds_for(self._phases[slot]):g} s"
        self._answer(Outcome("failed", message, "hang", facts=facts), slot)

    def _answer(self, outcome: Outcome, slot: int) -> None:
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
        count = len(self.unanswered) if outcome.root else 1
        self._fresh += [(job, outcome) for job in self.unanswered[:count]]
        self._answered += count
        if outcome.status == "failed" or not self.unanswered:
            self._ended_at = time.monotonic()
        if outcome.status == "failed":
            self._kill(signal.SIGTERM)
