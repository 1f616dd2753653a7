"""Will it load? The loader's view names suspects, and a real import decides which of them matter.

Runs in a check's child, which has imported torch.
"""

from __future__ import annotations

import contextlib
import ctypes
import difflib
import os
import re
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Collection, Iterator, NamedTuple, Sequence

from ..matrix.known_libraries import library_behind, where_builds_are
from ..matrix.loaded_libraries import CUDA_SYMBOL, NVIDIA, TORCH, concerns_the_gpu_stack, loaded_libraries, unnumbered
from ..model.causes import finding
from ..model.findings import Finding
from ..model.words import Severity
from .cuda_libraries import absent_wheel, lacking
from .elf import ForeignBinary
from .loader import Loader, Obstacles, read_elf
from .packages import Package, has_optional_kernels
from .real_import import Attempts, try_import

# Packages probe for these and do without: media codecs, MPI and fabrics.
_OPTIONAL = re.compile(
    r"lib(av[a-z]+|sw(scale|resample)|sox|heif|mpi|pmi|ibverbs|rdmacm|mlx|fabric|uc[pstx]|nvinfer|nvonnx)"
)
# torch opens these at the first call of cuSOLVER or NVRTC.
_TORCH_OPENS_LATER = ("libtorch_cuda_linalg.so", "libcaffe2_nvrtc.so")
_GPU_BUILD = re.compile(r"-(gpu|cu(da)?\d+x?)(-|$)")
_SYSTEM_VERSION = ("GLIBC", "CXXABI", "GCC_", "GOMP_", "OMP_")

_TORCH_SYMBOL = re.compile(rb"_Z(T[VIS]|GV|Z)?NK?(2at|3c10|5torch|6caffe2|8pybind11)|aoti_torch|_Z\d+THP|THP")
_LONGEST_SYMBOL = 400
_MOST_SYMBOLS_EXPLAINED = 3
_MOST_SYMBOLS_NAMED = 20
_SHORTER_TYPE_NAMES = {
    "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >": "std::__cxx11::string",
    "std::basic_string<char, std::char_traits<char>, std::allocator<char> >": "std::string",
}
# What only the wanted symbol has, what only the exported one has, and the meaning.
_SYMBOL_DIFFERENCES = (
    (
        "",
        "cxx11",
        "it was built with the pre-C++11 string ABI (_GLIBCXX_USE_CXX11_ABI=0), and this torch was not",
    ),
    (
        "cxx11",
        "",
        "it was built with the C++11 string ABI (_GLIBCXX_USE_CXX11_ABI=1), and this torch was not",
    ),
    (
        "c10::optional",
        "std::optional",
        "it was built for an older torch, which had c10::optional for std::optional",
    ),
    (
        "std::optional",
        "c10::optional",
        "it was built for a newer torch, which has std::optional for c10::optional",
    ),
    ("", "SymInt", "it was built for an older torch, which took plain integers where this one takes SymInt"),
    ("SymInt", "", "it was built for a newer torch, which takes SymInt where this one takes plain integers"),
)


class Needs(NamedTuple):
    """Given for a run that wants a GPU, in which files that are opened later must load too.

    `Audit` explains the fields.
    """

    provided: Collection[str]
    has_twin: bool


def load_findings(package: Package, library_path: str, scratch: Path, needs: Needs | None = None) -> Iterator[Finding]:
    """Yield a finding for each of the package's files that cannot be loaded, where that matters."""
    loader = Loader(loaded_libraries(), library_path)
    suspects = {}
    for file in package.files:
        obstacles = loader.obstacles(file) or _for_another_python(file)
        if obstacles:
            suspects[file] = obstacles
    if not suspects:
        return
    attempts = Attempts()
    if package.name != "torch" and package.modules:  # torch has been imported, so whatever it lacks is optional.
        of_another_torch = [file for file, found in suspects.items() if any(map(_TORCH_SYMBOL.match, found.symbols))]
        linked = [file for file, found in suspects.items() if found.links_torch]
        attempts = try_import(package, of_another_torch, linked, scratch)
        # The package may itself load what its files need.
        loader = Loader(attempts.loaded or loaded_libraries(), library_path)
    broken = {os.path.basename(file) for file in suspects}
    for file in suspects:
        obstacles = loader.obstacles(file) or _for_another_python(file)
        if obstacles.libraries and broken.issuperset(obstacles.libraries):
            continue  # The package would have loaded these first, and they have findings of their own.
        severity = _severity(file, obstacles, attempts, package) if obstacles else None
        if severity != Severity.ERROR and needs and _needed_later(package, file, obstacles, loader, needs):
            described = _describe(package, file, obstacles)
            described.evidence.append("the package imports all the same, and opens this file when it needs it")
            yield described
        elif severity:
            described = _describe(package, file, obstacles)
            described.severity = severity
            described.evidence += _what_happened(file, attempts, severity)
            yield described


