"""Make a workload from the events of a verified program, without anything private, and write it."""

from __future__ import annotations

import json
import math
import os
import re
import uuid
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Sequence

from ..event_log import EventLog
from ..events import CTYPES, EXTENSION, TimeSpent, WatchEvent
from ..records.calls import (
    OPERATOR,
    CallRecord,
    OpaqueValue,
    Site,
    TensorRecord,
    TorchConstant,
    dense_strides,
    record_to_json,
)
from ..results.coverage import time_shares
from .reading import parse_workload
from .workload import (
    FORMAT,
    OPTION_WORD,
    VERSION,
    Workload,
    WorkloadError,
    call_key,
    element_bytes,
    is_torchs_own,
    merged,
    tensors_of,
    with_arguments,
)

_ATTENTION = "aten._scaled_dot_product"
_CUDA_GRAPH = "torch.cuda.CUDAGraph"
_PERCENT_STEP = 10

# A number with more digits than a person types was computed, perhaps from a tensor.
_TYPED_DIGITS = 3
# The numbers of these operators decide the size of the result, or follow from the size of an input.
_TIED_TO_SIZES = ("aten.arange", "upsample", "aten._scaled_dot_product")
_ALIGNED_BYTES = 16
_LONGEST_LABEL = 200


@dataclass(frozen=True)
class StepRecorded(WatchEvent):
    """The distinct calls of one step of a process. A later event of the process replaces an earlier one."""

    calls: tuple[CallRecord, ...]
    torch: str
    # False if the process never got to the end of an optimizer's step
    is_training: bool
    compiled: bool = False


def write_workload(path: Path, logs: Sequence[EventLog]) -> str:
    """Write one step of each log as one workload, and return a line for the user. Raise WorkloadError if it cannot."""
    refuse_to_replace_another_file(path)
    workload = workload_of(logs)
    if not workload.calls:
        raise WorkloadError(f"{path} was not written, because no operator of torch computed anything")
    content = workload_text(workload).encode()
    try:
        parse_workload(content)
    except ValueError as error:
        raise WorkloadError(f"{path} was not written, because {error}. Record fewer tests, or use --steps 2.") from None
    target = path.resolve()
    draft = target.with_name(f".gpucompat-{uuid.uuid4().hex[:8]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise WorkloadError(f"cannot write the workload {path}: {error.strerror}") from None
    return f"recorded {len(workload.calls)} distinct calls in {path}"


def refuse_to_replace_another_file(path: Path) -> None:
    """Raise WorkloadError if something other than a workload is there, as after `--record train.py`."""
    if not path.exists():
        return
    if not (path.is_file() and os.access(path, os.R_OK | os.W_OK)):
        raise WorkloadError(f"cannot write the workload {path}: it is read-only, or not a regular file")
    content = path.read_bytes() if path.stat().st_size < 1 << 28 else b"too large"
    # Without the zero bytes of UTF-16
    text = content.replace(b"\0", b"")
    if content and not re.search(rb'"format"\s*:\s*"%s"' % FORMAT.encode(), text):
        raise WorkloadError(f"{path} exists and is not a workload, so it is not replaced. Choose another path.")


def workload_of(logs: Sequence[EventLog]) -> Workload:
    steps = [step for log in logs for step in _chosen_steps(log)]
    calls = [call for step in steps for call in step.calls]
    if any(call.device != "cpu" for call in calls):
        calls = [call for call in calls if call.device != "cpu"]  # The CPU only prepared the data.

    distinct = merged(map(_publishable, _with_attention_settings(calls)))
    distinct.sort(key=lambda call: (call.full_name, call.site.module or "", call_key(call)))
    version = steps[0].torch if steps else ""
    is_compiled = any(step.compiled for step in steps)
    return Workload(tuple(distinct), version, is_compiled, _measured_percent(logs, calls))


def workload_text(workload: Workload) -> str:
    """Return a workload as JSON, with one call on each line, so that a diff of two recordings can be read."""
    header = {"format": FORMAT, "version": VERSION, "torch": workload.torch, "compiled": workload.compiled}
    if workload.measured_percent:
        header["measured_percent"] = dict(sorted(workload.measured_percent.items()))
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}," for name, value in header.items()]
    calls = [f"    {json.dumps(_json_entry(call), allow_nan=False)}" for call in workload.calls]
    return "\n".join(["{", *lines, '  "calls": [', ",\n".join(calls), "  ]", "}", ""])


def typed_or_left_out(call: CallRecord, number: complex) -> object:
    """Keep a number that a person typed, such as 0.999. Of a computed one, such as a loss, keep only the type."""
    if any(word in call.name for word in _TIED_TO_SIZES):
        return number
    real, imaginary = _typed(number.real), _typed(number.imag)
    if real is None or imaginary is None:
        return OpaqueValue(type(number).__name__)
    if isinstance(number, complex):
        return complex(real, imaginary)
    return number if isinstance(number, int) else real


