"""The audit, on real wheels and on shared objects built here. Only what needs a fresh process launches one."""

import functools
import json
import re
import shutil
import sys

import pytest
import torch
from support.packages import FINE, OF_ANOTHER_TORCH, Package, audit_here, needs_nvcc
from support.stack import compile_library, needs, wheels

from pytest_gpucompat.binaries import mixed, packages, will_it_run
from pytest_gpucompat.binaries.compatibility import Code
from pytest_gpucompat.binaries.will_it_run import architecture_findings
from pytest_gpucompat.matrix.hardware import Gpu, Hardware

pytestmark = pytest.mark.slow


@pytest.fixture
def audit(tmp_path, monkeypatch):
    return functools.partial(audit_here, tmp_path, monkeypatch)


def launch_audit(project, *arguments, **environ):
    return project.checks("gpucompat::binary", *arguments, **environ)


def finding_text(result, name):
    finding = result.finding(f"binary-{name}")
    return f"{finding['severity']} {finding['cause']}: " + "\n".join([*finding["evidence"], finding["fix"]])


@needs("torch>=2.13", "not cuda", "python<3.12")
@pytest.mark.parametrize(
    "words_by_wheel",
    [
        {
            "torchtext==0.16.2": [
                "libtorchtext.so",
                "at::_ops::zeros::call",
                "torch has at::_ops::",
                "c10::optional for std::",
            ],
            "torchvision==0.28.0": ["_C.so needs libc10_cuda.so", "is a CPU-only build"],
        },
        {
            "torchtext==0.18.0": ["libtorchtext.so", "pre-C++11 string ABI"],
            "torchvision==0.15.2": ["libcudart.so.11.0", "imports all the same"],
        },
    ],
    ids="-".join,
)
def test_broken_wheels(project, words_by_wheel):
    for wheel in words_by_wheel:
        project.add_path(wheels(wheel, wheel))
    result = launch_audit(project)
    assert result.named("failed") == ["binary-torchtext", "binary-torchvision"]
    causes = {"torchtext": "abi-mismatch", "torchvision": "missing-library"}
    for wheel, phrases in words_by_wheel.items():
        name = wheel.partition("==")[0]
        finding = result.finding(f"binary-{name}")
        assert (finding["cause"], finding["culprit"], finding["confidence"]) == (causes[name], name, "certain")
        for phrase in phrases:
            assert phrase in finding_text(result, name) and phrase in result.out


def test_search_order_and_symbol_versions(project, audit, tmp_path):
    def helper(folder, version):
        script = project.write(f"{folder}/versions", f"{version} {{ global: fine; }};")
        flags = [f"-Wl,--version-script={script}", "-Wl,-soname,libhelper.so"]
        return compile_library(tmp_path / folder / "libhelper.so", FINE, *flags)

    new, old = helper("new", "GLIBCXX_9.9"), helper("old", "GLIBCXX_1.0")
    for name, tags in (("rpath", "disable"), ("runpath", "enable")):
        package = Package(project.folder, name, "load('_C.so')")
        flags = [new, f"-Wl,--{tags}-new-dtags,-rpath,$ORIGIN/../new"]
        package.library("_C.so", "int fine(); int f() { return fine(); }", *flags)
        package.record()
    assert audit().findings == {"rpath": [], "runpath": []}
    # The loader reads this variable only when a process starts.
    result = project.checks("gpucompat::binary-rpath", "gpucompat::binary-runpath", LD_LIBRARY_PATH=str(old.parent))
    assert result.named("failed") == ["binary-runpath"]
    assert f"needs GLIBCXX_9.9, which {old} does not define" in finding_text(result, "runpath")
    assert result.finding("binary-runpath")["cause"] == "system-abi"


def test_editable_develop_and_conda_installs(project, audit, tmp_path, monkeypatch):
    def broken(site, name):
        package = Package(site, name, "load('_C.so')")
        package.library("_C.so", OF_ANOTHER_TORCH)
        monkeypatch.syspath_prepend(site)
        return package

    broken(tmp_path / "develop", "developed")
    project.write("develop/developed.egg-info/PKG-INFO", "Name: developed\nVersion: 1.0\n")
    project.write("develop/developed.egg-info/top_level.txt", "developed\n")

    broken(tmp_path / "src", "editable_module")
    project.write("_editable.pth", str(tmp_path / "src"))
    project.write("editable-1.0.dist-info/METADATA", "Name: editable\nVersion: 1.0\n")
    project.write("editable-1.0.dist-info/RECORD", "_editable.pth,,\n")
    project.write("editable-1.0.dist-info/direct_url.json", '{"dir_info": {"editable": true}}')

    conda = broken(tmp_path / "conda/lib/site-packages", "from_conda")
    files = [str(path.relative_to(tmp_path / "conda")) for path in conda.folder.iterdir()]
    project.write("conda/conda-meta/x.json", json.dumps({"name": "from-conda", "version": "1", "files": files}))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))

    assert audit().failed == ["developed", "editable", "from-conda"]


@needs("spconv", "not cuda")
def test_cpu_only_builds_fail_once_a_gpu_is_targeted(project, audit):
    for name, source in (("by_design", FINE), ("by_accident", 'char *why = "Not compiled with GPU support";')):
        package = Package(project.folder, name, "load('_C.so')")
        package.library("_C.so", source)
        package.record()
    assert audit().findings == {"by-accident": [], "by-design": []}
    result = launch_audit(project, "--gpucompat-target=8.9")
    assert result.named("failed") == ["binary-by-accident", "binary-spconv", "binary-torch"]
    assert "error cpu-only-build" in finding_text(result, "spconv")
    assert "SPCONV_FORCE_BUILD_CUDA=1" in finding_text(result, "spconv")
    assert "FORCE_CUDA=1" in finding_text(result, "by-accident")


