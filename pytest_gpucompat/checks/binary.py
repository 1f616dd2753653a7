"""The audit of one installed package's binaries. It needs no GPU."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Mapping, Sequence

from ..api.declaring import Check
from ..api.run import Run
from ..binaries.discovery import discover
from ..model.errors import CheckFailed

_MOST_OF_A_CAUSE = 2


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
    from ..binaries import mixed, will_it_load, will_it_run
    from ..binaries.packages import Package
    from ..isolation.child import preloading
    from ..matrix.loaded_libraries import loaded_libraries
    from ..model.causes import finding

    package = Package(name, version, tuple(files), tuple(modules))
    # The loader read the variable when this process started.
    change = preloading.record["changes"].get("LD_LIBRARY_PATH", {"before": os.environ.get("LD_LIBRARY_PATH")})
    with run.long_deadline():
        loading = list(will_it_load.load_findings(package, change["before"] or "", run.tmp_path))
    findings = []
    for kind in dict.fromkeys((each.severity, each.cause) for each in loading):
        first, *others = (each for each in loading if (each.severity, each.cause) == kind)
        first.evidence += [f"also: {each.evidence[0]}" for each in others[:_MOST_OF_A_CAUSE]]
        findings.append(first)
    if name == "torch":  # conda keeps torch's CUDA half in another package.
        halves = [path for path in loaded_libraries() if os.path.basename(path).startswith("libtorch_cuda")]
        package = replace(package, files=(*files, *halves))
    if wants_gpu:
        findings += will_it_run.cpu_build_findings(package)
    findings += will_it_run.architecture_findings(package, gpus)
    findings += [*mixed.overlap_findings(overlaps), *mixed.stray_findings(files, pinned)]
    findings += [finding("no-device", None, [text], severity="warning") for text in unreachable]

    run.details.update(version=version, files=len(files), architectures=list(gpus))
    run.warnings += [each for each in findings if each.severity == "warning"]
    errors = [each for each in findings if each.severity == "error"]
    if errors:
        raise CheckFailed(errors[0].evidence[0], errors)


binary = Check("binary", audit, (), group="binary", audit=True, discover=discover)