def _measured_percent(logs: Sequence[EventLog], calls: Sequence[CallRecord]) -> dict[str, int]:
    """Return the share of each piece of work that is not torch's own. It is coarse, so that it seldom changes."""
    work = [entry for log in logs for event in log.latest(TimeSpent).values() for entry in event.work]
    names = {entry.name for entry in work if entry.reason in (CTYPES, EXTENSION) or entry.name == _CUDA_GRAPH}
    names.update(call.name for call in calls if not is_torchs_own(call))
    gpus = {entry.device for entry in work} - {"cpu"}
    seconds: defaultdict[str, float] = defaultdict(float)
    for log in logs:
        for share in time_shares(log, gpus or ["cpu"]):
            seconds[share.name] += share.seconds
    total = sum(seconds.values()) or 1.0
    # The running sum is rounded, so that many small pieces do not all come to nothing.
    percents: dict[str, int] = {}
    running = 0.0
    for name in sorted(names, key=lambda name: (-seconds[name], name)):
        running += 100 * seconds[name] / total
        percent = _PERCENT_STEP * round(running / _PERCENT_STEP) - sum(percents.values())
        if percent:
            percents[_publishable_label(name) or "library"] = percent
    return percents


def _with_attention_settings(calls: list[CallRecord]) -> list[CallRecord]:
    """Give attention's backward call the settings of its forward call, since `sdpa_kernel` ends between the two."""
    forward_settings = {}
    for call in calls:
        if call.name.startswith(_ATTENTION) and call.args:
            forward_settings[f"{call.name}_backward", call.args[0]] = call.settings
    completed = []
    for call in calls:
        if call.name.startswith(_ATTENTION) and len(call.args) > 1:
            call = replace(call, settings=forward_settings.get((call.name, call.args[1]), call.settings))
        completed.append(call)
    return completed


def _chosen_steps(log: EventLog) -> list[StepRecorded]:
    """Choose the processes that train, if any does, and of several ranks the first."""
    steps = [step for step in log.latest(StepRecorded).values() if step.calls]
    steps = [step for step in steps if step.is_training] or steps
    ranked = [step for step in steps if _rank_of(step) < math.inf]
    return [min(ranked, key=_rank_of)] if ranked else steps


def _rank_of(step: StepRecorded) -> float:
    return min((call.rank for call in step.calls if call.rank is not None), default=math.inf)


def _publishable(call: CallRecord) -> CallRecord:
    """Take out of a call's record all that is private, and all that differs from one recording to the next."""
    if call.kind != OPERATOR:  # It is never replayed, so only its size matters.
        name = _publishable_label(call.name) or call.kind
        call = replace(call, name=name, variant="", args=tuple(tensors_of(call)), kwargs={})
    call = with_arguments(call, partial(_publishable_argument, call))
    site = Site(module=_publishable_label(call.site.module), backward=_publishable_label(call.site.backward))
    return replace(call, device=_device_kind(call.device), site=site, rank=None, step=1, error=None)


def _publishable_argument(call: CallRecord, value: object) -> object:
    if isinstance(value, TensorRecord):
        offset = value.offset % max(_ALIGNED_BYTES // element_bytes(value.dtype), 1)
        return replace(value, device=_device_kind(value.device), offset=offset, value_range=None, nested_members=())
    if isinstance(value, TorchConstant) and value.kind == "device":
        return TorchConstant(value.kind, _device_kind(value.name))
    if isinstance(value, OpaqueValue):
        return OpaqueValue("_".join(re.findall(r"[A-Za-z]+", value.type_name))[:60] or "object")
    is_private_text = isinstance(value, str) and not (is_torchs_own(call) and OPTION_WORD.fullmatch(value))
    if is_private_text or isinstance(value, dict):
        return OpaqueValue(type(value).__name__)
    if isinstance(value, (float, complex)):
        return typed_or_left_out(call, value)
    return value


def _publishable_label(text: str | None) -> str | None:
    """Keep the characters of names. A module's name is the user's own text, and could be a path."""
    if not text:
        return None
    return re.sub(r"[^\w .():<>,-]", "_", re.sub(r"\S*/", "", text))[:_LONGEST_LABEL]


def _typed(number: float) -> float | None:
    """Return the short number that this one is, as 1 - 0.9 is 0.1, or None if there is none."""
    if not math.isfinite(number) or abs(math.frexp(number)[0]) == 0.5:  # A power of two
        return number
    short = float(f"{number:.{_TYPED_DIGITS}g}")
    return short if math.isclose(short, number, rel_tol=1e-12) else None


def _device_kind(device: str) -> str:
    return "cuda" if device.startswith("cuda") else "cpu"


def _json_entry(call: CallRecord) -> dict[str, Any]:
    encoded = record_to_json(call)
    entry = {
        "operator": call.full_name,
        "kind": None if call.kind == OPERATOR else call.kind,
        "count": call.count,
        "module": call.site.module,
        "backward": call.site.backward,
        "device": call.device,
        "args": _shortened(encoded["args"], call.device),
        "kwargs": {name: _shortened(value, call.device) for name, value in sorted(encoded["kwargs"].items())},
        "settings": dict(sorted(call.settings.items())),
    }
    return {name: value for name, value in entry.items() if value or name == "args"}


def _shortened(value: Any, device: str) -> Any:
    """Leave out a tensor's device if it is the call's, and its strides if it is contiguous."""
    if isinstance(value, list):
        return [_shortened(member, device) for member in value]
    if not (isinstance(value, dict) and "tensor" in value):
        return value
    fields = dict(value["tensor"])
    tensor = {"tensor": fields.pop("dtype"), "shape": fields.pop("shape", []), **fields}
    if tensor["device"] == device:
        del tensor["device"]
    if tensor.get("strides") == list(dense_strides(tensor["shape"])):
        del tensor["strides"]
    return tensor
