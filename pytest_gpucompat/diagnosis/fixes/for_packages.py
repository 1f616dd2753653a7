"""Commands for the packages beside torch. A name is printed only if it is in a table here, or in this environment."""

from __future__ import annotations

import re
import shlex
import sysconfig
from pathlib import Path
from typing import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ...binaries.compatibility import cuda_that_dropped, first_cuda_if_newer
from ...matrix.known_libraries import known_library
from ...matrix.requirements import can_be_met, normalise, simplified, without_build
from ...matrix.versions import matches, release
from .for_torch import change_torch, install_matching, is_cuda_wheel, match_companions, release_for_this_torch
from .installers import (
    ask_for_version,
    compile_again,
    conda_install,
    conda_package,
    conda_swap,
    install,
    reinstall,
    swap,
    upgrade,
)
from .setups import Setup
from .torch_builds import COMPANIONS
from .wheels import (
    Origin,
    demands_on,
    has_lost_modules,
    is_met,
    libraries_of,
    origin_of,
    required_by_torch,
    requirements_of,
)

# PyPI has their source, and it builds against torch. Each with what keeps it from downloading a binary instead.
_SOURCE_ON_PYPI = {
    "causal-conv1d": "CAUSAL_CONV1D_FORCE_BUILD=TRUE",
    "flash-attn": "FLASH_ATTENTION_FORCE_BUILD=TRUE",
    "mamba-ssm": "MAMBA_FORCE_BUILD=TRUE",
    **dict.fromkeys("mmcv mmcv-full torch-cluster torch-scatter torch-sparse torch-spline-conv".split(), ""),
}
# PyPI has nothing usable under these names.
_REPOSITORIES = {
    "detectron2": "https://github.com/facebookresearch/detectron2.git",
    "pytorch3d": "https://github.com/facebookresearch/pytorch3d.git",
    "torchsparse": "https://github.com/mit-han-lab/torchsparse.git",
}
# Their releases that have no tag vVERSION. HEAD is for a version number that the main branch has kept for years.
_REVISIONS = {
    ("detectron2", "0.6"): "HEAD",
    ("pytorch3d", "0.7.8"): "V0.7.8",
    ("torchsparse", "2.0.0b0"): "v2.0.0",
    ("torchsparse", "2.1.0"): "HEAD",
}
# They ignore TORCH_CUDA_ARCH_LIST. Each with its first release that compiles for every GPU after sm_90.
_OWN_ARCHITECTURES = {"flash-attn": "2.7.4", "mamba-ssm": "2.2.6"}
# Each release requires the torch that it was built for, so the installer can find the one that fits.
_PIN_TORCH = ("vllm",)
_OTHER_SWITCHES = {"apex": "APEX_CPP_EXT=1 APEX_CUDA_EXT=1"}
# One wheel on PyPI serves every torch and CUDA.
_ONE_WHEEL_FOR_ALL = """accelerate bitsandbytes diffusers einops gradio huggingface-hub librosa lightning matplotlib
    mmengine ninja numba numpy onnx opencv-python pandas peft pillow protobuf pyarrow pydantic pytorch-lightning pyyaml
    safetensors scikit-image scikit-learn scipy sentence-transformers setuptools tensorboard timm tokenizers
    torch-geometric torchmetrics transformers trl ultralytics yapf""".split()
# spconv's wheels on PyPI, by CUDA, with the last Python of each. None has code for a GPU after sm_90.
_SPCONV = {
    "10.2": "3.11",
    "11.3": "3.11",
    "11.7": "3.11",
    "11.8": "3.13",
    "12.1": "3.13",
    "12.4": "3.13",
    "12.6": "3.13",
}
_LAST_PYTHON_OF_NUMPY_1 = "3.12"


