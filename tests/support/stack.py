"""What the machine under the tests has, and real wheels to break it with."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from pytest_gpucompat import Matrix

MATRIX = Matrix()
_DEFAULT_CACHE = Path(tempfile.gettempdir(), f"gpucompat_test_wheels_{os.getuid()}_{sys.implementation.cache_tag}")
_CACHE = Path(os.environ.get("GPUCOMPAT_TEST_WHEELS", _DEFAULT_CACHE))


def needs(*conditions):
    """For what only the current stack has. Its tox environment sets the variable, so no library may be missing."""
    if os.environ.get("GPUCOMPAT_TEST_FULL_STACK"):
        conditions = [each for each in conditions if each.startswith(("not ", "python"))]
    return pytest.mark.gpucompat_requires(*conditions) if conditions else pytest.mark.skipif(False, reason="")


def wheels(name, *requirements, from_source=False):
    """A folder with these wheels and none of their dependencies, downloaded once."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    if not from_source:
        pip.append("--only-binary=:all:")
    return cached(name, lambda folder: subprocess.run([*pip, "--target", str(folder), *requirements], check=True))


def cached(name, fill):
    """A folder that `fill` has made, once for all runs."""
    folder = _CACHE / name
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = _CACHE / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            fill(partial)
            partial.rename(folder)
    return folder


def compile_library(target, source, *flags, compiler="cc"):
    target.parent.mkdir(parents=True, exist_ok=True)
    language = "c++" if compiler == "c++" else "c"
    command = [compiler, "-shared", "-fPIC", "-w", "-o", str(target), "-x", language, "-", "-x", "none"]
    subprocess.run([*command, *map(str, flags)], input=source, text=True, check=True)
    return target
