"""Check the device itself: for faults that it reports, memory that forgets, and errors that come only with heat."""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from typing import TYPE_CHECKING, Iterator

from ..api import Blame, CheckFailed, Finding, Run, Severity, check
from ..matrix.child.gpu_probe import survey
from ..matrix.hardware import cuda_devices
from ._shared import Product, fastest_dtype, side_for

if TYPE_CHECKING:
    from torch import Tensor

    from ..matrix.sensors import HealthMonitor

_MIB = 1 << 20
_MEMORY_PATTERNS = (0x55555555, 0x2AAAAAAA, 0, -1)
# The most to test where the memory is the host's too.
_MODEST_BYTES = 2048 * _MIB
# What the run's own contexts and a desktop may hold on a GPU that still counts as unshared.
_HELD_BY_FEW = 3072 * _MIB

# A burn repeats its product in rounds.
_ROUND_SECONDS = 0.2
_MOST_IN_A_ROUND = 1000
# A faulty GPU may be right in one precision and wrong in another, which uses other circuits. One round in this many is
# followed by a short one in another precision. More would let the GPU cool.
_ROUNDS_FOR_EACH_OTHER = 4
_OTHER_PRECISIONS_SIDE = 2048
_INTEGER_OF_SAME_WIDTH = {"float16": "int16", "bfloat16": "int16", "float32": "int32", "float64": "int64"}


@check("nvml_health", devices=["cuda"], group="nvml", audit=True)
def read_health(run: Run) -> None:
    """Fail if NVML reports faulty memory, a reset that is due, a lost NVLink or an unhealthy NVLink fabric."""
    from ..matrix.gpu_faults import faults_of

    answer = survey()
    if answer.get("absent"):
        run.skip(answer["error"])
    if "error" in answer:
        raise CheckFailed(answer["error"])
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(cuda_devices(answer, os.environ))}
    gpu = gpus.get(run.device, {})
    if "nvml_index" not in gpu:
        run.skip(f"NVML lists no GPU as {run.device}")
    culprit = f"{gpu['name'] or 'GPU'} {gpu['uuid']}"
    findings = []
    for cause, evidence, fix in faults_of(gpu, answer["devices"]):
        findings.append(Finding(cause, blame=Blame.HOST, culprit=culprit, evidence=[evidence], fix=fix))
    if findings:
        raise CheckFailed("; ".join(finding.evidence[0] for finding in findings), findings)


