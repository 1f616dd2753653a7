"""The audit, end to end, on real wheels and on shared objects built here."""

import json
import re
import sys

import pytest
import torch
from support.packages import FINE, OF_ANOTHER_TORCH, Package, needs_nvcc
from support.stack import compile_library, needs, wheels

from pytest_gpucompat.binaries import packages, torch_architectures
from pytest_gpucompat.binaries.architectures import Code
from pytest_gpucompat.binaries.will_it_run import architecture_findings


def audit(project, *arguments, **environ):
    return project.checks("gpucompat::binary", *arguments, **environ)


def told(result, name):
    finding = result.finding(f"binary-{name}")
    return f"{finding['severity']} {finding['cause']}: " + "\n".join([*finding["evidence"], finding["fix"]])


def test_healthy_install_has_no_finding(project):
    result = audit(project)
    assert "binary-torch" in result.named("passed") and "binary-pytest" not in result.rows
    assert [row["id"] for row in result.report["checks"] if row["findings"]] == []
    assert (result.code, result.report["verdict"]) == (0, "cpu-only")


@needs("torch>=2.13", "not cuda", "python<3.12")
@pytest.mark.parametrize(
    "wheel, cause, words",
    [
        (
            "torchtext==0.16.2",
            "abi-mismatch",
            ["libtorchtext.so", "at::_ops::zeros::call", "torch has at::_ops::", "c10::optional for std::"],
        ),
        ("torchtext==0.18.0", "abi-mismatch", ["libtorchtext.so", "pre-C++11 string ABI"]),
        ("torchvision==0.28.0", "missing-library", ["_C.so needs libc10_cuda.so", "is a CPU-only build"]),
        ("torchvision==0.15.2", "missing-library", ["libcudart.so.11.0", "imports all the same"]),
    ],
)
def test_broken_wheels(project, wheel, cause, words):
    name = wheel.partition("==")[0]
    project.add_path(wheels(wheel, wheel))
    result = audit(project)
    assert result.named("failed") == [f"binary-{name}"]
    finding = result.finding(f"binary-{name}")
    assert (finding["cause"], finding["culprit"], finding["confidence"]) == (cause, name, "certain")
    assert [each for each in words if each not in told(result, name) or each not in result.out] == []


def test_search_order_and_symbol_versions(project, tmp_path):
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
    assert audit(project).named("failed") == []
    result = audit(project, LD_LIBRARY_PATH=str(old.parent))
    assert result.named("failed") == ["binary-runpath"]
    assert f"needs GLIBCXX_9.9, which {old} does not define" in told(result, "runpath")
    assert result.finding("binary-runpath")["cause"] == "system-abi"


def test_editable_develop_and_conda_installs(project, tmp_path):
    def broken(site, name):
        package = Package(site, name, "load('_C.so')")
        package.library("_C.so", OF_ANOTHER_TORCH)
        project.add_path(site)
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
    project.write("conftest.py", f"import sys\nsys.prefix = {str(tmp_path / 'conda')!r}")

    assert audit(project).named("failed") == ["binary-developed", "binary-editable", "binary-from-conda"]


@needs("spconv", "not cuda")
def test_cpu_only_builds_fail_once_a_gpu_is_targeted(project):
    for name, source in (("by_design", FINE), ("by_accident", 'char *why = "Not compiled with GPU support";')):
        package = Package(project.folder, name, "load('_C.so')")
        package.library("_C.so", source)
        package.record()
    assert audit(project).named("failed") == []
    result = audit(project, "--gpucompat-target=8.9")
    assert result.named("failed") == ["binary-by-accident", "binary-spconv", "binary-torch"]
    assert "error cpu-only-build" in told(result, "spconv") and "SPCONV_FORCE_BUILD_CUDA=1" in told(result, "spconv")
    assert "FORCE_CUDA=1" in told(result, "by-accident")


@needs_nvcc
def test_architectures_against_targets_and_the_drivers_ptx(project):
    for name, code in (("ampere", "sm_86"), ("ptx", "compute_80"), ("hopper", "sm_90a"), ("nvidia_own", "sm_90a")):
        package = Package(project.folder, name)
        package.device_code("_C.so", code)
        package.record()
    selected = ["-k", "ampere or ptx or hopper or nvidia-own"]
    result = audit(project, *selected, "--gpucompat-target=8.6;8.9+PTX")
    assert result.named("failed") == ["binary-hopper"]
    assert "sm_90a; none of it runs on sm_86" in told(result, "hopper")
    assert 'TORCH_CUDA_ARCH_LIST="8.6;8.9"' in told(result, "hopper")
    assert told(result, "nvidia-own").startswith("warning arch-unsupported")

    project.fake_gpus({"name": "H100", "sm": [9, 0], "mib": 81559}, cuda=11080)
    result = audit(project, *selected)
    assert result.named("failed") == ["binary-ampere", "binary-ptx"]
    assert told(result, "ptx").startswith("error driver-too-old")


