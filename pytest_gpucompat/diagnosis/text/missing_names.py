"""Explain an error that says that a module, a name or a parameter is missing, by whose code asked for it.

Such an error may be the only sign of a package whose compiled part is missing. Each `_unbuilt_for_*` function looks for
that in one kind of error, and returns no candidates if no compiled part is involved.
"""

from __future__ import annotations

import difflib
import re
from dataclasses import replace
from typing import Sequence

from ...model.words import Confidence
from .culprits import asker_line
from .logs import LoggedMachine
from .matching import Candidate, Hit
from .packages import (
    has_own_kernels,
    installed_package_of,
    is_optional,
    is_well_known,
    looks_compiled,
    owner_of,
    package_of_module,
    source_tree_of,
)
from .tracebacks import LoggedError, imported_in
from .wording import PLAIN_FIX

_NO_MODULE = re.compile(r"[Nn]o module named ([A-Za-z_][\w.]*\w)")
_NO_NAME = re.compile(
    r"cannot import name (?P<name>\w+)(?: from (?:partially initialized module )?(?P<module>[A-Za-z_][\w.]*\w))?"
)
_NO_ATTRIBUTE = re.compile(
    r"(?:[Mm]odule|type object(?= \w+\.)) (?:object|(?P<module>[A-Za-z_][\w.]*)) has no attribute (?P<name>\w+)"
)
_NOT_IN_A_PICKLE = re.compile(r"Cant get attribute (?P<name>\w+) on <module (?P<module>[\w.]+)")
# Python says where it found the module: in one file of that name, which is in no environment.
_SHADOWING_FILE = re.compile(r"(?:module|from) (\w+) .{0,60}\((?!\S*(?:-packages|/lib/python))\S*/\1\.py\)")
_UNDEFINED = re.compile(r"name (\w+) is not defined")
_IS_NONE = re.compile(r"NoneType object (?:has no attribute (\w+)|is not callable)")
_OTHER_SIGNATURE = re.compile(
    r"[\w.]{1,80}\(\)(?: got an unexpected keyword argument \w+|: incompatible (?:function|constructor) arguments)"
)
_OTHER_INTERFACE = re.compile(
    r"[\w.]{1,80}\(\) (?:missing \d+ required|takes (?:from )?\d+|got multiple values)[\w :-]{0,60}"
    r"|(?:type object [A-Z]\w+|\b(?!NoneType|Tensor|Namespace)(?:(?!numpy)[a-z][\w.]+\.\w|_?[A-Z])\w+ object)"
    # What tensors, arrays and dictionaries have is asked of other things only by mistake.
    r" has no attribute (?!(?:shape|size|dim|ndim|to|cuda|cpu|float|detach|view|items|keys|astype)\b)\w+"
    r"|(?:too many|not enough) values to unpack"
)
# torch only passes the program's arguments on to the program's own network.
_NETWORK_CALL = re.compile(r"forward\(\)|DataParallel object")
_WRONG_COUNT = re.compile(r"\(\) (?:missing|takes|got multiple)")
_NAMES_NO_CALLEE = ("__init__", "too", "not")  # The last two start the messages about unpacking.
# Parts of Python that later releases dropped or changed.
_STANDARD_MODULES = ("asyncio", "collections", "distutils", "imp", "importlib", "inspect", "pkgutil", "typing")
# These are gone for good, so it is the package that still imports them that has to change.
_REMOVED = (
    "torch._six",
    "torchvision.transforms.functional_tensor",
    "torchvision.models.utils",
    "triton.ops",
    *_STANDARD_MODULES,
)
_IN_A_NAMESPACE = ("google.protobuf", "nvidia.dali")
# These import what a checkpoint or a configuration names, which is most often the program's own.
_IMPORTS_BY_NAME = re.compile(r"torch/(?:serialization|hub)\.py|/(?:hydra|joblib|dill|cloudpickle|_pytest)/")
# What programs call their own modules.
_OWN_MODULE = re.compile(
    r"(?:\w+_)?(?:utils?|models?|modules?|data|dataset|datasets(?=\.)|configs?|libs?|src|core|common|tools|scripts"
    r"|nets?|networks?|layers|helpers?|train|main|app|loss|losses|options|tests?|__main__)(?:\..*)?"
)
_SHADOWING_FIX = "A file of your own has the name of the module that it imports, or two files import each other."
_REFUSED_CALL_FIX = (
    "The call does not fit what it calls, and `inspect.getfile` shows where that is defined. If it is in your own "
    "code, correct the call. If it is in a package, install the version of that which your project names."
)
_NOT_ON_THE_PATH_FIX = "Start the program from its own folder, or put that folder on PYTHONPATH."

