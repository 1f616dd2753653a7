"""Rebuild real installs, broken and healthy, and count the audit's false greens and false alarms.

    python benchmarks/real_installs.py FOLDER [ROW ...]

It needs uv, micromamba for the conda row, a package index and about 45 GB in FOLDER, and no GPU. An install that is
in FOLDER already is used again. Most rows are a hard-linked copy of FOLDER/stock, the CUDA 13 torch, with one change.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"
STOCK = ("torch==2.14.1", "torchvision==0.29.1", "numpy")


@dataclass(frozen=True)
class Row:
    name: str
    # Arguments of `uv pip`, in order.
    steps: tuple[str, ...] = ()
    # A failure must name this package. None for a healthy install, which may have no finding at all.
    culprit: str | None = None
    options: str = "--gpucompat-target=8.0"
    base: str = "stock"


ROWS = (
    Row("stock"),
    Row("driver-580", options="--gpucompat-target=9.0 --gpucompat-target-driver=580"),
    Row("driver-535", culprit="torch", options="--gpucompat-target-driver=535"),
    Row("old-cudnn", ("install --no-deps nvidia-cudnn-cu13==9.13.0.50",), "nvidia-cudnn-cu13"),
    Row("no-cusolver", ("uninstall nvidia-cusolver",), "nvidia-cusolver"),
    Row("onnxruntime-cuda12", ("install onnxruntime-gpu==1.22.0",), "onnxruntime-gpu"),
    Row("cupy-cuda12", ("install cupy-cuda12x==14.2.0",), "cupy-cuda12x"),
    Row("onnxruntime-cpu-over-gpu", ("install onnxruntime-gpu", "install onnxruntime"), "onnxruntime"),
    Row("old-bitsandbytes", ("install bitsandbytes==0.45.5",), "bitsandbytes"),
    Row("faiss", ("install --no-deps faiss-gpu==1.15.1",), "faiss-gpu"),
    Row("tensorrt-without-libs", ("install --no-deps tensorrt-cu13-bindings",), "tensorrt-cu13-libs"),
    Row("torchao", ("install torchao==0.18.0",)),
    Row("cuda13-libraries", ("install onnxruntime-gpu cupy-cuda13x bitsandbytes",)),
    Row("torch-1.13", ("install torch==1.13.1 numpy<2",), base="empty"),
    Row("torch-2.0", ("install torch==2.0.1 numpy<2",), base="empty"),
    Row("torch-2.0-driver-470", ("install torch==2.0.1 numpy<2",), None, "--gpucompat-target-driver=470", "empty"),
    Row("conda-torch-2.5", base="conda"),
    Row("vllm", ("install vllm",), base="empty"),
)


def call(*command: str | Path) -> None:
    subprocess.run(command, check=True, env={**os.environ, "CONDA_OVERRIDE_CUDA": "12.6"})


def pip(environment: Path, action: str, *arguments: str) -> None:
    call("uv", "pip", action, "--quiet", "--python", environment / "bin/python", *arguments)


def build(row: Row, folder: Path) -> Path:
    if row.base == "stock" and not row.steps:
        row = Row("stock", (" ".join(["install", *STOCK]),), base="empty")
    environment = folder / row.name
    if (environment / "built").exists():
        return environment
    shutil.rmtree(environment, ignore_errors=True)
    if row.base == "stock":
        stock = build(ROWS[0], folder)
        shutil.copytree(stock, environment, True, shutil.ignore_patterns("built"), os.link)
    elif row.base == "conda":
        wanted = (f"python={PYTHON}", "pytorch=2.5.1=cuda*")
        call("micromamba", "create", "-qy", "-p", environment, "--override-channels", "-c", "conda-forge", *wanted)
    else:
        call("uv", "venv", "--quiet", "--python", PYTHON, environment)
    for step in row.steps:
        pip(environment, *step.split())
    if row.base != "stock":
        pip(environment, "install", "--editable", str(PROJECT))
    (environment / "built").touch()
    return environment


def judge(row: Row, environment: Path) -> tuple[bool, str]:
    report = environment / f"{row.name}.json"
    report.unlink(missing_ok=True)
    command = [environment / "bin/python", "-m", "pytest", "gpucompat::binary", "gpucompat::import"]
    command += [*row.options.split(), f"--gpucompat-report={report}", "--gpucompat-diagnose=0"]
    with open(report.with_suffix(".log"), "w") as log:
        environ = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
        code = subprocess.run(command, cwd=environment, env=environ, stdout=log, stderr=log, check=False).returncode
    if not report.exists():
        return False, f"NO REPORT: see {log.name}"
    checks = json.loads(report.read_text())["checks"]
    findings = [(check["id"].partition("::")[2], each) for check in checks for each in check["findings"]]
    told = "; ".join(f"{name}: {each['severity']} {each['cause']} ({each['culprit']})" for name, each in findings)
    if row.culprit is None:
        return (True, "quiet") if code == 0 and not findings else (False, f"FALSE ALARM {told}")
    blamed = [name for _, each in findings if each["severity"] == "error" for name in str(each["culprit"]).split(", ")]
    if code == 1 and row.culprit in blamed:
        return True, told
    return False, f"{'WRONG CULPRIT' if code else 'FALSE GREEN'} {told}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="row", help=", ".join(row.name for row in ROWS))
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - {row.name for row in ROWS}:
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    wrong = 0
    for row in (row for row in ROWS if row.name in arguments.rows or not arguments.rows):
        try:
            environment = build(row, arguments.folder.resolve())
            right, told = (True, "built") if arguments.build_only else judge(row, environment)
        except (OSError, subprocess.CalledProcessError) as error:
            right, told = False, f"NOT BUILT: {error}"
        wrong += not right
        print(f"{row.name:26} {told}", flush=True)
    print(f"{wrong} wrong")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
