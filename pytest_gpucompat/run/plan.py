"""The test cases of a run: one for each variant of a check, and one for each requirement."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Iterable, Sequence

from ..api import declaring
from ..api.declaring import BUILT_IN_PREFIX, Check, Variant
from ..matrix.conditions import Condition, parse_condition
from ..matrix.facts import Matrix
from ..model.findings import CheckFailed, ConditionError, DetectionError, Finding
from ..model.reports import ID_PREFIX
from ..model.words import Blame, DeviceKind, Kind

if TYPE_CHECKING:
    from ..api.run import Run

# Run and listed first: a failure that stops every check is reported on the first check it stops.
_FIRST = ("binary", "context")


@dataclass(frozen=True, eq=False)
class Case:
    """A test case, which has one id: a variant of a check on one kind of device, or a requirement."""

    name: str
    device: DeviceKind
    check: Check | None = None
    variant: Variant | None = None
    conditions: tuple[Condition, ...] = ()
    # No selection removes it, and no failure of it can be accepted.
    required: bool = False
    # The path of the file that it replays, if it does.
    workload: str | None = None

    @property
    def id(self) -> str:
        return ID_PREFIX + self.name

    @property
    def kind(self) -> Kind:
        if self.required or self.check is None:
            return Kind.REQUIREMENT
        return Kind.AUDIT if self.check.audit else Kind.KERNEL


def cases_of(
    checks: Iterable[Check], device: DeviceKind, matrix: Matrix, targets: Sequence[str] = (), driver: str | None = None
) -> list[Case]:
    """Plan a case for each variant. Raise ValueError for a bad condition or a repeated id.

    A project's own check keeps its id, and a built-in check with the same id runs under another.
    """
    planned = []
    for check in sorted(checks, key=lambda check: (check.family not in _FIRST, check.distributed)):
        variants = check.discover(matrix, targets, device, driver) if check.discover else check.variants
        for variant in variants:
            if device in variant.devices:
                planned.append((case_for(check, variant, device, matrix), check.is_built_in))
    own_names = {case.name for case, is_built_in in planned if not is_built_in}
    cases: dict[str, Case] = {}
    for case, is_built_in in planned:
        if is_built_in and case.name in own_names:
            case = replace(case, name=BUILT_IN_PREFIX + case.name)
        if cases.setdefault(case.name, case) is not case:
            raise ValueError(f"two checks have the id {case.id}; give one another family or id")
    return list(cases.values())


def case_for(check: Check, variant: Variant, device: DeviceKind, matrix: Matrix) -> Case:
    """Plan one variant on one kind of device."""
    name = check.family
    if not check.discover:
        name += f"-{device}"
    if variant.label:
        name += f"-{variant.label}"
    try:
        conditions = [parse_condition(text, matrix) for text in variant.requires]
    except ConditionError as error:
        raise ConditionError(f"check {name}: {error}") from None
    if device == DeviceKind.CPU:
        conditions = [condition for condition in conditions if not condition.concerns_the_gpu]
    return Case(name, device, check, variant, tuple(conditions))


def requirement_cases(conditions: Iterable[Condition], needs_gpu: bool) -> list[Case]:
    """Plan what the options `require` and `device=cuda` demand."""
    cases = {}
    if needs_gpu:
        cases["device"] = Case("require-device-cuda", DeviceKind.CUDA, usable, usable.variants[0], required=True)
    for condition in conditions:
        name = f"require-{condition.label}"
        cases[name] = Case(name, DeviceKind.CPU, conditions=(condition,), required=True)
    return list(cases.values())


def detection_cases(matrix: Matrix, device: DeviceKind) -> list[Case]:
    """Plan a failing case if the GPUs could not be detected. Else a run could pass on cuda:0 and try no other."""
    if device == DeviceKind.CUDA:
        try:
            matrix.gpus  # noqa: B018  (raises)
        except DetectionError as error:
            return [Case("require-detection", device, undecided, Variant({"problem": str(error)}, ""), required=True)]
    return []


def id_matches(pattern: str, name: str) -> bool:
    """Tell whether a glob, or the leading parts of an id such as a family, names this case."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}-*")


# The checks behind the `gpucompat::require-...` rows. Like all checks, they run in a worker.
@declaring.check("usable", devices=["cuda"], group="core")
def usable(run: Run) -> None:
    """Prove that torch can run a kernel on this GPU, which `device=cuda` requires."""
    values = run.randn(256)
    run.verify(run.put(values) * 2, values * 2)


# Not an audit: where the GPU cannot even be opened, that failure says more, and is reported in place of this one.
@declaring.check("undecided", params=[{"id": "", "problem": ""}], devices=["cuda"])
def undecided(run: Run, problem: str) -> None:
    """Fail in place of a check when the GPUs could not be described, so that doubt cannot look like a skip."""
    evidence = [problem, "so it is not known which checks this host needs"]
    fix = (
        "Run nvidia-smi in the same shell to see whether the driver answers. If it is only slow, run the checks again."
    )
    raise CheckFailed(problem, [Finding("unknown", blame=Blame.HOST, evidence=evidence, fix=fix)])
