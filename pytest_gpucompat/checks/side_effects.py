"""Check for packages whose import changes what the loader gives torch, and so breaks a process spawned after it.

A project that imports one is broken only where it also spawns, and nobody suspects the import. Since this run does not
know whether the project imports it, the result is a warning.
"""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from ..api import Blame, Finding, Run, Stack, check
from ..binaries.elf import BadBinary, Elf
from ..matrix.installed import Libraries, import_names
from ..matrix.loaded_libraries import loaded_cuda_libraries
from ..options import spelled

# The libraries under a convolution and its ranks. A copy that auditwheel renamed cannot take torch's place.
_SHARED_WITH_TORCH = re.compile(r"lib(cudnn\w*|cublas\w*|nccl|cudart|nvrtc|nvJitLink)\.so")
_NAMES_A_LOADER_VARIABLE = re.compile(rb"LD_(LIBRARY_PATH|PRELOAD)")
_SETS_A_VARIABLE = re.compile(rb"environ\[[^\]\n]+\]\s*\+?=[^=]|environ\.(setdefault|update)|putenv")
_NAMES_A_LIBRARY = re.compile(rb"lib(cudnn|cublas|nccl)")
_NOT_RUN_BY_AN_IMPORT = frozenset("__pycache__ test tests testing examples benchmarks include".split())
_NOT_CANDIDATES = frozenset(("torch", "nvidia", "pytest_gpucompat", "setup", *_NOT_RUN_BY_AN_IMPORT))
# Folders below the package's own. What prepares the loader runs early, and so stands near the top.
_DEEPEST_SOURCE = 1

# Each trial runs this in a fresh process.
_SCRIPT = Path(__file__).with_name("_side_effects_script.py")
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD")
_TRIAL_SECONDS = 120
_MOST_COPIES_LISTED = 3
_TRIALS_AT_ONCE = 4


def _once_for_the_host(stack: Stack) -> Iterator[dict[str, object]]:
    yield {"id": "", "device": "cuda:0" if stack.device == "cuda" else "cpu"}


@check("side_effects", audit=True, discover=_once_for_the_host, level="full")
def side_effects(run: Run, device: str) -> None:
    """Warn of each installed package whose import breaks a convolution in a process that is spawned after it."""
    trials = _Trials(run.tmp_path, device)
    with run.long_deadline(), ThreadPoolExecutor(_TRIALS_AT_ONCE) as pool:
        observed = pool.map(trials.observe, candidates(gpu=device != "cpu"))
        suspects = [effects for effects in observed if effects.words]
        run.record(packages={suspect.module: suspect.words for suspect in suspects})
        # Each alone, since one package's folder could hide what another's does.
        errors = list(pool.map(trials.convolve_after, suspects))
        broken = [(suspect, error) for suspect, error in zip(suspects, errors) if error]
        if broken and (error := trials.convolve_after(None)):
            run.skip(f"the convolution fails after no import too, so it can blame none: {error}", optional=True)
        for suspect, error in broken:
            if trials.convolve_after(suspect):  # Again, since other checks may have had the GPU's memory.
                run.warn(_finding(suspect.module, suspect.words, error))


def _finding(module: str, effects: Sequence[str], error: str) -> Finding:
    evidence = [
        *(f"import {module} {effect}" for effect in effects),
        f"a convolution in a process that is spawned after that fails: {error}",
        "it passes without the import",
    ]
    fix = (
        f"If the project imports {module}, run with {spelled('preload')}={module}, which finds and tries a fix. "
        "Else nothing is harmed."
    )
    return Finding("library-shadowed", blame=Blame.IMAGE, culprit=module, evidence=evidence, fix=fix)


def candidates(gpu: bool) -> list[str]:
    """List the packages that may change the loader's variables, and with `gpu` those that may load a CUDA library.

    These are worth importing in a trial. They are judged by their files, and nothing is imported here.
    """
    names = []
    for name, path in _installed_packages():
        if any(_may_affect_the_loader(file, depth, gpu) for file, depth in _files_of(path)):
            names.append(name)
    return names


