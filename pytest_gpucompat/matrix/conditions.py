"""Conditions: pip requirements in which the hardware facts are virtual packages."""

from __future__ import annotations

import fnmatch
import re
import sys
from dataclasses import dataclass, replace
from enum import Enum
from typing import Protocol, Sequence

from packaging.specifiers import InvalidSpecifier, Specifier

from ..model.findings import ConditionError, DetectionError
from . import versions
from .hardware import UNKNOWN_NAME, Gpu, Hardware
from .installed import Library
from .misspellings import FACTS, intended_name, intended_value
from .rare_facts import RareFacts, TorchBuild, has_submodule

_FIRST_CAPABILITY = {"bf16": (8, 0), "tf32": (8, 0), "fp8": (8, 9)}
_VERSIONLESS = (*_FIRST_CAPABILITY, "nvlink", "gloo", "linux")
# What a check's CPU variant needs just as much.
_NOT_OF_THE_GPU = ("python", "rocm", "nvcc", "gloo", "linux")
_NUMBERS = {"gpus": r"\d+", "gpu_memory": r"\d+(\.\d+)?"}
_GPU_NAME = "gpu"
_PER_GPU = ("sm", "gpu_memory", _GPU_NAME, "nvlink", *_FIRST_CAPABILITY)
_SHAPE = re.compile(r"(not\s+)?([a-z0-9](?:[\w.\s-]*[a-z0-9])?)\s*(\(?\s*[<>=!~].*)?", re.S | re.A)


class HostFacts(Protocol):
    """What conditions ask of a `Matrix`, besides the version facts, which are attributes of the same name."""

    @property
    def hardware(self) -> Hardware: ...

    @property
    def torch_build(self) -> TorchBuild | None: ...

    @property
    def gpus(self) -> tuple[Gpu, ...]: ...

    @property
    def usable_gpus(self) -> int: ...

    @property
    def rare(self) -> RareFacts: ...

    def library(self, name: str) -> Library | None: ...


@dataclass(frozen=True)
class Condition:
    """One parsed condition, such as `gpus>=2`, `not spconv` or `cupy or numba`."""

    name: str
    clauses: tuple[tuple[str, str], ...] = ()
    negated: bool = False
    # The name as written, if it could be a module's, such as torch.fft.
    dotted: str | None = None
    # For `A or B`, which has no name of its own.
    alternatives: tuple[Condition, ...] = ()

    @property
    def names(self) -> list[str]:
        """The name of each alternative."""
        return [alternative.name for alternative in self.alternatives or [self]]

    @property
    def is_library(self) -> bool:
        """Whether it names only libraries, and no fact of the hardware or of torch."""
        return not any(name in (*FACTS, _GPU_NAME) for name in self.names)

    @property
    def concerns_the_gpu(self) -> bool:
        """Whether it names a fact that a check's CPU variant does not need."""
        return any(name in (*FACTS, _GPU_NAME) and name not in _NOT_OF_THE_GPU for name in self.names)

    @property
    def label(self) -> str:
        """The condition as part of an id, in which every name is spelt as a distribution's."""
        parts = [str(replace(alternative, dotted=None)) for alternative in self.alternatives or [self]]
        return "-or-".join(parts).replace(" ", "-")

    def __str__(self) -> str:
        if self.alternatives:
            return " or ".join(map(str, self.alternatives))
        text = (self.dotted or self.name) + ",".join(comparison + value for comparison, value in self.clauses)
        return f"not {text}" if self.negated else text


class NoGpu(Enum):
    """Why torch can use no GPU. Each value is the id of a cause."""

    NO_TORCH = "missing-package"
    CPU_ONLY_TORCH = "cpu-only-build"
    NO_DEVICE = "no-device"


@dataclass(frozen=True)
class Obstacle:
    """Why there is no GPU to use, with the words that say so."""

    reason: NoGpu
    words: str

    @property
    def cause(self) -> str:
        """The id of the cause to report."""
        return self.reason.value

    @property
    def culprit(self) -> str | None:
        """The package to change, if a package is at fault."""
        return None if self.reason is NoGpu.NO_DEVICE else "torch"


def gpu_named(pattern: str) -> Condition:
    """Make the condition behind a marker's `gpu="*T4*"`."""
    if not isinstance(pattern, str) or not pattern.strip():
        raise ConditionError(f"gpu= takes a name pattern such as '*T4*', not {pattern!r}")
    return Condition(_GPU_NAME, (("=", pattern),))


def parse_condition(text: str, matrix: HostFacts) -> Condition:
    """Parse a condition, or raise ConditionError.

    `matrix` is only asked whether a name that looks like a misspelt fact is an installed library.
    """
    if not isinstance(text, str):
        raise ConditionError(f"a condition is a string such as 'gpus>=1', not {text!r}")
    parts = re.split(r"(?<=\S)\s+or\s+(?=\S)", text, flags=re.I)
    alternatives = tuple(_parse_one(part, matrix) for part in parts)
    if len(alternatives) == 1:
        return alternatives[0]
    return Condition("", alternatives=alternatives)


