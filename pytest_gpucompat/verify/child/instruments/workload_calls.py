"""With `--record`: collect the distinct calls of one training step, and how often the step makes each."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, replace
from typing import Any, Callable, Hashable, Iterator, Sequence

import torch

from ...records.calls import OPERATOR, CallRecord
from ...records.live import device_of, overload_of, record_operator
from ...workloads.child.allowed import changed_settings
from ...workloads.recording import StepRecorded, typed_or_left_out
from ...workloads.workload import MOST_CALLS
from ..distinct import CallKey
from ..operator_info import OperatorInfo, operator_of
from ..patches import dispatch_mode
from ..recorder import Instrument, Recorder

# The first step also builds the model and the optimizer's state, and in the second DDP rebuilds its buckets.
_LAST_STEP = 3
# What a program calls to make its weights and move them to the device
_INITIALISERS = frozenset(
    f"aten.{name}" for name in "uniform_ normal_ fill_ zero_ erfinv_ clamp_ mul_ add_ copy_ _to_copy".split()
)


@dataclass
class _CountedCall:
    record: CallRecord
    count: int = 0


class WorkloadInstrument(Instrument):
    """Counts the calls of each of the first steps, and sends each step when it ends. The last one sent is recorded.

    A process without an optimizer never ends a step, so all that it computes counts as one.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._thread = threading.local()
        self.after_fork()

    def start(self, undo: contextlib.ExitStack) -> None:
        if self.recorder.options.record:
            observe = self._observe
            dispatch_mode.observers.append(observe)
            undo.callback(dispatch_mode.observers.remove, observe)

    def after_fork(self) -> None:
        self._calls: dict[Hashable, _CountedCall] = {}
        self._step = self.recorder.step
        self._steps_sent = 0
        self._is_compiled = False
        self._has_run_a_module = False

    def flush(self) -> None:
        self._follow_the_step()
        if not self._steps_sent:
            self._send(is_training=False)

    @contextlib.contextmanager
    def standing_for(self, records: Sequence[CallRecord]) -> Iterator[None]:
        """Count these records in the place of whatever the block calls."""
        was_covered = getattr(self._thread, "is_covered", False)
        if not was_covered and self._follow_the_step():
            self._note_a_module()
            for record in records:
                operator = operator_of(overload_of(record)) if record.kind == OPERATOR else None
                if operator is None or operator.computes:
                    self._count_record(_without_whole_values(record, operator) if operator else record)
        self._thread.is_covered = True
        try:
            yield
        finally:
            self._thread.is_covered = was_covered

    def note_compiled_code(self) -> None:
        self._is_compiled = True

    def count_collective(self, overload: Any, args: Sequence[object]) -> None:
        if self._follow_the_step():
            with torch._C.DisableTorchFunction():
                self._count_record(self.recorder.located(record_operator(overload, args, {})[0]))

    def _count_record(self, record: CallRecord) -> None:
        key = repr((record.full_name, record.args, record.kwargs))
        if key not in self._calls:
            self._calls[key] = _CountedCall(replace(record, settings=changed_settings(record.name)))
        self._calls[key].count += record.count

    def _observe(self, operator: OperatorInfo, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        __tracebackhide__ = True
        call = None
        is_wanted = not getattr(self._thread, "is_covered", False) and torch.utils.data.get_worker_info() is None
        if is_wanted and self._follow_the_step():
            with contextlib.suppress(Exception), torch._C.DisableTorchFunction():  # Nothing may reach the program.
                call = self._entry(operator, args, kwargs)
        result = run()
        if call:  # A call that raised is not counted.
            call.count += 1
        return result

    def _entry(self, operator: OperatorInfo, args: Any, kwargs: Any) -> _CountedCall | None:
        call_key = CallKey(operator, args, kwargs)
        if device_of(call_key.tensors, kwargs) is None:
            return None
        settings = changed_settings(operator.name)
        key = call_key.kind, tuple(call_key.integers), tuple(settings.items())
        if key not in self._calls and len(self._calls) <= MOST_CALLS:
            record = self.recorder.located(record_operator(operator.overload, args, kwargs)[0])
            if record.site.module:
                self._note_a_module()
            self._calls[key] = _CountedCall(replace(_without_whole_values(record, operator), settings=settings))
        return self._calls.get(key)

    def _note_a_module(self) -> None:
        """Forget the making of the weights, when the model first runs."""
        if not self._has_run_a_module and not self._steps_sent:
            self._calls = {key: call for key, call in self._calls.items() if call.record.name not in _INITIALISERS}
        self._has_run_a_module = True

    def _follow_the_step(self) -> bool:
        """Send the step that has ended, if one has. Return whether the present step is still collected."""
        if self._step != self.recorder.step:
            self._step = self.recorder.step
            if self._calls:
                self._send(is_training=True)
                self._steps_sent += 1
                self._calls = {}
        return self._steps_sent < _LAST_STEP

    def _send(self, is_training: bool) -> None:
        calls = tuple(replace(call.record, count=call.count) for call in list(self._calls.values()) if call.count)
        if calls:
            event = StepRecorded(self.recorder.pid, calls, str(torch.__version__), is_training, self._is_compiled)
            self.recorder.directory.send(event)


def _without_whole_values(record: CallRecord, operator: OperatorInfo) -> CallRecord:
    """Leave out a computed whole number that is a value, such as a token's id. Sizes stay as they are."""

    def kept(place: int | str, value: object) -> object:
        if place not in operator.values:
            return value
        if isinstance(value, (list, tuple)):
            return [kept(place, member) for member in value]
        return typed_or_left_out(record, value) if type(value) is int else value

    args = tuple(kept(place, value) for place, value in enumerate(record.args))
    return replace(record, args=args, kwargs={name: kept(name, value) for name, value in record.kwargs.items()})


@contextlib.contextmanager
def recorded_as(recorder: Recorder, records: Sequence[CallRecord]) -> Iterator[None]:
    """With `--record`, put these records in the workload in the place of the operators that the block calls."""
    with contextlib.ExitStack() as stack:
        for instrument in _recording_instruments(recorder):
            stack.enter_context(instrument.standing_for(records))
        yield


def compiled_graph(recorder: Recorder, records: Sequence[CallRecord]) -> contextlib.AbstractContextManager[None]:
    """Like `recorded_as`, for one run of a compiled graph with these operators."""
    for instrument in _recording_instruments(recorder):
        instrument.note_compiled_code()
    return recorded_as(recorder, records)


def record_collective(recorder: Recorder, overload: Any, args: Sequence[object]) -> None:
    """With `--record`, put a call of a `c10d` operator in the workload. The dispatch mode does not show those."""
    for instrument in _recording_instruments(recorder):
        instrument.count_collective(overload, args)


def _recording_instruments(recorder: Recorder) -> list[WorkloadInstrument]:
    if not recorder.options.record:
        return []
    return [instrument for instrument in recorder.instruments if isinstance(instrument, WorkloadInstrument)]
