"""Finding the compilers that torch and Triton would use."""

from __future__ import annotations

import os
import shlex
import shutil

from ..api.run import Run
from ..model.errors import CheckFailed
from ..model.findings import Finding

_CANDIDATES = {"CC": ("gcc", "clang"), "CXX": ("g++", "c++")}


def compiler(run: Run, variable: str) -> list[str]:
    """The command in CC or CXX, else the usual one. Skips where there is none."""
    if os.environ.get(variable):
        command = shlex.split(os.environ[variable])
        if not shutil.which(command[0]):
            problem = f"{variable} names {command[0]}, which does not exist"
            fix = f"Unset {variable}, or point it at a compiler."
            raise CheckFailed(
                problem, [Finding("toolchain", blame="image", culprit=variable, evidence=[problem], fix=fix)]
            )
        return command
    for name in _CANDIDATES[variable]:
        if shutil.which(name):
            return [name]
    run.skip(f"needs a compiler, found no {' or '.join(_CANDIDATES[variable])} on PATH and no {variable}")


def nvcc(run: Run) -> str:
    """In torch.utils.cpp_extension's order."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    path = os.path.join(home, "bin", "nvcc") if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    if not os.path.exists(path):
        run.skip(f"needs nvcc, found none at {path}" + " or on PATH" * (not home))
    return path
