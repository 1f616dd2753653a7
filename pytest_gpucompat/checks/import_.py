"""Each package of the GPU stack really imports, in a process of its own, and its compiled part loads."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
import traceback
from importlib.util import find_spec
from typing import Iterator, Sequence

from ..api import Blame, CheckFailed, Run, Stack, check
from ..binaries.discovery import plan_audits
from ..matrix.known_libraries import KnownLibrary, installed_libraries, library_behind
from ..matrix.loaded_libraries import loaded_libraries

# Where a package that is not in the table keeps its operators, if it follows torch's example.
_USUAL_BINARIES = ("_C", "_ext")
# How torch, Triton, CuPy and the loader say that this machine has no GPU or no driver.
_NO_DRIVER = re.compile(
    r"libcuda\.so|libnvidia-ml\.so|no NVIDIA driver|No CUDA GPUs|0 active drivers"
    r"|cudaError(InsufficientDriver|NoDevice)|CUDA driver library cannot be found"
    r"|driver version is insufficient|no CUDA-capable device",
    re.IGNORECASE,
)


def _packages(stack: Stack) -> Iterator[dict[str, object]]:
    found = {module: (name, [module]) for module, name in installed_libraries(stack.matrix.installed).items()}
    for audit in plan_audits(stack.matrix, stack.targets, stack.device):
        name, modules = audit["name"], list(audit["modules"])
        # conda's packages of libraries alone have no name that a condition could find.
        if modules and not library_behind(name) and name in stack.matrix.installed.distributions:
            own = name.replace("-", "_")
            found.setdefault(modules[0] if len(modules) == 1 else own, (name, modules))
    for label, (name, modules) in sorted(found.items()):
        params = {"package": name, "modules": modules, "has_gpu": stack.device == "cuda"}
        yield {"id": label.replace(".", "-"), "requires": [name], **params}


@check("import", audit=True, discover=_packages, level="on-demand", own_process=True)
def imports(run: Run, package: str, modules: Sequence[str], has_gpu: bool) -> None:
    binaries = [f"{module.replace('.', '/')}/{name}.*so" for module in modules for name in _USUAL_BINARIES]
    library = library_behind(package) or KnownLibrary(package, binaries=binaries, may_be_pure=True)
    folder = _folder_that_holds(modules[0])
    files = sorted(file for each in library.binaries for file in _matching(folder, each))
    if library.binaries and not (files or library.may_be_pure):
        _fail_for_no_binary(run, library, folder)
    try:
        for module in modules:
            run.load(module)
        for part in (f"{modules[0]}.{each}" for each in library.compiled):
            if find_spec(part):  # Other releases keep it elsewhere.
                run.load(part)
        loaded = set(loaded_libraries()).intersection(map(os.path.realpath, files))
        if files and not loaded:
            loaded = {_load_any(run, library, files)}
    except Exception as error:
        text = "".join(traceback.format_exception(type(error), error, None))
        if not has_gpu and (words := _NO_DRIVER.search(text)):
            run.skip(f"{package} imports only beside a GPU and its driver: its error has {words[0]!r}", optional=True)
        raise
    run.record(binaries=sorted(map(os.path.basename, loaded)))


def _matching(folder: str, pattern: str) -> list[str]:
    """Beside the package, or else on `sys.path`: an editable install may keep a top-level binary apart."""
    found = glob.glob(os.path.join(glob.escape(folder), pattern))
    if found or "/" in pattern:
        return found
    return [file for entry in sys.path for file in glob.glob(os.path.join(glob.escape(entry), pattern))]


def _folder_that_holds(module: str) -> str:
    spec = find_spec(module.partition(".")[0])
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return os.path.dirname(places[0] or "") if places else ""


def _load_any(run: Run, library: KnownLibrary, files: Sequence[str]) -> str:
    """For a package that loads its binary late, or that hid the loader's error."""
    if library.chooses_binary:
        raise CheckFailed(f"{library.import_name} imports, but it loaded none of its {len(files)} binaries")
    errors = []
    for file in files:
        try:
            with run.long_deadline():
                ctypes.CDLL(file)
        except OSError as error:
            errors.append(error)
        else:
            return file
    raise CheckFailed(f"{library.import_name} imports, but its compiled part does not load: {errors[0]}") from errors[0]


def _fail_for_no_binary(run: Run, library: KnownLibrary, folder: str) -> None:
    message = f"{library.import_name} is installed without its compiled part: {folder} has no {library.binaries[0]}"
    fix = library.binary_fix or f"Reinstall {library.name} from a wheel, or build it: a source tree has no binary."
    run.fail(message, cause="missing-library", blame=Blame.IMAGE, culprit=library.name, fix=fix)