_UNBUILT_FIX = (
    "Its compiled part is missing. Build it with `pip install --no-build-isolation .` in the folder of its setup.py, "
    "or install a wheel that has it. Do not run from a source folder that hides the installed copy."
)
# Names that compiled modules often have, though Python modules have them too.
_MAY_BE_COMPILED = re.compile(
    r"\w*ops?|\w+_(?:fast|impl|c|lib|core)|_[a-z]\w*|cuda|c?lib\w*|csrc|\w*kernels?|extensions?|backend"
)
_A_KERNEL = re.compile(r"\w+_(?:forward|backward|fwd|bwd|cuda|gpu|kernel|inner|scan)(?:_\w+)?|fused_\w+")
_FROM_ITS_FOLDER = re.compile(r"\bfrom \.+ import ")
_FROM_A_PLAIN_MODULE = re.compile(r"(?<!__init__)\.py\)")
# Hardly anyone builds these, so what they lack is more often in another version.
_FROM_WHEELS = "jax jaxlib numpy pandas scikit-learn scipy tensorflow tensorrt torchvision triton".split()


def hits_of_missing_names(errors: Sequence[LoggedError], machine: LoggedMachine) -> list[Hit]:
    """Return the hits for the first error that says that a module, a name or a parameter is missing."""
    # Loaders try an attribute first and import it only if that fails, so the import's error says more.
    for error in sorted(errors, key=lambda error: error.kind == "AttributeError"):
        message = error.opening
        if found := _NO_NAME.search(message) or _NO_ATTRIBUTE.search(message) or _NOT_IN_A_PICKLE.search(message):
            error = _without_getattr_frame(error, found["module"] or "")
            candidates = _for_missing_name(found, error, machine)
        elif found := _UNDEFINED.search(message):
            candidates = _unbuilt_for_undefined_name(found[1], error)
        elif found := _IS_NONE.search(message):
            candidates = _unbuilt_for_none(found[1] or "", error)
        elif found := _NO_MODULE.search(message):
            candidates = _for_missing_module(found[1], error, machine)
        elif found := _refused_call(error):
            candidates = _for_refused_call(found[0], error)
        else:
            continue
        if candidates:
            return [Hit(each, found[0], notes=_notes(found[0], error, each, machine)) for each in candidates]
    return []


def _without_getattr_frame(error: LoggedError, module: str) -> LoggedError:
    """Drop the last frame if it is the module's own __getattr__, which refused the name and did not ask for it."""
    refusing = f"/{module.replace('.', '/')}/__init__.py"
    if error.kind == "AttributeError" and len(error.frames) > 1 and error.frames[-1].path.endswith(refusing):
        return replace(error, frames=error.frames[:-1])
    return error


def _for_missing_module(module: str, error: LoggedError, machine: LoggedMachine) -> list[Candidate]:
    """Return the candidates for "No module named X"."""
    package = package_of_module(module)
    if _is_removed(module):
        return [_mismatch(error.innermost_package or (package if is_well_known(module) else None), error)]
    if "is not a package" in error.first_line:
        return [Candidate("not-environment", Confidence.LIKELY, fix=_SHADOWING_FIX)]
    if unbuilt := _unbuilt_for_module(module, error):
        return unbuilt
    # Python names the first part that it cannot find, so with a dot the package itself is there.
    is_there = "." in module and module not in _IN_A_NAMESPACE
    if _is_a_package(module, error, machine):
        if is_there:
            return [_mismatch(package, error)]
        return [Candidate("missing-package", Confidence.LIKELY, culprit=package)]
    # It may as well be a module of the program's own that is not on the path.
    own = Candidate("not-environment", Confidence.POSSIBLE, fix=_NOT_ON_THE_PATH_FIX)
    theirs = Candidate("package-mismatch" if is_there else "missing-package", Confidence.POSSIBLE, 1, package)
    return [own, theirs] if _OWN_MODULE.fullmatch(module) else [theirs]