@needs_nvcc
@pytest.mark.any_version
def test_architectures_against_targets_and_the_drivers_ptx(audit, tmp_path):
    for name, code in (("ampere", "sm_86"), ("ptx", "compute_80"), ("hopper", "sm_90a")):
        package = Package(tmp_path, name)
        library = package.device_code("_C.so", code)
        package.record()
    from_nvidia = Package(tmp_path, "nvidia_own")
    shutil.copy(library, from_nvidia.folder)
    from_nvidia.record()

    result = audit(targets=("8.6", "8.9"))
    assert result.failed == ["hopper"]
    assert "sm_90a; none of it runs on sm_86" in result.text("hopper")
    assert 'TORCH_CUDA_ARCH_LIST="8.6;8.9"' in result.text("hopper")
    assert result.text("nvidia-own").startswith("warning arch-unsupported")

    result = audit(hardware=Hardware((Gpu(0, "H100", "GPU-0", "9.0"),), driver_cuda="11.8"))
    assert result.failed == ["ampere", "ptx"]
    assert result.text("ptx").startswith("error driver-too-old")


@pytest.mark.gpucompat_requires("cuda<11.8")
def test_a_torch_older_than_the_gpu(audit):
    assert audit(also=["torch"], targets=["7.5"]).findings == {"torch": []}
    assert "arch-unsupported" in audit(also=["torch"], targets=["8.9"]).text("torch")


def test_two_packages_that_own_one_file_only_warn(audit, tmp_path):
    package = Package(tmp_path, "nccl_files")
    package.library("libnccl.so.2")
    package.record("nvidia-nccl-cu98")
    package.record("nvidia-nccl-cu99")
    result = audit()
    assert result.failed == [] and result.text("nvidia-nccl-cu98").startswith("warning")
    assert "nvidia-nccl-cu98 1.0 and nvidia-nccl-cu99 1.0 both own" in result.text("nvidia-nccl-cu98")


def test_a_library_from_elsewhere_than_torchs_wheel(tmp_path, monkeypatch):
    pinned, stray = (compile_library(tmp_path / folder / "libcudnn.so.9", FINE) for folder in ("wheel", "system"))
    flags = ["-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN/wheel", f"-L{pinned.parent}", "-l:libcudnn.so.9"]
    files = [str(compile_library(tmp_path / "libtorch_cuda.so", FINE, *flags))]
    pins = {"libcudnn.so.9": [str(pinned), "nvidia-cudnn-cu13 9.19"]}
    monkeypatch.setattr(mixed, "loaded_libraries", list)  # This process may have a real cuDNN.
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert list(mixed.stray_findings(files, pins)) == []
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stray.parent))
    (finding,) = mixed.stray_findings(files, pins)
    assert finding.evidence == [f"{stray} would be loaded in place of the copy in nvidia-cudnn-cu13 9.19"]


def test_a_cuda_that_predates_the_gpu_only_warns(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "11.3")
    (finding,) = architecture_findings(packages.Package("torch", "1.12", (), ()), {"8.6": None, "8.9": None})
    assert (finding.cause, finding.severity) == ("arch-unsupported", "warning") and "CUDA 11.8" in finding.fix


@pytest.mark.gpucompat_requires("cuda")
def test_every_architecture_that_torch_lists_passes_quietly(project):
    flags = project.run(sys.executable, "-c", "import torch; print(torch._C._cuda_getArchFlags())").out
    listed = re.findall(r"sm_\d+", flags)
    result = launch_audit(project, "-k", "torch or nvidia", f"--gpucompat-target={','.join(listed)}")
    assert listed and result.code == 0
    assert [row["id"] for row in result.report["checks"] if row["findings"]] == []


@needs_nvcc
@pytest.mark.any_version
def test_what_torch_links_in_may_lack_a_listed_architecture(tmp_path, monkeypatch):
    built = Package(tmp_path, "like_torch")
    kernels = built.device_code("libtorch_cuda.so", "sm_75", "sm_80")
    magma = built.device_code("libtorch_cuda_linalg.so", "sm_80")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(will_it_run, "_listed_by_torch", lambda: [Code((7, 5)), Code((8, 0)), Code((9, 0))])

    def findings(name, files, capability):
        return list(architecture_findings(packages.Package(name, "1", tuple(map(str, files)), ()), {capability: None}))

    assert findings("torch", [kernels, magma], "7.5") == []
    assert [finding.severity for finding in findings("torch", [kernels, magma], "9.0")] == ["error"]
    (volta,) = findings("torch", [kernels, magma], "7.0")
    assert volta.severity == "error" and "a CUDA before 13.0" in volta.fix

    sparse = magma.rename(magma.with_name("libcusparseLt.so.0"))
    assert findings("nvidia-cusparselt-cu13", [sparse], "7.5") == []
    assert [finding.severity for finding in findings("nvidia-cusparselt-cu13", [sparse], "9.0")] == ["warning"]


@needs_nvcc
@pytest.mark.any_version
def test_ptx_against_a_target_driver(project, audit):
    for name, code in (("machine", "sm_80"), ("ptx", "compute_80")):
        package = Package(project.folder, name)
        package.device_code("_C.so", code)
        package.record()
    result = launch_audit(project, "-k", "machine or ptx", "--gpucompat-target-driver=440")
    assert result.named("failed") == ["binary-ptx"] and "error driver-too-old" in finding_text(result, "ptx")
    with_target = audit(driver="440", targets=["8.0"])
    assert with_target.failed == ["ptx"] and "error driver-too-old" in with_target.text("ptx")