def _installed_packages() -> Iterator[tuple[str, Path]]:
    """Yield each installed package and its path, leaving out what may be a script: local or unrecorded files."""
    recorded: set[str] = set()
    for installed in Libraries().distributions.values():
        recorded.update(import_names(installed.distribution))
    packages = {module.name for module in pkgutil.iter_modules() if module.ispkg}
    standard = Path(os.__file__).parent
    for name in sorted((recorded | packages) - _NOT_CANDIDATES):
        with contextlib.suppress(ImportError, ValueError):
            spec = find_spec(name) if name.isidentifier() else None
            if spec and spec.origin and spec.has_location:
                path = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
                if path.parent not in (standard, Path.cwd()):
                    yield name, path


def _files_of(package: Path) -> Iterator[tuple[str, int]]:
    """Yield each file of a package, with its depth in it."""
    if package.is_file():
        yield str(package), 0
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = [name for name in subfolders if name not in _NOT_RUN_BY_AN_IMPORT]
        depth = folder.count(os.sep) - str(package).count(os.sep)
        yield from ((f"{folder}/{name}", depth) for name in names)


def _may_affect_the_loader(file: str, depth: int, gpu: bool) -> bool:
    with contextlib.suppress(OSError, BadBinary):
        if file.endswith(".py") and depth <= _DEEPEST_SOURCE:
            source = Path(file).read_bytes()
            if _NAMES_A_LOADER_VARIABLE.search(source) and _SETS_A_VARIABLE.search(source):
                return True
            return gpu and b"CDLL" in source and bool(_NAMES_A_LIBRARY.search(source))
        if gpu and ".so" in os.path.basename(file):
            if _SHARED_WITH_TORCH.match(os.path.basename(file)):
                return True
            needed = Elf(file).needed
            # What links torch is loaded after it, and finds torch's copies in place.
            return any(map(_SHARED_WITH_TORCH.match, needed)) and not {"libc10.so", "libtorch.so"} & set(needed)
    return False


@dataclass
class _Effects:
    """What the import of one module does."""

    module: str
    # Each goes on from "import MODULE".
    words: list[str] = field(default_factory=list)
    # What a process that is spawned after it inherits.
    environ: Mapping[str, str] = field(default_factory=dict)


class _Trials:
    """Runs the script in fresh processes: `observe` for each candidate, then `convolve_after` for each suspect."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder = folder
        self._device = device
        self._folders_of_torch = {os.path.dirname(path) for path in loaded_cuda_libraries()}

    def observe(self, module: str) -> _Effects:
        """Import a module in a fresh process, and return what that does to the loader."""
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            if self._run(["observe", file.name, module], os.environ) or not os.path.getsize(file.name):
                return _Effects(module)  # A project cannot be importing it.
            environ, loaded = json.load(file)
        changed = [name for name in _LOADER_VARIABLES if environ.get(name) != os.environ.get(name)]
        words = [f"sets {name} to {environ.get(name, '')}" for name in changed]
        copies = [path for path in loaded if self._is_second_copy(path)]
        words += [f"loads {path}, which is not torch's copy" for path in copies[:_MOST_COPIES_LISTED]]
        return _Effects(module, words, environ)

    def convolve_after(self, effects: _Effects | None) -> str | None:
        """Convolve in a fresh process after that import, or after none. Return the error, if there is one."""
        if effects is None:
            return self._run(["convolve", self._device], os.environ)
        return self._run(["convolve", self._device, effects.module], effects.environ)

    def _is_second_copy(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return bool(_SHARED_WITH_TORCH.match(name)) and folder not in self._folders_of_torch

    def _run(self, arguments: Sequence[str], environ: Mapping[str, str]) -> str | None:
        # As text, since the script's folder must not be on its path.
        command = [sys.executable, "-c", _SCRIPT.read_text("utf-8"), json.dumps(sys.path), *arguments]
        try:
            ended = subprocess.run(
                command,
                env=environ,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_TRIAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"it did not end in {_TRIAL_SECONDS} s"
        if not ended.returncode:
            return None
        lines = ended.stderr.strip().splitlines() or [f"it ended with code {ended.returncode}"]
        return lines[-1][:300]
