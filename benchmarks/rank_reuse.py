"""Time twenty small two-rank tests under gpucompat_distributed, and with one mp.spawn each.

    python benchmarks/rank_reuse.py [--device cpu|cuda] [--spawned N]

Both figures are the wall time of a whole pytest. Exits with 1 if the marker takes over a quarter of the time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = 20
TARGET = 0.25

BODY = """
import os, pytest, torch, torch.distributed as dist, torch.multiprocessing as mp

def body(device, value):
    tensor = torch.full((4,), float(value), device=device)
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2.0 * value] * 4
"""
MARKED = """
@pytest.mark.gpucompat_distributed(world_size=2)
@pytest.mark.parametrize("value", range({count}))
def test_sum(gpucompat_rank, value):
    body(gpucompat_rank.device, value)
"""
SPAWNED = """
def in_rank(rank, file, value):
    device, backend = "cpu", "gloo"
    if {device!r} == "cuda":
        device, backend = f"cuda:{{rank % torch.cuda.device_count()}}", "nccl"
        torch.cuda.set_device(device)
        if torch.cuda.device_count() == 1:
            os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    dist.init_process_group(backend, init_method=f"file://{{file}}", rank=rank, world_size=2)
    body(device, value)
    dist.destroy_process_group()

@pytest.mark.parametrize("value", range({count}))
def test_sum(tmp_path, value):
    mp.spawn(in_rank, (tmp_path / "store", value), nprocs=2)
"""


def seconds_for(tests, count, device):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_sum.py").write_text(BODY + tests.format(count=count, device=device))
        command = [sys.executable, "-m", "pytest", f"--gpucompat-device={device}", "--durations=0", "-vv"]
        began = time.perf_counter()
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if result.returncode or f"{count} passed" not in result.stdout:
        sys.exit(result.stdout + result.stderr)
    calls = [float(line.split("s call")[0]) for line in result.stdout.splitlines() if "s call " in line]
    # The tests that were not run would have cost as much as those that were. pytest's own start counts once.
    return seconds + (TESTS - count) * sum(calls) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--spawned", type=int, default=TESTS, help="run only so many with mp.spawn, and scale up")
    options = parser.parse_args()
    marked = seconds_for(MARKED, TESTS, options.device)
    print(f"gpucompat_distributed: {marked:.1f} s", flush=True)
    spawned = seconds_for(SPAWNED, options.spawned, options.device)
    print(f"mp.spawn each: {spawned:.1f} s (from {options.spawned} tests)\nratio: {marked / spawned:.3f}")
    return marked / spawned > TARGET


if __name__ == "__main__":
    sys.exit(main())
