"""Small packages with real shared objects, laid out as installers lay them out."""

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
