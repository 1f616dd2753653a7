"""Check each installed package of the GPU stack: that it really imports, and that its binaries pass the audit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import os
import re
import sys
import traceback
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator, NoReturn, Sequence

from ..api import Blame, CheckFailed, Run, Stack, check
from ..binaries.discovery import Audit, plan_audits
from ..matrix.installed import Libraries, import_names, module_file
from ..matrix.known_libraries import KnownLibrary, installed_libraries, library_behind
from ..matrix.loaded_libraries import loaded_libraries
from ..matrix.requirements import normalise
from ..matrix.versions import release

# Where a package that is not in the table keeps its operators, if it follows torch's example.
_USUAL_BINARIES = ("_C", "_ext")
_IMPORTS_A_BINARY = re.compile(rb"^from (\.|\. import |(?!torch\b)\w+(\.| import ))(_C|_ext)\b", re.M)
_REQUIRES_TORCH = re.compile(r"^Requires-Dist: torch(?![\w.-])(?!.*extra)", re.M)
# How torch, Triton, CuPy, numba and the loader say that this machine has no GPU or no driver.
_NO_DRIVER = re.compile(
    r"libcuda\.so|libnvidia-[\w-]+\.so|libnvcuvid\.so|libnvoptix\.so|no NVIDIA driver|No CUDA GPUs|0 active drivers"
    r"|cudaError(InsufficientDriver|NoDevice)|CUDA driver library cannot be found"
    r"|driver version is insufficient|no CUDA-capable device|Torch not compiled with CUDA"
    r"|only works on .{0,30}GPUs|cannot find any torch accelerator",
    re.IGNORECASE,
)


def _packages(stack: Stack) -> Iterator[dict[str, object]]:
    """Yield a variant of `imports` for each installed package of the GPU stack."""
    installed = stack.matrix.installed
    found = {module: (name, [module]) for module, name in installed_libraries(installed).items()}
    modules_by_package = {}
    pure_python = {}
    for name, module, file in _modules_that_require_torch(installed):
        with contextlib.suppress(OSError):
            # If the binary of an extension is gone, the audit misses it.
            if file.endswith("__init__.py") and _IMPORTS_A_BINARY.search(Path(file).read_bytes()):
                modules_by_package[name] = [module]
            elif _is_main_module(module, file, installed.distributions[name].distribution):
                pure_python[name] = module
    for package in plan_audits(stack.matrix, stack.targets, stack.device):
        modules_by_package[package["name"]] = list(package["modules"])
    for name, modules in modules_by_package.items():
        # NVIDIA's wheels of libraries have only empty modules, and conda's no name that a condition could find.
        modules = [module for module in modules if module.partition(".")[0] != "nvidia"]
        if modules and not library_behind(name) and name in installed.distributions:
            found.setdefault(modules[0] if len(modules) == 1 else name.replace("-", "_"), (name, modules))
    # A run for another host's GPU is the gate of a build, and no kernel of it can show a broken package.
    level = "quick" if stack.targets or stack.target_driver else "on-demand"
    covered = {name for name, _ in found.values()}
    for name, module in pure_python.items():
        if name not in covered and not library_behind(name):
            found.setdefault(module, (name, [module]))
    for label, (name, modules) in sorted(found.items()):
        known = library_behind(name)
        # These take seconds to import, and most environments have several.
        is_pure = name not in covered or (known is not None and known.pure_python)
        params = {"package": name, "modules": modules, "has_gpu": stack.device == "cuda"}
        yield {"id": label.replace(".", "-"), "requires": [name], "level": "on-demand" if is_pure else level, **params}


@check("import", audit=True, discover=_packages, own_process=True)
def imports(run: Run, package: str, modules: Sequence[str], has_gpu: bool) -> None:
    """Import a package with its compiled and lazy parts, in a process of its own.

    It fails unless the compiled part is there and loads.
    """
    binaries: list[str] = []
    for name in _USUAL_BINARIES:
        binaries += [f"{module.replace('.', '/')}/{name}.*so" for module in modules]
    library = library_behind(package) or KnownLibrary(package, binaries=binaries, may_be_pure=True)
    folder = _folder_that_holds(modules[0])
    files = []
    for pattern in library.binaries:
        files += _matching(folder, pattern)
    files.sort()
    if library.binaries and not (files or library.may_be_pure) and folder:
        _fail_for_no_binary(run, library, folder)
    try:
        loaded = _import_with_binaries(run, library, modules, files)
        _load_late_parts(run, library, modules[0])
    except Exception as error:
        text = "".join(traceback.format_exception(type(error), error, None))
        if not has_gpu and (words := _NO_DRIVER.search(text)):
            run.skip(f"{package} imports only beside a GPU and its driver: its error has {words[0]!r}", optional=True)
        if library.binaries and not files and _misses_its_binary(error, modules):
            _fail_for_no_binary(run, library, folder)
        raise
    run.record(binaries=sorted(map(os.path.basename, loaded)))


def _modules_that_require_torch(installed: Libraries) -> Iterator[tuple[str, str, str]]:
    """Yield each top-level module of the packages that require torch, as its package, its name and its file."""
    for name, (_, distribution) in installed.distributions.items():
        with contextlib.suppress(OSError, ValueError):
            if _REQUIRES_TORCH.search(distribution.read_text("METADATA") or ""):
                for module in sorted(import_names(distribution)):
                    yield name, module, module_file(module) or ""


def _is_main_module(module: str, file: str, distribution: metadata.Distribution) -> bool:
    """Tell whether this is what a user of the package imports, and not a script or an editable project."""
    is_installed = file.startswith(os.path.join(str(distribution.locate_file("")), ""))
    is_named_after_it = normalise(module) == normalise(distribution.metadata["Name"] or "")
    is_its_only_package = file.endswith("__init__.py") and set(import_names(distribution)) == {module}
    return is_installed and (is_named_after_it or is_its_only_package)


def _folder_that_holds(module: str) -> str:
    """Return the folder that a module is imported from, or "" if its package has a record and no files."""
    spec = find_spec(module.partition(".")[0])
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else [None]
    return os.path.dirname(places[0] or "")


def _matching(folder: str, pattern: str) -> list[str]:
    """Find files beside the package, or else on `sys.path`: an editable install may keep its binaries apart."""
    for root in (folder, *sys.path):
        if found := glob.glob(os.path.join(glob.escape(root), pattern)):
            return found
        if "/" in pattern:
            break
    return []


def _import_with_binaries(run: Run, library: KnownLibrary, modules: Sequence[str], files: Sequence[str]) -> set[str]:
    """Import the modules and their compiled parts, and return those of `files` that are loaded in the end."""
    for module in modules:
        run.load(module)
    for name in library.compiled:
        part = f"{modules[0]}.{name}"
        if find_spec(part):  # Other releases keep it elsewhere.
            run.load(part)
    loaded = set(loaded_libraries()).intersection(map(os.path.realpath, files))
    if loaded or not files:
        return loaded
    if library.chooses_binary:
        raise CheckFailed(f"{modules[0]} imports, but it loaded none of its {len(files)} binaries")
    # It loads its binary late, or it has hidden the loader's error.
    errors = []
    for file in files:
        try:
            with run.long_deadline():
                ctypes.CDLL(file)
        except OSError as refusal:
            errors.append(refusal)
        else:
            return {file}
    # Of builds for several versions of a library, the one that found its library has the telling error.
    error = min(errors, key=lambda error: "cannot open shared object" in str(error))
    raise CheckFailed(f"{modules[0]} imports, but its compiled part does not load: {error}") from error


def _load_late_parts(run: Run, library: KnownLibrary, module: str) -> None:
    """Ask for the names that a package imports only on first use, or leaves out if their import has failed."""
    package = run.load(module)
    if not library.provides or release(str(getattr(package, "__version__", ""))) < release(library.provides_since):
        return
    with run.long_deadline():
        for name in library.provides:
            submodule = f"{module}.{name.partition('.')[0]}"
            if hasattr(package, "__path__") and find_spec(submodule):
                run.load(submodule)
            functools.reduce(getattr, name.split("."), package)


def _misses_its_binary(error: Exception, modules: Sequence[str]) -> bool:
    is_its_own = isinstance(error, ImportError) and (error.name or "").partition(".")[0] in modules
    return is_its_own and any(f"{name}'" in str(error) for name in _USUAL_BINARIES)


def _fail_for_no_binary(run: Run, library: KnownLibrary, folder: str) -> NoReturn:
    message = f"{library.name} is installed without its compiled part: {folder} has no {library.binaries[0]}"
    fix = library.binary_fix or f"Reinstall {library.name} from a wheel, or build it: a source tree has no binary."
    run.fail(message, cause="missing-library", blame=Blame.IMAGE, culprit=library.name, fix=fix)


def _audited_packages(stack: Stack) -> Iterator[dict[str, object]]:
    for package in plan_audits(stack.matrix, stack.targets, stack.device, stack.target_driver):
        yield {"id": package["name"], "package": package}


@check("binary", audit=True, discover=_audited_packages)
def audit(run: Run, package: Audit) -> None:
    """Audit one package's binaries, which needs no GPU. Errors fail the check, and the other findings are warnings."""
    # Imported here, since the parent process only lists the packages and reads none of their symbols.
    from ..binaries.audit import audit_findings, describe_target_driver

    findings = audit_findings(package, run.tmp_path, run.long_deadline())
    run.record(version=package["version"], files=len(package["files"]), architectures=list(package["gpus"]))
    if package["target_driver"] and package["name"] == "torch":
        run.record(target_driver=describe_target_driver(package["target_driver"]))
    for finding in findings:
        if not finding.is_error:
            run.warn(finding)
    errors = [finding for finding in findings if finding.is_error]
    if errors:
        raise CheckFailed(errors[0].evidence[0], errors)
