"""The audit of one installed package's binaries. It needs no GPU."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Iterable, Iterator, Mapping, Sequence

from ..api import CheckFailed, Finding, Run, Severity, Stack, check
from ..binaries.discovery import plan_audits
from ..binaries.packages import Package
from ..matrix.loaded_libraries import loaded_libraries
from ..matrix.process import startup_environ

_MOST_OF_A_CAUSE = 2


def _packages(stack: Stack) -> Iterator[dict[str, object]]:
    for planned in plan_audits(stack.matrix, stack.targets, stack.device):
        yield {"id": planned["name"], **planned}


@check("binary", audit=True, discover=_packages)
def audit(
    run: Run,
    name: str,
    version: str,
    files: Sequence[str],
    modules: Sequence[str],
    gpus: Mapping[str, str | None],
    wants_gpu: bool,
    overlaps: Sequence[Sequence[str]],
    pinned: Mapping[str, Sequence[str]],
    unreachable: Sequence[str],
) -> None:
    # Here, since pytest's process only lists the packages and has no use for what reads their symbols.
    from ..binaries import mixed, will_it_load, will_it_run
    from ..model.causes import finding

    package = Package(name, version, tuple(files), tuple(modules))
    # The loader read the variable when this process started, whatever a preload has set since.
    library_path = startup_environ().get("LD_LIBRARY_PATH", "")
    with run.long_deadline():
        findings = _one_for_each_cause(will_it_load.load_findings(package, library_path, run.tmp_path))
    if name == "torch":  # conda keeps torch's CUDA half in another package.
        halves = [path for path in loaded_libraries() if os.path.basename(path).startswith("libtorch_cuda")]
        package = replace(package, files=(*files, *halves))
    if wants_gpu:
        findings += will_it_run.cpu_build_findings(package)
    findings += will_it_run.architecture_findings(package, gpus)
    findings += [*mixed.overlap_findings(overlaps), *mixed.stray_findings(files, pinned)]
    findings += [finding("no-device", None, [text], severity=Severity.WARNING) for text in unreachable]

    run.record(version=version, files=len(files), architectures=list(gpus))
    for each in findings:
        if not each.is_error:
            run.warn(each)
    errors = [each for each in findings if each.is_error]
    if errors:
        raise CheckFailed(errors[0].evidence[0], errors)


def _one_for_each_cause(findings: Iterable[Finding]) -> list[Finding]:
    """The first of each severity and cause, with a line for the next few."""
    alike: dict[tuple[Severity, str], list[Finding]] = {}
    for each in findings:
        alike.setdefault((each.severity, each.cause), []).append(each)
    for first, *others in alike.values():
        first.evidence += [f"also: {each.evidence[0]}" for each in others[:_MOST_OF_A_CAUSE]]
    return [first for first, *_ in alike.values()]
