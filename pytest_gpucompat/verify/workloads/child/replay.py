"""Replay a workload's calls on one device: verify each, time each, and put the results in the check's row."""

from __future__ import annotations

import contextlib
import hashlib
import platform
import re
import resource
import textwrap
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from ....api import CheckFailed, Run
from ....model.causes import finding
from ....options import spelled
from ....processes.capacity import free_bytes
from ....processes.child.global_settings import default_settings
from ...records.calls import CallRecord, TorchConstant, record_to_json
from ..workload import Workload, call_key, step_shares, tensors_of
from .advice import TimedCall, measured_advice
from .allowed import NotReplayed, applied, portable_settings
from .preparing import prepared
from .timing import CallTime, CallTimer
from .verifying import Comparison, compare_call

_LEFT_OUT = "data loading, copies from the host, collectives, launch gaps and overlap"
_COMPILED = "the model was compiled: its graph's operators were replayed, and the generated code itself was not"
_BYPASSED = "not replayed: it bypassed torch's operators, so the workload does not hold its calls"
_SECONDS_BETWEEN_PROGRESS = 10.0
_MOST_NAMED = 5
_MOST_KERNELS = 3
_LONGEST_SIGNATURE = 200


@dataclass
class _Result:
    """What is known so far of one call."""

    record: CallRecord
    comparison: Comparison | None = None
    # The reason, if it was not replayed
    refusal: str | None = None
    time: CallTime | None = None

    @property
    def step_seconds(self) -> float:
        return self.record.count * self.time.seconds if self.time else 0.0


def replay(run: Run, workload: Workload, min_coverage: float, wants_advice: bool) -> None:
    """Fail the check if a call is wrong, and skip it if less than `min_coverage` percent could be replayed."""
    of_the_image = portable_settings()
    device = torch.device(run.device)
    with default_settings(), applied(of_the_image), _within_the_free_ram(device):
        calls = _WorkloadReplay(run, workload, device)
        calls.verify()
        calls.fail_if_wrong()
        calls.time(wants_advice)
        calls.skip_if_too_little(min_coverage)


