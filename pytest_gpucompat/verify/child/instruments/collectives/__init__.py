"""The instrument for ranks: it keeps the journal of collectives, verifies their results and compares replicas.

It watches each collective from its launch to the program's own wait for it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from .....processes.deadline import wait_until
from ....ranks.journal import Group
from ... import pace
from ...cuda_state import is_capturing
from ...patches import collectives as patches
from ...recorder import Instrument, Recorder
from ...sites import calling_line, has_asked_for_a_handle, is_called_by_the_reducer
from ..stream_races import stream_watch
from ..workload_calls import record_collective
from .calls import OPERATORS, POINT_TO_POINT, WITHOUT_VALUES, Collective, byte_range
from .fingerprints import CHECKSUMS, MAGNITUDES, SUMS, FingerprintBatch, own_operators
from .judging import NOT_COMPARED, SUMMING, CollectiveResults, Share
from .membership import Membership
from .replicas import ReplicaWatch

# A wait in C++ cannot be seen. The collectives that may have had one are given up, once finished, beyond these limits.
_MOST_HELD, _MOST_HELD_BYTES = 256, 256 << 20
_SECONDS_TO_FINISH = 5.0


@dataclass(eq=False)
class _InFlight:
    """A collective that has been launched, and that the program has not been seen to wait for."""

    collective: Collective
    group: Group
    number: int
    # Where its outputs lie
    ranges: list[tuple[int, int]]
    # These two are None unless its values are compared.
    share: Share | None = None
    inputs: FingerprintBatch | None = None
    work: Any = None
    # The outputs' version counters after the launch
    versions: Sequence[int] = ()
    # DDP's reducer launched it, so its wait is sure to be seen.
    is_bucket: bool = False


class CollectiveInstrument(Instrument):
    """Notes each collective in the rank's journal, and has its values compared with those of the other ranks.

    The inputs are fingerprinted before the launch, and the outputs when the program's own wait returns. So nothing
    here waits where the program would not, or adds a collective. A result that the program takes in a way that cannot
    be seen, or may have changed, is left out.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._replicas = ReplicaWatch(recorder, lambda: self._membership, self._post_when_ready)
        self.after_fork()

    def after_fork(self) -> None:
        self._membership: Membership | None = None
        self._results = CollectiveResults(self.recorder)
        self._in_flight: list[_InFlight] = []
        # For values that are on their way from a GPU: whether they have arrived, and what to do then
        self._unposted: deque[tuple[Callable[[], bool], Callable[[], None]]] = deque()
        self._posting = threading.Lock()

    def start(self, undo: contextlib.ExitStack) -> None:
        if not dist.is_available():
            return
        patches.watch_process_groups(tuple(OPERATORS))
        patches.listeners.append(self)
        undo.callback(patches.listeners.remove, self)
        self._replicas.start(undo)
        if dist.is_initialized():
            patches.add_kernels(tuple(OPERATORS))
            self.join()

    def flush(self) -> None:
        with contextlib.suppress(Exception):  # The GPU may no longer answer.
            self._replicas.take_last_states()
            # A stream that is stuck in a collective would never answer a synchronize.
            wait_until(self._post_what_is_ready, _SECONDS_TO_FINISH)

    def join(self) -> None:
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            self._membership = Membership(self.recorder.directory)
            self._replicas.watch_steps()

    def leave(self, run: Callable[[], None]) -> None:
        with self._membership.leaving() if self._membership else contextlib.nullcontext():
            self.flush()
            self._membership = None
            self._in_flight.clear()
            run()

    def launch(self, overload: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        try:
            record_collective(self.recorder, overload, args)
            flight = self._prepare(Collective.of(overload, args))
        except Exception:  # No trouble of ours may reach the program.
            flight = None
            self.recorder.report_unseen(f"c10d.{OPERATORS[overload._opname][0]}", NOT_COMPARED)
        if flight is None:
            return run()
        if flight.collective.kind == "monitored_barrier":  # It blocks, and returns no work.
            return self._waiting([flight], run)
        result = run()
        with contextlib.suppress(Exception):
            self._follow(flight, result[-1] if isinstance(result, tuple) else result)
        return result

    def _prepare(self, collective: Collective) -> _InFlight | None:
        """Note a collective in the journal, and fingerprint its inputs."""
        membership, kind, device = self._membership, collective.kind, collective.first.device
        pair = None
        if kind in POINT_TO_POINT:
            own, arguments = collective.process_group.rank(), collective.arguments
            pair = (own, arguments["dst"]) if kind == "send" else (arguments["src"], own)
        group = membership.group(collective.process_group, device.type, pair) if membership else None
        if membership is None or group is None:
            if device.type in self.recorder.options.devices and kind not in WITHOUT_VALUES:
                self.recorder.report_unseen(f"c10d.{kind}", "a collective of another backend than NCCL or gloo")
            return None
        source, terms = calling_line(), collective.terms()
        number = membership.journal.enter(group, kind, terms, source)
        if kind == "all_reduce" and torch._C._current_graph_task_id() >= 0:
            membership.reductions_in_backward[group.key] += 1
        elif kind not in WITHOUT_VALUES:
            membership.exchanges += 1
        if is_capturing():
            return None
        flight = _InFlight(collective, group, number, [])
        if not pace.is_watching():
            self._in_flight.clear()
            return flight if group.backend == "gloo" else None
        self._drop_old()
        if kind in WITHOUT_VALUES:
            stream_watch(self.recorder).pass_barrier()
            return flight
        if device.type == "cuda":
            needs_a_wait = has_asked_for_a_handle()
            streams = stream_watch(self.recorder)
            streams.launch_collective(f"c10d.{kind}", collective.inputs, collective.written(), needs_a_wait)

        self._post_what_is_ready()
        flight.ranges = [byte_range(tensor) for tensor in collective.outputs]
        are_inputs_final = self._drop_overlapping([*flight.ranges, *map(byte_range, collective.inputs)])
        if kind not in POINT_TO_POINT and device.type in self.recorder.options.devices:
            with own_operators():
                flight.share = self._results.begin(collective, terms, source)
                if are_inputs_final and collective.is_plain() and not patches.thread.is_coalescing:
                    summaries = _input_summaries(collective)
                    flight.inputs = FingerprintBatch(collective.input_pieces(), number, summaries)
        return flight

    def _drop_overlapping(self, ranges: Sequence[tuple[int, int]]) -> bool:
        """Give up the collectives that write to this memory. Return whether all of them had finished."""
        have_finished = True
        for flight in list(self._in_flight):
            if any(start < last and first < end for start, end in ranges for first, last in flight.ranges):
                self._take(flight)
                have_finished &= flight.work is not None and bool(flight.work.is_completed())
        return have_finished

    def _drop_old(self) -> None:
        """Let go of finished collectives, which keep their tensors alive."""
        held_bytes = 0
        for age, flight in enumerate([one for one in reversed(self._in_flight) if not one.is_bucket]):
            held_bytes += sum(end - start for start, end in flight.ranges)
            if age and (age > _MOST_HELD or held_bytes > _MOST_HELD_BYTES) and flight.work.is_completed():
                self._take(flight)

    def _follow(self, flight: _InFlight, boxed_work: Any) -> None:
        """Arrange to fingerprint the outputs of a collective that has just been launched."""
        collective = flight.collective
        if patches.thread.is_coalescing:
            return
        if flight.group.backend == "nccl" and collective.arguments.get("async_op") is False:
            self._finish(flight)  # It runs on the current stream.
            return
        flight.work = dist.Work.unbox(boxed_work)
        flight.versions = _versions(flight)
        self._in_flight.append(flight)
        if patches.thread.is_in_blocking_call:
            _wait_quietly(flight.work)
        elif collective.kind == "all_reduce" and is_called_by_the_reducer():
            flight.is_bucket = True
            # The reducer waits in C++, in a callback that it queues after this one.
            wait = functools.partial(self._wait_ahead_of_the_reducer, flight, flight.work)
            torch.autograd.Variable._execution_engine.queue_callback(wait)

    def _wait_ahead_of_the_reducer(self, flight: _InFlight, work: Any) -> None:
        if flight in self._in_flight:
            _wait_quietly(work)
        elif flight.group.backend == "gloo" and self._membership:
            # A communication hook has taken the future, which brings the result. The journal needs the wait.
            with contextlib.suppress(RuntimeError), self._membership.waiting_in(flight.group):
                work.wait()

    def wait(self, work: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        stream_watch(self.recorder).finish_collectives()
        return self._waiting(self._flights_of(work), run)

    def wait_for_tensor(self, tensor: Any, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        stream_watch(self.recorder).finish_collectives()
        flights = []
        with contextlib.suppress(RuntimeError):  # It has no storage.
            for flight in list(self._in_flight):
                if any(torch._C._is_alias_of(tensor, output) for output in flight.collective.outputs):
                    flights.append(flight)
        return self._waiting(flights, run)

    def forget(self, work: Any) -> None:
        stream_watch(self.recorder).finish_collectives()
        for flight in self._flights_of(work):
            self._take(flight)

    def follow_future(self, work: Any, future: Any) -> Any:
        stream_watch(self.recorder).finish_collectives()
        flights = self._flights_of(work)
        if not flights or not self._take(flights[0]) or flights[0].inputs is None:
            return future
        # The future keeps its callback, which must not keep the work that owns the future.
        flights[0].work = None

        def finish(done: Any) -> Any:
            value = done.value()
            self._finish(flights.pop())
            return value

        return future.then(finish)

    def _flights_of(self, work: Any) -> list[_InFlight]:
        return [flight for flight in list(self._in_flight) if flight.work is work]

    def _take(self, flight: _InFlight) -> bool:
        """Stop following a collective. Return False if another thread has done so."""
        try:
            self._in_flight.remove(flight)
        except ValueError:
            return False
        return True

    def _waiting(self, flights: Sequence[_InFlight], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if not flights or self._membership is None:
            return run()
        taken = [flight for flight in flights if self._take(flight)]
        with self._membership.waiting_in(flights[0].group):
            result = run()
        for flight in taken:
            if _versions(flight) == flight.versions:
                self._finish(flight)
        return result

    def _finish(self, flight: _InFlight) -> None:
        """Fingerprint the outputs of a collective for which the current stream has waited."""
        collective, share, inputs, membership = flight.collective, flight.share, flight.inputs, self._membership
        if share is None or inputs is None or membership is None or is_capturing():
            return
        group, topic = flight.group, f"{flight.group.key}.{flight.number}"
        with contextlib.suppress(Exception), own_operators():
            outputs = FingerprintBatch(collective.output_pieces(), flight.number, _output_summaries(collective))

            def post() -> None:
                whole = replace(share, inputs=inputs.read(), outputs=outputs.read())
                shares = membership.mailbox.post(topic, group.ranks, whole)
                if shares:
                    self._results.report(shares, group)

            self._post_when_ready(lambda: inputs.is_ready() and outputs.is_ready(), post)

    def _post_when_ready(self, is_ready: Callable[[], bool], post: Callable[[], None]) -> None:
        self._unposted.append((is_ready, post))
        self._post_what_is_ready()

    def _post_what_is_ready(self) -> bool:
        """Post the values that have reached the CPU, in order. Return whether none is left."""
        if self._unposted and self._posting.acquire(blocking=False):
            try:
                # Asking for an event would spoil the capture of a CUDA graph.
                if not is_capturing():
                    with own_operators():
                        while self._unposted and self._unposted[0][0]():
                            self._unposted.popleft()[1]()
            finally:
                self._posting.release()
        return not self._unposted


def _input_summaries(collective: Collective) -> list[str]:
    if collective.reduction in SUMMING:
        return [SUMS, MAGNITUDES]
    return [] if collective.reduction else [CHECKSUMS]


def _output_summaries(collective: Collective) -> list[str]:
    summaries = [SUMS] if collective.reduction in SUMMING else []
    if collective.kind == "all_reduce" or not collective.reduction:
        summaries.append(CHECKSUMS)
    return summaries


def _versions(flight: _InFlight) -> Sequence[int]:
    """Return what changes if the program writes to the outputs before it waits. gloo's own threads change it too."""
    if flight.group.backend == "gloo":
        return ()
    return [tensor._version for tensor in flight.collective.outputs if not tensor.is_inference()]


def _wait_quietly(work: Any) -> None:
    """Wait just ahead of C++ code that waits for the same work, and that will raise its error."""
    with contextlib.suppress(RuntimeError):
        work.wait()
