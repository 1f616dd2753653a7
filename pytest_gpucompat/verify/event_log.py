"""All that the watched processes of one program have reported so far."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any, Iterable, TypeVar

from ..model.words import Severity
from ..processes.jobs import EnvironChange
from . import events
from .directory import RunDirectory
from .events import CallJudged, CallRaised, Fault, WatchEvent
from .heartbeat import Activity, CallPhase, read_heartbeats
from .records.calls import CallRecord

E = TypeVar("E", bound=WatchEvent)


@dataclass(frozen=True)
class OpenCall:
    """A call that a process was in when it was last seen."""

    pid: int
    name: str
    phase: CallPhase
    # Known for a first call only
    call: CallRecord | None = None


class EventLog:
    """The events of a program, by type, and the latest heartbeat of each process.

    It starts empty and only grows: call `read` again and again while the program runs, and once after it has ended.
    """

    def __init__(self, initial: Iterable[WatchEvent] = ()) -> None:
        # By process id. Only a process that has computed something is here.
        self.activity: dict[int, Activity] = {}
        # By process id: the last error of a call, unless the process has computed something since
        self.last_errors: dict[int, CallRaised] = {}
        self._events: dict[type, list[Any]] = defaultdict(list)
        self._judged: dict[tuple[int, int], CallJudged] = {}
        for event in initial:
            self.add(event)

    def read(self, directory: RunDirectory) -> None:
        for event in directory.receive():
            self.add(event)
        self.activity = read_heartbeats(directory)

    def add(self, event: WatchEvent) -> None:
        self._events[type(event)].append(event)
        if isinstance(event, CallRaised):
            self.last_errors[event.pid] = event
        elif isinstance(event, events.WorkResumed):
            self.last_errors.pop(event.pid, None)
        elif isinstance(event, CallJudged):
            key = event.pid, event.number
            # A call that was compared once stays compared.
            if key not in self._judged or not event.unverified:
                self._judged[key] = event

    def of_type(self, kind: type[E]) -> list[E]:
        """Return the events of one type, oldest first."""
        return self._events[kind]

    def latest(self, kind: type[E]) -> dict[int, E]:
        """Return each process's latest event of one type, by process id."""
        return {event.pid: event for event in self.of_type(kind)}

    @property
    def judged(self) -> list[CallJudged]:
        """One event for each distinct call of each process."""
        return list(self._judged.values())

    def records(self) -> list[CallRecord]:
        """Return the record of each distinct call of each process, with its error and how often it was made."""
        counts = {}
        for event in self.of_type(events.CallsCounted):
            counts.update({(event.pid, number): count for number, count in event.counts.items()})
        return [replace(event.call, count=counts.get(key, event.call.count)) for key, event in self._judged.items()]

    @property
    def failures(self) -> list[Fault]:
        """The faults that are more than warnings."""
        return [event.fault for event in self.of_type(events.FaultFound) if event.fault.severity == Severity.ERROR]

    @property
    def devices(self) -> list[str]:
        """The devices on which a call was judged, with cuda:2 before cuda:10."""
        return sorted({event.call.device for event in self.judged}, key=lambda name: (len(name), name))

    @property
    def calls_by_device(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for activity in self.activity.values():
            total.update(activity.calls)
        return total

    @property
    def steps(self) -> dict[int, int]:
        """With `--steps`: how many each process has made."""
        return {pid: event.steps for pid, event in self.latest(events.StepMade).items()}

    @property
    def finished(self) -> set[int]:
        """The processes that have made all their steps."""
        return set(self.latest(events.StepsFinished))

    @property
    def launchers(self) -> set[int]:
        """The processes above those that have finished."""
        return {pid for event in self.of_type(events.StepsFinished) for pid in event.launchers}

    @property
    def open_logs(self) -> set[str]:
        return {path for event in self.of_type(events.StepsFinished) for path in event.logs}

    @property
    def exit_codes(self) -> list[int]:
        """Of the command, or of each of its copies under torchrun."""
        return [event.code for event in self.of_type(events.CommandExited)]

    @property
    def environ_changes(self) -> dict[str, EnvironChange]:
        """The first change that an import made to each variable."""
        changes: dict[str, EnvironChange] = {}
        for event in self.of_type(events.VariableSet):
            changes.setdefault(event.name, event.change)
        return changes

    def open_calls(self) -> list[OpenCall]:
        busy = {pid: activity for pid, activity in self.activity.items() if activity.phase != CallPhase.IDLE}
        entered = self.latest(events.CallEntered) if busy else {}
        calls = []
        for pid, activity in busy.items():
            record = None
            if pid in entered and entered[pid].call.name == activity.name and activity.phase != CallPhase.REPEATED_CALL:
                record = entered[pid].call
            calls.append(OpenCall(pid, activity.name, activity.phase, record))
        return calls
