"""Causes and experiments, end to end, on faults that really happen in the child processes."""

import shlex
import sys

import pytest
from support.stack import MATRIX, compile_library, needs, wheels

ONE = "inverse-cpu-float32-single"
# Like cuDNN, it is found through the loader's path, which a new process reads afresh.
SCALING_CHECK = """
    import subprocess, sys
    from pytest_gpucompat import check

    @check("scale", params={"size": [3, 4]})
    def scale(run, size):
        if subprocess.call([sys.executable, "-c", "import ctypes; exit(ctypes.CDLL('libscale.so').factor())"]) != 1:
            raise RuntimeError("FIND was unable to find an engine to execute this computation")
        values = run.randn(size)
        run.verify(run.put(values), values)
"""
BREAK_INVERSE = """
import os, torch
real = torch.inverse
def inverse(matrix):
    if {}:
        raise RuntimeError("it broke")
    return real(matrix)
torch.inverse = inverse
"""


@pytest.fixture
def two_copies(project):
    for folder, factor in (("good", 1), ("bad", 2)):
        compile_library(project.folder / folder / "libscale.so", f"int factor() {{ return {factor}; }}")
    project.write("conftest.py", SCALING_CHECK)
    project.environ["LD_LIBRARY_PATH"] = str(project.folder / "good")
    return project.folder / "bad"


def test_a_nested_import_that_shadows_a_library(project, two_copies):
    project.write(
        "vision.py", f"import os\nos.environ['LD_LIBRARY_PATH'] = '{two_copies}:' + os.environ['LD_LIBRARY_PATH']"
    )
    project.write("transforms.py", "import vision\nopen('starts', 'a').write('x')")
    for number in range(8):
        project.write(f"app{number}.py", "import transforms" * (number == 5))
    preloads = [f"--gpucompat-preload=app{number}" for number in range(8)]
    result = project.diagnosed("gpucompat::scale", *preloads, "--gpucompat-diagnose=400")
    assert result.named("failed") == ["scale-cpu-3", "scale-cpu-4"]
    for name in result.rows:
        finding = result.finding(name)
        assert (finding["cause"], finding["culprit"], finding["fix_verified"]) == ("library-shadowed", "vision", True)
        assert f"import app5 -> transforms -> vision set LD_LIBRARY_PATH={two_copies}" in "\n".join(finding["evidence"])
    assert result.out.count("FAILED scale-cpu") == result.out.count("Traceback") == 1
    if not MATRIX.cuda:  # A CUDA torch has its own libraries loaded, which speaks against this cause.
        # The run itself, and one round of experiments: with the remedy and without.
        assert len((project.folder / "starts").read_text()) == 3
    failure = result.out[result.out.index("FAILURES") :]
    order = [
        failure.index(part) for part in ("unable to find", "cause:", "evidence:", "fix:", "reproduce:", "Traceback")
    ]
    assert order == sorted(order) and project.leftovers() == []


def test_an_entry_of_the_loaders_path(project, two_copies):
    path = f"{two_copies}:{project.environ['LD_LIBRARY_PATH']}"
    finding = project.diagnosed("gpucompat::scale-cpu-3", LD_LIBRARY_PATH=path).finding("scale-cpu-3")
    assert (finding["fix"], finding["fix_verified"]) == (f"Take {two_copies} off LD_LIBRARY_PATH.", True)


def test_a_variable_for_debugging(project):
    project.write("patcher.py", BREAK_INVERSE.format("'TORCH_DISTRIBUTED_DEBUG' in os.environ"))
    result = project.diagnosed(f"gpucompat::{ONE}", "--gpucompat-preload=torch,patcher", TORCH_DISTRIBUTED_DEBUG="INFO")
    finding = result.finding(ONE)
    assert finding["fix"].startswith("Unset TORCH_DISTRIBUTED_DEBUG") and finding["fix_verified"]


def test_bisecting_with_no_hint_and_the_command_that_reproduces(project):
    project.write("patcher.py", BREAK_INVERSE.format(True).replace("import os, torch", "import torch"))
    for name, source in {
        "a": "",
        "b": "import torch, helper, patcher, other",
        "c": "",
        "helper": "",
        "other": "",
    }.items():
        project.write(f"{name}.py", source)
    result = project.diagnosed(f"gpucompat::{ONE}", "--gpucompat-preload=a,b,c")
    finding = result.finding(ONE)
    assert (finding["cause"], finding["culprit"], finding["fix_verified"]) == ("unknown", "patcher", True)
    assert finding["fix"].startswith("Do not import b")
    again = project.run(sys.executable, "-m", *shlex.split(result.rows[ONE]["reproduce"]), "--gpucompat-diagnose=0")
    assert again.tally == "1 failed" and "it broke" in again.out


