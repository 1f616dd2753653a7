"""The instrument for Triton kernels: each distinct launch is held to an interpretation of the kernel's source."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Hashable

import torch

from ...compiled.snapshots import is_apart
from ...events import WRONG_RESULT, CallEntered, Fault
from ...heartbeat import CallPhase
from ...operators.judgements import REFERENCE_FAILED, CannotVerify, Judgement, Matched, Unverified
from ...operators.judging import unobserved
from ...records.calls import CallRecord
from ...records.live import record_call
from .. import pace
from ..cuda_state import is_capturing
from ..distinct import RepeatedWork, WorkTable, count_call, holds_plain_values, kind_of_tensor
from ..patches import triton_launch
from ..recorder import Instrument, Recorder
from .workload_calls import recorded_as

if TYPE_CHECKING:
    from ...triton_kernels.launches import InterpretedLaunch

TRITON = "triton"
_LAUNCH_KEYWORDS = ("grid", "warmup")
_OVERFLOW_FIX = (
    "The kernel's source is at fault, and not the GPU. Convert the index before it is multiplied, as in "
    "`tl.program_id(0).to(tl.int64)`, upgrade the library that has the kernel, or pass it smaller tensors."
)
_MISCOMPILE_FIX = (
    "The compiled kernel does not compute what its source says. Clear Triton's cache (~/.triton/cache) and install "
    "the Triton that your torch asks for. If it stays wrong, look for a missing tl.debug_barrier(), or try another GPU."
)


class TritonInstrument(Instrument):
    """From `start` on, `observe` is called in the place of each launch that goes through `kernel[grid](...)`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.after_fork()

    def start(self, undo: contextlib.ExitStack) -> None:
        triton_launch.watch_launches()
        observe = self.observe
        triton_launch.observers.append(observe)
        undo.callback(triton_launch.observers.remove, observe)

    def after_fork(self) -> None:
        self._table = WorkTable(self.recorder)
        self._blamed: set[str] = set()

    def flush(self) -> None:
        self._table.report_counts()

    def observe(self, kernel: Any, args: Any, kwargs: Any, launch: Callable[..., object]) -> object:
        __tracebackhide__ = True
        recorder = self.recorder
        run = functools.partial(launch, *args, **kwargs)
        if recorder.times.thread.is_in_own_work or not pace.is_watching():
            return run()
        if triton_launch.is_autotuning():
            with recorder.times.own_work():  # Its results are thrown away, so it is no part of what is to be verified.
                return run()
        named = dict(zip(kernel.arg_names, args))
        named.update({name: value for name, value in kwargs.items() if name not in _LAUNCH_KEYWORDS})
        with torch._C.DisableTorchFunction():
            described = _kind_and_form(kernel, named)
        if described is None or described[0].type not in recorder.options.devices or is_capturing():
            return run()

        device, kind, form = described
        name = f"triton.{kernel.__name__}"
        work = self._table.entry(name, device, kind, form)
        count_call(recorder, name, device)
        if recorder.options.record:
            run = functools.partial(self._run_recorded, name, named, run)
        # A compiled region's reference launches its kernels too. They are compared, but not timed.
        if not is_apart():
            run = functools.partial(work.timer.run, run)
        if not work.is_due():
            return run()
        with recorder.unobserved():
            call = recorder.located(replace(record_call(TRITON, name, (), _shown(named))[0], device=str(device)))
        recorder.directory.send(CallEntered(recorder.pid, call))
        interpreted = self._interpret(kernel, named, kwargs["grid"])
        if not isinstance(interpreted, Unverified) and interpreted.overflow:  # The launch may end the process.
            self._report_fault(call, f"{name} computes an offset that overflows", interpreted.overflow.lines)
        result = run()
        if isinstance(interpreted, Unverified):
            self._report(work, call, interpreted)
            return result

        def launch_again(arguments: dict[str, Any], grid: Any, **options: object) -> None:
            launch(**{**named, **arguments, **options}, grid=grid, warmup=False)

        self._judge(work, call, interpreted, launch_again, named.get("num_warps", 4))
        return result

    def _run_recorded(self, name: str, named: dict[str, Any], run: Callable[[], object]) -> object:
        """Have a recorded workload name the launch, which it cannot replay."""
        with self.recorder.unobserved():
            call, _ = record_call(TRITON, name, (), _shown(named))
        with recorded_as(self.recorder, [call]):
            return run()

    def _interpret(self, kernel: Any, named: dict[str, Any], grid: Any) -> InterpretedLaunch | Unverified:
        with self.recorder.unobserved(), unobserved():
            try:
                from ...triton_kernels.launches import InterpretedLaunch

                arguments = {
                    parameter.name: named.get(parameter.name, parameter.default) for parameter in kernel.params
                }
                return InterpretedLaunch(kernel, arguments, grid(arguments) if callable(grid) else grid)
            except CannotVerify as refusal:
                return refusal.judgement
            except Exception as error:  # No trouble of ours may reach the program.
                return Unverified(REFERENCE_FAILED, repr(error)[:200])

    def _judge(
        self, work: RepeatedWork, call: CallRecord, interpreted: InterpretedLaunch, again: Any, warps: int
    ) -> None:
        from ...triton_kernels.launches import ATOMIC_SUMS

        if call.device != "cpu":
            self.recorder.heartbeat.enter(CallPhase.FIRST_CALL)
            with contextlib.suppress(RuntimeError):  # The program will meet the kernel's error by itself.
                torch.cuda.current_stream(call.device).synchronize()
        with self.recorder.unobserved(), unobserved():
            try:
                judgement = interpreted.judge()
                if judgement == Unverified(ATOMIC_SUMS):
                    interpreted = interpreted.launch_small_grid(again)
                    judgement = interpreted.judge()
                    judgement = replace(judgement, sampled=True) if isinstance(judgement, Matched) else judgement
            except CannotVerify as refusal:
                judgement = refusal.judgement
            except Exception as error:
                judgement = Unverified(REFERENCE_FAILED, repr(error)[:200])
            self._report(work, call, judgement)
            if interpreted.wrong and call.name not in self._blamed:
                self._report_miscompile(call, interpreted, again, warps)

    def _report(self, work: RepeatedWork, call: CallRecord, judgement: Judgement) -> None:
        if isinstance(judgement, Unverified):
            from ...triton_kernels.launches import NOTHING_TO_COMPARE

            work.is_settled = judgement.reason != NOTHING_TO_COMPARE
            judgement = Unverified(": ".join(filter(None, [judgement.reason, judgement.detail])))
        else:
            work.is_settled = True
        self.recorder.report_call(work.number, call, judgement)

    def _report_miscompile(self, call: CallRecord, interpreted: InterpretedLaunch, again: Any, warps: int) -> None:
        """Launch the kernel again on copies, as it was and in other configurations, and report what that shows."""
        assert interpreted.wrong

        def is_right_with(**options: object) -> bool | None:
            with contextlib.suppress(Exception):  # A configuration may not compile, or memory may run out.
                return interpreted.is_right_with(functools.partial(again, **options))
            return None

        evidence = [*interpreted.wrong.lines, "the expected value comes from running the kernel's source on the CPU"]
        is_right_again = is_right_with()
        fault = Fault(f"{call.name} gave a wrong result", WRONG_RESULT, call.name, fix=_MISCOMPILE_FIX, call=call)
        if is_right_again:
            evidence.append("it was right when repeated: the fault comes and goes")
            fault = replace(fault, repeats=False)
        elif is_right_again is not None:
            evidence.append("it is wrong again when repeated")
            fault = replace(fault, repeats=True)
            changes = [("num_warps", warps // 2 or 2), ("num_warps", 8 if warps == 4 else 4), ("num_stages", 1)]
            for option, value in dict.fromkeys(changes):
                if is_right_with(**{option: value}):
                    evidence.append(f"it is right with {option}={value}")
                    fix = f"Launch {call.name[7:]} with {option}={value}, and report the miscompile to Triton."
                    fault = replace(fault, fix=fix, fix_verified=True)
                    break
        self._blamed.add(call.name)
        self.recorder.report_fault(replace(fault, evidence=tuple(evidence)))

    def _report_fault(self, call: CallRecord, reason: str, lines: tuple[str, ...]) -> None:
        if call.name not in self._blamed:
            self._blamed.add(call.name)
            self.recorder.report_fault(Fault(reason, WRONG_RESULT, call.name, lines, _OVERFLOW_FIX, call=call))


def _kind_and_form(kernel: Any, named: dict[str, Any]) -> tuple[Any, Hashable, Hashable] | None:
    """Return a launch's device, what decides the compiled code, and its sizes. Return None if it holds no values."""
    device = None
    kind: list[Hashable] = [id(kernel)]
    form: list[Hashable] = []
    numbers = _runtime_parameters(kernel.fn)
    for name, given in named.items():
        for value in given if isinstance(given, (tuple, list)) else [given]:
            tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
            if isinstance(tensor, torch.Tensor):
                if not holds_plain_values(tensor):
                    return None
                device = tensor.device if device is None or tensor.is_cuda else device
                kind.append(kind_of_tensor(tensor))
                form.append(tensor.shape)
            elif name in numbers and isinstance(value, int):
                kind.append((value == 1, value % 16 == 0, value >> 31 > 0))
                form.append(value)
            elif name not in numbers or not isinstance(value, float):
                kind.append((name, repr(value)))
    return None if device is None else (device, tuple(kind), tuple(form))


@functools.lru_cache(maxsize=None)
def _runtime_parameters(function: Any) -> frozenset[str]:
    """Name the parameters that are no constexpr."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return frozenset(name for name in names if "constexpr" not in str(function.__annotations__.get(name)))


def _shown(named: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for the record, with Triton's own constants as text."""
    shown = {}
    for name, value in named.items():
        is_tritons = type(value).__module__.startswith("triton.language")
        shown[name] = str(getattr(value, "value", value)) if is_tritons else value
    return shown
