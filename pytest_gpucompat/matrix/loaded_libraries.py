"""Tell which shared libraries a process has loaded, and by a library's file name whose it is.

What is loaded comes from the kernel's records in /proc, as does the environment that the process started with.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

# Each library of the toolkit by the start of its file name, after "lib". Where reports record which copy
# a check loaded, the value is a pattern for the rest of the name.
_TOOLKIT: dict[str, str | None] = {
    **dict.fromkeys("cudart cufft cufile curand cusolver cupti nccl nvrtc nvJitLink".split(), ""),
    **dict.fromkeys("cublas cudnn cusparse".split(), r"\w*"),
    "nvshmem": "_host",
    **dict.fromkeys("cutensor cuinj npp nvjpeg nvblas nvcomp nvgraph nvinfer nvperf nvToolsExt nvvm".split()),
    **dict.fromkeys("checkpoint pcsamplingutil".split()),
}
TOOLKIT_LIBRARY = re.compile(f"lib({'|'.join(_TOOLKIT)})")
NVIDIA = TOOLKIT_LIBRARY
_RECORDED = "|".join(start + rest for start, rest in _TOOLKIT.items() if rest is not None)
# auditwheel adds a hash to the name of a library that it copies into a wheel.
CUDA_LIBRARY = re.compile(rf"lib(cuda|{_RECORDED})(-[0-9a-f]{{8}})?\.so")

SHARED_OBJECT = re.compile(r"\.so(\.\d[\d.]*)?$")
TORCH = re.compile(r"lib(torch|torch_(cpu|cuda\w*|python|hip|xpu|global_deps)|c10\w*|caffe2\w*)\.so")
# The driver's libraries come with the host, so an image is built without them.
DRIVER = re.compile(r"lib(cuda\.so|nvidia-|nvcuvid|nvoptix)")
CUDA_SYMBOL = re.compile(rb"_*(nccl|cudnn|cublas|cusparse|cusolver|cufft|cupti|cuda|nvJitLink|nvrtc)|_ZN5cudnn")


def loaded_libraries(pid: int | str = "self") -> list[str]:
    """Return the paths of the shared libraries that a process has loaded. Empty if it cannot be read."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as stream:
            paths = set(re.findall(rb" (/[^\n]*\.so[^/\n]*)\n", stream.read()))
    except OSError:
        return []
    return sorted(map(os.fsdecode, paths))


def loaded_cuda_libraries(pid: int | str = "self") -> list[str]:
    """Return the paths of the loaded libraries that belong to CUDA and that reports record."""
    return [path for path in loaded_libraries(pid) if CUDA_LIBRARY.match(os.path.basename(path))]


def startup_environ() -> dict[str, str]:
    """Return the environment as it was when the process started, whatever was set since. A fork has its parent's."""
    environ = {}
    for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
        if entry:
            name, _, value = os.fsdecode(entry).partition("=")
            environ[name] = value
    return environ


def unnumbered(path: str) -> str:
    """Drop the digits from a path. Files that then have the same path are builds for different versions or GPUs."""
    return re.sub(r"\d+", "", path)


def concerns_the_gpu_stack(library: str) -> bool:
    """Whether a file name is that of one of torch's, the driver's or the CUDA toolkit's libraries."""
    return any(pattern.match(library) for pattern in (TORCH, DRIVER, NVIDIA))