def rebuild(setup: Setup, name: str, needs_gpu: bool, is_missing: bool = False) -> list[str]:
    """Compile the installed version again. With `needs_gpu` the fault is in its kernels, so the GPU must be known."""
    if conda_package(setup, name) or (needs_gpu and not (setup.capabilities and setup.cuda)):
        return []
    if any(cuda_that_dropped(sm, setup.cuda) or first_cuda_if_newer(sm, setup.cuda) for sm in setup.capabilities):
        return change_torch(setup) if needs_gpu else []  # This CUDA cannot compile for the GPU.
    if name == "flash-attn" and any(release(sm) < (8, 0) for sm in setup.capabilities):
        return []
    library, source = known_library(name), _source(setup, name)
    switches = _SOURCE_ON_PYPI.get(name, "").split()
    if setup.cuda:
        usual_switch = library.cuda_switch if library else "FORCE_CUDA=1"
        switches += _OTHER_SWITCHES.get(name, usual_switch).split()
    if not source.arguments or not all("=" in switch for switch in switches):
        return []
    variables = dict(switch.split("=", 1) for switch in switches)
    if setup.cuda and setup.capabilities:
        variables["TORCH_CUDA_ARCH_LIST"] = ";".join(setup.capabilities)
        if name == "flash-attn":
            majors = dict.fromkeys(f"{release(sm)[0]}0" for sm in setup.capabilities)
            variables["FLASH_ATTN_CUDA_ARCHS"] = ";".join(majors)
    steps, arguments = _remove_old_objects(source), list(source.arguments)
    # Beside a folder or a repository, the requirement makes the installer refuse a source of another version.
    if "-e" in arguments:
        pass  # An editable install already runs whichever version its folder holds.
    elif _is_too_old_for_the_gpu(setup, name):
        arguments = ["--no-binary", name, f"{name}>={_OWN_ARCHITECTURES[name]}"]
    elif version := _release_of(setup, name):
        arguments.append(f"{name}=={version}")
    elif not is_missing:  # A log need not say which version is installed.
        asking, requirement = ask_for_version(setup, name)
        steps.append(asking)
        arguments.append(requirement)
    elif name in _SOURCE_ON_PYPI:
        arguments.append(name)
    return [*steps, compile_again(setup, name, arguments, variables)]


def _is_too_old_for_the_gpu(setup: Setup, name: str) -> bool:
    """Tell whether no rebuild of this release, or of one whose version is unknown, has code for a GPU after sm_90."""
    has_later_gpu = any(release(sm) > (9, 0) for sm in setup.capabilities)
    return has_later_gpu and release(_release_of(setup, name)) < release(_OWN_ARCHITECTURES.get(name, ""))


def _release_of(setup: Setup, name: str) -> str:
    """Return the installed version without its build, such as +cu121, or "" if it is not known."""
    return setup.versions.get(name, "").partition("+")[0]


def _source(setup: Setup, name: str) -> Origin:
    """Return where a package's source can be had. The arguments are empty if that is not known."""
    origin = origin_of(setup, name)
    if origin and origin.arguments and not origin.is_wheel:
        return origin
    if name in _REPOSITORIES:
        version = _release_of(setup, name)
        revision = _REVISIONS.get((name, version), f"v{version}") if version else "HEAD"
        return Origin([f"git+{_REPOSITORIES[name]}" + ("" if revision == "HEAD" else f"@{revision}")])
    if name not in _SOURCE_ON_PYPI:
        return Origin([])
    return Origin(["--no-binary", name])


def _remove_old_objects(source: Origin) -> list[str]:
    """Remove the objects of an earlier build, which setuptools would reuse even for another torch or GPU."""
    if not source.folder:
        return []
    build = Path(source.folder, "build")
    folders = [*build.glob("lib.linux-*"), *build.glob("temp.linux-*")]
    return [shlex.join(["rm", "-r", *map(str, folders)])] if folders else []


def add_library_opened_by_name(setup: Setup, name: str, evidence: str) -> list[str]:
    """Install the cuBLAS or CUDA runtime that a package opens by name, and put it on the loader's path."""
    opened = re.search(r"opens lib(cublas|cudart)\.so\.(\d\d)\S* by name", evidence)
    if not (opened and setup.prefix):
        return []
    part = "cublas" if opened[1] == "cublas" else "cuda_runtime"
    # From CUDA 13 on, the wheels share one folder, and their names have no suffix.
    if int(opened[2]) < 13:
        wheel, folder = f"nvidia-{part}-cu{opened[2]}", part
    else:
        wheel, folder = f"nvidia-{part}=={opened[2]}.*", f"cu{opened[2]}"
    path = shlex.quote(str(Path(sysconfig.get_path("platlib"), "nvidia", folder, "lib")))
    return [
        install(setup, name, ["--no-deps", wheel.replace("_", "-")]),
        f'export LD_LIBRARY_PATH={path}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"',
    ]


def reinstall_damaged(setup: Setup, name: str) -> list[str]:
    """Install the same build again, for a package whose files are damaged."""
    package, origin = conda_package(setup, name), origin_of(setup, name)
    if package:
        return [conda_install(setup, package, f"={package.version}={package.build}", again=True)]
    if origin and origin.arguments:
        return [reinstall(setup, name, origin.arguments)] if origin.is_wheel else rebuild(setup, name, needs_gpu=False)
    if name in ("torch", *COMPANIONS):
        return install_matching(setup, name)
    if not _is_on_an_index(setup, name):
        return rebuild(setup, name, needs_gpu=False)
    return [reinstall(setup, name, [f"{name}=={setup.versions[name]}"])]


