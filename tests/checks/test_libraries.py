"""The families of the libraries beside torch, on the CPU. tests/gpu has those that need a GPU."""

import sys

import pytest
from support.faults import CORRUPT
from support.packages import FINE, OF_ANOTHER_TORCH, Package
from support.stack import compile_library, needs

from pytest_gpucompat.checks.side_effects import candidates

RUNTIMES = ("faiss-cpu", "jax-cpu-jit", "jax-cpu-dlpack-torch_first", "numba-cpu-jit", "onnxruntime-cpu")
# A numpy that torch was not built for, as torch itself reports it.
NO_NUMPY = """
    import torch
    def unavailable(*arguments):
        raise RuntimeError("Numpy is not available")
    torch.Tensor.numpy = torch.from_numpy = unavailable
"""
# Like the real cv2, it changes the search path of every process that is spawned after its import.
SETS_THE_PATH = "os.environ['LD_LIBRARY_PATH'] = os.path.dirname(__file__)\n"


@needs("faiss", "jax", "numba", "onnxruntime")
def test_the_runtimes_notice_wrong_numbers(project):
    project.write("corrupt.py", CORRUPT)
    result = project.checks(*(f"gpucompat::{name}" for name in RUNTIMES), "--gpucompat-preload=corrupt")
    assert result.named("failed") == sorted(RUNTIMES)
    assert {result.finding(name)["cause"] for name in RUNTIMES} == {"wrong-result"}


@needs("faiss", "jax", "numba", "onnxruntime")
def test_a_cpu_build_warns_on_a_gpu_and_does_not_pass(project):
    script = """
        import contextlib, pathlib
        from pytest_gpucompat import Run
        from pytest_gpucompat.api.run import Skipped
        from pytest_gpucompat.run.registry import built_in_checks

        for name in ("faiss", "jax", "numba", "onnxruntime"):
            run = Run("cuda:0", 0, 1, pathlib.Path("scratch"), contextlib.nullcontext)
            try:
                next(check for check in built_in_checks() if check.family == name)(run)
            except Skipped:
                print("skipped:", *(f"{each.cause} {each.culprit}" for each in run.warnings))
    """
    result = project.run(sys.executable, project.write("as_on_a_gpu.py", script))
    assert [line for line in result.out.splitlines() if line.startswith("skipped:")] == [
        f"skipped: cpu-only-build {name}" for name in ("faiss", "jax", "numba", "onnxruntime")
    ]


def test_broken_installs(project):
    site = project.folder / "site"
    project.add_path(site)
    Package(site, "mmcv").record("mmcv-lite")
    Package(site, "detectron2")  # A source tree that was never built.
    Package(site, "mmdet", "assert False, 'MMCV==2.2.0 is used but incompatible. Please install mmcv>=2.0, <2.2.'")
    Package(site, "mmpose", "raise ValueError('numpy.dtype size changed, may indicate binary incompatibility')")
    hiding = Package(site, "torch_scatter", "try: load('_scatter_cpu.so')\nexcept OSError: pass")
    hiding.library("_scatter_cpu.so", OF_ANOTHER_TORCH, "-Wl,-z,now")
    # It needs the driver, which a docker build lacks.
    driver = compile_library(project.folder / "stub/libcuda.so.404", FINE, "-Wl,-soname,libcuda.so.404")
    Package(site, "torch_sparse", "load('_spmm_cuda.so')").library("_spmm_cuda.so", FINE, driver)
    for name, init in (("own_ops", "load('_C.so')"), ("late_ops", ""), ("lost_ops", "from . import _C")):
        package = Package(site, name, init)
        package.library("_C.so")
        package.record()
    (site / "lost_ops/_C.so").unlink()
    Package(site, "unbuilt_ops", "from ._C import kernel").record()
    project.write("no_numpy.py", NO_NUMPY)

    broken = {
        "import-mmcv": ("missing-library", "mmcv"),
        "import-detectron2": ("missing-library", "detectron2"),
        "import-mmdet": ("package-mismatch", "mmcv"),
        "import-mmpose": ("numpy-abi", "mmpose"),
        "import-torch_scatter": ("abi-mismatch", "torch-scatter"),
        "import-lost_ops": ("missing-library", "lost-ops"),
        "import-unbuilt_ops": ("missing-library", "unbuilt-ops"),
    }
    names = [*broken, "import-torch_sparse", "import-own_ops", "import-late_ops", "numpy"]
    result = project.checks(*(f"gpucompat::{name}" for name in names), "--gpucompat-preload=no_numpy")
    findings = {name: result.finding(name) for name in result.named("failed")}
    assert findings.pop("numpy-cpu")["cause"] == "numpy-abi"
    assert {name: (each["cause"], each["culprit"]) for name, each in findings.items()} == broken
    assert result.named("skipped") == ["import-torch_sparse"]
    assert [result.rows[name]["details"]["binaries"] for name in result.named("passed")] == [["_C.so"], ["_C.so"]]


def test_a_package_that_breaks_spawned_processes_is_named(project):
    site = project.folder / "site"
    project.add_path(site)
    compile_library(Package(site, "viewer", SETS_THE_PATH).folder / "libc10.so", FINE)
    result = project.checks("gpucompat::side_effects")
    (warning,) = result.rows["side_effects"]["findings"]
    assert (result.code, warning["cause"], warning["culprit"]) == (0, "library-shadowed", "viewer")
    assert "--gpucompat-preload=viewer" in warning["fix"] and "sets LD_LIBRARY_PATH" in result.out


@pytest.mark.slow
def test_only_packages_that_may_affect_the_loader_are_imported(tmp_path, monkeypatch):
    site, work = tmp_path / "site", tmp_path / "work"
    for folder, name in ((site, "setter"), (work, "own_code")):
        Package(folder, name, SETS_THE_PATH)
    (site / "train.py").write_text(SETS_THE_PATH)
    Package(site, "reader", "os.environ.get('LD_LIBRARY_PATH')")
    copy = compile_library(Package(site, "shipper").folder / "lib/libcudnn.so.9", FINE, "-Wl,-soname,libcudnn.so.9")
    compile_library(Package(site, "linker").folder / "core.so", FINE, "-Wl,--no-as-needed", copy)
    Package(site, "after_torch").library("_C.so", FINE, copy)
    monkeypatch.chdir(work)
    monkeypatch.setattr(sys, "path", [str(work), str(site)])
    found = [candidates(gpu=False), candidates(gpu=True)]
    monkeypatch.undo()
    assert found == [["setter"], ["linker", "setter", "shipper"]]