def _parse_one(text: str, matrix: HostFacts) -> Condition:
    shape = _SHAPE.fullmatch(text.strip().lower())
    if not shape or shape[2] in ("not", "or"):
        raise _error(text, "write a name and optional versions, such as 'gpus>=2' or 'not spconv'")
    written_name = shape[2]
    name = re.sub(r"[-_.\s]+", "_", written_name)
    rest = re.sub(r"\s", "", shape[3] or "")
    if rest.startswith("(") and rest.endswith(")"):
        rest = rest[1:-1]
    negation = "not " if shape[1] else ""

    dotted = None
    if name not in FACTS:
        if "." in written_name and all(map(str.isidentifier, written_name.split("."))):
            dotted = text.strip()[shape.start(2) : shape.end(2)]
        meant = intended_name(name)
        if meant and _library(Condition(name, dotted=dotted), matrix) is None:
            problem = f"{written_name!r} is not a fact (the facts are {', '.join(FACTS)})"
            if "=" not in meant:
                meant += _respell(meant, rest)
            raise _error(text, problem, negation + meant)
        if re.search(r"\s", written_name):
            raise _error(text, "give each condition as a string of its own, with an operator before a version")
        name = name.replace("_", "-")
    if rest and negation:
        raise _error(text, "'not' tests absence and takes no version; turn the comparison round")
    if rest and name in _VERSIONLESS:
        raise _error(text, f"{name} has no version", name)
    respelt = _respell(name, rest)
    if respelt != rest:
        raise _error(text, f"{rest!r} is not how {name} is compared", name + respelt)
    clauses = tuple(_clause(text, name, part) for part in rest.split(",")) if rest else ()
    return Condition(name, clauses, bool(negation), dotted)


def _respell(name: str, rest: str) -> str:
    """Correct the usual slips in a condition's comparisons: `=>`, a single `=`, a unit, or 80 for 8.0."""
    rest = rest.replace("=>", ">=").replace("=<", "<=")
    rest = re.sub(r"(?<![<>=!~])=(?!=)", "==", rest)
    if name not in FACTS:
        return rest
    rest = re.sub(r"(?<=\d)[gm]i?b?$|(?<=[<>=])sm_?", "", rest)
    return re.sub(r"(?<=[<>=])\d+(?=,|$)", lambda number: intended_value(name, number[0]) or number[0], rest)


def _clause(text: str, name: str, part: str) -> tuple[str, str]:
    try:
        specifier = Specifier(part)
    except InvalidSpecifier:
        raise _error(text, f"{part!r} is not a comparison such as '>=2.3'") from None
    comparison, value = specifier.operator, specifier.version
    if name in _NUMBERS and not (comparison in versions.COMPARISONS and re.fullmatch(_NUMBERS[name], value)):
        raise _error(text, f"{name} is compared with a plain number")
    return comparison, value


def _error(text: str, problem: str, meant: str | None = None) -> ConditionError:
    message = f"bad condition {text!r}: {problem}."
    if meant:
        message += f" Did you mean {meant!r}?"
    return ConditionError(message)


def unmet(conditions: Sequence[Condition], matrix: HostFacts, gpus: Sequence[Gpu] = ()) -> list[str]:
    """Say what is needed and what was found, for each condition that fails on one of `gpus` (by default, on any)."""
    problems = []
    for condition in conditions:
        for gpu in gpus or _gpus_for([condition], matrix):
            holds, found = _evaluate(condition, matrix, gpu)
            if not holds:
                problems.append(f"needs {condition}, found {found}")
                break
    return problems


def met_on_any_gpu(conditions: Sequence[Condition], matrix: HostFacts) -> str | None:
    """Say what was found if all the conditions hold together on one visible GPU, and otherwise return None."""
    for gpu in _gpus_for(conditions, matrix):
        all_hold = True
        descriptions = []
        for condition in conditions:
            holds, found = _evaluate(condition, matrix, gpu)
            all_hold = all_hold and holds
            descriptions.append(f"{condition}: found {found}")
        if all_hold:
            return "; ".join(descriptions)
    return None


def _gpus_for(conditions: Sequence[Condition], matrix: HostFacts) -> Sequence[Gpu | None]:
    """Return the GPUs to evaluate the conditions on, or `[None]` to evaluate them once."""
    for condition in conditions:
        if any(name in _PER_GPU for name in condition.names):
            return matrix.hardware.gpus or [None]
    return [None]


def _evaluate_alternatives(alternatives: Sequence[Condition], matrix: HostFacts, gpu: Gpu | None) -> tuple[bool, str]:
    """Evaluate `A or B`. An alternative that cannot be decided matters only if no other holds."""
    findings = []
    undecided = None
    for alternative in alternatives:
        try:
            holds, found = _evaluate(alternative, matrix, gpu)
        except DetectionError as error:
            undecided = error
            continue
        if holds:
            return True, found
        findings.append(found)
    if undecided:
        raise undecided
    return False, " and ".join(dict.fromkeys(findings))