@check("memory_pattern", level="full", group="speed", gpu_memory=1.1)
def memory_pattern(run: Run) -> None:
    """Verify that the device's memory keeps what is written to it.

    Each word gets its own address mixed with a pattern, which shows stuck bits and aliased rows.
    """
    import torch

    with run.alone() if run.on_gpu else contextlib.nullcontext():
        size = _bytes_to_test(run)
        words = (256 if size > _MODEST_BYTES else 16) * _MIB // 4
        offsets = torch.arange(words, dtype=torch.int32, device=run.device)
        blocks = _allocate_blocks(run, size // 4 // words, words)
        run.record(bytes=len(blocks) * words * 4)
        for pattern in _MEMORY_PATTERNS:
            _test_pattern(run, blocks, offsets, pattern)
        del blocks
        if run.on_gpu:
            torch.cuda.empty_cache()


def _bytes_to_test(run: Run) -> int:
    """Choose most of the free memory. Another program that holds memory on the GPU is left more room to grow."""
    import torch

    if not run.on_gpu:
        return 32 * _MIB
    if not hasattr(torch.cuda, "mem_get_info"):
        return 512 * _MIB
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    run.record(free_bytes=free)
    if torch.cuda.get_device_properties(run.device).is_integrated:
        size = min(_MODEST_BYTES, free // 2)
    elif total - free > _HELD_BY_FEW:
        size = free * 0.6
    else:
        size = max(free * 0.6, min(free * 0.9, free - 1024 * _MIB))
    return int(max(32 * _MIB, size))


def _allocate_blocks(run: Run, count: int, words: int) -> list[Tensor]:
    import torch

    blocks = [torch.empty(words, dtype=torch.int32, device=run.device)]
    try:
        while len(blocks) < count:
            blocks.append(torch.empty_like(blocks[0]))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        del blocks[max(1, len(blocks) - 4) :]  # A quota, or a newcomer. The test itself needs some room.
    return blocks


def _test_pattern(run: Run, blocks: list[Tensor], offsets: Tensor, pattern: int) -> None:
    import torch

    # A block's address, with the bits that a word cannot hold folded into its lowest ones.
    addresses = torch.arange(len(blocks)) * len(offsets)
    keys = ((addresses ^ (addresses >> 32)) ^ pattern).int()
    for block, key in zip(blocks, keys.tolist()):
        torch.bitwise_xor(offsets, key, out=block)
    stride = len(offsets) // 1024 + 3
    sample = torch.stack([block[::stride] for block in blocks])
    spoilt = [block.bitwise_xor_(offsets).ne(key).any() for block, key in zip(blocks, keys.tolist())]
    bad = 0
    for index in torch.stack(spoilt).nonzero().flatten().tolist():
        bad += int(blocks[index].ne(int(keys[index])).sum())
    if bad:
        run.fail(f"{bad} words of memory did not keep the pattern {pattern & 0xFFFFFFFF:#010x}")
    # The device judged itself above, so the host reads a sample too.
    run.verify(
        sample, keys[:, None] ^ torch.arange(0, len(offsets), stride, dtype=torch.int32), "a sample of the memory"
    )


@check("burn", burn=True, gpu_memory=1.0)
def burn(run: Run, seconds: float) -> None:
    """Repeat a large product for `seconds`. Fail on a wrong repeat, a hardware error or costly throttling.

    The load is long and verified, for the GPU that goes wrong only when it is hot.
    """
    from ..matrix.sensors import HealthMonitor

    load = _Load(run, fastest_dtype(run), side_for(run, 20))
    others = _OtherPrecisions(run, load)
    monitor = HealthMonitor(run.device)
    rates: list[float] = []
    with run.timing():
        started = time.monotonic()
        while not rates or time.monotonic() - started < seconds:
            with _watching_for_errors(run, monitor, load):
                if rates and len(rates) % _ROUNDS_FOR_EACH_OTHER == 0:
                    others.round(monitor.name)
                rates.append(load.round(monitor.name))
            done = f"{time.monotonic() - started:.0f} of {seconds:g} s"
            speed = f", {rates[-1]:.4g} TFLOPS" if len(rates) > 1 else ""  # The first round loads its kernels.
            run.progress(f"burn {done}, {load.repeats} equal repeats{speed}{monitor.reading()}")
    with _watching_for_errors(run, monitor, load):
        others.run_the_untried(monitor.name)
    run.record(dtype=load.dtype, shape=[load.side] * 3, other_dtypes=others.dtypes)
    run.record(problem=f"{load.side}x{load.side}x{load.side} for {seconds:g} s")
    sustained = statistics.median(rates[len(rates) // 2 :])
    run.measure(f"sustained_gemm_{load.dtype}", float(f"{sustained:.4g}"), "TFLOPS")
    findings = list(_signs_of_strain(monitor, rates))
    if any(finding.is_error for finding in findings):
        raise CheckFailed("; ".join(findings[0].evidence), findings)
    for finding in findings:
        run.warn(finding)


class _Load:
    """One matrix product, repeated in rounds.

    The first result is verified when the load is made. In each `round`, the device compares every repeat with it bit
    for bit.
    """

    def __init__(self, run: Run, dtype: str, side: int, round_seconds: float = _ROUND_SECONDS) -> None:
        import torch

        self._run = run
        self._round_seconds = round_seconds
        self.dtype = dtype
        self.side = side
        shape = (self.side, self.side, self.side)
        exact = Product(run, shape, self.dtype, exact=True)
        self._output = torch.mm(exact.left, exact.right)
        exact.verify(self._output, "the product")
        del exact
        self._product = Product(run, shape, self.dtype, exact=False)
        torch.mm(self._product.left, self._product.right, out=self._output)
        self._product.verify(self._output, "the first product")
        self._bits = self._output.view(getattr(torch, _INTEGER_OF_SAME_WIDTH[dtype]))
        self._first = self._bits.clone()
        self._bits.zero_()
        self.repeats, self._in_a_round = 0, 4

    def round(self, name: str) -> float:
        """Run one round of repeats, and return its TFLOPS. `name` is the device to blame for a wrong result."""
        import torch

        started, differs = time.perf_counter(), []
        for _ in range(self._in_a_round):
            torch.mm(self._product.left, self._product.right, out=self._output)
            # This also clears the output, so a product that does nothing cannot pass on the one before.
            differs.append(self._bits.bitwise_xor_(self._first).any())
        wrong = torch.stack(differs).nonzero().flatten().tolist()
        seconds = time.perf_counter() - started
        if wrong:
            self.repeats += wrong[0] + 1
            self._run.fail(
                f"{self._run.device}: repeat {self.repeats} of the same {self.dtype} product differs from the first",
                blame=Blame.HOST,
                culprit=name,
                fix=f"Drain the host. If the same work is right on another device, replace {name}.",
            )
        self.repeats += len(differs)
        self._in_a_round = max(1, min(_MOST_IN_A_ROUND, round(len(differs) * self._round_seconds / seconds)))
        return 2 * self.side**3 * len(differs) / seconds / 1e12


class _OtherPrecisions:
    """Smaller products in the precisions that the main load does not use. Each is made when its first `round` comes."""

    def __init__(self, run: Run, main: _Load) -> None:
        self._run = run
        self._side = min(main.side, _OTHER_PRECISIONS_SIDE)
        self._loads: dict[str, _Load] = {}
        self._rounds = 0
        self.dtypes = ["float32", "float64"]
        if main.dtype == "bfloat16":
            self.dtypes.append("float16")
        elif main.dtype == "float32":
            self.dtypes.remove("float32")

    def round(self, name: str) -> None:
        """Run one short round in the next precision."""
        dtype = self.dtypes[self._rounds % len(self.dtypes)]
        self._rounds += 1
        if dtype not in self._loads:
            self._loads[dtype] = _Load(self._run, dtype, self._side, _ROUND_SECONDS / 4)
        self._loads[dtype].round(name)

    def run_the_untried(self, name: str) -> None:
        """Run a round in each precision that a short burn did not come to."""
        while self._rounds < len(self.dtypes):
            self.round(name)


@contextlib.contextmanager
def _watching_for_errors(run: Run, monitor: HealthMonitor, load: _Load) -> Iterator[None]:
    try:
        yield
    finally:  # An Xid says more than the CUDA error that comes with it.
        monitor.sample()
        run.record(repeats=load.repeats, **monitor.summary())
        _fail_on_hardware_errors(run, monitor)


def _fail_on_hardware_errors(run: Run, monitor: HealthMonitor) -> None:
    errors = monitor.errors()
    if errors:
        run.fail(
            f"{run.device}: {' and '.join(errors)} under load",
            cause="hardware-fault",
            blame=Blame.HOST,
            culprit=monitor.name,
        )


def _signs_of_strain(monitor: HealthMonitor, rates: list[float]) -> Iterator[Finding]:
    from ..model.slowness import throttled_under_load

    yield from throttled_under_load(monitor.samples, rates, monitor.name)
    evidence = [f"{warning} under load" for warning in monitor.warnings()]
    if evidence:
        fix = "No result was harmed. Replace the GPU if this happens in run after run."
        yield Finding(
            "hardware-fault", Severity.WARNING, blame=Blame.HOST, culprit=monitor.name, evidence=evidence, fix=fix
        )
