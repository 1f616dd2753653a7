"""The instrument for a program's own CUDA graphs: a replay is compared with its calls on the current inputs."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import traceback
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...cuda_graphs import FREED, ExpectedReplay, Tape, may_go_stale
from ...events import WRONG_RESULT, Fault
from ...operators.calls import by_name, tensors_in, written_names
from ...operators.judgements import REFERENCE_FAILED, CannotVerify, Judgement, Matched, Mismatched, Unverified
from ...operators.judging import is_unusual, unobserved
from ...records.calls import CallRecord
from .. import pace
from ..distinct import RepeatedWork, WorkTable, count_call
from ..kept_gradients import GradientWatch
from ..operator_info import OperatorInfo
from ..patches import dispatch_mode, triton_launch
from ..patches.streams import hook_graphs
from ..recorder import Instrument, Recorder

GRAPH = "graph"
_NAME = "torch.cuda.CUDAGraph"
# A graph with inputs that can go stale is compared at each of this many first replays.
_CLOSELY_WATCHED_REPLAYS = 64
_FIX = (
    "Check that the graph's tensors stay alive and in place, that graphs which share a pool are replayed in the order "
    "of their capture, and that streams inside the capture wait for each other. Until then, run without the graph."
)


@dataclass
class _Graph:
    tape: Tape
    call: CallRecord
    work: RepeatedWork
    has_matched: bool = False
    gradients: GradientWatch = field(default_factory=GradientWatch)


class UserGraphInstrument(Instrument):
    """Tapes the calls from `capture_begin` to `capture_end`, and compares the 1st, 2nd, 4th, ... replay."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.after_fork()

    def start(self, undo: contextlib.ExitStack) -> None:
        if not (torch.backends.cuda.is_built() and "cuda" in self.recorder.options.devices):
            return
        hook_graphs({"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}, undo)
        undo.callback(self._stop_taping)

    def after_fork(self) -> None:
        self._table = WorkTable(self.recorder)
        self._graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
        self._capturing: Tape | None = None

    def flush(self) -> None:
        self._table.report_counts()

    def _start_taping(self, tape: Tape) -> None:
        self._stop_taping()
        self._capturing = tape
        dispatch_mode.observers.append(self._observe_operator)
        triton_launch.observers.append(self._observe_launch)

    def _stop_taping(self) -> Tape | None:
        tape, self._capturing = self._capturing, None
        if tape:
            dispatch_mode.observers.remove(self._observe_operator)
            triton_launch.observers.remove(self._observe_launch)
        return tape

    def _observe_operator(self, operator: OperatorInfo, args: Any, kwargs: Any, run: Callable[[], object]) -> object:
        __tracebackhide__ = True
        tape = self._capturing
        if tape is None or not torch.cuda.is_current_stream_capturing():
            return run()
        if not operator.is_aten:  # It may be a collective, or keep a state.
            tape.refusal = f"a CUDA graph with {operator.name}, which must not run twice"
            return run()
        arguments = by_name(operator.overload, args, kwargs)
        written = tensors_in([arguments.get(name) for name in written_names(operator.overload)])
        return tape.record(operator.name, operator.overload, args, kwargs, written, run)

    def _observe_launch(self, kernel: Any, args: Any, kwargs: Any, launch: Callable[..., object]) -> object:
        __tracebackhide__ = True
        run = functools.partial(launch, *args, **kwargs)
        if self._capturing is None or not torch.cuda.is_current_stream_capturing():
            return run()
        values = [*args, *kwargs.values()]
        tensors = tensors_in(values)
        if "pointer_type" in kernel.src or any(hasattr(value, "base") for value in values):
            self._capturing.refusal = f"a CUDA graph with {kernel.__name__}, which gets pointers in other ways"
        if callable(kwargs["grid"]):  # It may hold tensors, or give another answer later.
            named = {parameter.name: parameter.default for parameter in kernel.params}
            kwargs = {**kwargs, "grid": kwargs["grid"]({**named, **dict(zip(kernel.arg_names, args)), **kwargs})}
        return self._capturing.record(kernel.__name__, kernel.run, args, kwargs, tensors, run)

    def _begin(self, args: Any, kwargs: Any, usual: Callable[..., None]) -> None:
        self._graphs.pop(args[0], None)
        # The compiler's own graphs are compared with the rest of its work.
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
        if self.recorder.times.thread.is_in_own_work or any("/torch/_inductor/" in file for file in files):
            return usual(*args, **kwargs)
        with self.recorder.unobserved():
            cached_casts = _cached_casts()
        usual(*args, **kwargs)
        with contextlib.suppress(ValueError, OSError, AttributeError):  # The driver does not tell of its graphs.
            self._start_taping(Tape(cached_casts))

    def _end(self, args: Any, kwargs: Any, usual: Callable[..., None]) -> None:
        tape = self._stop_taping()
        if tape:
            tape.finish()
        usual(*args, **kwargs)
        if tape:
            tape.find_pools([graph.tape for graph in self._graphs.values()])
            call = self.recorder.located(CallRecord(GRAPH, _NAME, device=str(tape.device), settings=tape.settings))
            work = self._table.entry(_NAME, tape.device, self.recorder.new_number())
            self._graphs[args[0]] = _Graph(tape, call, work)

    def _replay(self, args: Any, kwargs: Any, usual: Callable[..., None]) -> None:
        __tracebackhide__ = True
        recorder, graph = self.recorder, self._graphs.get(args[0])
        run = functools.partial(usual, *args, **kwargs)
        if not (graph and pace.is_watching()) or torch.cuda.is_current_stream_capturing():
            return run()
        work = graph.work
        count_call(recorder, _NAME, graph.tape.device)
        run = functools.partial(graph.gradients.run, recorder, graph.call, (), functools.partial(work.timer.run, run))
        is_early = work.runs < _CLOSELY_WATCHED_REPLAYS and not work.is_settled
        if not (work.is_due() or (is_early and may_go_stale(graph.tape))):
            return run()
        expected = self._attempt(graph, lambda: ExpectedReplay(graph.tape))
        run()
        if isinstance(expected, ExpectedReplay):
            self._report(graph, self._attempt(graph, expected.judge), expected)
        else:
            self._report(graph, expected, None)

    def _attempt(self, graph: _Graph, action: Callable[[], Any]) -> Any:
        if graph.tape.refusal:
            return Unverified(graph.tape.refusal)
        try:
            with self.recorder.unobserved(), unobserved():
                return action()
        except CannotVerify as refusal:
            return refusal.judgement
        except torch.cuda.OutOfMemoryError:
            graph.work.is_settled = True
            return Unverified("a CUDA graph whose calls need more free memory than there is")
        except Exception as error:  # No trouble of ours may reach the program.
            graph.work.is_settled = True
            return Unverified(REFERENCE_FAILED, repr(error)[:200])

    def _report(self, graph: _Graph, judgement: Judgement, expected: ExpectedReplay | None) -> None:
        is_wrong = isinstance(judgement, Mismatched)
        if is_wrong or not graph.has_matched or judgement == Unverified(FREED):
            self.recorder.report_call(graph.work.number, graph.call, judgement)
        graph.has_matched = graph.has_matched or isinstance(judgement, Matched)
        graph.work.is_settled = graph.work.is_settled or is_wrong or bool(graph.tape.refusal)
        if not isinstance(judgement, Mismatched):
            return
        evidence = [f"in replay {graph.work.runs}, {judgement.describe()}"]
        evidence.append("the expected value comes from the graph's calls, made one by one on the current inputs")
        fault = Fault("a CUDA graph's replay gave a wrong result", WRONG_RESULT, _NAME, fix=_FIX, call=graph.call)
        if expected and expected.stale:
            evidence.append(expected.stale.evidence)
            fault = replace(fault, fix=expected.stale.fix)
        self.recorder.report_fault(replace(fault, evidence=tuple(evidence)))


class _Seen(Exception):
    """Ends an operator's call before it has run."""


class _FirstArgument(TorchDispatchMode):  # type: ignore[misc]
    pass


def _stop(mode: _FirstArgument, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
    raise _Seen(args[0])


# Set here and not in the class, where torch would wrap it in a function that imports the whole compiler.
_FirstArgument.__torch_dispatch__ = _stop


def _weights() -> list[Any]:
    """List the tensors that autocast may keep copies of. Its cache cannot be listed."""
    # `isinstance` would run the code of any proxy object that it meets.
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf and tensor.is_cuda]
    return [leaf for leaf in leaves if not is_unusual(leaf)]


def _cached_casts() -> dict[int, weakref.ref[Any]]:
    """Ask autocast which weights it has copies of. Return those by the address of each copy's storage object."""
    found = {}
    for weight in _weights() if torch.is_autocast_enabled() and torch.is_autocast_cache_enabled() else ():
        try:
            with _FirstArgument():
                torch.mm(weight, weight)
        except RuntimeError:  # A subclass has refused the call.
            continue
        except _Seen as seen:  # Without a cached copy, the first call is the conversion of the weight itself.
            if seen.args[0].dtype != weight.dtype:
                found[seen.args[0].untyped_storage()._cdata] = weakref.ref(weight)
    return found