def _needed_later(package: Package, file: str, obstacles: Obstacles, loader: Loader, needs: Needs) -> bool:
    """Whether a file that the import does without will be needed once the package computes on a GPU."""
    if package.name == "torch":
        return bool(obstacles) and os.path.basename(file) in _TORCH_OPENS_LATER
    is_for_a_gpu = library_behind(package.name) or _GPU_BUILD.search(package.name)
    if not (is_for_a_gpu and package.modules and obstacles.libraries) or needs.has_twin:
        return False
    if package.name.startswith("nvidia-") and all(NVIDIA.match(os.path.basename(path)) for path in package.files):
        return False  # Whoever needs these libraries answers for them.
    if any(map(_OPTIONAL.match, obstacles.libraries)) or has_optional_kernels(package.name):
        return False
    links = read_elf(file).needed
    if not lacking(obstacles.libraries, links, needs.provided):
        return False
    # The package may open another numbered build of the file in its place.
    alternatives = [other for other in package.files if other != file and unnumbered(other) == unnumbered(file)]
    return all(lacking(loader.obstacles(other).libraries, links, needs.provided) for other in alternatives)


def _for_another_python(file: str) -> Obstacles:
    tag = re.search(r"\.(cpython[^./]*)\.so$", file)
    if tag and not file.endswith(EXTENSION_SUFFIXES[0]):
        return Obstacles(ForeignBinary(f"is built for {tag[1]}, and this Python loads *{EXTENSION_SUFFIXES[0]}"))
    return Obstacles()


def _severity(file: str, obstacles: Obstacles, attempts: Attempts, package: Package) -> Severity | None:
    """Judge a file that has obstacles by what the real import did with it. None if it needs no finding."""
    real = os.path.realpath(file)
    if real not in attempts.loads:
        if has_optional_kernels(package.name) and not attempts.import_error:
            return None
        if obstacles.damage:
            # Python does not even try a module that it cannot open.
            blocks = attempts.import_error and os.path.basename(file).split(".")[0] in attempts.import_error
            return Severity.ERROR if blocks else Severity.WARNING
        is_notable = obstacles.links_torch and package.name != "torch" and not _only_optional(obstacles)
        # Of a row of numbered builds, such as one for each torch, the package picks its own or does without.
        is_one_of_many = sum(unnumbered(path) == unnumbered(file) for path in package.files) > 1
        return Severity.WARNING if is_notable and not is_one_of_many else None
    if attempts.loads[real] is None:
        return None
    loaded = {path for path, error in attempts.loads.items() if error is None}
    # Numbered files are alternatives, such as one for each FFmpeg version.
    has_alternative = unnumbered(real) in map(unnumbered, loaded)
    # A package whose core loads may probe for an add-on library, as CuPy does for cuTENSOR.
    core_loads = not loaded.isdisjoint(map(os.path.realpath, package.files))
    add_on = _only_optional(obstacles) or (core_loads and obstacles.libraries and not obstacles.links_torch)
    return None if (has_alternative or add_on) and not attempts.import_error else Severity.ERROR


def _only_optional(obstacles: Obstacles) -> bool:
    return bool(obstacles.libraries) and all(map(_OPTIONAL.match, obstacles.libraries))


def _what_happened(file: str, attempts: Attempts, severity: Severity) -> list[str]:
    if severity == Severity.WARNING:
        return ["importing the package does not load this file"]
    error = attempts.loads.get(os.path.realpath(file)) or attempts.import_error or ""
    lines = [f"a real load fails: {error.replace(file + ': ', '')[:300]}"]
    if not attempts.import_error:
        lines.append("the package imports all the same, and fails when its operators are used")
    return lines


