"""Propose other ways to make a workload's costly calls, and keep those that measure much faster and are still right."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Callable, Iterator, Sequence

import torch

from ....model.causes import finding
from ....model.findings import Finding
from ....model.words import Blame, Severity
from ...records.calls import OPERATOR, CallRecord, Settings, TensorRecord, dense_strides
from ..workload import ATTENTION_BACKENDS, tensors_of, with_arguments
from .allowed import portable_settings
from .preparing import prepared
from .timing import CallTimer
from .verifying import compare_call

_LEAST_SAVING = 0.10
# On a CPU, caches and other processes move a time by more than the least saving.
_LEAST_SPEED_UP_ON_A_CPU = 1.4
_MOST_NAMED = 3

_PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm")
_CONVOLUTIONS = ("aten.convolution", "aten.convolution_backward")
# cuDNN's search takes up to a second for each call, so only calls with this share of the step get one.
_LEAST_SHARE_TO_SEARCH = 0.05
# Tensor cores want rows of a multiple of 8 elements, and tiles are multiples of 64.
_ALIGNED, _PADDED, _SMALLEST_PADDED = 8, 64, 256
_BACKEND_NAMES = {"flash": "FLASH_ATTENTION", "mem_efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION"}
# Attention is replayed through torch's public function, so any fused kernel's name stands for all.
_FUSED_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"


@dataclass(frozen=True)
class TimedCall:
    """A call of the workload, with the time of one run."""

    record: CallRecord
    seconds: float

    @property
    def step_seconds(self) -> float:
        return self.seconds * self.record.count


@dataclass(frozen=True)
class Alternative:
    """A change to the model or its settings, as the calls that it removes and those that it makes instead."""

    # Of the alternatives with one topic, only the fastest is reported.
    topic: str
    # The subject of a sentence, such as "cudnn.benchmark"
    change: str
    fix: str
    removed: Sequence[TimedCall]
    added: Sequence[CallRecord]
    costs_precision: bool = False


@dataclass(frozen=True)
class MeasuredAdvice:
    """An alternative that was measured. All times are for one step."""

    alternative: Alternative
    before: float
    after: float
    step: float

    def __str__(self) -> str:
        count = len(self.alternative.removed)
        calls = "this call" if count == 1 else f"these {count} calls"
        times = f"from {self.before * 1e3:.3g} to {self.after * 1e3:.3g} ms"
        saving = (self.before - self.after) / self.step
        return f"{self.alternative.change} takes {calls} {times}, which saves {saving:.0%} of the step"

    def note(self) -> str:
        return f"note: {self}, but it costs precision. {self.alternative.fix}"

    def warning(self) -> Finding:
        costliest = sorted(self.alternative.removed, key=lambda call: -call.step_seconds)[:_MOST_NAMED]
        evidence = [str(self)]
        for call in costliest:
            module = f" in {call.record.site.module}" if call.record.site.module else ""
            evidence.append(f"{call.record.signature}{module}: {call.step_seconds * 1e3:.3g} ms")
        evidence.append("the faster way was compared with float64 too")
        found = finding("slow-operator", costliest[0].record.name, evidence, self.alternative.fix, Severity.WARNING)
        found.blame, found.fix_verified = Blame.PROJECT, True
        return found


def measured_advice(
    calls: Sequence[TimedCall], device: torch.device, timer: CallTimer, keep_alive: Callable[[], None]
) -> list[MeasuredAdvice]:
    """Return the best alternative of each topic, if it saves enough. The largest saving comes first."""
    step = sum(call.step_seconds for call in calls)
    best: dict[str, MeasuredAdvice] = {}
    for alternative in _alternatives_for(calls, device.type == "cuda", portable_settings()):
        if not step or sum(call.step_seconds for call in alternative.removed) <= _LEAST_SAVING * step:
            continue
        if alternative.topic == "benchmark":
            # torch keeps cuDNN's plans for each thread, and would not search for a call that already has one.
            with ThreadPoolExecutor(1) as thread:
                advice = thread.submit(_measure, alternative, step, device, timer, keep_alive).result()
        else:
            advice = _measure(alternative, step, device, timer, keep_alive)
        if advice and (alternative.topic not in best or advice.after < best[alternative.topic].after):
            best[alternative.topic] = advice
    return sorted(best.values(), key=lambda advice: advice.after - advice.before)


def _measure(
    alternative: Alternative, step: float, device: torch.device, timer: CallTimer, keep_alive: Callable[[], None]
) -> MeasuredAdvice | None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    before = sum(call.step_seconds for call in alternative.removed)
    try:
        after = _step_seconds(alternative.added, timer)
        if after is None or not _saves_enough(before, after, step, device):
            return None
        if device.type == "cpu":  # The first timing may have met a busy moment.
            before = min(before, _step_seconds([call.record for call in alternative.removed], timer) or before)
            if not _saves_enough(before, after, step, device):
                return None
        for record in alternative.added:
            keep_alive()
            with prepared(record, device) as call:
                comparison = compare_call(call)
            if comparison.wrong or not comparison.is_covered:
                return None
    except Exception:  # The user's model does not make these calls, so their errors are no failure.
        return None
    return MeasuredAdvice(alternative, before, after, step)


def _saves_enough(before: float, after: float, step: float, device: torch.device) -> bool:
    if device.type == "cpu" and before < _LEAST_SPEED_UP_ON_A_CPU * after:
        return False
    return before - after >= _LEAST_SAVING * step


def _step_seconds(records: Sequence[CallRecord], timer: CallTimer) -> float | None:
    total = 0.0
    for record, time in zip(records, timer.times(records)):
        if time is None:
            return None
        total += record.count * time.seconds
    return total


def _alternatives_for(calls: Sequence[TimedCall], on_gpu: bool, defaults: Settings) -> Iterator[Alternative]:
    """Propose other ways to make these calls. Each is only a guess until it has been measured.

    `defaults` are the settings in force where a call has none of its own.
    """
    yield from _attention_backends(calls, on_gpu)
    yield from _fused_attention(calls)
    yield from _padded_sizes(calls)
    yield from _channels_last(calls)
    if on_gpu:
        yield from _library_settings(calls, defaults)


def _named(calls: Sequence[TimedCall], names: Sequence[str]) -> list[TimedCall]:
    return [call for call in calls if call.record.name in names]


def _under_settings(settings: Settings, calls: Sequence[TimedCall]) -> list[CallRecord]:
    return [replace(call.record, settings={**call.record.settings, **settings}) for call in calls]


def _attention_backends(calls: Sequence[TimedCall], on_gpu: bool) -> Iterator[Alternative]:
    attention = [call for call in calls if call.record.name.startswith("aten._scaled_dot_product")]
    for backend, name in _BACKEND_NAMES.items():
        if on_gpu or backend == "flash":
            settings: Settings = {f"attention.{other}": other == backend for other in ATTENTION_BACKENDS}
            fix = f"Run attention within torch.nn.attention.sdpa_kernel(SDPBackend.{name})."
            yield Alternative("attention", f"the {name} backend", fix, attention, _under_settings(settings, attention))


def _fused_attention(calls: Sequence[TimedCall]) -> Iterator[Alternative]:
    """Attention's math kernel is recorded in parts: all the calls on a matrix of scores, around `_safe_softmax`."""
    removed: dict[int, TimedCall] = {}
    added = []
    for softmax in _named(calls, ["aten._safe_softmax"]):
        scores = tensors_of(softmax.record)[0]
        parts = [call for call in calls if any(_holds_scores(tensor, scores) for tensor in tensors_of(call.record))]
        products = [call for call in _named(calls, ["aten.bmm"]) if _gives_scores(call.record, scores)]
        if len(scores.shape) == 4 and products:
            removed.update({id(call): call for call in (*parts, *products)})
            added += _attention_records(softmax.record, tensors_of(products[0].record)[0].shape[-1], parts, calls)
    fix = (
        "Attention runs on the math kernel. Remove the sdpa_kernel() or enable_*_sdp(False) that forces it, "
        "or else give it inputs that a fused kernel takes: one dtype, and a last dimension of stride 1."
    )
    yield Alternative("math attention", "a fused attention kernel in place of math", fix, [*removed.values()], added)


