"""A program for a fresh process, which imports a package before torch, as a project's entry point may.

Its arguments are `sys.path` as JSON, and then `observe FILE MODULE` or `convolve DEVICE [MODULE]`.
"""

import importlib
import json
import os
import sys
from pathlib import Path

# A broken library is off by far more than float16 is.
_TOLERANCE = 0.02


def observe(file: str, module: str) -> None:
    """Import a module, and write the environment and the loaded files that it leaves to `file`."""
    importlib.import_module(module)
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    loaded = sorted({line[line.index("/") :] for line in maps if "/" in line})
    Path(file).write_text(json.dumps([dict(os.environ), loaded]))


def convolve(device: str, *modules: str) -> None:
    """Import the modules and then torch, and raise if a convolution's gradient is wrong."""
    for module in modules:
        importlib.import_module(module)
    import torch

    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    volume, weight = torch.randn(2, 1, 18, 18, 18), torch.randn(32, 1, 3, 3, 3)

    def gradient(device: str, dtype: torch.dtype) -> torch.Tensor:
        placed = weight.to(device, dtype, copy=True).requires_grad_()
        features = torch.nn.functional.conv3d(volume.to(device, dtype), placed).flatten(2)
        # The product takes cuBLAS along.
        (features / 64 @ features.transpose(1, 2)).diagonal(0, 1, 2).float().sum().backward()
        return placed.grad.cpu().double()

    expected = gradient("cpu", torch.float64)
    error = (gradient(device, torch.float32 if device == "cpu" else torch.float16) - expected).norm() / expected.norm()
    if not error < _TOLERANCE:
        raise ArithmeticError(f"its gradient has a relative error of {error:.2g}")


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[1])
    command, *arguments = sys.argv[2:]
    del sys.argv[1:]  # Some modules parse the command line when imported.
    try:
        (observe if command == "observe" else convolve)(*arguments)
    except Exception as error:
        print(f"{type(error).__name__}: {error}".strip().splitlines()[0], file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # A library's exit handlers could only delay or hang.