def _is_on_an_index(setup: Setup, name: str) -> bool:
    version = setup.versions.get(name, "")
    if not version or origin_of(setup, name) or name in _REPOSITORIES or name in _OTHER_SWITCHES:
        return False
    # No index has a local version, and `setup.py install` leaves a name that may be a stranger's on PyPI.
    return "+" not in version and name in setup.distributions and bool(setup.distributions[name].read_text("INSTALLER"))


def keep_one(setup: Setup, names: list[str]) -> list[str]:
    """Keep the best of some packages that own the same files. Removing one damages the others, so it is put back."""
    if not all(name in setup.distributions for name in names):
        return []
    required, major = required_by_torch(setup), (setup.cuda or "").partition(".")[0]

    def preference(name: str) -> tuple[bool, bool, bool]:
        for_this_cuda = bool(major and re.search(rf"-cu(da)?{major}(\d|x)?$", name))
        return name in required, for_this_cuda, name.endswith("-gpu") or name != without_build(name)

    best, second = sorted(names, key=preference, reverse=True)[:2]
    if preference(best) == preference(second):
        return []
    pinned = str(required.get(best, ""))
    package, origin = conda_package(setup, best), origin_of(setup, best)
    if pinned:
        return swap(setup, best, names, [best + pinned], alone=True)
    if package:
        return conda_swap(setup, names, package)
    if origin and origin.arguments and origin.is_wheel:
        return swap(setup, best, names, origin.arguments, alone=True)
    if _is_on_an_index(setup, best):
        return swap(setup, best, names, [f"{best}=={setup.versions[best]}"], alone=True)
    return []  # Only a build could bring it back, and that may fail once both are gone.


def spconv_with_cuda(setup: Setup, is_missing: bool = False) -> list[str]:
    """Replace spconv by its wheel for this torch's CUDA."""
    if not setup.cuda or not setup.linux_x86 or any(release(sm) > (9, 0) for sm in setup.capabilities):
        return []
    cudas = [cuda for cuda in _SPCONV if release(cuda) <= release(setup.cuda)]
    if not cudas or (setup.python and matches(setup.python, ">", _SPCONV[cudas[-1]])):
        return []
    # All builds of each share one folder.
    builds = [name for name in setup.distributions if without_build(name) in ("spconv", "cumm")]
    if not setup.prefix and not is_missing:  # A log does not list them.
        builds = ["cumm", "spconv"]
    wheel = f"spconv-cu{cudas[-1].replace('.', '')}"
    if version := _release_of(setup, "spconv"):
        wheel += f"~={version}"  # The builds for later CUDAs exist only for the last patches.
    return swap(setup, "spconv", sorted(builds, reverse=True), [wheel])


def fit_numpy(setup: Setup, culprit: str, evidence: str) -> list[str]:
    """Change numpy so that it fits the compiled modules, or upgrade the culprit where numpy must stay."""
    version = setup.versions.get("numpy")
    if version and release(version) < (2,):
        # A module that was built for a later numpy. The last 1.x also loads whatever was built for 2.
        python_is_supported = matches(setup.python or "3.9", ">=", "3.9")
        if release(version) < (1, 26) and python_is_supported:
            return _constrain(setup, "numpy", ">=1.26,<2")
        return []
    if not (version or "NumPy 1.x" in evidence):
        return []
    allowed = all(wanted.contains("1.26.4") for wanted in demands_on(setup, "numpy").values())
    if allowed and not (setup.python and matches(setup.python, ">", _LAST_PYTHON_OF_NUMPY_1)):
        return _constrain(setup, "numpy", "<2")
    if _may_change(setup, culprit) and culprit != "numpy" and culprit in setup.versions:
        return _constrain(setup, culprit, f">{_release_of(setup, culprit)}")
    return []


def meet_requirements(setup: Setup, name: str) -> list[str]:
    """Install the version of a package that the others here require."""
    demands = demands_on(setup, name)
    if name in required_by_torch(setup):
        demands["torch"] = required_by_torch(setup)[name]
    unmet = [requirer for requirer, wanted in demands.items() if not is_met(setup, name, wanted)]
    if name == "torch":  # Everything else was built for it, so it stays.
        return match_companions(setup)
    its_torch = demands_on(setup, "torch").get(name)
    wants_another_torch = its_torch is not None and not is_met(setup, "torch", its_torch)
    if wants_another_torch and (fitting := release_for_this_torch(setup, name)):
        return fitting
    if wants_another_torch and name in _PIN_TORCH:
        chosen_by_the_installer = ["--only-binary", name, name, *_hold_torch(setup)]
        return [] if conda_package(setup, name) else [install(setup, name, chosen_by_the_installer)]
    if not unmet:
        return []
    wanted = SpecifierSet(",".join(filter(None, map(str, demands.values()))))
    exact = [specifier.version for specifier in wanted if specifier.operator == "==" and "*" not in specifier.version]
    if not all(wanted.contains(version, prereleases=True) for version in exact):
        return []  # They contradict each other.
    return _constrain(setup, name, f"=={exact[0]}" if exact else simplified(wanted))


