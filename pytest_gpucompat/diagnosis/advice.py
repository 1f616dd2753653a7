"""Replace a cause's usual fix by advice that is built from what the error says, such as the version to install.

The cause is already chosen, and nothing here changes it. The first of these that has something to say gives the fix:

1. the [[advice]] tables of the cause's file, in order;
2. the table of torch's builds, for the GPU and the driver that the log names;
3. the versions that the error states, or that have the name which it misses.
"""

from __future__ import annotations

import functools
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Mapping, Sequence

from ..binaries.compatibility import first_driver
from ..matrix.known_libraries import where_builds_are
from ..matrix.requirements import normalise
from ..matrix.versions import release
from ..model.causes import cause_named
from ..model.findings import Finding
from ..model.words import Confidence
from .fixes.setups import Advice, Setup, need_in, need_line
from .fixes.torch_builds import COMPANIONS, Build, builds, first_for_common_cuda
from .text.culprits import ASKER
from .text.logs import LoggedMachine, ParsedLog
from .text.packages import is_well_known, package_of_module

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# How much of the text before a known error, and of the log's end, may hold the error's facts.
_BEFORE, _ENDING = 600, 3000
# Their commands depend on what is installed.
_CAUSES_WITH_COMMANDS = (
    "abi-mismatch",
    "arch-unsupported",
    "cpu-only-build",
    "driver-too-old",
    "missing-library",
    "numpy-abi",
    "package-mismatch",
)
# A process that outlives an install holds parts of both releases, and fails in these ways.
_CAUSES_OF_A_LIVE_INSTALL = ("abi-mismatch", "numpy-abi", "package-mismatch")
_NOTEBOOK_CELL = re.compile(r"<ipython-input|Cell In ?\[|/ipykernel_\d")
_RESTART_FIRST = "If the notebook has installed packages, restart its kernel first, which may be enough."
_TO_TELL = "to tell: "
_ASK_FOR_VERSIONS = "For exact commands, run `gpucompat explain --here` on this log in the environment that failed."
_ASK_FOR_A_CHECK = "`gpucompat check` on that machine shows whether the stack is at fault."

_WHICH_GPU = (
    "The fix depends on the GPU, which `nvidia-smi --query-gpu=name,compute_cap --format=csv` shows: RTX 50 and B200 "
    "need torch 2.7 or later for CUDA 12.8 or later; RTX 40 and H100 need CUDA 11.8; RTX 30 and A100 need CUDA 11.1; "
    "V100, P100 and GTX 10 need CUDA 12.6 or earlier."
)
_EXTENSIONS_TOO = "Then reinstall or rebuild the compiled packages that stand on torch."
_DRIVER_CUDA = re.compile(r"too old \(found version (\d{1,2})(\d\d)0\)")

_VERSION = r"\d{1,4}(?:\.\d{1,4}){0,3}(?:(?:a|b|rc|\.post|\.dev)\d{1,3})?"
_BOUND = rf"(?:[<>=!~]=|[<>]) ?v?{_VERSION}"
_PACKAGE = r"(?P<name>[A-Za-z][\w-]{1,40})(?:\[\w+\])?"
_RANGE = rf"(?: versions?)? ?\(?(?P<range>{_BOUND}(?:(?:, ?| and ){_BOUND}){{0,4}})"
_ASKS = (
    r"(?:install|requires?|requirement|needs?|expected|upgrade|update|use)(?: (?:-U|--upgrade|to|the|your|at least))*"
)
# The wanted versions, and not the ones that were found.
_STATED_RANGES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_ASKS} {_PACKAGE}{_RANGE}",
        rf"{_PACKAGE}{_RANGE}\)? (?:is|are) (?:required|needed)",
        rf"{_PACKAGE} (?:version|must be){_RANGE}",
        rf"{_ASKS} {_PACKAGE}(?: to)?(?: version| at least| of at least)* v?(?P<least>{_VERSION})"
        r"(?:\+| or (?:later|newer|higher|above|greater))",
        rf"{_PACKAGE}(?: version)?(?: to| of| be)? at least v?(?P<least>{_VERSION})",
        rf"at least version v?(?P<least>{_VERSION}) of {_PACKAGE}",
        rf"{_ASKS} {_PACKAGE} (?P<most>{_VERSION}) or (?:less|lower|earlier|older)",
    )
]
_MISSING_NAMES = [
    re.compile(pattern)
    for pattern in (
        r"cannot import name (?P<name>\w+) from (?P<module>[\w.]*\w)",
        r"[Mm]odule (?P<module>[\w.]+) has no attribute (?P<name>\w+)",
        r"No module named (?P<module>[\w.]+)\.(?P<name>\w+)",
        r"(?P<module>\w+) object has no attribute (?P<name>\w+)",
        r"(?P<module>)unexpected keyword argument (?P<name>\w+)",
        r"(?P<module>)cannot import name (?P<name>\w+)",
    )
]
_ASKS_FOR_A_LATER_ONE = re.compile(r"(?i)\bupgrade\b|too old|out of date|new enough|(?:newer|latest) version")
_TRITON_OF_TORCH = (
    "Each torch goes with one triton: install the one that `pip check` says it requires. If you have that one, upgrade "
    "the package whose kernel failed."
)


