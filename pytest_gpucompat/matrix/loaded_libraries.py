"""Which shared libraries a process has loaded."""

from __future__ import annotations

import os
import re

CUDA_LIBRARY = re.compile(
    r"lib(cuda|cudart|cublas\w*|cudnn\w*|cufft|cufile|curand|cusolver|cusparse\w*|cupti|nccl|nvrtc|nvJitLink"
    r"|nvshmem_host)(-[0-9a-f]{8})?\.so"
)


def loaded_libraries(pid: int | str = "self") -> list[str]:
    try:
        with open(f"/proc/{pid}/maps", "rb") as stream:
            paths = set(re.findall(rb" (/[^\n]*\.so[^/\n]*)\n", stream.read()))
    except OSError:
        return []
    return sorted(map(os.fsdecode, paths))


def loaded_cuda_libraries(pid: int | str = "self") -> list[str]:
    return [path for path in loaded_libraries(pid) if CUDA_LIBRARY.match(os.path.basename(path))]