def test_another_import_order(project):
    project.write(
        "early.py",
        "import sys\nif 'torch' not in sys.modules: raise ImportError('libc10.so: cannot open shared object file')",
    )
    finding = project.diagnosed(f"gpucompat::{ONE}", "--gpucompat-preload=early").finding(ONE)
    assert (finding["culprit"], finding["fix"], finding["fix_verified"]) == (
        "early",
        "Import torch before early.",
        True,
    )


def test_a_conftests_change_to_the_environment_without_showing_its_value(project):
    project.write("broken.py", BREAK_INVERSE.format("'API_TOKEN' in os.environ"))
    project.write("conftest.py", "import os\nos.environ['API_TOKEN'] = 'hunter2'")
    result = project.diagnosed(f"gpucompat::{ONE}", "--gpucompat-preload=broken")
    finding = result.finding(ONE)
    assert finding["fix"].startswith("Leave API_TOKEN as it was") and finding["fix_verified"]
    assert "hunter2" not in result.out + str(result.report)


@needs("torch>=2.2")
def test_cudnn_benchmark_off(project):
    project.write(
        "broken.py",
        """
        import torch
        real = torch.nn.Conv3d.forward
        torch.nn.Conv3d.forward = lambda self, x: real(self, x) * (1 + torch.backends.cudnn.benchmark)
        """,
    )
    name = "conv3d_ddp-cpu-bfloat16-benchmark"
    finding = project.diagnosed(f"gpucompat::{name}", "--gpucompat-preload=broken").finding(name)
    assert (finding["cause"], finding["fix_verified"]) == ("wrong-result", True) and "benchmark = False" in finding[
        "fix"
    ]


@pytest.mark.parametrize("failures", [1, 2], ids=["at once", "during the search"])
def test_a_failure_that_goes_away_is_intermittent_and_verifies_no_fix(project, failures):
    count = f"open('calls', 'a').write('x') and os.path.getsize('calls') <= {failures}"
    project.write("flaky.py", BREAK_INVERSE.format(count))
    result = project.diagnosed(f"gpucompat::{ONE}", "--gpucompat-preload=flaky")
    assert (result.code, result.rows[ONE]["intermittent"], result.finding(ONE)["fix_verified"]) == (1, True, False)
    assert "intermittent" in result.out


def test_experiments_keep_to_their_budget(project):
    project.write("broken.py", BREAK_INVERSE.format(True))
    finding = project.diagnosed(f"gpucompat::{ONE}", "--gpucompat-preload=broken", "--gpucompat-diagnose=0.05").finding(
        ONE
    )
    assert not finding["fix_verified"] and "ran out of their 0.05 s" in finding["evidence"][-1]
    assert project.leftovers() == []


@needs("numpy>=2", "torch>=2.13", "not cuda", "python<3.12")
@pytest.mark.parametrize(
    "wheel, cause",
    [("cftime==1.6.2", "numpy-abi"), ("torchtext==0.18.0", "abi-mismatch"), ("torchvision==0.28.0", "missing-library")],
)
def test_preloading_a_broken_wheel(project, wheel, cause):
    name = wheel.partition("==")[0]
    project.add_path(wheels(wheel, wheel))
    result = project.checks("-k", f"{ONE} or binary", f"--gpucompat-preload={name}")
    assert (result.finding(ONE)["cause"], result.finding(ONE)["culprit"]) == (cause, name)


def test_a_misspelt_preload(project):
    assert project.checks(f"gpucompat::{ONE}", "--gpucompat-preload=cvv2").finding(ONE)["cause"] == "missing-package"


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_the_projects_own_failures(project, workers):
    project.write("test_import.py", "import ctypes\nctypes.CDLL('libcudart.so.9.9')")
    project.write(
        "test_it.py",
        """
        import sys
        def test_chain():
            try: raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
            except RuntimeError as error: raise ValueError("the model does not load") from error
        def test_bad_index():
            print("Assertion `srcIndex < srcSelectDimSize` failed.", file=sys.stderr)
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")
        def test_only_quoting():
            print("numpy.dtype size changed", file=sys.stderr)
            assert "CUDA out of memory" in "fine"
        """,
    )
    result = project.pytest("--gpucompat", "-k", "not gpucompat", "--continue-on-collection-errors", *workers)
    causes = sorted(line.split()[1] for line in result.out.splitlines() if line.startswith("  cause:"))
    assert causes == ["arch-unsupported", "missing-library", "not-environment"]
    assert "cause:" not in project.pytest("test_it.py").out