def _is_removed(module: str) -> bool:
    return any(f"{module}.".startswith(f"{removed}.") for removed in _REMOVED)


def _for_missing_name(found: re.Match[str], error: LoggedError, machine: LoggedMachine) -> list[Candidate]:
    """Return the candidates for "cannot import name X" and "module M has no attribute X"."""
    name, module = found["name"], found["module"] or _imported_from(found["name"], error)
    package = package_of_module(module) if module else owner_of(name) or error.innermost_package
    own_files = [frame.path for frame in error.frames if not frame.installed]
    if _SHADOWING_FILE.search(error.message) or any(f"/{path}".endswith(f"/{module}.py") for path in own_files):
        return [Candidate("not-environment", Confidence.POSSIBLE, fix=_SHADOWING_FIX)]
    if unbuilt := _unbuilt_for_name(name, module, package, error):
        return unbuilt
    if found.re is _NO_NAME and (unbuilt := _unbuilt_for_from_import(name, module, package, error)):
        return unbuilt
    if module.partition(".")[0] in _STANDARD_MODULES:
        return [_mismatch(error.raised_by_package, error)]
    from_a_package = _is_a_package(module, error, machine) if module else bool(package)
    if from_a_package and not (error.raised_by_own_code and _is_typo(name, error.message)):
        return [_mismatch(package, error)]
    own = Candidate("not-environment", Confidence.POSSIBLE, 1, fix=PLAIN_FIX)
    # Python shows where it found a module, so one that is the program's own is known by its path or its name.
    surely_own = from_a_package or ".py)" in error.message or _OWN_MODULE.fullmatch(module)
    return [own] if surely_own else [_mismatch(package, error), own]


def _imported_from(name: str, error: LoggedError) -> str:
    """Return the module that the failing line takes a name from. Old Pythons leave it out of the message."""
    used = re.search(rf"[A-Za-z_][\w.]*\.{name}\b", error.source)
    return imported_in(error.source) or (owner_of(used[0]) if used else None) or ""


def _refused_call(error: LoggedError) -> re.Match[str] | None:
    """Find a complaint about a call's arguments or result, which another version of a package may explain."""
    if found := _OTHER_SIGNATURE.search(error.opening):
        return found
    found = _OTHER_INTERFACE.search(error.opening)
    return found if found and _is_between_packages(found[0], error) else None


def _is_between_packages(call: str, error: LoggedError) -> bool:
    """Tell whether a package is on either side of the call that failed."""
    if call.endswith("unpack"):
        # Most often it is a shape that is unpacked, so this counts only for what a package has returned.
        return any(owner_of(called) not in (None, "torch", "numpy") for called in error.calls)
    own_getattr = bool(error.frames) and error.frames[-1].function == "__getattr__"
    return bool(_callee(call, error) or (error.raised_by_package and not own_getattr))


def _for_refused_call(call: str, error: LoggedError) -> list[Candidate]:
    """Return the candidates for a call with the wrong arguments: another version of the callee, or a bug."""
    callee = _callee(call, error)
    by_the_program = error.raised_by_own_code or error.raised_by_package == "torch"
    is_own_network = not callee and by_the_program and bool(_NETWORK_CALL.search(call))
    # Releases of torch and numpy add keywords, but hardly ever change which arguments are required.
    miscounted = callee in ("torch", "numpy") and bool(_WRONG_COUNT.search(call))
    own = is_own_network or (error.raised_by_own_code and (not callee or miscounted))
    mismatch_rank, bug_rank = (1, 0) if own else (0, 1)
    return [
        Candidate("package-mismatch", Confidence.POSSIBLE, mismatch_rank, callee or error.raised_by_package),
        Candidate("not-environment", Confidence.POSSIBLE, bug_rank, fix=_REFUSED_CALL_FIX),
    ]


def _callee(call: str, error: LoggedError) -> str | None:
    """Return the package that was called. The traceback ends in the caller, so only its name can show it."""
    name = re.split(r"[( ]", call.replace("type object ", ""))[0]
    parts = name.split(".")
    as_called = [called for called in error.calls if called.rpartition(".")[2] in parts or name in _NAMES_NO_CALLEE]
    return next(filter(None, map(owner_of, [*as_called, name, call.rpartition(" ")[2]])), None)