def _describe(package: Package, file: str, obstacles: Obstacles) -> Finding:
    torch = sys.modules["torch"]
    stack = f"torch {torch.__version__}"
    if obstacles.damage:
        cause = "system-abi" if isinstance(obstacles.damage, ForeignBinary) else "corrupt-binary"
        fix = f"Install {package.name} {package.version} again, for this platform and Python, and not from the cache."
        return finding(cause, package.name, [f"{file} {obstacles.damage}"], fix)
    if obstacles.libraries:
        evidence = [f"{file} needs {', '.join(obstacles.libraries)}, which the loader cannot find"]
        evidence += [f"{name} is needed through {by}" for name, by in obstacles.libraries.items() if by != file][:3]
        if not any(map(concerns_the_gpu_stack, obstacles.libraries)):
            return finding("missing-library", package.name, evidence)
        if wheel := absent_wheel(package, obstacles.libraries):
            fix = f"Install {wheel}, in the release that {package.name} {package.version} was built for."
            return finding("missing-library", wheel, evidence, fix)
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU-only build"
        evidence.append(f"{package.name} {package.version} is a CUDA build, and {stack} {build}")
        fix = f"Install the build of {package.name} that was made for {stack}, or the torch that it was made for."
        return finding("missing-library", package.name, evidence, f"{fix} {where_builds_are(package.name)}".strip())
    if obstacles.versions:
        evidence = [
            f"{file} needs {version}, which {path} does not define" for version, path in obstacles.versions.items()
        ]
        system = any(version.startswith(_SYSTEM_VERSION) for version in obstacles.versions)
        return finding("system-abi" if system else "library-shadowed", package.name, evidence[-3:])
    missing = list(obstacles.symbols)
    count = f"{len(missing)} undefined symbols" if len(missing) > 1 else "1 undefined symbol"
    libraries = [path for path in loaded_libraries() if TORCH.match(os.path.basename(path))]
    exports: set[bytes] = set()
    for path in libraries:
        exports.update(read_elf(path).symbols.exported)
    evidence = [
        f"{obstacles.symbols[missing[0]]} has {count} beside {stack}",
        *_explain_symbols(missing, exports),
    ]
    if all(map(CUDA_SYMBOL.match, missing)):
        return finding("library-shadowed", package.name, evidence)
    how = where_builds_are(package.name) or (
        f"If there is none, compile the source of version {package.version} here, with pip's --no-build-isolation "
        "--no-deps."
    )
    fix = f"Install the build of {package.name} that was made for {stack}. {how}"
    return finding("abi-mismatch", package.name, evidence, fix)


def _explain_symbols(missing: Sequence[bytes], exports: Collection[bytes]) -> list[str]:
    """Explain missing symbols by the nearest that torch exports: the most common reasons, each with an example."""
    stems = {_qualified_name(symbol) for symbol in missing} - {b""}
    relatives = [symbol for symbol in exports if symbol.startswith(tuple(stems))]
    by_meaning: dict[str, list[list[str]]] = {}
    for symbol in missing[:200]:
        wanted = _demangle(symbol)
        stem = _qualified_name(symbol)
        offers = sorted(relative for relative in relatives if stem and relative.startswith(stem))[:20]
        nearest = difflib.get_close_matches(symbol, offers, n=1, cutoff=0)
        lines = [f"wants {wanted[:_LONGEST_SYMBOL]}"]
        if nearest:
            offered = _demangle(nearest[0])
            lines.append(f"torch has {offered[:_LONGEST_SYMBOL]}")
            meaning = _meaning_of_difference(wanted, offered)
        else:
            meaning = "this torch has nothing of that name" if _TORCH_SYMBOL.match(symbol) else ""
        by_meaning.setdefault(meaning, []).append(lines)
    explained = []
    for meaning, examples in sorted(by_meaning.items(), key=lambda entry: -len(entry[1]))[:_MOST_SYMBOLS_EXPLAINED]:
        if meaning:
            count = f" ({len(examples)} symbols)" if len(examples) > 1 else ""
            explained += [*examples[0], f"  so {meaning}{count}"]
        else:
            explained += [lines[0] for lines in examples[:_MOST_SYMBOLS_EXPLAINED]]
    if len(missing) > 1:
        short = list(dict.fromkeys(_demangle(symbol).partition("(")[0][:80] for symbol in missing[:200]))
        if len(short) > _MOST_SYMBOLS_NAMED:
            short[_MOST_SYMBOLS_NAMED:] = ["..."]
        explained.append("undefined: " + ", ".join(short))
    return explained


def _demangle(symbol: bytes) -> str:
    """Turn a C++ symbol into readable text. Without libstdc++, it stays mangled."""
    with contextlib.suppress(OSError, AttributeError):
        function = getattr(ctypes.CDLL("libstdc++.so.6"), "__cxa_demangle")
        function.restype = ctypes.c_char_p
        if symbol.startswith(b"_Z"):
            symbol = function(symbol, None, None, None) or symbol
    text = symbol.decode(errors="replace")
    for long, short in _SHORTER_TYPE_NAMES.items():
        text = text.replace(long, short)
    return text


def _qualified_name(symbol: bytes) -> bytes:
    """Return the mangled prefix that all overloads of a function share, or nothing if it is in no namespace."""
    start = re.match(rb"_ZNK?", symbol)
    if not start:
        return b""
    end = start.end()
    while length := re.match(rb"\d{1,4}", symbol[end:]):  # Each part of the name follows its length.
        end += length.end() + int(length[0])
    if end == start.end():
        return b""
    if symbol[end : end + 1] not in b"EBI":
        end += 2  # A constructor's or operator's code follows its class.
    return symbol[:end]


def _meaning_of_difference(wanted: str, offered: str) -> str:
    """Say what the difference between a missing symbol and torch's nearest one tells about the build."""

    def only(text: str, other: str, word: str) -> bool:
        return not word or (word in text and word not in other)

    for ours, theirs, meaning in _SYMBOL_DIFFERENCES:
        if only(wanted, offered, ours) and only(offered, wanted, theirs):
            return meaning
    return "it was built for another torch, in which this function had other parameters"
