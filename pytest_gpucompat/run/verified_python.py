"""Ask about the Python in which a verified program computes: what its host has, and why the program failed there.

For `verify --python`, and for a script that starts another Python, the questions are answered in that Python.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence, TypeVar

from ..matrix.conditions import gpu_obstacle, parse_condition, unmet
from ..matrix.facts import Matrix, host_name
from ..model.causes import finding
from ..model.findings import DetectionError, Finding
from ..model.reports import HostRecord
from ..verify.results.problems import ProgramProblem
from .other_python import OtherPython, other_python

T = TypeVar("T")


@dataclass(frozen=True)
class StackSummary:
    """What one Python sees of its host."""

    record: HostRecord
    # Its `sys.prefix`, which tells one environment from another
    prefix: str
    torch_version: str | None
    expects_gpu: bool
    # Why its torch can use no GPU. None if it can, or if that is not known.
    no_gpu: Finding | None


class VerifiedPython:
    """This Python, or another one for as long as its `OtherPython` lasts."""

    def __init__(self, matrix: Matrix, other: OtherPython | None = None) -> None:
        self._matrix = matrix
        self._other = other
        self.executable = other.executable if other else sys.executable
        self.environ = dict(other.environ if other else os.environ)
        self._diagnoses: dict[str, list[list[Finding]]] = {}

    def host_name(self) -> str:
        """Return the host's name in a report, which tells one environment of a machine from another."""
        return self._ask(_host_name)

    def summary(self, device: str) -> StackSummary:
        """Describe the host. `device` is the user's choice; with "cpu", no GPU is looked for."""
        return self._ask(_summarise, device)

    def diagnose(self, problems: Sequence[ProgramProblem], device: str) -> list[list[Finding]]:
        """Return the findings of each problem. A running program's are asked for again and again, so they are kept."""
        key = repr(problems)
        if key not in self._diagnoses:
            self._diagnoses[key] = self._ask(_diagnose, problems, device)
        return copy.deepcopy(self._diagnoses[key])

    def _ask(self, question: Callable[..., T], *arguments: object) -> T:
        if self._other is None:
            return question(self._matrix, *arguments)
        answers: list[T] = []
        self._other.call(_answer, [question, arguments], answers.append)
        return answers[0]


@contextlib.contextmanager
def verified_python(name: str | None) -> Iterator[VerifiedPython]:
    """Prepare the Python that the user named, or else this one. Raises OptionError if it cannot run our code."""
    if name is None:
        yield VerifiedPython(Matrix())
        return
    with other_python(name) as other:
        yield VerifiedPython(Matrix(), other)


def _host_name(matrix: Matrix) -> str:
    return host_name()


def _answer(question: Callable[..., object], arguments: Sequence[object], send: Callable[[Any], None]) -> None:
    send(question(Matrix(), *arguments))


def _summarise(matrix: Matrix, device: str) -> StackSummary:
    expects_gpu = device == "cuda" or (device == "auto" and matrix.hardware.expects_gpu)
    version = matrix.torch_build.version if matrix.torch_build else None
    no_gpu = _why_no_gpu(matrix) if expects_gpu else None
    return StackSummary(matrix.to_dict(), sys.prefix, version, expects_gpu, no_gpu)


def _why_no_gpu(matrix: Matrix) -> Finding | None:
    condition = parse_condition("gpus>=1", matrix)
    try:
        reasons = unmet([condition], matrix)
    except DetectionError:
        return None  # The program itself will show whether the GPU works.
    if not reasons:
        return None
    obstacle = gpu_obstacle(condition, matrix)
    if obstacle:
        return finding(obstacle.cause, obstacle.culprit, reasons)
    return finding("no-device", None, reasons)


def _diagnose(matrix: Matrix, problems: Sequence[ProgramProblem], program_device: str) -> list[list[Finding]]:
    from ..diagnosis.failures import ObservedFailure, diagnose_failures  # A green run does not load the diagnosis.

    failures = []
    for problem in problems:
        device = program_device
        if problem.call:
            device = problem.call.device
        elif problem.is_likely_the_programs:
            device = "cpu"
        known = [problem.known_cause] if problem.known_cause else []
        failures.append(ObservedFailure(problem.message, problem.traceback, known, device, problem.facts))
    return [diagnosis.findings for diagnosis in diagnose_failures(failures, matrix)]