def _holds_scores(tensor: TensorRecord, scores: TensorRecord) -> bool:
    same_matrices = sorted(tensor.shape[-2:]) == sorted(scores.shape[-2:])
    return same_matrices and len(tensor.shape) > 2 and math.prod(tensor.shape) == math.prod(scores.shape)


def _gives_scores(product: CallRecord, scores: TensorRecord) -> bool:
    left, right = tensors_of(product)[:2]
    return (*left.shape[:2], right.shape[2]) == (math.prod(scores.shape[:-2]), *scores.shape[-2:])


def _attention_records(
    softmax: CallRecord, features: int, parts: Sequence[TimedCall], calls: Sequence[TimedCall]
) -> list[CallRecord]:
    """Make the fused calls that compute what these parts do, with the same mask and dropout."""
    scores = tensors_of(softmax)[0]
    *heads, queries, keys = scores.shape
    dtype = scores.dtype
    for cast in _named(calls, ["aten._to_copy"]):  # The math kernel works in float32, whatever it is given.
        source = tensors_of(cast.record)[0]
        if source.shape == (*heads, queries, features) and source.dtype in ("float16", "bfloat16"):
            dtype = source.dtype

    def tensor(*shape: int) -> TensorRecord:
        return TensorRecord(dtype, scores.device, shape, dense_strides(shape))

    query, key = tensor(*heads, queries, features), tensor(*heads, keys, features)
    triangles = [tensors_of(call.record)[0].shape for call in _named(calls, ["aten.tril", "aten.tril_"])]
    is_causal = (queries, keys) in triangles
    dropout = 0.1 if _named(parts, ["aten.native_dropout", "aten.bernoulli_"]) else 0.0
    options = {}
    if not is_causal and _named(parts, ["aten.add", "aten.add_"]):
        options["attn_mask"] = tensor(heads[0], 1, queries, keys)
    settings: Settings = {f"attention.{backend}": backend != "math" for backend in ATTENTION_BACKENDS}
    forward = CallRecord(
        OPERATOR, _FUSED_ATTENTION, "default", (query, key, key, dropout, is_causal), options, scores.device, settings
    )
    records = [replace(forward, count=softmax.count)]
    for backward in _named(parts, ["aten._softmax_backward_data"]):
        arguments = query, query, key, key, None, None, dropout, is_causal
        records.append(replace(forward, name=f"{forward.name}_backward", args=arguments, count=backward.record.count))
    return records