def _mismatch(package: str | None, error: LoggedError) -> Candidate:
    """Blame the version of a package. It is likely if another package asked, since only programs misspell names."""
    confidence = Confidence.LIKELY if error.raised_by_package else Confidence.POSSIBLE
    return Candidate("package-mismatch", confidence, culprit=package)


def _is_a_package(module: str, error: LoggedError, machine: LoggedMachine) -> bool:
    """Tell whether a module belongs to a package, and not to the program."""
    package = package_of_module(module)
    installed = {installed_package_of(error.message), *(frame.package for frame in error.frames), *machine.packages}
    asked_by_a_package = bool(error.raised_by_package) and not _IMPORTS_BY_NAME.search(error.frames[-1].path)
    return bool(module) and (is_well_known(module) or package in installed or asked_by_a_package)


def _is_typo(name: str, message: str) -> bool:
    """Tell whether Python's "Did you mean" suggests nearly the same name."""
    suggestion = re.search(r"Did you mean: (\w+)", message)
    return bool(suggestion and difflib.SequenceMatcher(None, name.lower(), suggestion[1].lower()).ratio() >= 0.8)


def _notes(complaint: str, error: LoggedError, candidate: Candidate, machine: LoggedMachine) -> tuple[str, ...]:
    """Say which package asked for what is missing, and which version of the culprit the log lists."""
    notes = []
    asker = error.raised_by_package
    # For what is gone for good, the culprit is the package that asks.
    if asker and (asker != candidate.culprit or any(map(_is_removed, complaint.split()))):
        notes.append(asker_line(asker))
    if version := machine.packages.get(candidate.culprit or ""):
        notes.append(f"the log lists {candidate.culprit} {version}")
    return tuple(notes)


def _unbuilt_for_module(module: str, error: LoggedError) -> list[Candidate]:
    """Explain "No module named X", where X looks compiled."""
    package, importer = package_of_module(module), error.innermost_package
    top, *parts = module.split(".")
    if error.frames and error.frames[-1].path.endswith("torch/utils/cpp_extension.py"):
        # torch imports what it has just built, or what an earlier build is on record as having built.
        return [Candidate("toolchain", Confidence.POSSIBLE), Candidate("stale-build", Confidence.POSSIBLE, rank=1)]
    if _is_compiled(module) or re.fullmatch(r"_\w+", module):
        known = parts or is_well_known(module)
        return [_unbuilt(package if known else owner_of(module) or importer or _checkout(error) or package)]
    if not parts or not has_own_kernels(package):
        return []
    imports_itself = importer == package and error.frames[-1].is_an_import
    in_native_folder = {"cuda", "csrc", "lib"} & set(parts)
    has_compiled_name = parts[-1] == top or _MAY_BE_COMPILED.fullmatch(parts[-1]) or in_native_folder
    asked_for_by_the_program = not error.raised_by_package and package not in _FROM_WHEELS
    if imports_itself or (has_compiled_name and asked_for_by_the_program):
        return _unbuilt_or_other_version(package)
    return []


def _unbuilt_for_from_import(name: str, module: str, package: str | None, error: LoggedError) -> list[Candidate]:
    """Explain a failed `from module import name`, where the name may be that of a compiled module."""
    is_a_class = not (name.islower() or name.isupper())
    if is_a_class or _FROM_A_PLAIN_MODULE.search(error.message) or not has_own_kernels(package or ""):
        return []
    # A release has all that it asks of itself, unless a part of it was never compiled.
    asks_itself = error.innermost_package == package and (error.raised_by_package or is_well_known(module))
    half_imported = is_well_known(module) and "partially initialized" in error.first_line
    in_a_checkout = "-packages/" not in error.first_line
    has_compiled_name = package not in _FROM_WHEELS and (
        _MAY_BE_COMPILED.fullmatch(name.lower())
        or (in_a_checkout and _MAY_BE_COMPILED.fullmatch(module.rpartition(".")[2]))
    )
    beside_its_importer = _FROM_ITS_FOLDER.search(error.source)
    if asks_itself or half_imported or (has_compiled_name and (is_well_known(module) or beside_its_importer)):
        return _unbuilt_or_other_version(package)
    return []