def with_advice(findings: Sequence[Finding], log: ParsedLog, may_ask: bool) -> list[Finding]:
    """Return the findings with advice. With `may_ask`, the first also says how to supply what the log leaves open."""
    advised = [_advise(finding, log, is_alone=len(findings) == 1) for finding in findings]
    if advised and advised[0].cause in _CAUSES_OF_A_LIVE_INSTALL and _is_from_a_notebook(log):
        advised[0].fix = f"{_RESTART_FIRST} {advised[0].fix}"
    if may_ask and advised and "`gpucompat " not in (advised[0].fix or ""):
        first = advised[0]
        if first.cause in _CAUSES_WITH_COMMANDS and not (log.machine.torch or need_in(first.evidence)):
            first.fix = f"{first.fix} {_ASK_FOR_VERSIONS}"
        elif first.confidence == Confidence.POSSIBLE and len(advised) > 1:
            first.fix = f"{first.fix} {_ASK_FOR_A_CHECK}"
    return advised


def _is_from_a_notebook(log: ParsedLog) -> bool:
    return any(map(_NOTEBOOK_CELL.search, log.last_lines))


def _advise(finding: Finding, log: ParsedLog, is_alone: bool) -> Finding:
    text = _text_about(finding, log)
    advice = (
        _from_the_catalogue(finding, text)
        or _advice_on_torch(finding, text, log.machine)
        or _advice_on_versions(finding, text, log.machine)
    )
    if advice is None:
        return replace(finding)
    needs = [need_line(advice.needs)] if advice.needs else []
    seen = [line for line in finding.evidence if not line.startswith(_TO_TELL)]
    # The cause's general test adds nothing to specific advice, unless there is another cause to tell it from.
    tests = [] if is_alone else finding.evidence[len(seen) :]
    return replace(finding, fix=advice.fix, evidence=[*seen, *needs, *tests])


def _text_about(finding: Finding, log: ParsedLog) -> str:
    """Return the parts of the log that concern a finding, on one line, the most telling first."""
    parts = [line for line in finding.evidence if not line.startswith(_TO_TELL)]
    for hit in log.hits:
        if hit.cause == finding.cause:
            parts.append(f"{hit.before[-_BEFORE:]}{hit.text}{hit.after}")
    for error in reversed(log.chain):
        parts.append(f"{error.kind}: {error.message}")
    if not log.chain:
        parts.append(" ".join(log.last_lines)[-_ENDING:])
    return " ".join(" | ".join(parts).split())


def _from_the_catalogue(finding: Finding, text: str) -> Advice | None:
    for rule in cause_named(finding.cause).advice:
        if rule.culprit and not re.fullmatch(rule.culprit, finding.culprit or ""):
            continue
        match = re.search(rule.when, text, re.IGNORECASE)
        if match:
            facts = {"culprit": finding.culprit or "the package", **match.groupdict()}
            return Advice(rule.fix.format_map(facts), rule.needs.format_map(facts))
    return None


def _advice_on_torch(finding: Finding, text: str, machine: LoggedMachine) -> Advice | None:
    """Advise which torch to install, from the GPU and the driver that the log names."""
    if finding.cause == "arch-unsupported":
        return _for_the_gpu(finding, machine)
    if finding.cause == "driver-too-old":
        return _for_the_driver(text, machine)
    return None


