"""What verifying operators finds and costs on real architectures. Needs torchvision, timm and transformers.

python benchmarks/verify_zoo.py zoo [--jobs N] [MODEL...]   false alarms and the share compared, in three precisions
python benchmarks/verify_zoo.py faults [MODEL...]           whether each injected fault is seen
python benchmarks/verify_zoo.py cost [MODEL...]             extra time and GPU memory for one training step
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from verify_models import TIMED, ZOO

from pytest_gpucompat.workload.operators.calls import map_tensors, plain_name, tensors_in
from pytest_gpucompat.workload.operators.judgements import Matched, Mismatched
from pytest_gpucompat.workload.operators.judging import capture, computes_nothing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
OPTIMIZERS = [
    lambda parameters: torch.optim.AdamW(parameters, fused=True),
    lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=1e-4),
    lambda parameters: torch.optim.Adam(parameters),
    lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, fused=True),
]


def signature(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.stride() if tensor.layout == torch.strided else tensor.layout


def bytes_of(values):
    distinct = {id(each): each for each in tensors_in(values) if each.layout == torch.strided}
    return sum(each.nbytes for each in distinct.values())


class Judge(TorchDispatchMode):
    """Judges each distinct call, after `fault` has had its way with the result."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.judgements = {}
        self.seconds = collections.Counter()
        self.largest_call = self.extra_memory = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if computes_nothing(op) or not any(each.device.type == DEVICE for each in tensors_in([args, kwargs])):
            return op(*args, **kwargs)
        key = op, repr(map_tensors(signature, [args, kwargs]))
        if key in self.judgements or (self.fault and not self.fault.applies(op, args)):
            return op(*args, **kwargs)
        with self.measuring(op):
            captured = capture(op, args, kwargs)
        copies = self.last_peak
        result = op(*args, **kwargs)
        if self.fault and not self.fault.spoil(next(tensors_in([result, args]))):
            return result
        with self.measuring(op):
            self.judgements[key] = captured.judge(result)
        self.extra_memory = max(self.extra_memory, copies + self.last_peak)
        self.largest_call = max(self.largest_call, bytes_of([args, kwargs, result]))
        if self.fault:
            self.fault.undo()
        return result

    @contextlib.contextmanager
    def measuring(self, op):
        start, held = time.perf_counter(), 0
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        yield
        self.last_peak = torch.cuda.max_memory_allocated() - held if DEVICE == "cuda" else 0
        self.seconds[plain_name(op)] += time.perf_counter() - start


class Fault:
    def __init__(self, applies, factor, tile=None):
        self.applies, self.factor, self.tile = applies, factor, tile

    def spoil(self, output):
        """False if there is nothing to spoil."""
        if self.tile:
            for dim in range(output.dim()):
                length = min(output.shape[dim], self.tile if dim >= output.dim() - 2 else 1)
                output = output.narrow(dim, (output.shape[dim] - length) * 2 // 3, length)
        if not output.is_floating_point() or not 1e-30 < output.abs().max().item() < float("inf"):
            return False
        self.spoiled, self.original = output, output.clone()
        output.mul_(self.factor)
        return True

    def undo(self):
        self.spoiled.copy_(self.original)


def named(*words):
    return lambda op, args: any(word in plain_name(op) for word in words)


HEAVY = named("mm", "convolution", "attention", "_norm", "rnn", "softmax", "gelu", "silu", "pool")
FAULTS = {
    "large k": Fault(lambda op, args: plain_name(op) in ("mm", "addmm", "bmm") and args[-1].shape[-2] >= 512, 0.8),
    "one 8x8 tile": Fault(HEAVY, 0.0, tile=8),
    "one stride": Fault(lambda op, args: plain_name(op) == "convolution" and args[3][0] == 2, 0.8),
    "backward only": Fault(named("backward"), 0.8),
    "2% in float32": Fault(lambda op, args: True, 1.02),
}


def training_step(build, precision, optimizer):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, loss = build()
    optimizer = optimizer(model.parameters())
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256.0, enabled=precision == "float16")

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, PRECISIONS[precision], enabled=precision != "float32"):
            value = loss()
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def judged(name, precision, fault=None):
    index = list(ZOO).index(name)
    torch.set_float32_matmul_precision("high" if index % 2 and DEVICE == "cuda" else "highest")
    step = training_step(ZOO[name], precision, OPTIMIZERS[index % len(OPTIMIZERS)])
    with Judge(fault) as judge:
        step()
    return judge


def healthy(name):
    counts = collections.Counter()
    for precision in PRECISIONS:
        judge = judged(name, precision)
        mine = collections.Counter(type(each).__name__ for each in judge.judgements.values())
        for (op, arguments), judgement in judge.judgements.items():
            if isinstance(judgement, Mismatched):
                print(f"FALSE ALARM {name} {precision} {op} {arguments[:400]}: {judgement.describe()}")
            elif not isinstance(judgement, Matched):
                counts[f"unverified: {op} ({judgement.reason}) {judgement.detail}"] += 1
        print(f"{name} {precision}: {dict(mine)} in {judge.seconds.total():.1f} s", flush=True)
        counts += mine
    return counts


def faulty(name):
    counts = collections.Counter()
    for title, fault in FAULTS.items():
        for precision in ["float32"] if "float32" in title else ["float32", "bfloat16"]:
            for (op, arguments), judgement in judged(name, precision, fault).judgements.items():
                outcome = {Mismatched: "caught", Matched: "missed"}.get(type(judgement), "unverified")
                counts[f"{title}: {outcome}"] += 1
                if outcome == "missed":
                    print(f"MISSED {title} {name} {precision} {op} {arguments[:300]} {judgement}")
    print(f"{name}: {dict(counts)}", flush=True)
    return counts


def cost(name):
    for precision in ("float32", "bfloat16"):
        step = training_step(TIMED[name], precision, OPTIMIZERS[0])
        step()
        seconds = []
        for mode in (contextlib.nullcontext(), judge := Judge()):
            torch.cuda.synchronize()
            start = time.perf_counter()
            with mode:
                step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        slowest = ", ".join(f"{op} {spent:.2f}" for op, spent in judge.seconds.most_common(8))
        kinds = collections.Counter(type(each).__name__ for each in judge.judgements.values())
        print(f"{name} {precision}: {seconds[1] - seconds[0]:.1f} s extra for {dict(kinds)} ({slowest})")
        print(f"  {judge.extra_memory >> 20} MiB extra; the largest call has {judge.largest_call >> 20}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["zoo", "faults", "cost"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_intermixed_args()
    if options.what == "cost":
        for name in options.models or TIMED:
            cost(name)
        return
    threads = max(1, os.cpu_count() // options.jobs // 2)
    with ProcessPoolExecutor(
        options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, [threads]
    ) as pool:
        counts = sum(
            pool.map(healthy if options.what == "zoo" else faulty, options.models or ZOO), collections.Counter()
        )
    for title, count in sorted(counts.items()):
        print(f"{count:6} {title}")


if __name__ == "__main__":
    main()
