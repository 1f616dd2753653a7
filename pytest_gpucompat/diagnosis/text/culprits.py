"""The package to change, from the files, frames and names around an error text."""

from __future__ import annotations

import re

from .matching import Hit
from .packages import (
    checked_out_package_of,
    has_no_kernels,
    installed_package_of,
    is_well_known,
    looks_compiled,
    package_of_module,
    packages_named_in,
)
from .tracebacks import frames_in

# The causes that another build or version of one package cures.
_OF_A_PACKAGE = (
    *("abi-mismatch", "arch-unsupported", "corrupt-binary", "cpu-only-build", "missing-library"),
    *("missing-package", "package-mismatch", "stale-build", "system-abi"),
)
_BINARY = re.compile(r"(?<![^\s(\[])[^\s(\[]{1,400}?\.(?:so|dll|pyd)\b")
_MESSAGE_START = re.compile(r"(?:Error|Exception|Warning|WARNING|Failed)\]?: ")
_CUDA_LIBRARY = re.compile(r"version (lib(?:cu|nv)[\w.]+)|symbol:? _*(nccl|cudnn|cublas|cusparse|cusolver|nvrtc|cupti)")
_OPERATOR = re.compile(r"\b(\w+)::\w|_OpNamespace (\w+) object")
_VERSIONED = (
    r"([A-Za-z][\w.-]{0,40}?)(?: version| is version)?:? ?\(?(?:[=<>~!]=|[<>]| v?| of at least | to v?) ?\d+\.\d"
)
# Most telling first: the package whose version was found wanting, then the one that is asked for.
_WRONG_VERSION = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:but|however),? (?:you have|youll have|found|got) {_VERSIONED}",
        r"(?:upgrade|update|downgrade|(?:newer|latest) version of|install -U) (?:your |the |to )?([A-Za-z][\w-]*)",
        rf"(?:requires?|needs?|install) {_VERSIONED}",
        _VERSIONED,
    )
]
_NO_PACKAGES = ("cuda", "python", "version")
_NEAR = 300


def culprit_of(hit: Hit) -> str | None:
    cause = hit.signature.cause
    if hit.signature.culprit:
        return hit.signature.culprit
    if cause == "library-shadowed":
        library = _CUDA_LIBRARY.search(hit.text + hit.after[:_NEAR])
        return (library[1] or f"lib{library[2]}.so") if library else None
    if cause == "toolchain":
        return _of_the_build(hit)
    if cause not in _OF_A_PACKAGE:
        return None
    message = f"{_MESSAGE_START.split(hit.before[-_NEAR:])[-1]}{hit.text}{hit.after[:_NEAR]}"
    message = re.sub(r"https?://\S+|\S+\.pyx?\b\S*", "", re.split(r"Traceback \(most", message)[0])
    if cause == "package-mismatch":
        return _with_the_wrong_version(message) or _named(message) or _innermost(hit)
    if cause == "missing-package":
        asked_for = re.search(r"(?:pip3?|conda) install (?:-\S+ )*([A-Za-z][\w.-]*\w)", message)
        return package_of_module(asked_for[1]) if asked_for else _named(message)
    if cause == "arch-unsupported":
        return _with_the_kernel(hit, message)
    nearest = _owning_the_binary(hit, message) or _named(message) or _innermost(hit)
    return nearest or _named(hit.before[-_NEAR:]) or _only_torch(hit, message)


def _owning_the_binary(hit: Hit, message: str) -> str | None:
    """The library that is missing or too old is the system's, so it is the one that asked for it that counts."""
    for path in [*_BINARY.findall(hit.text), *_BINARY.findall(message)]:
        package = installed_package_of(path)
        if "onnxruntime_providers_" in path:
            return "onnxruntime-gpu"
        if package and package.startswith("_"):  # A private module beside its package, which the frames name.
            return _innermost(hit) or package
        if package and package != "nvidia":
            return package
        module = path.rpartition("/")[2].partition(".")[0]
        if ".cpython-" in path or looks_compiled(module) or is_well_known(module):
            folder = path.rpartition("/")[0].rpartition("/")[2]
            unknown = folder if module.startswith("_") else module
            return checked_out_package_of(path) or (package_of_module(unknown) if unknown.isidentifier() else None)
    return None


def _named(message: str) -> str | None:
    """A message about another package's fit mentions torch too, so torch comes last."""
    namespaces = [first or second for first, second in _OPERATOR.findall(message)]
    named = packages_named_in(re.sub(r"\S*/\S*", "", message) + " " + " ".join(namespaces))
    importing = re.findall(r"(?:while importing|import from|No module named) ([A-Za-z_][\w.]*)", message)
    others = [name for name in named if name not in ("torch", "numpy")]
    return next(iter([*others, *(package_of_module(name) for name in importing if not name.startswith("_"))]), None)


def _innermost(hit: Hit) -> str | None:
    """The package whose code was running. torch loads and calls the libraries of others, so it is passed over."""
    frames = frames_in(hit.before)
    if frames and frames[-1].path.endswith("torch/__init__.py"):
        return "torch"
    package = next((frame.package for frame in reversed(frames) if frame.package != "torch"), None)
    only_called_torch = package and has_no_kernels(package) and frames[-1].package == "torch"
    return None if only_called_torch else package


def _only_torch(hit: Hit, message: str) -> str | None:
    in_frames = any(frame.package == "torch" for frame in frames_in(hit.before)[-1:])
    return "torch" if in_frames or "torch" in packages_named_in(message) else None


def _with_the_wrong_version(message: str) -> str | None:
    for pattern in _WRONG_VERSION:
        for match in pattern.finditer(message):
            if is_well_known(match[1]) or (re.search(r"[=<>]", match[0]) and match[1].lower() not in _NO_PACKAGES):
                return package_of_module(match[1])
    return None


def _of_the_build(hit: Hit) -> str | None:
    """The package that would not build, or Triton, which brings its own assembler."""
    wheel = re.search(r"Failed building wheel for ([A-Za-z][\w-]*)", hit.text + hit.after)
    if wheel:
        return package_of_module(wheel[1])
    return "triton" if "ptxas" in hit.before[-_NEAR:] and "/triton/" in hit.before else None


def _with_the_kernel(hit: Hit, message: str) -> str | None:
    """Whoever was called last, or whoever's source file the error names."""
    frames = frames_in(hit.before)
    package = frames[-1].package if frames else None
    if package:
        return "torch" if has_no_kernels(package) else package
    sources = re.findall(r"\S+\.(?:cu|cc|cpp)\b", f"{hit.before[-_NEAR:]} {hit.after}")
    return (
        _named(message) or next(filter(None, map(checked_out_package_of, sources)), None) or _only_torch(hit, message)
    )
