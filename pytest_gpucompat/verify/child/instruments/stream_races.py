"""The instrument for races between CUDA streams."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from typing import Any, Callable, Iterable, Iterator

import torch

from ...events import Fault
from ...records.live import record_call
from ..operator_info import OperatorInfo
from ..patches import dispatch_mode, streams
from ..recorder import Instrument, Recorder
from ..sites import calling_line
from ..stream_order import COLLECTIVES, ByteRange, Stream, StreamOrder, Use

# These take only the shape and type of a tensor, or leave its values alone.
_TOUCHES_NO_VALUES = re.compile(r"aten\.(record_stream|resize_|resize_as_|set_|\w*empty\w*|is_\w+)$")
_READS_NO_VALUES = re.compile(r"aten\.(new_\w+|\w+_like)$")
# The CPU may wait for the stream inside these, to read a size or a status. So it does in any with a tag below.
_MAY_WAIT = re.compile(r"linalg|unique|index_put|masked_scatter|multinomial|histc|ctc_loss|cholesky|embedding_dense")
_WAITING_TAGS = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])
# How many calls are followed at the start or after a collective's launch, and after a side stream is selected
_FEW_CALLS, _MANY_CALLS = 1000, 20_000
_MOST_REPORTED = 3


class StreamRaceInstrument(Instrument):
    """Finds a tensor that two streams use, one of them for writing, with no event or wait between the two.

    Following a call takes as long as launching it, so that is done only near a use of a second stream. Where C++ code
    may have ordered two streams, they are taken to be ordered.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._order = StreamOrder()
        self._calls_left = 0
        self._step = recorder.step
        self._reported: set[tuple[str, str]] = set()
        self._switching = threading.RLock()

    def start(self, undo: contextlib.ExitStack) -> None:
        if not torch.backends.cuda.is_built():
            return
        streams.watch_streams()
        listener = functools.partial(self._follow, _MANY_CALLS)
        streams.listeners.append(listener)
        undo.callback(streams.listeners.remove, listener)
        dispatch_mode.observer_filters[self.observe] = _uses_values
        undo.callback(dispatch_mode.observer_filters.pop, self.observe)
        undo.callback(self._pause)
        # A tensor may be written just before the first side stream is made.
        self._follow(_FEW_CALLS)

    def _follow(self, calls: int) -> None:
        """Follow at least so many more calls."""
        with self._switching:
            self._calls_left = max(self._calls_left, calls)
            if self._order not in streams.orders:
                self._order = StreamOrder()
                streams.orders.append(self._order)
                # Innermost, so that it sees the program's call and nothing else
                dispatch_mode.observers.insert(0, self.observe)

    def _pause(self) -> None:
        with self._switching:
            if self._order in streams.orders:
                streams.orders.remove(self._order)
                dispatch_mode.observers.remove(self.observe)

    def observe(self, operator: OperatorInfo, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        __tracebackhide__ = True
        result = run()
        if torch.cuda.is_initialized():
            with contextlib.suppress(Exception), torch._C.DisableTorchFunction():  # No trouble of ours may get out.
                self._note_call(operator, args, kwargs, result)
        return result

    def _note_call(self, operator: OperatorInfo, args: Any, kwargs: Any, result: object) -> None:
        self._calls_left -= 1
        if self._calls_left <= 0:
            self._pause()
        used = list(_tensors_used(operator, args, kwargs, result))
        devices = {tensor.get_device() for tensor, _ in used if tensor.is_cuda}
        if len(devices) > 1:
            self._order.synchronize_all()  # A copy between GPUs orders the streams of both.
        elif devices:
            stream = streams.current_stream(*devices)
            # Another library's operator may use streams of its own.
            if self._is_followed(stream) and operator.is_aten:
                self._use(stream, operator.name, used)
            if _may_wait(operator, args, kwargs, used):
                self._order.synchronize_stream(stream)

    def _is_followed(self, stream: Stream) -> bool:
        """Tell whether all that orders a call on the current stream can be seen from Python."""
        is_in_backward = torch._C._current_graph_task_id() >= 0
        has_missed_steps = self.recorder.step > self._step + 1
        self._step = self.recorder.step
        # Autograd orders the streams of its nodes and of its caller.
        if has_missed_steps or (is_in_backward and (streams.selected or not stream.is_default)):
            self._order.synchronize_all()
            return False
        programs_choice = streams.selected.get((threading.get_ident(), stream.device), Stream(stream.device))
        return stream == programs_choice and not (stream.is_external or torch.cuda.is_current_stream_capturing())

    def launch_collective(self, name: str, read: list[Any], written: list[Any], needs_a_wait: bool) -> None:
        """Note a collective on a GPU. Unless it `needs_a_wait`, the current stream is taken to wait for it at once."""
        if needs_a_wait:
            self._follow(_FEW_CALLS)
        if self._order not in streams.orders:
            return
        used = [(tensor, False) for tensor in _dense_tensors(read)]
        used += [(tensor, True) for tensor in _dense_tensors(written)]
        stream = streams.current_stream((read or written)[0].get_device())
        own_stream = Stream(stream.device, COLLECTIVES)
        self._order.wait_for_stream(stream, own_stream)
        if self._is_followed(stream):
            self._use(own_stream, name, used)
        if not needs_a_wait:
            self._order.wait_for_stream(own_stream, stream)

    def finish_collectives(self) -> None:
        """Note that the program has waited for a collective. That may have been on any stream, or on the CPU."""
        self._order.finish_collectives()

    def pass_barrier(self) -> None:
        """Note a barrier, in which NCCL waits for the GPU."""
        self._order.synchronize_all()

    def _use(self, stream: Stream, name: str, used: Iterable[tuple[Any, bool]]) -> None:
        tick, source = self._order.launch(stream), calling_line()
        for tensor, writes in used:
            if tensor.is_cuda and tensor.numel():
                use = Use(stream, tick, _region(tensor), writes, name, source)
                rival = self._order.use(tensor.untyped_storage(), use)
                if rival:
                    self._report(rival, use, tensor)

    def _report(self, first: Use, second: Use, tensor: Any) -> None:
        places = min(first.source, second.source), max(first.source, second.source)
        if places in self._reported or len(self._reported) >= _MOST_REPORTED:
            return
        self._reported.add(places)
        with self.recorder.unobserved():
            call = self.recorder.located(record_call("race", second.operator, [tensor], {})[0])
        described = f"{str(tensor.dtype).rpartition('.')[2]}{list(tensor.shape)}"
        evidence = (
            _describe(first, f"a {described} tensor"),
            f"then {_describe(second, 'it')}",
            "no event or wait makes the second stream come after the first",
        )
        reason = f"{first.operator} and {second.operator} race on two streams"
        fix = None
        if first.stream.id == COLLECTIVES:
            fix = "Keep the handle that `async_op=True` returns, and call its `wait()` before you use the tensor."
        self.recorder.report_fault(Fault(reason, "stream-race", second.operator, evidence, fix, call=call))


def stream_watch(recorder: Recorder) -> StreamRaceInstrument:
    """Return the instrument, for telling it of collectives. The dispatch mode does not show those."""
    return next(instrument for instrument in recorder.instruments if isinstance(instrument, StreamRaceInstrument))


def _uses_values(operator: OperatorInfo) -> bool:
    return not _TOUCHES_NO_VALUES.match(operator.name)


def _describe(use: Use, what: str) -> str:
    return f"{use.operator} {'writes' if use.writes else 'reads'} {what} on {use.stream}, at {use.source}"


@functools.lru_cache(maxsize=None)
def _traits(overload: Any) -> tuple[list[tuple[str, bool]], bool, bool]:
    """Return each argument's name and whether it is written to, whether the others are read, and whether it waits."""
    name = str(overload.overloadpacket)
    arguments = []
    for argument in overload._schema.arguments:
        arguments.append((argument.name, bool(argument.alias_info and argument.alias_info.is_write)))
    may_wait = overload.namespace != "aten" or _MAY_WAIT.search(name) or _WAITING_TAGS.intersection(overload.tags)
    return arguments, not _READS_NO_VALUES.match(name), bool(may_wait)


def _may_wait(operator: OperatorInfo, args: Any, kwargs: Any, used: list[tuple[Any, bool]]) -> bool:
    """Tell whether the CPU may have waited for the stream in a call."""
    if operator.name == "aten._to_copy":
        is_blocking = not kwargs.get("non_blocking")
    elif operator.name == "aten.copy_":
        is_blocking = not any(args[2:])
    else:
        return _traits(operator.overload)[2]
    return is_blocking and not all(tensor.is_cuda for tensor, _ in used)


def _tensors_used(operator: OperatorInfo, args: Any, kwargs: Any, result: object) -> Iterator[tuple[Any, bool]]:
    """Yield each tensor of a call, and whether the call writes to it."""
    arguments, reads, _ = _traits(operator.overload)
    given = set()
    for position, (name, is_written) in enumerate(arguments):
        for tensor in _dense_tensors(args[position] if position < len(args) else kwargs.get(name)):
            given.add(tensor.untyped_storage())
            if reads or is_written:
                yield tensor, is_written
    for tensor in _dense_tensors(result):
        # A result may be an input, or a view of one.
        if tensor.untyped_storage() not in given:
            yield tensor, True


def _dense_tensors(value: object) -> list[Any]:
    members = value if isinstance(value, (list, tuple)) else [value]
    return [member for member in members if isinstance(member, torch.Tensor) and member.layout == torch.strided]


def _region(tensor: Any) -> ByteRange:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return ByteRange(start, start + tensor.nbytes)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    gaps = None if span == tensor.numel() else (tensor.shape, tensor.stride())
    return ByteRange(start, start + span * tensor.element_size(), gaps)