def _evaluate(condition: Condition, matrix: HostFacts, gpu: Gpu | None) -> tuple[bool, str]:
    """Return whether the condition holds, and words for what was found."""
    if condition.alternatives:
        return _evaluate_alternatives(condition.alternatives, matrix, gpu)
    value, found = _look_up(condition, matrix, gpu)
    if not condition.clauses:
        return bool(value) != condition.negated, found
    if value is None:
        return False, found
    if condition.name == _GPU_NAME:
        pattern = condition.clauses[0][1].lower()
        gpu_name = str(value).lower()
        # A bare word matches a whole word of the name: "A10" is not an A100.
        has_word = bool(re.search(rf"\b{re.escape(pattern)}\b", gpu_name))
        return has_word or fnmatch.fnmatchcase(gpu_name, pattern), found
    if isinstance(value, int):
        return all(versions.COMPARISONS[op](value, float(goal)) for op, goal in condition.clauses), found
    return all(versions.matches(value, op, goal) for op, goal in condition.clauses), found


def _look_up(condition: Condition, matrix: HostFacts, gpu: Gpu | None) -> tuple[str | int | None, str]:
    """Return the value that a condition asks about, or None if it is absent, and words for it."""
    name = condition.name
    if name == "gpus":
        count = matrix.usable_gpus
        if not count:
            return 0, f"gpus=0 ({why_no_gpu(matrix).words})"
        return count, f"gpus={count}"
    if name in _PER_GPU:
        # Reading `gpus` raises if they are unknown.
        gpu = gpu or next(iter(matrix.gpus), None)
        if gpu is None:
            return None, f"no NVIDIA GPU ({_why_none_is_visible(matrix)})"
        return _look_up_on_gpu(name, gpu, matrix)
    if name == "linux":
        return sys.platform == "linux", sys.platform
    if name == "gloo":
        built = matrix.torch_build is not None and matrix.rare.gloo
        return built, "gloo in torch" if built else "no gloo in torch"
    if name == "nvcc":
        if not matrix.rare.nvcc:
            return None, "no nvcc in CUDA_HOME or on PATH"
        return matrix.rare.nvcc, f"nvcc {matrix.rare.nvcc}"
    if name in FACTS:
        value = getattr(matrix, name)
        if value:
            return value, f"{name} {value}"
        return None, "no driver" if name == "driver" else f"no {name} in torch"
    library = _library(condition, matrix)
    if library is None:
        return None, f"{condition.dotted or name} not installed"
    if condition.clauses and not versions.release(library.version or ""):
        raise DetectionError(f"{condition}: {library.name} is importable but has no version on record")
    return library.version or "unknown", f"{library.name} {library.version or '(no version)'}"


def _library(condition: Condition, matrix: HostFacts) -> Library | None:
    """Find the library that a condition names. For a submodule, that is the library which it is part of."""
    library = matrix.library(condition.name)
    if library or not condition.dotted or not has_submodule(condition.dotted):
        return library
    parts = condition.dotted.split(".")
    for length in reversed(range(1, len(parts))):
        owner = matrix.library("-".join(parts[:length]))
        if owner:
            return owner
    return Library(condition.dotted, None)


def _look_up_on_gpu(name: str, gpu: Gpu, matrix: HostFacts) -> tuple[str | int | None, str]:
    where = f"on cuda:{gpu.index} ({gpu.name})"
    if name == "nvlink":
        links = 0 if gpu.mig else matrix.rare.nvlinks(gpu.uuid)
        return links, f"{links} active NVLinks {where}"
    if name == _GPU_NAME:
        if gpu.name == UNKNOWN_NAME:
            raise DetectionError(f"neither NVML nor CUDA gives the name of cuda:{gpu.index}")
        return gpu.name, f"{gpu.name} as cuda:{gpu.index}"
    if name == "gpu_memory":
        if gpu.memory is None:
            raise DetectionError(f"neither NVML nor CUDA reports the memory {where}")
        return gpu.memory, f"{gpu.memory} GiB {where}"
    supported = gpu.capability >= _FIRST_CAPABILITY.get(name, (0, 0))
    return gpu.sm if supported else None, f"sm {gpu.sm} {where}"


def gpu_obstacle(condition: Condition, matrix: HostFacts) -> Obstacle | None:
    """Say why there is no GPU to use, if that is why this unmet condition is unmet."""
    try:
        if condition.name == "gpus" and not matrix.usable_gpus:
            return why_no_gpu(matrix)
        if condition.name in _PER_GPU and not matrix.gpus:
            return Obstacle(NoGpu.NO_DEVICE, _why_none_is_visible(matrix))
    except DetectionError:
        pass  # A GPU that could not be detected may still be there.
    return None


def why_no_gpu(matrix: HostFacts) -> Obstacle:
    """Explain why a host's `usable_gpus` is 0."""
    if matrix.torch_build is None:
        return Obstacle(NoGpu.NO_TORCH, "torch is not installed")
    if matrix.hardware.gpus:
        return Obstacle(NoGpu.CPU_ONLY_TORCH, "torch is a CPU-only build")
    return Obstacle(NoGpu.NO_DEVICE, _why_none_is_visible(matrix))


def _why_none_is_visible(matrix: HostFacts) -> str:
    return "; ".join(matrix.hardware.notes) or "none is visible"