def _padded_sizes(calls: Sequence[TimedCall]) -> Iterator[Alternative]:
    by_size: dict[int, list[TimedCall]] = {}
    for call in _named(calls, _PRODUCTS):
        sizes = {size for tensor in tensors_of(call.record) for size in tensor.shape[-2:]}
        for size in sorted(sizes):
            if size >= _SMALLEST_PADDED and size % _ALIGNED:
                by_size.setdefault(size, []).append(call)
    vocabularies = [tensors_of(call.record)[0].shape[0] for call in _named(calls, ["aten.embedding"])]
    for size, products in by_size.items():
        padded = -(-size // _PADDED) * _PADDED
        what = "vocabulary" if size in vocabularies else "dimension"
        added = [with_arguments(call.record, partial(_padded, size, padded)) for call in products]
        change = f"a {what} of {padded:,} in place of {size:,}"
        fix = f"Pad the {what} from {size} to {padded}, and ignore the added entries."
        yield Alternative(f"size {size}", change, fix, products, added)


def _padded(size: int, padded: int, value: object) -> object:
    if not (isinstance(value, TensorRecord) and size in value.shape):
        return value
    shape = tuple(padded if length == size else length for length in value.shape)
    order = sorted(range(len(shape)), key=lambda dim: -value.strides[dim])
    return _laid_out(replace(value, shape=shape, offset=0), order)


def _laid_out(tensor: TensorRecord, order: Sequence[int]) -> TensorRecord:
    """Return the tensor without gaps, with its dimensions stored in this order."""
    strides = dict(zip(order, dense_strides(tuple(tensor.shape[dim] for dim in order))))
    return replace(tensor, strides=tuple(strides[dim] for dim in sorted(strides)))


def _channels_last(calls: Sequence[TimedCall]) -> Iterator[Alternative]:
    """Every layer between the convolutions gets that layout too, and some are slower in it, so all of them count."""
    for dimensions, layout in ((4, "channels_last"), (5, "channels_last_3d")):
        removed, added = [], []
        for call in calls:
            if any(word in call.record.name for word in ("attention", "softmax", "_foreach", "_fused")):
                continue
            changed = with_arguments(call.record, partial(_with_channels_last, dimensions))
            if tensors_of(changed) != tensors_of(call.record):
                removed.append(call)
                added.append(changed)
        convolutions = sum(call.step_seconds for call in _named(removed, _CONVOLUTIONS))
        if convolutions > sum(call.step_seconds for call in removed) / 4:
            fix = f"Convert the model and its input with .to(memory_format=torch.{layout})."
            yield Alternative(layout, "the channels-last layout", fix, removed, added)


def _with_channels_last(dimensions: int, value: object) -> object:
    if isinstance(value, TensorRecord) and len(value.shape) == dimensions and value.is_contiguous:
        return _laid_out(value, [0, *range(2, dimensions), 1])
    return value


def _library_settings(calls: Sequence[TimedCall], defaults: Settings) -> Iterator[Alternative]:
    def with_setting(names: Sequence[str], setting: str, value: bool | str) -> list[TimedCall]:
        return [call for call in _named(calls, names) if {**defaults, **call.record.settings}[setting] == value]

    least = _LEAST_SHARE_TO_SEARCH * sum(call.step_seconds for call in calls)
    costly = [call for call in with_setting(_CONVOLUTIONS, "cudnn.benchmark", False) if call.step_seconds >= least]
    fix = "Set torch.backends.cudnn.benchmark = True, unless the shapes of the inputs keep changing."
    yield Alternative("benchmark", "cudnn.benchmark", fix, costly, _under_settings({"cudnn.benchmark": True}, costly))

    for library, other in (("cublas", "cublaslt"), ("cublaslt", "cublas")):
        products = with_setting(_PRODUCTS, "blas", library)
        fix = f"Call torch.backends.cuda.preferred_blas_library({other!r})."
        yield Alternative(
            "blas", f"{other} in place of {library}", fix, products, _under_settings({"blas": other}, products)
        )

    exact = with_setting(_PRODUCTS, "cuda.matmul.allow_tf32", False)
    exact = [call for call in exact if tensors_of(call.record)[0].dtype == "float32"]
    fix = 'torch.set_float32_matmul_precision("high") turns it on.'
    yield Alternative(
        "tf32", "TF32", fix, exact, _under_settings({"cuda.matmul.allow_tf32": True}, exact), costs_precision=True
    )
