"""Commands for torch itself, for its companions and for the NVIDIA wheels that it requires."""

from __future__ import annotations

from ...matrix.requirements import without_build
from ...matrix.versions import release
from .installers import conda_install, conda_package, install, reinstall, swap
from .setups import Setup
from .torch_builds import (
    COMPANIONS,
    CPU_INDEX,
    builds,
    first_for_common_cuda,
    installed_build,
    nearest_build,
    releases_for,
    same_release,
)
from .wheels import is_damaged, is_met, libraries_of, required_by_torch


def change_torch(setup: Setup) -> list[str]:
    """Replace torch by the nearest build that fits. If the installed one fits, the fault is elsewhere: do nothing."""
    build, present = nearest_build(setup), installed_build(setup)
    if not build or (present and present.fits(setup)) or setup.is_out_of_reach("torch"):
        return []
    names = ["torch", *(name for name in COMPANIONS if name in setup.versions)]
    # An installer takes any build of a version for that version, and NVIDIA's wheels for two CUDAs share files.
    stale = [name for name in required_by_torch(setup) if is_cuda_wheel(name) and name in setup.distributions]
    if not stale and not setup.prefix:
        stale = [name for name in _usual_wheels(setup) if name in setup.versions]
    pins = [build.pin(name) for name in names]
    # The extra index that a CPU build came from may still be configured, and its version would win.
    for name in names:
        if setup.versions.get(name, "").endswith("+cpu"):
            pins.append(f"{name}!={build.versions[name]}+cpu")
    return swap(setup, "torch", [*names, *stale], pins, build.index)


def upgrade_unknown_torch(setup: Setup) -> list[str]:
    """Upgrade a torch that a log shows to be older than its GPU, without naming its version."""
    if setup.torch or setup.prefix or not (setup.capabilities and setup.linux_x86):
        return []
    fitting = [build for build in builds() if build.is_supported and build.fits(setup)]
    # For a GPU that torch has dropped, the same release in another build may be needed, which no upgrade brings.
    if not fitting or not all(map(builds()[-1].runs_on, setup.capabilities)):
        return []
    return [install(setup, "torch", ["--upgrade", "torch", *COMPANIONS], first_for_common_cuda(fitting).own_index)]


def is_cuda_wheel(name: str) -> bool:
    return name.startswith(("nvidia-", "cuda-toolkit"))


def _usual_wheels(setup: Setup) -> list[str]:
    """Guess torch's NVIDIA wheels whose files clash between CUDA versions. A log does not list what it requires."""
    cuda = release(setup.cuda or "")
    if not cuda:
        return []
    return [f"nvidia-{library}-cu{cuda[0]}" for library in ("cudnn", "nccl", "cusparselt", "nvshmem")]


def install_matching(setup: Setup, name: str) -> list[str]:
    """Install the torch, torchvision or torchaudio that goes with this torch."""
    same, present = same_release(setup), installed_build(setup)
    if not same or not (present or setup.cpu_torch) or setup.is_out_of_reach(name):
        return []
    version = same[0].versions[name]
    if conda_package(setup, "torch"):  # No wheel is built against it.
        package = conda_package(setup, name)
        return [conda_install(setup, package, f"={version}", again=True)] if package else []
    index = present.index if present else CPU_INDEX
    if name not in setup.versions:
        return [install(setup, name, [same[0].pin(name)], index)]
    return [reinstall(setup, name, [same[0].pin(name)], index)]


def release_for_this_torch(setup: Setup, name: str) -> list[str]:
    """Install the release of a package that was built for this torch, if the table of releases has one."""
    present = installed_build(setup)
    requirements = releases_for(name, setup.official_torch or ())
    if not (requirements and present) or conda_package(setup, name) or conda_package(setup, "torch"):
        return []
    # PyPI has only a placeholder of mslk, and its xformers from then on need not be for PyPI's torch.
    index = present.own_index if "mslk" in " ".join(requirements) else present.index
    return [reinstall(setup, name, requirements, index)]


def match_companions(setup: Setup) -> list[str]:
    """Reinstall torchvision and torchaudio, where their versions do not go with this torch."""
    same = same_release(setup)
    steps = []
    for name in COMPANIONS:
        if same and name in setup.versions and not same[0].goes_with(name, setup.versions[name]):
            steps += install_matching(setup, name)
    return steps


def restore_wheels(setup: Setup, evidence: str) -> list[str]:
    """Put back each NVIDIA wheel of torch's that is gone, of another version, damaged or overwritten."""
    if conda_package(setup, "torch"):
        return []
    required = {name: wanted for name, wanted in required_by_torch(setup).items() if is_cuda_wheel(name)}
    pins: dict[str, str] = {}
    removed = []
    for name, wanted in required.items():
        rivals = [other for other in _rivals(setup, name) if other not in required]
        if rivals:
            removed += [*rivals, name]
        if rivals or is_damaged(setup, name, evidence) or not is_met(setup, name, wanted):
            pins[name] = name + (str(wanted) or _present_version(setup, name))
    if not pins or any(map(setup.is_out_of_reach, required)):
        return []
    return swap(setup, next(iter(pins)), removed, list(pins.values()), alone=True)


def _present_version(setup: Setup, name: str) -> str:
    return f"=={setup.versions[name]}" if name in setup.versions else ""


def _rivals(setup: Setup, name: str) -> list[str]:
    """Return the builds of the same library for another CUDA that own the same files."""
    others = [other for other in setup.distributions if other != name and without_build(other) == without_build(name)]
    return [other for other in others if libraries_of(setup, other).keys() & libraries_of(setup, name).keys()]