@pytest.mark.gpucompat_requires("cuda<11.8")
def test_a_torch_older_than_the_gpu(project):
    assert audit(project, "--gpucompat-target=sm_75").rows["binary-torch"]["findings"] == []
    assert "arch-unsupported" in told(audit(project, "--gpucompat-target=sm_89"), "torch")


def test_two_packages_that_own_one_file_only_warn(project):
    package = Package(project.folder, "nccl_files")
    package.library("libnccl.so.2")
    package.record("nvidia-nccl-cu98")
    package.record("nvidia-nccl-cu99")
    result = audit(project)
    assert result.code == 0 and "WARNING binary-nvidia-nccl-cu98" in result.out
    assert "nvidia-nccl-cu98 1.0 and nvidia-nccl-cu99 1.0 both own" in told(result, "nvidia-nccl-cu98")


def test_a_library_from_elsewhere_than_torchs_wheel(project, tmp_path):
    pinned, stray = (compile_library(tmp_path / folder / "libcudnn.so.9", FINE) for folder in ("wheel", "system"))
    flags = ["-Wl,--no-as-needed,--enable-new-dtags,-rpath,$ORIGIN/wheel", f"-L{pinned.parent}", "-l:libcudnn.so.9"]
    files = [str(compile_library(tmp_path / "libtorch_cuda.so", FINE, *flags))]
    pins = {"libcudnn.so.9": [str(pinned), "nvidia-cudnn-cu13 9.19"]}
    script = f"from pytest_gpucompat.binaries.mixed import *; print(list(stray_findings({files}, {pins})))"
    assert project.run(sys.executable, "-c", script).out == "[]\n"
    shadowed = project.run(sys.executable, "-c", script, LD_LIBRARY_PATH=str(stray.parent))
    assert f"{stray} would be loaded in place of the copy in nvidia-cudnn" in shadowed.out


def test_a_cuda_that_predates_the_gpu_only_warns(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "11.3")
    (finding,) = architecture_findings(packages.Package("torch", "1.12", (), ()), {"8.6": None, "8.9": None})
    assert (finding.cause, finding.severity) == ("arch-unsupported", "warning") and "CUDA 11.8" in finding.fix


@pytest.mark.gpucompat_requires("cuda")
def test_every_architecture_that_torch_lists_passes_quietly(project):
    flags = project.run(sys.executable, "-c", "import torch; print(torch._C._cuda_getArchFlags())").out
    listed = re.findall(r"sm_\d+", flags)
    result = audit(project, "-k", "torch or nvidia", f"--gpucompat-target={','.join(listed)}")
    assert listed and result.code == 0
    assert [row["id"] for row in result.report["checks"] if row["findings"]] == []


@pytest.mark.slow
@needs_nvcc
def test_what_torch_links_in_may_lack_a_listed_architecture(tmp_path, monkeypatch):
    built = Package(tmp_path, "like_torch")
    kernels = built.device_code("libtorch_cuda.so", "sm_75", "sm_80")
    magma = built.device_code("libtorch_cuda_linalg.so", "sm_80")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch_architectures, "_listed", lambda: [Code((7, 5)), Code((8, 0)), Code((9, 0))])

    def findings(name, files, capability):
        return list(architecture_findings(packages.Package(name, "1", tuple(map(str, files)), ()), {capability: None}))

    assert findings("torch", [kernels, magma], "7.5") == []
    assert [each.severity for each in findings("torch", [kernels, magma], "9.0")] == ["error"]
    (volta,) = findings("torch", [kernels, magma], "7.0")
    assert volta.severity == "error" and "a CUDA before 13.0" in volta.fix

    sparse = magma.rename(magma.with_name("libcusparseLt.so.0"))
    assert findings("nvidia-cusparselt-cu13", [sparse], "7.5") == []
    assert [each.severity for each in findings("nvidia-cusparselt-cu13", [sparse], "9.0")] == ["warning"]


@needs_nvcc
def test_ptx_against_a_target_driver(project):
    for name, code in (("machine", "sm_80"), ("ptx", "compute_80")):
        package = Package(project.folder, name)
        package.device_code("_C.so", code)
        package.record()
    for targets in ([], ["--gpucompat-target=8.0"]):
        result = audit(project, "-k", "machine or ptx", "--gpucompat-target-driver=440", *targets)
        assert result.named("failed") == ["binary-ptx"] and "error driver-too-old" in told(result, "ptx")
