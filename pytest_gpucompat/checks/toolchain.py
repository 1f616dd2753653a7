"""Whether an extension could be built here: nvcc, the host compiler, torch's headers and Python's."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import Sequence

from ..errors import CheckFailed
from ..registry import check
from ..report.model import Finding
from ._compilers import compiler, nvcc
from ._run import Run

_HOST_SOURCE = """
#include <Python.h>
#include <c10/util/ArrayRef.h>
extern "C" int transform(float* values, int count) {
  c10::ArrayRef<float> view(values, count);
  for (int i = 0; i < count; ++i) values[i] = view[i] * 3 + i;
  return !Py_IsInitialized();
}
"""
_DEVICE_SOURCE = """
__global__ void kernel(float* values) { values[threadIdx.x] = values[threadIdx.x] * 3 + threadIdx.x; }
extern "C" int transform(float* values, int count) {
  cudaPointerAttributes where;
  cudaPointerGetAttributes(&where, values);
  cudaSetDevice(where.device);
  kernel<<<1, count>>>(values);
  cudaError_t launched = cudaGetLastError();
  return launched ? launched : cudaDeviceSynchronize();
}
"""


@check("toolchain", params=[{"id": "host"}], level="full", group="host compiler")
def toolchain_host(run: Run) -> None:
    import torch

    nvcc(run)
    package = Path(torch.__file__).parent
    command = [*compiler(run, "CXX"), "-shared", "-fPIC", _standard(package), "-DNDEBUG"]
    command += [f"-I{package / 'include'}", f"-I{sysconfig.get_path('include')}"]
    _build_and_run(run, command, "probe.cpp", _HOST_SOURCE, "cpu")


@check("toolchain", params=[{"id": "nvcc"}], devices=["cuda"], level="full")
def toolchain_nvcc(run: Run) -> None:
    import torch

    path = nvcc(run)
    compiler(run, "CXX")
    release = re.search(r"release (\d+\.\d+)", _execute([path, "--version"]))
    if release and release[1] != torch.version.cuda:
        evidence = [f"{path} is CUDA {release[1]}, and torch was built with CUDA {torch.version.cuda}"]
        fix = f"Point CUDA_HOME at a CUDA {torch.version.cuda} toolkit."
        finding = Finding("toolchain", blame="image", culprit="nvcc", evidence=evidence, fix=fix)
        if release[1].split(".")[0] != torch.version.cuda.split(".")[0]:
            raise CheckFailed("torch refuses to build extensions with this nvcc", [finding])
        finding.severity = "warning"
        run.warnings.append(finding)
    major, minor = torch.cuda.get_device_capability()
    command = [
        path,
        "-shared",
        "-Xcompiler=-fPIC",
        _standard(Path(torch.__file__).parent),
        f"-arch=sm_{major}{minor}",
    ]
    command += ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []  # As torch does.
    _build_and_run(run, command, "probe.cu", _DEVICE_SOURCE, run.device)


def _standard(package: Path) -> str:
    """The C++ standard that this torch builds extensions with."""
    years = re.findall(r"-std=c\+\+(\d\d)", (package / "utils" / "cpp_extension.py").read_text("utf-8"))
    return f"-std=c++{max(years, default='17')}"


def _build_and_run(run: Run, command: list[str], name: str, source: str, device: str) -> None:
    import torch

    (run.tmp_path / name).write_text(source)
    library = str(run.tmp_path / "probe.so")
    _execute([*command, str(run.tmp_path / name), "-o", library])
    values = run.randn(256)
    target = values.float().to(device)
    status = ctypes.CDLL(library).transform(ctypes.c_void_p(target.data_ptr()), len(values))
    if status:
        raise CheckFailed(f"the freshly built kernel returned CUDA error {status}")
    run.verify(target.to(run.device), values * 3 + torch.arange(len(values)))


def _execute(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        output, failed = done.stdout, done.returncode != 0
    except OSError as error:
        output, failed = str(error), True
    if failed:
        print(" ".join(command), output, sep="\n")
        errors = [line for line in output.splitlines() if re.search(r"error|fatal", line, re.I)] or [output.strip()]
        fix = "Install what the error names: Python's headers (python3-dev), or a compiler that nvcc and torch support."
        finding = Finding(
            "toolchain", blame="image", culprit=os.path.basename(command[0]), evidence=errors[:3], fix=fix
        )
        raise CheckFailed(f"{finding.culprit} cannot build a small extension", [finding])
    return output
