import json
import shlex
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
from support.stack import MATRIX

from pytest_gpucompat.binaries.compatibility import first_driver
from pytest_gpucompat.diagnosis.explaining import explain_log
from pytest_gpucompat.diagnosis.fixes import with_commands
from pytest_gpucompat.diagnosis.fixes.setups import Setup, setup_of_log
from pytest_gpucompat.diagnosis.fixes.torch_builds import builds, nearest_build
from pytest_gpucompat.diagnosis.fixes.wheels import truncated_libraries
from pytest_gpucompat.diagnosis.text.logs import read_log
from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.model.words import DeviceKind, Outcome
from pytest_gpucompat.processes.jobs import JobResult, Startup
from pytest_gpucompat.run.plan import cases_of
from pytest_gpucompat.run.registry import all_checks
from pytest_gpucompat.run.runner import CheckRunner

PIP = "python -m pip"
AGAIN = f"{PIP} install --force-reinstall --no-deps --no-cache-dir"
INDEX = "--index-url https://download.pytorch.org/whl/"
NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device"


def steps_of(finding):
    assert len(finding.commands) <= 1
    return [step for command in finding.commands for step in command.split(" &&\n")]


def swapped(removed, requirements, index="", alone=False):
    fetching = "--no-deps --no-cache-dir " if alone else ""
    installing = "--force-reinstall --no-deps " if alone else ""
    return [
        "new_wheels=$(mktemp -d)",
        f'{PIP} wheel --prefer-binary --wheel-dir "$new_wheels" {fetching}{requirements} {index}'.strip(),
        f"{PIP} uninstall -y {removed}",
        f'{PIP} install --no-index --find-links "$new_wheels" {installing}{requirements}',
        'rm -r "$new_wheels"',
    ]


