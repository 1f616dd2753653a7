"""Check the compilers that work at run time: torch.compile, Triton, and the toolchain that builds an extension."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from ..api import Blame, CheckFailed, Finding, Run, Severity, check
from ..options import spelled

if TYPE_CHECKING:
    from torch import Tensor

# The `toolchain` checks build a small probe, for the host and for the GPU, which transforms this many values.
_PROBE_VALUES = 256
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


@check(
    "torch_compile",
    params=[{"devices": "cuda", "requires": ["triton", "sm>=7.0"]}, {"devices": "cpu"}],
    requires=["torch>=2.1"],
    level="full",
    imports=["torch._dynamo"],
)
def torch_compile(run: Run) -> None:
    """Verify the kernels that torch.compile generates for a small function, forward and backward."""
    import torch

    run.compiler("CC" if run.on_gpu else "CXX")
    for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(switch) == "1":
            run.skip(f"{switch}=1 switches torch.compile off")
    dynamo = run.load("torch._dynamo")
    if not dynamo.is_dynamo_supported():
        run.skip(f"torch {torch.__version__} cannot compile on this Python")
    dynamo.config.suppress_errors = dynamo.config.disable = False
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("default")
    run.load("torch._inductor.config").compile_threads = 1  # A pool costs more than two kernels do.
    run.load("torch._inductor.compile_fx")

    def block(x: Tensor, y: Tensor) -> Tensor:
        return (x.sin() * y + x).relu().sum(1)

    inputs = {"x": run.randn(32, 64), "y": run.randn(32, 64)}
    with run.long_deadline():  # Compiling takes as long as a big import, so it gets the same deadline.
        run.verify_with_gradients(torch.compile(block, fullgraph=True), inputs, "float32", block)
    if not run.load("torch._inductor.metrics").generated_kernel_count:
        raise CheckFailed("torch.compile generated no kernel, so the result came from eager mode")


@check("triton", requires=["triton", "sm>=7.0"], devices=["cuda"])
def triton(run: Run) -> None:
    """Verify a softmax kernel that Triton compiles at run time."""
    run.compiler("CC")
    rows = run.randn(16, 100)
    run.verify(run.load(f"{__package__}._triton_kernel").softmax(run.put(rows)), rows.softmax(1))


# An audit, because nothing in it runs on the GPU that its row names.
@check("toolchain", params=[{"id": "host"}], level="full", group="host compiler", audit=True)
def build_for_the_host(run: Run) -> None:
    """Build C++ against torch's and Python's headers, and verify what it computes.

    With `toolchain_nvcc`, this shows whether an extension could be built here.
    """
    _nvcc(run)
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        run.skip("needs torch's headers, found torch not installed")
    package = Path(torch.origin).parent
    command = [*run.compiler("CXX"), "-shared", "-fPIC", _cxx_standard(package), "-DNDEBUG"]
    command += [f"-I{package / 'include'}", f"-I{sysconfig.get_path('include')}"]
    values = (ctypes.c_float * _PROBE_VALUES)(*range(_PROBE_VALUES, 0, -1))
    expected = [value * 3 + index for index, value in enumerate(values)]
    status = _build(run, command, "probe.cpp", _HOST_SOURCE).transform(values, _PROBE_VALUES)
    if status or list(values) != expected:
        run.fail(f"code that {command[0]} has just built gives a wrong result")


@check("toolchain", params=[{"id": "nvcc"}], devices=["cuda"], level="full")
def toolchain_nvcc(run: Run) -> None:
    """Build a CUDA kernel with nvcc, and verify what it computes on the GPU."""
    import torch

    path = _nvcc(run)
    warnings = runtime_warnings(path, run.compiler("CXX"), run.tmp_path)
    for warning in [*version_warnings(path, _execute([path, "--version"]), torch.version.cuda), *warnings]:
        run.warn(warning)
    major, minor = torch.cuda.get_device_capability()
    command = [
        path,
        "-shared",
        "-Xcompiler=-fPIC",
        _cxx_standard(Path(torch.__file__).parent),
        f"-arch=sm_{major}{minor}",
    ]
    if os.environ.get("CC"):
        command += ["-ccbin", os.environ["CC"]]  # As torch does.
    values = run.randn(_PROBE_VALUES)
    target = run.put(values)
    status = _build(run, command, "probe.cu", _DEVICE_SOURCE).transform(
        ctypes.c_void_p(target.data_ptr()), _PROBE_VALUES
    )
    if status:
        raise CheckFailed(f"the freshly built kernel returned CUDA error {status}")
    run.verify(target, values * 3 + torch.arange(_PROBE_VALUES))


def version_warnings(path: str, banner: str, cuda: str) -> list[Finding]:
    """Warn if nvcc is of another CUDA version than torch.

    It is no error: the stack runs, and torch's just-in-time builder takes any nvcc, as does all of torch 1.9.
    """
    release = re.search(r"release (\d+\.\d+)", banner)
    if not release or release[1] == cuda:
        return []
    evidence = [f"{path} is CUDA {release[1]}, and torch was built with CUDA {cuda}"]
    fix = f"To build extensions, point CUDA_HOME at a CUDA {cuda} toolkit."
    major = cuda.partition(".")[0]
    if release[1].partition(".")[0] != major:
        evidence.append("torch after 1.9 refuses another major version when a setup.py builds an extension")
        fix += f" If this image must build them, {spelled('require')}=nvcc=={major} makes this a failure."
    return [_toolchain_warning("nvcc", evidence, fix)]


def runtime_warnings(path: str, compiler: Sequence[str], scratch: Path) -> list[Finding]:
    """Warn if libcudart is not where torch would link it from.

    nvcc finds its own libraries. torch links without nvcc, and looks for them beside the folder that it is in.
    """
    home = Path(path).parent.parent
    folder = home / "lib64" if (home / "lib64").exists() else home / "lib"
    command = [*compiler, "-shared", f"-L{folder}", "-lcudart", "-o", str(scratch / "linked.so")]
    with contextlib.suppress(OSError):  # A compiler that does not work at all fails the build that follows.
        if b"-lcudart" in subprocess.run(command, capture_output=True).stderr:
            evidence = [f"torch takes {home} for the CUDA toolkit, and the linker finds no libcudart.so in {folder}"]
            fix = "To build extensions, point CUDA_HOME at a toolkit that has both bin/nvcc and libcudart.so."
            return [_toolchain_warning("CUDA_HOME", evidence, fix)]
    return []


def _toolchain_warning(culprit: str, evidence: list[str], fix: str) -> Finding:
    return Finding("toolchain", Severity.WARNING, blame=Blame.IMAGE, culprit=culprit, evidence=evidence, fix=fix)


def _nvcc(run: Run) -> str:
    """Find nvcc as torch.utils.cpp_extension does, or skip the check."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    path = os.path.join(home, "bin", "nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not os.path.exists(path):
        places = path if home else f"{path} or on PATH"
        run.skip(f"needs nvcc, found none at {places}")
    return path


def _cxx_standard(package: Path) -> str:
    """The C++ standard that this torch builds extensions with."""
    years = re.findall(r"-std=c\+\+(\d\d)", (package / "utils" / "cpp_extension.py").read_text("utf-8"))
    return f"-std=c++{max(years, default='17')}"


def _build(run: Run, command: list[str], name: str, source: str) -> ctypes.CDLL:
    (run.tmp_path / name).write_text(source)
    library = str(run.tmp_path / "probe.so")
    _execute([*command, str(run.tmp_path / name), "-o", library])
    return ctypes.CDLL(library)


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
            "toolchain", blame=Blame.IMAGE, culprit=os.path.basename(command[0]), evidence=errors[:3], fix=fix
        )
        raise CheckFailed(f"{finding.culprit} cannot build a small extension", [finding])
    return output
