"""Measure what watching costs a training step on a GPU, beside sdcguard's library if that is installed.

    python benchmarks/whole_run.py [small] [large] [--steps N] [--profile]

The watchers take turns in one process. "mean" leaves out only the first steps, in which every call is new.
"""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import importlib.util
import pstats
import statistics
import time

import torch
import transformers

from pytest_gpucompat.verify.child.watching import ProcessWatch
from pytest_gpucompat.verify.directory import VerifyOptions
from pytest_gpucompat.verify.event_log import EventLog
from pytest_gpucompat.verify.supervising.peers import Peers

# The width, the width of the MLP, the heads, the vocabulary, and the tokens of a batch
SIZES = {"small": (1024, 2816, 16, 8192, (4, 512)), "large": (4096, 11008, 32, 8192, (4, 2048))}
FIRST_STEPS = 4


class Training:
    """A two-layer decoder under bfloat16 autocast, with AdamW."""

    def __init__(self, size):
        width, hidden, heads, vocabulary, batch = SIZES[size]
        config = transformers.Qwen2Config(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=hidden,
            num_hidden_layers=2,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = transformers.Qwen2ForCausalLM(config)
            self.tokens = torch.randint(vocabulary, batch)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)

    def time_steps(self, count, around_passes=lambda number: contextlib.nullcontext()):
        seconds = []
        for number in range(count):
            if number == FIRST_STEPS:
                torch.cuda.reset_peak_memory_stats()
            started = time.perf_counter()
            with around_passes(number):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = self.model(self.tokens, labels=self.tokens).loss
                loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        return seconds


@contextlib.contextmanager
def watched(overhead=None):
    with Peers().directory(VerifyOptions(("cuda",), overhead=overhead)) as directory:
        watch = ProcessWatch(directory)
        watch.start()
        try:
            yield
        finally:
            watch.stop()
        log = EventLog()
        log.read(directory)
        for fault in log.failures:
            print("FAILED:", fault.reason, fault.evidence)


def show(name, seconds, plain, peak_bytes):
    later = seconds[FIRST_STEPS:]
    words = [f"{name:24}{statistics.median(later) * 1e3:8.2f} ms"]
    for summarise in (statistics.mean, statistics.median, min):
        words.append(f"{summarise.__name__} {summarise(later) / summarise(plain):.3f}x")
    words.append(f"{peak_bytes / 2**20:.0f} MiB")
    print(*words, f"(first steps {sum(seconds[:FIRST_STEPS]):.1f} s)", sep="  ", flush=True)


def measure(size, steps, options):
    training = Training(size)
    plain = training.time_steps(FIRST_STEPS + steps)[FIRST_STEPS:]
    with watched():
        seconds = training.time_steps(FIRST_STEPS + steps)
        if options.profile:
            with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
                training.time_steps(20)
            pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(45)
    watched_bytes = torch.cuda.max_memory_allocated()
    before = training.time_steps(steps)
    plain += before  # A shared host's speed drifts, so it is measured on both sides.
    show(f"{size}: plain", [0.0] * FIRST_STEPS + plain, plain, torch.cuda.max_memory_allocated())
    show("verify, every step", seconds, plain, watched_bytes)
    if options.overhead_steps:
        with watched(overhead=2):
            seconds = training.time_steps(FIRST_STEPS + options.overhead_steps)
        watched_bytes = torch.cuda.max_memory_allocated()
        show("verify --overhead=2", seconds, before + training.time_steps(steps), watched_bytes)
    if importlib.util.find_spec("sdcguard"):
        from sdcguard import SDCGuard

        for every in (1, 20):
            training = Training(size)
            guard = SDCGuard(every=every).protect(training.model)
            seconds = training.time_steps(FIRST_STEPS + steps, guard.on_step)
            show(f"sdcguard, every={every}", seconds, plain, torch.cuda.max_memory_allocated())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--overhead-steps", type=int, default=1000)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for size in options.sizes:
        measure(size, options.steps, options)


if __name__ == "__main__":
    main()
