"""Finding the compilers that torch and Triton would use."""

from __future__ import annotations

import os
import shlex
import shutil

from ..model.errors import CheckFailed
from ..model.findings import Finding
from ..model.words import Blame

USUAL_COMPILERS = {"CC": ("gcc", "clang"), "CXX": ("g++", "c++")}


def find_compiler(variable: str) -> list[str] | None:
    """The command in the variable, else the usual one. Raises CheckFailed if the variable names nothing."""
    if variable not in USUAL_COMPILERS:
        raise ValueError(f'compiler() takes "CC" or "CXX", not {variable!r}')
    command = shlex.split(os.environ.get(variable, ""))
    if not command:
        return next(([name] for name in USUAL_COMPILERS[variable] if shutil.which(name)), None)
    if not shutil.which(command[0]):
        problem = f"{variable} names {command[0]}, which does not exist"
        fix = f"Unset {variable}, or point it at a compiler."
        finding = Finding("toolchain", blame=Blame.IMAGE, culprit=variable, evidence=[problem], fix=fix)
        raise CheckFailed(problem, [finding])
    return command