def _for_the_gpu(finding: Finding, machine: LoggedMachine) -> Advice | None:
    capability = machine.capability
    if finding.culprit not in (None, "torch"):
        return Advice(_for_an_extension(finding.culprit, capability))
    if not capability:
        fix = f"Install a build with code for this GPU. {_WHICH_GPU}"
        if finding.culprit is None and finding.confidence != Confidence.POSSIBLE:
            fix += " If `torch.ones(1).cuda() + 1` works, rebuild the extension with that in TORCH_CUDA_ARCH_LIST."
        return Advice(fix)

    supported = [build for build in builds() if build.is_supported]
    fitting = [build for build in supported if build.runs_on(capability)]
    if not fitting:
        return Advice(f"No official torch from 1.9 on has code for sm {capability}. Use another GPU, or build torch.")
    if _installed_torch_fits(fitting, machine):
        return Advice(_for_an_extension("the extension that failed", capability))
    gpu = f"This GPU (sm {capability})"
    if fitting[-1] is not supported[-1]:
        last = fitting[-1]
        return Advice(
            f"{gpu} was dropped from later builds. The last with code for it is torch {last.versions['torch']} for "
            f"CUDA {last.cuda}: {_install_line(last)}. {_EXTENSIONS_TOO}"
        )
    first = fitting[0]
    installable = [build for build in fitting if build.fits(Setup(python=machine.python))] or fitting
    example = first_for_common_cuda(installable)
    patches = [build for build in installable if (build.torch[:2], build.cuda) == (example.torch[:2], example.cuda)]
    fix = (
        f"{gpu} needs torch {first.versions['torch']} or later, built for CUDA {first.cuda} or later, such as "
        f"{_install_line(patches[-1])}. {_EXTENSIONS_TOO}"
    )
    return Advice(fix)


def _installed_torch_fits(fitting: list[Build], machine: LoggedMachine) -> bool:
    torch = release(machine.torch or "")
    return any(build.torch == torch and build.cuda == machine.torch_cuda for build in fitting)


def _for_an_extension(name: str, capability: str | None) -> str:
    if capability:
        setting = f"TORCH_CUDA_ARCH_LIST={capability}"
    else:
        setting = "TORCH_CUDA_ARCH_LIST set to what `nvidia-smi --query-gpu=compute_cap --format=csv` shows"
    return (
        f"Install a release of {name} that has code for this GPU: a later one if the GPU is new. Or delete its build "
        f"folder and compile it here with {setting}, and pip's --no-build-isolation --no-cache-dir."
    )


def _install_line(build: Build) -> str:
    """Return one install that also replaces another build of the same release, as the local version makes it do."""
    label = f"cu{build.cuda.replace('.', '')}"
    return (
        f"`pip install torch=={build.versions['torch']}+{label} torchvision torchaudio "
        f"--index-url https://download.pytorch.org/whl/{label}`"
    )


def _for_the_driver(text: str, machine: LoggedMachine) -> Advice | None:
    found = _DRIVER_CUDA.search(text)
    driver_cuda = f"{found[1]}.{int(found[2])}" if found else machine.driver_cuda
    if not driver_cuda:
        return None
    needed = first_driver(machine.torch_cuda) if machine.torch_cuda else None
    behind = needed and release(machine.torch_cuda or "")[0] > release(driver_cuda)[0]
    update = f"Update the host's driver to {needed} or later" if behind else "Update the host's driver"
    fitting = [build for build in builds() if build.is_supported and release(build.cuda) <= release(driver_cuda)]
    fix = f"This driver runs CUDA {driver_cuda}. {update}, or install builds for CUDA {driver_cuda} or earlier"
    return Advice(f"{fix}, such as {_install_line(fitting[-1])}." if fitting else f"{fix}.")


def _advice_on_versions(finding: Finding, text: str, machine: LoggedMachine) -> Advice | None:
    """Advise which version of a package to install: the range that the error states, or one with the missing name."""
    if finding.cause == "package-mismatch":
        return _stated_range(finding, text) or _for_missing_name(finding, text) or _for_the_culprit(finding, text)
    if finding.cause == "abi-mismatch" and finding.culprit:
        return _build_for_this_torch(finding.culprit, machine)
    return None


def _stated_range(finding: Finding, text: str) -> Advice | None:
    """Advise the versions that the error asks for, those of the culprit first."""
    matches = [match for pattern in _STATED_RANGES for match in pattern.finditer(text)]
    matches = [match for match in matches if _package_of_range(match, finding.culprit)]
    if not matches:
        return None
    match = min(matches, key=lambda match: _package_of_range(match, finding.culprit) != finding.culprit)
    package = _package_of_range(match, finding.culprit)
    bounds = match.groupdict()
    if "range" in bounds:
        wanted = ",".join(re.sub("[ v](?=v?[0-9])", "", bound) for bound in re.findall(_BOUND, bounds["range"]))
    elif "least" in bounds:
        wanted = f">={bounds['least']}"
    else:
        wanted = f"<{_next_release(bounds['most'])}"
    if package == "python":
        return Advice(f"Make an environment with Python {wanted}, or install a release that supports your Python.")
    requirement = normalise(package) + wanted
    fix = (
        f"Install {requirement}, as the error asks. If your project pins the version that you have, it is the "
        "package that asks which is wrong: install the project's version of that."
    )
    return Advice(fix, requirement)


