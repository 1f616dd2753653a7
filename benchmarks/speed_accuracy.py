"""The `speed` family against plain timed loops, and against itself as a baseline. Needs an idle GPU.

python benchmarks/speed_accuracy.py [--runs N]
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

import torch


def seconds_each(work: Callable[[], object], repeats: int) -> float:
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def plain_loops() -> dict:
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, target = torch.rand(2, 1 << 27, device="cuda")
    host, part = torch.zeros(1 << 24).pin_memory(), target[: 1 << 24]
    return {
        "gemm_bfloat16": 2 * 8192**3 / 1e12 / seconds_each(lambda: left @ right, 150),
        "memory_copy": 2 * 4 * len(source) / 1e9 / seconds_each(lambda: target.copy_(source), 200),
        "host_to_device": 4 * len(host) / 1e9 / seconds_each(lambda: part.copy_(host, non_blocking=True), 50),
        "device_to_host": 4 * len(host) / 1e9 / seconds_each(lambda: host.copy_(part, non_blocking=True), 50),
    }


def rows_of_a_run(folder: Path) -> list:
    command = [sys.executable, "-m", "pytest", "-q", "gpucompat::speed", "--gpucompat-level=full"]
    first = folder / "first.json"
    if first.exists():
        shutil.copy(first, folder / "baseline.json")  # A run may rewrite its baseline.
        command.append("--gpucompat-baseline=baseline.json")
    subprocess.run([*command, "--gpucompat-report=run.json"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    if not first.exists():
        shutil.copy(folder / "run.json", first)
    return [row for row in json.loads((folder / "run.json").read_text())["checks"] if row["device"] == "cuda:0"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    ours, plain, warnings = [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(parser.parse_args().runs):
            rows = rows_of_a_run(Path(folder))
            ours.append({name: each["value"] for row in rows for name, each in row.get("measurements", {}).items()})
            plain.append(plain_loops())
            findings = [finding["evidence"] for row in rows for finding in row["findings"]]
            warnings += len(findings)
            print(ours[-1], "plain:", [round(figure, 1) for figure in plain[-1].values()], findings, flush=True)
    for name in ours[0]:
        figures = [run[name] for run in ours]
        line = f"{name:<16} {statistics.median(figures):.4g} ({min(figures):.4g} to {max(figures):.4g})"
        if name in plain[0]:
            loop = statistics.median(run[name] for run in plain)
            line += f", plain loop {loop:.4g}: {statistics.median(figures) / loop - 1:+.1%}"
        print(line)
    print(f"{warnings} warnings in {len(ours)} runs")


if __name__ == "__main__":
    main()
