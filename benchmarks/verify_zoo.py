"""What verifying operators finds and costs on real architectures. Needs torchvision, timm and transformers.

python benchmarks/verify_zoo.py zoo [--jobs N] [MODEL...]     false alarms and the share compared, in three precisions
python benchmarks/verify_zoo.py faults [--jobs N] [MODEL...]  whether each injected fault is seen
python benchmarks/verify_zoo.py cost [MODEL...]               extra time and GPU memory for one training step
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from verify_models import OWN_KERNELS, TIMED, ZOO

from pytest_gpucompat import Matrix, verify_operators
from pytest_gpucompat.report.terminal import failure_text
from pytest_gpucompat.run.verifying import verified_block
from pytest_gpucompat.verify.operators.calls import map_tensors, plain_name, tensors_in
from pytest_gpucompat.verify.operators.judgements import Matched, Mismatched
from pytest_gpucompat.verify.operators.judging import capture, computes_nothing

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
    """Judges each distinct call, after `fault` has had its way with the result, and sees what memory that takes."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.judgements = {}
        self.largest_call = self.extra_memory = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if computes_nothing(op) or not any(each.device.type == DEVICE for each in tensors_in([args, kwargs])):
            return op(*args, **kwargs)
        key = op, repr(map_tensors(signature, [args, kwargs]))
        if key in self.judgements or (self.fault and not self.fault.applies(op, args)):
            return op(*args, **kwargs)
        with self.measuring():
            captured = capture(op, args, kwargs)
        copies = self.last_peak
        result = op(*args, **kwargs)
        if self.fault and not self.fault.spoil(tensors_in([result, args])[0]):
            return result
        with self.measuring():
            self.judgements[key] = captured.judge(result)
        self.extra_memory = max(self.extra_memory, copies + self.last_peak)
        self.largest_call = max(self.largest_call, bytes_of([args, kwargs, result]))
        if self.fault:
            self.fault.undo()
        return result

    @contextlib.contextmanager
    def measuring(self):
        held = 0
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        yield
        self.last_peak = torch.cuda.max_memory_allocated() - held if DEVICE == "cuda" else 0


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
SPOILED = ["resnet50", "vit_b_16", "llama", "bert", "lstm", "generator"]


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


def zoo_step(name, precision):
    models = {**ZOO, **OWN_KERNELS}
    index = list(models).index(name)
    torch.set_float32_matmul_precision("high" if index % 2 and DEVICE == "cuda" else "highest")
    return training_step(models[name], precision, OPTIMIZERS[index % len(OPTIMIZERS)])


def healthy(name, precision):
    step = zoo_step(name, precision)
    block = verified_block(name, "host", Matrix(), DEVICE)  # What verify_operators() uses. It keeps the tally.
    start = time.perf_counter()
    block.start()
    try:
        step()
        step()  # The first has no optimizer state, and no gradients behind a layer that starts at zero.
    finally:
        block.stop(None)
    if block.has_failed:
        print(f"FALSE ALARM {name} {precision}: {failure_text(block.rows)}")
    (tally,) = (row.details["operators"] for row in block.rows)
    counts = {title: tally[title] for title in ("distinct", "compared", "mismatched")}
    seconds = time.perf_counter() - start
    print(f"{name} {precision}: {tally['coverage']:.1%} of the time, {counts} in {seconds:.1f} s", flush=True)
    unverified = {f"runs that name {op} ({reason})": 1 for op, reason in tally["unverified"].items()}
    return {"runs": 1, **counts, **unverified}


def faulty(name, title):
    counts = collections.Counter()
    for precision in ["float32"] if "float32" in title else ["float32", "bfloat16"]:
        step = zoo_step(name, precision)
        step()
        with Judge(FAULTS[title]) as judge:
            step()
        for (op, arguments), judgement in judge.judgements.items():
            outcome = {Mismatched: "caught", Matched: "missed"}.get(type(judgement), "unverified")
            counts.update([f"{title}: {outcome}", f"all: {outcome}"])
            if outcome != "caught":
                print(f"ESCAPED {title} {name} {precision} {op} {arguments[:300]} {judgement}")
    print(f"{name}, {title}: {counts['all: caught']} caught", flush=True)
    return counts


def measured(step, context):
    """The seconds and the peak of GPU memory."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with context:
        step()
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated()


def cost(name, precision, all_warm, turn):
    """In a process that has verified nothing yet, as a user's has not. The processes warm up together."""
    step = training_step(TIMED[name], precision, OPTIMIZERS[0])
    step()
    torch.cuda.empty_cache()
    all_warm.wait(timeout=300)
    with turn:
        step()
        plain, verified = measured(step, contextlib.nullcontext()), measured(step, verify_operators())
        with Judge() as judge:  # Only for the memory of single calls
            step()
        torch.cuda.empty_cache()
    seconds, peak = (more - less for more, less in zip(verified, plain))
    print(f"{name} {precision}: {seconds:.1f} s extra, and a peak {peak >> 20} MiB higher")
    print(
        f"  one call took {judge.extra_memory >> 20} MiB extra; the largest has {judge.largest_call >> 20}", flush=True
    )
    return {}


def run_all(function, cases, jobs, threads):
    counts = collections.Counter()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, [threads]) as pool:
        for future in [pool.submit(function, *case) for case in cases]:
            counts.update(future.result())
    for title, count in sorted(counts.items()):
        print(f"{count:6} {title}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["zoo", "faults", "cost"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="for zoo")
    options = parser.parse_intermixed_args()
    if options.what == "zoo":
        run_all(healthy, itertools.product(options.models or ZOO, options.precision or PRECISIONS), options.jobs, 1)
    elif options.what == "faults":
        run_all(faulty, itertools.product(options.models or SPOILED, FAULTS), options.jobs, 1)
    else:
        cases = list(itertools.product(options.models or TIMED, ["float32", "bfloat16"]))
        with multiprocessing.Manager() as manager:
            shared = manager.Barrier(len(cases)), manager.Lock()
            run_all(cost, [(*case, *shared) for case in cases], len(cases), torch.get_num_threads())


if __name__ == "__main__":
    main()