def _package_of_range(match: re.Match[str], culprit: str | None) -> str:
    """Return the package that a range is for. In "requires version >= 1", that can only be the culprit."""
    name = match["name"].lower()
    if name in ("requires", "version", "required", "minimum", "the"):
        return culprit or ""
    is_a_requirement = match.string.startswith(tuple("<>=!~["), match.end("name"))
    if name != "cuda" and (name == "python" or is_well_known(name) or is_a_requirement):
        return package_of_module(name)
    return ""


def _next_release(version: str) -> str:
    *first, last = release(version)
    return ".".join(map(str, [*first, last + 1]))


@functools.lru_cache(maxsize=None)
def _releases_by_name() -> Mapping[str, Mapping[str, str]]:
    return tomllib.loads(Path(__file__).with_name("names.toml").read_text("utf-8"))


def _for_missing_name(finding: Finding, text: str) -> Advice | None:
    match = next(filter(None, (pattern.search(text) for pattern in _MISSING_NAMES)), None)
    if match is None:
        return None
    name = match["name"]
    spelled = f"{name}=" if "keyword" in match[0] else f"{match['module']}.{name}"
    asker = ASKER.search(text)
    for package in (package_of_module(match["module"]), finding.culprit or ""):
        for wanted, names in _releases_by_name().get(package, {}).items():
            if any(f".{spelled}".endswith(f".{known}") for known in names.split()):
                importer = finding.culprit if finding.culprit != package else None
                return _for_known_name(package, wanted, name, asker[1] if asker else importer)
    if not finding.culprit:
        return None
    culprit = finding.culprit
    if culprit == "triton":
        return Advice(f"This triton lacks {name}. {_TRITON_OF_TORCH}")
    if asker:
        return Advice(
            f"{asker[1]} uses {name}, which this {culprit} lacks. Upgrade the older of the two; if unsure, upgrade "
            f"both. If {asker[1]} is no longer kept up, install the {culprit} of its time."
        )
    return Advice(
        f"This {culprit} lacks {name}. If that is spelt right, install the version in your project's requirements. If "
        f"they name none, upgrade {culprit}; if `pip index versions {culprit}` shows that yours is the latest, go back "
        "to the release from the time of the code that uses it."
    )


def _for_known_name(package: str, wanted: str, name: str, asker: str | None) -> Advice:
    version = wanted.lstrip("<>=")
    if "," in wanted:
        fix = (
            f"Only {package}{wanted} has {name}. Install that, or the {asker or 'code'} that goes with your {package}."
        )
    elif wanted.startswith("<"):
        other = f"upgrade {asker}" if asker else "update the code that uses it"
        fix = f"{package} {version} removed {name}. Install {package}{wanted}, or {other}."
    else:
        other = f", or an earlier {asker}" if asker else ""
        fix = f"{name} came with {package} {version}. Install {package}{wanted}{other}."
    return Advice(fix, package + wanted)


def _for_the_culprit(finding: Finding, text: str) -> Advice | None:
    """Name the package in the usual fix. A more specific fix stays."""
    if not finding.culprit or not (finding.fix or "").startswith("Install versions that"):
        return None
    if finding.culprit == "triton":
        return Advice(_TRITON_OF_TORCH)
    if _ASKS_FOR_A_LATER_ONE.search(text):
        return Advice(
            f"Upgrade {finding.culprit}. If it is the latest already, install the one that your project names."
        )
    if re.search(rf"pip3? install {re.escape(finding.culprit)}\b", text):
        return Advice(f"Install {finding.culprit}, as the error asks.")
    fix = (
        f"Install the version of {finding.culprit} that your project, or the package that uses it, was released with. "
        "`pip check` lists the requirements that are not met."
    )
    return Advice(f"{fix} {where_builds_are(finding.culprit)}".strip())


def _build_for_this_torch(culprit: str, machine: LoggedMachine) -> Advice | None:
    torch = f"torch {machine.torch}" if machine.torch else "your torch"
    same_release = [build for build in builds() if build.torch == release(machine.torch or "")]
    if culprit in COMPANIONS and same_release and "a0" in (machine.torch or ""):
        version = same_release[0].versions[culprit]
        return Advice(f"No wheel fits a vendor's {torch}. Build {culprit} {version} from its source, against that.")
    if culprit in COMPANIONS and same_release:
        return Advice(f"Install {same_release[0].pin(culprit)}, from the index that {torch} came from.")
    if culprit in ("torch", "mkl"):
        return None
    how = where_builds_are(culprit) or (
        "If there is none, delete its build folder and compile it here with pip's --no-build-isolation --no-deps "
        "--no-cache-dir, or go back to the torch that it was built for."
    )
    return Advice(f"This {culprit} was built for another torch. Install its build for exactly {torch}. {how}")
