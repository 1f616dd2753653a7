"""Small packages with real shared objects, laid out as installers lay them out."""

import contextlib
import faulthandler
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from .stack import MATRIX, compile_library

TORCH_LIB = Path(MATRIX.torch_build.folder, "lib")
LINK_TORCH = ("-Wl,--no-as-needed", f"-L{TORCH_LIB}", "-lc10")
FINE = "int fine(void) { return 1; }"
# The symbol of torchsparse's issue 228.
ZEROS = (
    "_ZN2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEENS2_8optionalINS2_10ScalarTypeEEE"
    "NS6_INS2_6LayoutEEENS6_INS2_6DeviceEEENS6_IbEE"
)
OF_ANOTHER_TORCH = f"int {ZEROS}(void); int call(void) {{ return {ZEROS}(); }}"
LOADER = "import ctypes, os\ndef load(name): return ctypes.CDLL(os.path.join(os.path.dirname(__file__), name))\n"
KERNEL = """
__global__ void fill(int* out) { *out = 42; }
extern "C" const char* launch() {
  int *device, host = 0;
  cudaMalloc(&device, sizeof host);
  fill<<<1, 1>>>(device);
  cudaError_t error = cudaGetLastError();
  cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost);
  return error ? cudaGetErrorString(error) : host == 42 ? "ran" : "wrong";
}
"""
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


class Audits:
    """The findings of audits that ran in this process, by the package's name."""

    def __init__(self, findings):
        self.findings = findings
        self.failed = sorted(name for name in findings if any(finding.is_error for finding in findings[name]))

    def text(self, name):
        """The package's first finding, as one string to search."""
        finding = self.findings[name][0]
        return f"{finding.severity} {finding.cause}: " + "\n".join([*finding.evidence, finding.fix])


def audit_here(folder, monkeypatch, also=(), targets=(), driver=None, hardware=None):
    """Run the `binary` check in this process, on the packages under `folder` and on those named in `also`."""
    import torch  # noqa: F401  The audit expects it to be imported.

    from pytest_gpucompat import CheckFailed, Matrix, Run
    from pytest_gpucompat.binaries.discovery import plan_audits
    from pytest_gpucompat.checks.packages import audit
    from pytest_gpucompat.matrix.hardware import Hardware

    monkeypatch.setattr(os, "fork", _quiet_fork)
    monkeypatch.syspath_prepend(folder)
    matrix = Matrix(lambda: hardware or Hardware())
    findings = {}
    for package in plan_audits(matrix, targets, "cuda" if hardware else "cpu", driver):
        if package["name"] in also or package["files"][0].startswith(str(folder)):
            run = Run("cpu", 0, 1, folder / "scratch", contextlib.nullcontext)
            errors = ()
            try:
                audit(run, package)
            except CheckFailed as failure:
                errors = failure.findings
            findings[package["name"]] = [*errors, *run.warnings]
    return Audits(findings)


def _quiet_fork(fork=os.fork):
    """The fork that loads a truncated file is meant to crash, and pytest would print its stack."""
    pid = fork()
    if pid == 0:
        faulthandler.disable()
    return pid


class Package:
    def __init__(self, site, name, init=""):
        self.site, self.name, self.folder = site, name, site / name
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "__init__.py").write_text(LOADER + init)

    def library(self, name, source=FINE, *flags):
        return compile_library(self.folder / name, source, *LINK_TORCH, *flags)

    def device_code(self, name, *gencodes, flags=()):
        source = self.folder / "kernel.cu"
        source.write_text(KERNEL)
        targets = [f"-gencode=arch={code.replace('sm', 'compute')},code={code}" for code in gencodes]
        command = ["nvcc", "-shared", "-Xcompiler=-fPIC", *flags, *targets, source, "-o", self.folder / name]
        subprocess.run(command, check=True)
        return self.folder / name

    def record(self, name=None, files=None):
        """Write a wheel's metadata for whatever the folder holds now."""
        name = name or self.name
        info = self.site / f"{name.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: torch\n")
        files = files or [path.relative_to(self.site) for path in self.folder.rglob("*") if path.suffix]
        (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        return info
