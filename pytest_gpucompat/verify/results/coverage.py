"""Work out what share of a device's time went to work that was compared."""

from __future__ import annotations

from typing import Collection, Iterator, NamedTuple

from ..event_log import EventLog
from ..events import CAPTURED, CallJudged, TimeSpent, WorkTime
from ..operators.judgements import COLLECTIVE, NO_VALUES, RANDOM, SAME_KERNEL
from ..records.calls import OPERATOR

# These move data or wait for it, so their time says little about how much was computed.
_COPIES = frozenset(["aten._to_copy", "aten.copy_", "aten._local_scalar_dense", "aten.lift_fresh_copy"])
# Parts of the names of random operators that compute more than their random numbers
_RANDOM_LAYERS = ("attention", "rnn", "lstm", "gru")
NOT_WATCHED = "it was never compared"
# Up to this much of a call on the CPU is dispatch. Counting a few labels or flags is no unverified computation.
_DISPATCH_SECONDS = 1e-4
# For the calls of a process that ended before it could tell its times
_UNTIMED_SECONDS = 2e-6


class TimeShare(NamedTuple):
    """The device time of one distinct piece of work, without that of other work inside it."""

    name: str
    seconds: float
    verified_seconds: float
    # Why the rest was not verified. None if all of it was.
    reason: str | None


def time_shares(log: EventLog, devices: Collection[str]) -> Iterator[TimeShare]:
    """Yield the time of each piece of work on these devices. Random fills, copies and collectives take none."""
    judged: dict[int, dict[int, CallJudged]] = {}
    for event in log.judged:
        judged.setdefault(event.pid, {})[event.number] = event
    spent = log.latest(TimeSpent)
    for pid in {*judged, *spent}:
        calls = judged.get(pid, {})
        work = list(spent[pid].work) if pid in spent else []
        timed = {entry.number for entry in work}
        for number, event in calls.items():
            if number not in timed and event.unverified != CAPTURED:  # It runs only as part of a replay.
                work.append(WorkTime(event.call.name, event.call.device, number, None, 1, _UNTIMED_SECONDS, 1e-4))
        yield from _ProcessTime(work, calls).shares(devices)


class _ProcessTime:
    """The timed work of one process. Work that runs inside other work is counted once, and is verified with it."""

    def __init__(self, work: list[WorkTime], calls: dict[int, CallJudged]) -> None:
        self._work = work
        self._calls = calls

    def shares(self, devices: Collection[str]) -> Iterator[TimeShare]:
        inner_seconds = [0.0] * len(self._work)
        for entry in self._work:
            for outer, runs in entry.runs_inside.items():
                inner_seconds[outer] += runs * entry.seconds
        for place, entry in enumerate(self._work):
            if _device_name(entry.device) not in devices:
                continue
            seconds = max(entry.runs * entry.seconds - inner_seconds[place], entry.runs * _UNTIMED_SECONDS)
            verified = self._verified_share(place)
            if verified == 1:
                seconds += entry.start_up_seconds
            elif self._reason(entry) == SAME_KERNEL and entry.name.startswith("aten."):
                seconds = max(seconds - entry.runs * _DISPATCH_SECONDS, entry.runs * _UNTIMED_SECONDS / 10)
            if not self._counts(entry):
                seconds = 0.0
            yield TimeShare(entry.name, seconds, seconds * verified, None if verified == 1 else self._reason(entry))

    def _call(self, entry: WorkTime) -> CallJudged | None:
        return None if entry.number is None else self._calls.get(entry.number)

    def _reason(self, entry: WorkTime) -> str | None:
        event = self._call(entry)
        return event.unverified if event else entry.reason or NOT_WATCHED

    def _verified_share(self, place: int, inner: frozenset[int] = frozenset()) -> float:
        """Return the share of a piece's runs that were compared, by themselves or as part of other work."""
        entry = self._work[place]
        if self._reason(entry) is None:
            return 1.0
        runs = 0.0
        for outer, count in entry.runs_inside.items():
            if outer != place and outer not in inner:
                runs += count * self._verified_share(outer, inner | {place})
        return runs / entry.runs

    def _counts(self, entry: WorkTime) -> bool:
        event, reason = self._call(entry), self._reason(entry) or ""
        if entry.name in _COPIES or "c10d" in entry.name or (event and event.call.kind == "collective"):
            return False
        if reason in (COLLECTIVE, NO_VALUES) or reason.startswith("it raised"):
            return False
        is_a_fill = event and event.call.kind == OPERATOR and entry.name.startswith("aten.") and reason == RANDOM
        return not is_a_fill or any(word in entry.name for word in _RANDOM_LAYERS)


def _device_name(device: str) -> str:
    return "cuda:0" if device == "cuda" else device
