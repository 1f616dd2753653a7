"""Compile torch's Python once for the run, on images that ship it without bytecode."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

from ..matrix.libraries import module_file
from . import precompile
from .capacity import usable_cores
from .workspace import Workspace

_PACKAGES = ("torch", "numpy", "sympy", "mpmath")
_CORES_FOR_THE_CHECKS = 2
_MOST_COMPILERS = 16


def prepare_bytecode(workspace: Workspace) -> Path | None:
    """Returns the cache that children should use, if Python's own would stay empty."""
    origin = module_file("torch")
    if origin is None or os.path.exists(importlib.util.cache_from_source(origin)):
        return None
    environ = dict(os.environ)
    usual = sys.pycache_prefix or os.path.dirname(origin)
    private = None
    if environ.pop("PYTHONDONTWRITEBYTECODE", None) or not os.access(usual, os.W_OK):
        private = workspace.folder / "bytecode"
        environ["PYTHONPYCACHEPREFIX"] = str(private)
    spare = min(usable_cores() - _CORES_FOR_THE_CHECKS, _MOST_COMPILERS)
    if spare > 0:
        packages = [os.path.dirname(file) for file in map(module_file, _PACKAGES) if file]
        arguments = ["-S", precompile.__file__, str(spare), *packages]
        workspace.start(arguments, workspace.journal(), environ, str(workspace.folder))
    return private