def meet_own_requirements(setup: Setup, name: str) -> list[str]:
    """Install the versions that a package itself requires of the others here, except of torch."""
    steps = []
    for requirement in requirements_of(setup, name):
        other = normalise(requirement.name)
        if other != "torch" and other in setup.distributions and not is_met(setup, other, requirement.specifier):
            steps += meet_requirements(setup, other)
    return steps


def add_missing(setup: Setup, name: str) -> list[str]:
    """Install a package that is missing, if it is one that we know how to get."""
    if name in ("xformers", "mslk", "torchcodec"):  # A placeholder of mslk counts as missing.
        return release_for_this_torch(setup, name)
    library = known_library(name)
    builds = [other for other in setup.distributions if other == name or (library and known_library(other) is library)]
    # Removing one of two builds that share a folder takes the other's files too.
    if len(builds) == 1 and has_lost_modules(setup, builds[0]):
        return reinstall_damaged(setup, builds[0])
    if name in setup.versions:
        return []
    if name in COMPANIONS:
        return install_matching(setup, name)
    if name in required_by_torch(setup) or (name in _ONE_WHEEL_FOR_ALL and demands_on(setup, name)):
        return meet_requirements(setup, name)
    if name == "spconv":
        return spconv_with_cuda(setup, is_missing=True)
    if name in _ONE_WHEEL_FOR_ALL:
        return [install(setup, name, [name, *_hold_torch(setup)])]
    if demands_on(setup, name) and not library and name not in _SOURCE_ON_PYPI:
        return meet_requirements(setup, name)
    return rebuild(setup, name, needs_gpu=True, is_missing=True)


def install_needed(setup: Setup, needed: Requirement, asker: str) -> list[str]:
    """Install the version that the advice names. If other packages forbid that, upgrade the `asker` that needs it."""
    name = normalise(needed.name)
    if not _may_change(setup, name):
        return []
    if not needed.specifier:
        return upgrade_together(setup, [name])
    if is_met(setup, name, needed.specifier):
        return []
    is_a_downgrade = "<" in str(needed.specifier)
    if is_a_downgrade and name == "transformers" and asker != name and asker in _ONE_WHEEL_FOR_ALL:
        # An earlier transformers brings an earlier huggingface-hub, which breaks the other packages that use that.
        return upgrade_together(setup, [asker])
    wanted = needed.specifier
    if name == "numpy" and matches(setup.versions.get(name, "2"), "<", "2") and wanted.contains("1.26.4"):
        wanted &= SpecifierSet("<2")  # What is compiled here may not load with numpy 2.
    for demand in demands_on(setup, name).values():
        wanted &= demand
    if name == "numpy" and setup.python and matches(setup.python, ">", _LAST_PYTHON_OF_NUMPY_1):
        wanted &= SpecifierSet(">=2")
    if can_be_met(wanted):
        return _constrain(setup, name, simplified(wanted))
    return upgrade_together(setup, [asker]) if is_a_downgrade else []


def upgrade_together(setup: Setup, names: Sequence[str]) -> list[str]:
    """Upgrade those of some packages that may change, whose newest releases are made for each other."""
    names = [name for name in dict.fromkeys(names) if _may_change(setup, name) and not conda_package(setup, name)]
    return [upgrade(setup, names, _hold_torch(setup))] if names else []


def _may_change(setup: Setup, name: str) -> bool:
    """Tell whether any version of a package can come from an index, and leave torch and its extensions working."""
    if setup.is_out_of_reach(name) or origin_of(setup, name):
        return False
    if name in _ONE_WHEEL_FOR_ALL or (name == "mkl" and conda_package(setup, name)):
        return True
    is_pure_python = _is_on_an_index(setup, name) and not libraries_of(setup, name)
    return is_pure_python and not is_cuda_wheel(name)


def _constrain(setup: Setup, name: str, constraint: str) -> list[str]:
    """Install a version of a package within the constraint, with the installer that it came from."""
    package = conda_package(setup, name)
    if package:
        return [conda_install(setup, package, constraint)]
    return [install(setup, name, [name + constraint, *_hold_torch(setup, changed=name)])]


def _hold_torch(setup: Setup, changed: str = "") -> list[str]:
    """Return a requirement that keeps the installer from replacing torch. What torch depends on needs none."""
    if "torch" not in setup.versions or changed in ("numpy", *required_by_torch(setup)):
        return []
    return [f"torch=={_release_of(setup, 'torch')}"]