class _WorkloadReplay:
    """One replay. Call its public methods once each, in the order in which they stand."""

    def __init__(self, run: Run, workload: Workload, device: torch.device) -> None:
        self._run = run
        self._device = device
        self._results = [_Result(record) for record in workload.computations]
        self._workload = workload
        # By the name of the operator
        self._wrong: dict[str, list[_Result]] = {}
        self._last_progress = time.monotonic()
        self._activity = "verifying"
        self._details: dict[str, Any] = {"recorded_with": f"torch {workload.torch}", "notes": []}
        run.details["workload"] = self._details
        if workload.compiled:
            self._details["notes"].append(_COMPILED)

    def verify(self) -> None:
        # cuDNN's search keeps the fastest kernel that it finds, which another check's work would change.
        searches = any(result.record.settings.get("cudnn.benchmark") for result in self._results)
        with self._run.alone() if searches and self._run.on_gpu else contextlib.nullcontext():
            for result in self._results:
                self._keep_alive()
                _named_in_stack_dumps(result.record)(self._verify_call, result)
        self._record_coverage()

    def _verify_call(self, result: _Result) -> None:
        try:
            with prepared(result.record, self._device) as call:
                result.comparison = compare_call(call, explained=self._wrong)
        except NotReplayed as refusal:
            result.refusal = str(refusal)
        except Exception as error:
            place = "; ".join(result.record.describe())
            self._details["notes"].append(f"the error came from {place}")
            first_line = str(error).strip().partition("\n")[0]
            raise CheckFailed(f"{result.record.name} raised {type(error).__name__}: {first_line}; {place}") from error
        else:
            self._run.comparisons += result.comparison.matches
            if result.comparison.wrong:
                self._wrong.setdefault(result.comparison.wrong.name, []).append(result)

    def _record_coverage(self) -> None:
        results = self._results
        shares = step_shares(self._workload, {place for place, result in enumerate(results) if result.refusal})
        names = {result.record.name for result in results}
        # Each is a share of the step, a name and a reason.
        gaps = [
            (percent / 100, name, _BYPASSED)
            for name, percent in self._workload.measured_percent.items()
            if name not in names
        ]
        replayed = covered = 0.0
        comparisons = []
        for result, share in zip(results, shares):
            comparison = result.comparison
            if comparison is None:
                gaps.append((share, result.record.name, f"not replayed: {result.refusal}"))
                continue
            comparisons.append(comparison)
            replayed += share
            if comparison.is_covered:
                covered += share
            if comparison.unverified:
                gaps.append((share, result.record.name, comparison.unverified[0]))
        unverified: dict[str, str] = {}
        for _, name, reason in sorted(gaps, reverse=True):
            unverified.setdefault(name, reason)
        self._details["replayed"] = round(replayed, 4)
        self._run.details["operators"] = {
            "calls": sum(result.record.count for result in self._results),
            "distinct": len(self._results),
            "compared": sum(bool(comparison.matches or comparison.wrong) for comparison in comparisons),
            "sampled": sum(comparison.sampled for comparison in comparisons),
            "mismatched": sum(bool(comparison.wrong) for comparison in comparisons),
            "unverified": unverified,
            "coverage": round(covered, 4),
        }

    def fail_if_wrong(self) -> None:
        """Raise CheckFailed, with a finding for each operator that was wrong."""
        findings = []
        for name, (first, *others) in self._wrong.items():
            assert first.comparison and first.comparison.fault and first.comparison.wrong
            fault = first.comparison.fault
            call = replace(first.comparison.wrong, site=first.record.site)
            evidence = [*call.describe(), *fault.evidence]
            evidence += [f"also wrong: {other.record.signature}" for other in others[:_MOST_NAMED]]
            found = finding(fault.cause, name, evidence, fault.fix, confidence=fault.confidence)
            findings.append(replace(found, fix_verified=fault.fix_verified))
            failure = {
                "operator": name,
                "call": call.signature,
                **asdict(call.site),
                "problem": fault.evidence[0],
                "repeats": fault.repeats,
                "script": fault.repro.script if fault.repro else None,
                "record": record_to_json(replace(call, count=first.record.count)),
            }
            self._run.details.setdefault("failures", []).append(failure)
        if findings:
            raise CheckFailed(f"{', '.join([*self._wrong][:_MOST_NAMED])} gave a wrong result", findings)

    def time(self, wants_advice: bool) -> None:
        run = self._run
        results = [result for result in self._results if result.comparison and not _is_a_transfer(result.record)]
        if not results:
            return
        timer = CallTimer(self._device, self._keep_alive)
        with run.timing():
            self._activity = "timing"
            for result, call_time in zip(results, timer.times([result.record for result in results])):
                result.time = call_time
            self._record_times(timer.method)
            if wants_advice and not run.details.get("busy"):
                self._activity = "trying other ways to make"
                calls = [TimedCall(result.record, result.time.seconds) for result in results if result.time]
                advice = measured_advice(calls, self._device, timer, self._keep_alive)
            else:
                advice = []
        if run.details.get("busy"):
            return
        for measured in advice:
            if measured.alternative.costs_precision:
                self._details["notes"].append(measured.note())
            else:
                run.warn(measured.warning())

    def _record_times(self, method: str) -> None:
        step_seconds = sum(result.step_seconds for result in self._results)
        if not step_seconds:
            return
        costliest_first = sorted(self._results, key=lambda result: -result.step_seconds)
        timed_on = method if self._run.on_gpu else f"one thread of {_processor()}"
        self._details.update(step_ms=_rounded(step_seconds * 1e3), timed_by=timed_on, leaves_out=_LEFT_OUT)
        self._details["calls"] = [_call_entry(result) for result in costliest_first if result.comparison]
        # Only runs that timed the same calls in the same way have speeds that can be compared.
        timed = sorted((call_key(result.record), result.record.count) for result in self._results if result.time)
        digest = hashlib.sha256(repr(timed).encode()).hexdigest()[:8]
        self._run.record(problem=f"{len(timed)} calls ({digest}) by {timed_on}")
        self._run.measure("steps_per_second", _rounded(1 / step_seconds), "1/s")

    def skip_if_too_little(self, min_coverage: float) -> None:
        tally = self._run.details["operators"]
        tally["min_coverage"] = min_coverage / 100
        if 100 * tally["coverage"] >= min_coverage and tally["compared"]:
            return
        names = [f"{name} ({reason})" for name, reason in tally["unverified"].items()]
        self._run.skip(
            f"only {tally['coverage']:.1%} of the workload was replayed and compared, and "
            f"{spelled('min-coverage')} is {min_coverage:g}%; left out: {', '.join(names[:_MOST_NAMED])}"
        )

    def _keep_alive(self) -> None:
        """Start the check's deadline again, since a large workload may take longer than one."""
        if time.monotonic() - self._last_progress > _SECONDS_BETWEEN_PROGRESS:
            self._last_progress = time.monotonic()
            self._run.progress(f"{self._activity} {len(self._results)} calls")


def _named_in_stack_dumps(record: CallRecord) -> Callable[..., None]:
    """Return a function that only calls another. It is named after the record, so a crash or a hang shows the call."""

    def frame(function: Callable[[_Result], None], result: _Result) -> None:
        function(result)

    frame.__code__ = frame.__code__.replace(co_name=f"replay of {_short_signature(record)}")
    return frame


def _short_signature(record: CallRecord) -> str:
    return textwrap.shorten(record.signature, _LONGEST_SIGNATURE, placeholder=" ...)")


def _call_entry(result: _Result) -> dict[str, Any]:
    """Describe a call for the report. `ms` is the time of one run."""
    record = result.record
    entry: dict[str, Any] = {"key": call_key(record), "call": _short_signature(record)}
    entry["count"] = record.count
    if record.site.module:
        entry["module"] = record.site.module
    if result.time:
        entry["ms"] = _rounded(result.time.seconds * 1e3)
        if result.time.kernels:
            entry["kernels"] = list(result.time.kernels[:_MOST_KERNELS])
    if result.comparison and result.comparison.error:
        entry["error"] = float(f"{result.comparison.error:.2g}")
    return entry


def _is_a_transfer(record: CallRecord) -> bool:
    """Tell whether a call copies between the host and a GPU. Its time depends on the host, and on pinned memory."""
    devices = {tensor.device for tensor in tensors_of(record)}
    target = record.kwargs.get("device")
    if isinstance(target, TorchConstant):
        devices.add(target.name)
    return record.name in ("aten.copy_", "aten._to_copy") and len(devices) > 1


@contextlib.contextmanager
def _within_the_free_ram(device: torch.device) -> Iterator[None]:
    """On a CPU, make a result that is too large fail to allocate, where Linux would kill this process or another."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    in_use = re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    if device.type == "cpu" and in_use and before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (int(in_use[1]) * 1024 + free_bytes(device) * 3 // 4, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _processor() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.M)
    return model[1] if model else platform.machine()


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