def _unbuilt_for_name(name: str, module: str, package: str | None, error: LoggedError) -> list[Candidate]:
    """Explain a missing name that is that of a compiled module, or that a compiled module lacks."""
    if package == "torch":
        return []
    if looks_compiled(name) and not name.endswith("__") and not _is_compiled(module):
        return [_unbuilt(package or _checkout(error))]
    if (_is_compiled(module) or package in ("faiss", "opencv-python")) and re.search(r"(?i)cuda|gpu", name):
        return [Candidate("cpu-only-build", Confidence.LIKELY, culprit=package)]
    if _is_compiled(module) and package not in _FROM_WHEELS:
        if error.kind == "ImportError" and not looks_compiled(module):  # A folder that a build has yet to fill.
            causes = ["missing-library", "stale-build", "package-mismatch"]
        else:
            causes = ["stale-build", "package-mismatch", "missing-library"]
        return [Candidate(cause, Confidence.POSSIBLE, rank, package) for rank, cause in enumerate(causes)]
    return []


def _unbuilt_for_undefined_name(name: str, error: LoggedError) -> list[Candidate]:
    """Explain a NameError: a library failed to import its extension, went on, and used it later."""
    owners = _owners_of_what_was_called(name, error)
    if not (error.raised_by_package or looks_compiled(name)):
        # In the program's own code it is a forgotten import, unless programs try that import and go on.
        optional = next(filter(is_optional, owners[:1]), None)
        return [Candidate("missing-package", Confidence.POSSIBLE, culprit=optional)] if optional else []
    package = next(filter(has_own_kernels, [*owners, error.innermost_package or ""]), None)
    if package or looks_compiled(name):
        # A variable may be named boxes_gpu, but hardly _C.
        sure = Confidence.LIKELY if name.startswith("_") and looks_compiled(name) else Confidence.POSSIBLE
        return [_unbuilt(package or error.innermost_package or _checkout(error), sure)]
    return [Candidate("missing-package", Confidence.POSSIBLE)]


def _unbuilt_for_none(attribute: str, error: LoggedError) -> list[Candidate]:
    """Explain a None that a library put in place of its extension. With no `attribute`, None was called."""
    calls = _calls_of(attribute, error)
    modules = [*(call.partition(".")[0] for call in calls), *re.findall(r"getattr\((\w+)", error.source)]
    functions = []
    if attribute:
        functions = [attribute]
    elif error.raised_by_package:
        functions = calls
    of_an_extension = any(looks_compiled(name) or name in ("lib", "_lib") for name in [attribute, *modules])
    package = next(filter(has_own_kernels, _owners_of_what_was_called(attribute, error)), None)
    if package or of_an_extension or any(map(_A_KERNEL.fullmatch, functions)):
        return [_unbuilt(package or error.innermost_package or _checkout(error), Confidence.POSSIBLE)]
    return []


def _calls_of(name: str, error: LoggedError) -> list[str]:
    return [call for call in error.calls if not name or name in call.split(".")]


def _owners_of_what_was_called(name: str, error: LoggedError) -> list[str]:
    """Return the packages that the name may belong to. With a dot after it, it is tried as a package's own."""
    return [owner for owner in map(owner_of, [f"{name}.", name, *_calls_of(name, error)]) if owner]


def _is_compiled(module: str) -> bool:
    """Tell whether a module is compiled or inside a compiled one. A dotted name's first part is the package."""
    return looks_compiled(module) or any(map(looks_compiled, module.split(".")[1:]))


def _checkout(error: LoggedError) -> str | None:
    """Return the package whose source tree the error was raised in."""
    return source_tree_of(error.frames[-1].path) if error.frames else None


def _unbuilt(package: str | None, confidence: Confidence = Confidence.LIKELY) -> Candidate:
    return Candidate("missing-library", confidence, culprit=package, fix=_UNBUILT_FIX)


def _unbuilt_or_other_version(package: str | None) -> list[Candidate]:
    return [_unbuilt(package, Confidence.POSSIBLE), Candidate("package-mismatch", Confidence.POSSIBLE, 1, package)]