class Environment:
    """Installers' records, with torch 2.9.1 from PyPI on an sm_89 GPU."""

    def __init__(self, prefix):
        self.prefix, self.distributions = prefix, {}
        self.add("torch", "2.9.1", "nvidia-nccl-cu12==2.27.5", "cuda-toolkit[cupti]==12.8.1", "sympy>=1.13")
        self.add("cuda-toolkit", "12.8.1", 'nvidia-cupti==12.8.*; extra == "cupti"', 'nvidia-npp; extra == "npp"')
        self.add("nvidia-nccl-cu12", "2.27.5", library="libnccl.so.2")
        self.add("nvidia-cupti", "12.8.90", library="libcupti.so.12")
        self.add("sympy", "1.14.0")

    def add(self, name, version, *requires, installer="pip", library=None, origin=None):
        info = self.prefix / f"{name}-{version}.dist-info"
        info.mkdir(exist_ok=True)
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
        (info / "METADATA").write_text("\n".join(lines))
        (info / "INSTALLER").write_text(f"{installer}\n")
        if library:
            (self.prefix / library).write_text("whole")
            (info / "RECORD").write_text(f"{library},,5\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))
        self.distributions[name] = metadata.PathDistribution(info)

    def commands(self, cause, culprit, evidence="", confidence="certain", **changes):
        versions = {name: each.version for name, each in self.distributions.items()}
        facts = {"torch": versions["torch"], "cuda": "12.8", "python": "3.11.7", "capabilities": ("8.9",)}
        facts.update(driver=570, versions=versions, distributions=self.distributions, prefix=str(self.prefix))
        setup = Setup(**{**facts, **changes})
        found = Finding(cause, culprit=culprit, evidence=[evidence], confidence=confidence)
        return steps_of(with_commands([found], setup)[0])


@pytest.fixture
def here(tmp_path):
    return Environment(tmp_path)


def commands_for_log(tmp_path, *lines):
    (tmp_path / "log").write_text("\n".join(lines) + "\n")
    reading = read_log(str(tmp_path / "log"))
    return [
        line for each in with_commands(explain_log(reading), setup_of_log(reading.machine)) for line in steps_of(each)
    ]


def test_the_table_is_whole():
    releases = list(dict.fromkeys(build.torch for build in builds()))
    assert releases == sorted(releases)
    assert [build.torch for build in builds() if build.on_pypi] == releases
    assert all(build.least_driver == first_driver(build.cuda) for build in builds())


@pytest.mark.parametrize(
    ("torch", "cuda", "python", "capabilities", "driver", "expected"),
    [
        ("2.1.0", "12.1", "3.10", "12.0", 575, "2.7.1 12.8"),
        ("2.1.0", "12.1", "3.8", "12.0", 575, None),
        ("1.9.1", "10.2", "3.8", "8.6", 535, "1.9.1 11.1"),
        ("1.12.1", "10.2", "3.9", "9.0", 535, "2.0.1 11.8"),
        ("2.14.1", "13.0", "3.12", "6.1", 580, "2.14.1 12.6"),
        ("2.14.1", "13.0", "3.12", "12.0", 570, "2.11.0 12.8"),
        ("2.11.0", "13.0", "3.12", "7.0 12.0", 580, "2.10.0 12.8"),
        ("2.9.1", "12.8", "3.11", "8.0", 470, "2.7.1 11.8"),
        ("2.9.1", "12.8", "3.11", "6.1 12.0", 580, None),
        ("2.9.1+cpu", None, "3.11", "9.0", 580, "2.9.1 12.8"),
        ("2.9.1+cpu", None, "3.11", "", 580, None),
        ("2.14.1", "13.0", "3.12", "", 535, "2.14.1 12.6"),
        ("2.14.1", "13.0", "3.12", "", 570, "2.11.0 12.8"),
        ("2.99.0", "13.0", "3.12", "6.1", 580, None),
        ("2.8.0a0+nv25.06", "12.9", "3.12", "6.1", 580, None),
        ("2.8.0+rocm6.4", None, "3.12", "6.1", 580, None),
    ],
)
def test_the_nearest_build(torch, cuda, python, capabilities, driver, expected):
    build = nearest_build(Setup(torch, cuda, not cuda, python, tuple(capabilities.split()), driver))
    assert (build and f"{build.versions['torch']} {build.cuda}") == expected


def test_torch_goes_with_its_companions_and_wheels(here):
    here.add("torchvision", "0.24.1")
    here.add("nvidia-ml-py", "13.0")
    assert here.commands("arch-unsupported", "torch", capabilities=("6.1",)) == swapped(
        "torch torchvision nvidia-cupti nvidia-nccl-cu12 cuda-toolkit",
        "torch==2.9.1 torchvision==0.24.1",
        f"{INDEX}cu126",
    )
    assert here.commands("arch-unsupported", None) == []
    assert here.commands("arch-unsupported", "torch", capabilities=("6.1",), linux_x86=False) == []


def test_a_cpu_build_cannot_come_back(here):
    here.add("torch", "2.9.1+cpu")
    assert here.commands("cpu-only-build", "torch", cuda=None, cpu_torch=True) == swapped(
        "torch", "torch==2.9.1 'torch!=2.9.1+cpu'"
    )


def test_a_companion_comes_from_the_index_of_torch(here):
    here.add("torchvision", "0.20.1", "torch==2.5.1")
    assert here.commands("abi-mismatch", "torchvision") == [f"{AGAIN} torchvision==0.24.1"]
    assert here.commands("package-mismatch", "torch", cuda="12.6") == [f"{AGAIN} torchvision==0.24.1 {INDEX}cu126"]
    assert here.commands("missing-package", "torchaudio") == [f"{PIP} install torchaudio==2.9.1"]


def test_a_companion_that_serves_later_torch_may_be_a_later_patch(here):
    here.add("torch", "2.14.1")
    here.add("torchvision", "0.29.2")
    here.add("torchaudio", "2.11.0")
    assert here.commands("abi-mismatch", "torchaudio", cuda="13.2") == [f"{AGAIN} 'torchaudio~=2.11.0' {INDEX}cu132"]
    assert here.commands("package-mismatch", "torch", cuda="13.0") == []


def test_each_installer_gets_its_own_words(here):
    here.add("numpy", "2.1.0", installer="uv")
    python = "/my envs/bin/python"
    assert here.commands("numpy-abi", "cv2", executable=python) == [f"uv pip install --python '{python}' 'numpy<2'"]
    here.add("numpy", "2.1.0", installer="conda")
    (here.prefix / "conda-meta").mkdir()
    (here.prefix / "conda-meta/numpy-2.1.0-py311_0.json").write_text('{"channel": "conda-forge"}')
    (here.prefix / "conda-meta/history").write_text("# cmd: /usr/bin/micromamba create -p x\n")
    assert here.commands("numpy-abi", "cv2") == [f"micromamba install -y -p {here.prefix} -c conda-forge 'numpy<2'"]


def test_numpy_stays_where_others_need_it(here):
    here.add("numpy", "2.1.0")
    here.add("pandas", "2.0.3")
    upgrade = [f"{PIP} install 'pandas>2.0.3' torch==2.9.1"]
    assert here.commands("numpy-abi", "pandas", python="3.13.1") == upgrade
    here.add("scipy", "1.18.0", "numpy>=2")
    assert here.commands("numpy-abi", "pandas") == upgrade


def test_wheels_of_torch_are_put_back(here):
    missing = ("missing-library", None, "libcupti.so.12: cannot open shared object file")
    assert here.commands(*missing) == []
    (here.prefix / "libcupti.so.12").unlink()
    assert here.commands(*missing) == [f"{AGAIN} 'nvidia-cupti==12.8.*'"]
    del here.distributions["nvidia-cupti"]
    assert here.commands(*missing) == [f"{AGAIN} 'nvidia-cupti==12.8.*'"]
    assert here.commands("missing-library", None, "libGL.so.1: cannot open shared object file") == []


def test_both_owners_of_a_file_go_and_one_comes_back(here):
    here.add("nvidia-nccl-cu13", "2.30.7", library="libnccl.so.2")
    for cause, culprit in [("library-shadowed", "nvidia-nccl-cu13, nvidia-nccl-cu12"), ("abi-mismatch", "torch")]:
        assert here.commands(cause, culprit, "libtorch_cuda.so: undefined symbol: ncclCommShrink") == swapped(
            "nvidia-nccl-cu13 nvidia-nccl-cu12", "nvidia-nccl-cu12==2.27.5", alone=True
        )
    here.add("onnxruntime", "1.20.0")
    here.add("onnxruntime-gpu", "1.19.0")
    assert here.commands("cpu-only-build", "onnxruntime, onnxruntime-gpu") == swapped(
        "onnxruntime onnxruntime-gpu", "onnxruntime-gpu==1.19.0", alone=True
    )


def test_conda_downloads_before_anything_is_removed(here):
    here.add("faiss-cpu", "1.8.0")
    here.add("faiss-gpu", "1.8.0", installer="conda")
    (here.prefix / "conda-meta").mkdir()
    (here.prefix / "conda-meta/faiss-gpu-1.8.0-h1_0.json").write_text("{}")
    put_back = f"conda install -y -p {here.prefix} --force-reinstall faiss-gpu=1.8.0=h1_0"
    assert here.commands("library-shadowed", "faiss-cpu, faiss-gpu") == [
        f"{put_back} --download-only",
        f"conda remove -y -p {here.prefix} --force faiss-gpu",
        f"{PIP} uninstall -y faiss-cpu",
        put_back,
    ]


def test_a_rebuild_starts_from_where_the_package_came_from(here):
    start = f"FORCE_CUDA=1 TORCH_CUDA_ARCH_LIST='8.9;9.0' {AGAIN} --no-build-isolation"
    source = here.prefix / "my ops"
    (source / "build/temp.linux-x86_64").mkdir(parents=True)
    here.add("own", "1.0", origin={"url": source.as_uri(), "dir_info": {"editable": True}})
    here.add("detectron2", "0.6", origin={"url": "https://x.test/d", "vcs_info": {"vcs": "git", "commit_id": "ab"}})
    here.add("torch-scatter", "2.1.2+pt21cu121")
    here.add("private", "1.0")

    def rebuild(name):
        return here.commands("arch-unsupported", name, capabilities=("8.9", "9.0"))

    assert rebuild("own") == [f"rm -r '{source}/build/temp.linux-x86_64'", f"{start} -e '{source}'"]
    assert rebuild("detectron2") == [f"{start} git+https://x.test/d@ab detectron2==0.6"]
    here.add("pytorch3d", "0.7.4")
    assert rebuild("pytorch3d")[0].endswith("/pytorch3d.git@v0.7.4 pytorch3d==0.7.4")
    assert rebuild("torch_scatter") == [f"{start} --no-binary torch-scatter torch-scatter==2.1.2"]
    assert rebuild("private") == []


def test_cpu_spconv_gives_way_to_the_build_for_this_cuda(here):
    here.add("spconv", "2.3.8")
    here.add("cumm", "0.7.11")
    assert here.commands("cpu-only-build", "spconv") == swapped("spconv cumm", "'spconv-cu126~=2.3.8'")
    assert here.commands("cpu-only-build", "spconv", capabilities=("12.0",)) == []


def test_requirements_are_met_unless_they_contradict(here):
    here.add("protobuf", "5.0")
    here.add("tensorboard", "2.0", "protobuf>=3,<4")
    assert here.commands("package-mismatch", "protobuf") == [f"{PIP} install 'protobuf<4,>=3' torch==2.9.1"]
    here.add("other", "1.0", "protobuf==5.0")
    assert here.commands("package-mismatch", "protobuf") == []


def test_torch_stays_and_the_package_that_pins_another_changes(here):
    here.add("vllm", "0.6.0", "torch==2.4.0")
    assert here.commands("package-mismatch", "vllm") == [f"{PIP} install --only-binary vllm vllm torch==2.9.1"]


@pytest.mark.parametrize("cause", ["package-mismatch", "abi-mismatch"])
def test_xformers_gets_the_release_for_this_torch_and_no_rebuild(here, cause):
    here.add("xformers", "0.0.28", "torch==2.4.1")
    assert here.commands(cause, "xformers") == [f"{AGAIN} xformers==0.0.33.post2"]
    here.add("torch", "2.14.1")
    assert here.commands(cause, "xformers", cuda="13.0") == [f"{AGAIN} 'xformers>=0.0.36' 'mslk>0.0.0' {INDEX}cu130"]


def test_a_release_with_fixed_architectures_is_not_rebuilt_for_a_later_gpu(here):
    here.add("flash-attn", "2.6.3")
    (same,) = here.commands("arch-unsupported", "flash-attn")
    (later,) = here.commands("arch-unsupported", "flash-attn", capabilities=("12.0",))
    assert same.endswith("flash-attn==2.6.3") and later.endswith("'flash-attn>=2.7.4'")
    assert "FLASH_ATTN_CUDA_ARCHS=120 " in later


def test_conda_is_told_the_channel_that_a_package_came_from(here):
    here.add("torch", "2.4.1", installer="conda")
    here.add("torchvision", "0.18.0", installer="conda")
    (here.prefix / "conda-meta").mkdir()
    for record in ("pytorch-2.4.1-h1_0", "torchvision-0.18.0-h1_0"):
        (here.prefix / f"conda-meta/{record}.json").write_text(
            '{"channel": "https://conda.anaconda.org/pytorch/linux-64"}'
        )
    (command,) = here.commands("abi-mismatch", "torchvision", cuda="12.1")
    assert command.endswith("-c pytorch -c nvidia --force-reinstall torchvision=0.19.1")


def test_an_unsupported_build_is_recognised_and_never_advised(here):
    here.add("torchvision", "0.20.1")
    assert here.commands("abi-mismatch", "torchvision", cuda="12.9") == [f"{AGAIN} torchvision==0.24.1 {INDEX}cu129"]
    assert nearest_build(Setup("2.9.1", "12.8", False, "3.12", ("12.1",), 575)).versions["torch"] == "2.8.0"


def test_a_version_that_others_forbid_gives_way_to_an_upgrade_of_the_asker(here):
    here.add("huggingface-hub", "0.36.0", installer="uv")
    here.add("diffusers", "0.25.0", "huggingface-hub>=0.20", installer="uv")
    evidence = "the version to install: huggingface-hub<0.26"
    (hold,) = here.commands("package-mismatch", "diffusers", evidence)
    assert hold.endswith("'huggingface-hub<0.26,>=0.20' torch==2.9.1")
    here.add("transformers", "4.57.1", "huggingface-hub>=0.34")
    (upgrade,) = here.commands("package-mismatch", "diffusers", evidence)
    assert upgrade.endswith("--upgrade-package=diffusers diffusers torch==2.9.1")


def test_a_named_version_does_not_break_the_other_packages(here):
    here.add("numpy", "1.24.4")
    here.add("transformers", "5.0.0")
    assert here.commands("package-mismatch", "numpy", "the version to install: numpy>=1.25") == [
        f"{PIP} install 'numpy<2,>=1.25'"
    ]
    assert here.commands("package-mismatch", "trl", "the version to install: transformers<4.39") == [
        f"{PIP} install --upgrade trl torch==2.9.1"
    ]


def test_a_library_that_is_opened_by_name_is_also_put_on_the_loaders_path(here):
    here.add("ctranslate2", "4.6.0")
    install, export = here.commands("missing-library", "ctranslate2", "lib.so opens libcublas.so.12 by name")
    assert install == f"{PIP} install --no-deps nvidia-cublas-cu12"
    assert export.startswith("export LD_LIBRARY_PATH=") and "/nvidia/cublas/lib" in export


def test_a_package_that_refuses_its_dependency_gets_the_tightest_range_of_it(here):
    here.add("model", "2.0", "core>=2.1,<4")
    here.add("other", "1.0", "core>=1,<3")
    here.add("core", "1.5")
    assert here.commands("package-mismatch", "model") == [f"{PIP} install 'core<3,>=2.1' torch==2.9.1"]


def test_a_build_whose_files_went_with_its_twin_is_put_back_and_gets_no_new_twin(here):
    here.add("opencv-python-headless", "4.10.0.84")
    (here.prefix / "opencv-python-headless-4.10.0.84.dist-info/RECORD").write_text("cv2/__init__.py,,5\n")
    assert here.commands("missing-package", "cv2") == [f"{AGAIN} opencv-python-headless==4.10.0.84"]


def test_pure_python_that_torch_requires_is_upgraded_with_torch_held(here):
    here.add("mpmath", "1.4", library="libmp.so")
    assert here.commands("package-mismatch", "mpmath", "it is sympy that asks for this") == [
        f"{PIP} install --upgrade sympy torch==2.9.1"
    ]


def test_a_guess_gets_a_command_only_if_the_package_of_its_module_is_known_to_be_the_wrong_version(here):
    here.add("parser-runtime", "4.13")
    (here.prefix / "parser-runtime-4.13.dist-info/top_level.txt").write_text("parser4")
    (here.prefix / "parser-runtime-4.13.dist-info/RECORD").write_text("parser4/__init__.py,,5\n")
    assert here.commands("package-mismatch", "parser4", confidence="possible") == []
    here.add("settings", "2.3", "parser-runtime==4.9.*")
    assert here.commands("package-mismatch", "parser4", confidence="possible") == [
        f"{PIP} install 'parser-runtime==4.9.*' torch==2.9.1"
    ]


def test_a_fix_that_was_verified_gets_no_command():
    verified = Finding("missing-package", culprit="timm", fix_verified=True)
    assert with_commands([verified], Setup()) == [verified]


def test_a_log_needs_to_say_enough(tmp_path):
    machine = ["PyTorch version: 2.1.0+cu121", "Python version: 3.10.4", "GPU 0: NVIDIA GeForce RTX 5090"]
    assert commands_for_log(tmp_path, *machine, NO_KERNEL) == swapped("torch", "torch==2.7.1", f"{INDEX}cu128")
    assert commands_for_log(tmp_path, *machine[:2], NO_KERNEL) == []
    assert commands_for_log(tmp_path, *machine, "Architecture: aarch64", NO_KERNEL) == []


def test_a_log_cannot_choose_what_is_installed(tmp_path):
    missing = "ModuleNotFoundError: No module named '{}'"
    assert commands_for_log(tmp_path, missing.format("sklearn")) == [f"{PIP} install scikit-learn"]
    assert commands_for_log(tmp_path, "[pip3] stranger==1.0", missing.format("stranger")) == []
    causes = "abi-mismatch corrupt-binary cpu-only-build library-shadowed missing-package numpy-abi package-mismatch"
    for culprit in (
        "stranger",
        "stranger, stranger-gpu",
        "$(stranger)",
        "torch; stranger",
        "--stranger",
        "nvidia-stranger",
    ):
        setup = Setup("2.9.1", "12.8", capabilities=("8.9",), versions={culprit: "1.0", "numpy": "2.0"})
        findings = with_commands([Finding(cause, culprit=culprit) for cause in causes.split()], setup)
        assert "stranger" not in shlex.join(line for each in findings for line in each.commands)


def test_a_library_that_is_shorter_than_its_record_and_unreadable_is_named(here):
    setup = Setup(distributions=here.distributions)
    assert truncated_libraries(setup) == []
    (here.prefix / "libnccl.so.2").write_bytes(b"\x7fELF")
    [found] = truncated_libraries(setup)
    assert here.commands(found.cause, found.culprit, found.evidence[0]) == [f"{AGAIN} nvidia-nccl-cu12==2.27.5"]


def test_a_run_gives_the_commands_of_its_own_environment(tmp_path):
    declared = Finding("missing-package", culprit="ultralytics")
    failed = JobResult(Outcome.FAILED, "no ultralytics", findings=[declared])
    [case] = [each for each in cases_of(all_checks(MATRIX, []), DeviceKind.CPU, MATRIX) if each.name == "numpy-cpu"]
    startup = Startup.like_this_process(tmp_path, (), 10)
    suite = CheckRunner(
        SimpleNamespace(run=lambda jobs, gpus: [(job, failed) for job in jobs]), MATRIX, startup, "host", str
    )
    [(_, [row])] = suite.run([case])
    [command] = row.findings[0].commands
    assert {sys.executable, "install", "ultralytics"} <= set(shlex.split(command))
