"""What only real child processes show of the diagnosis. test_experiments.py has the policy of the experiments."""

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
FAILING_CHECK = """
import os
from pytest_gpucompat import check

@check("picky")
def picky(run):
    if {}:
        raise RuntimeError("it broke")
    values = run.randn(3)
    run.verify(run.put(values), values)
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


@pytest.mark.any_version
def test_the_import_at_fault_within_a_preload_and_the_command_that_reproduces(project):
    project.write("conftest.py", FAILING_CHECK.format("hasattr(os, 'patched')"))
    project.write("patcher.py", "import os\nos.patched = True")
    project.write("app.py", "import patcher")
    result = project.diagnosed("gpucompat::picky", "--gpucompat-preload=app")
    finding = result.finding("picky-cpu")
    assert (finding["cause"], finding["culprit"], finding["fix_verified"]) == ("unknown", "patcher", True)
    assert finding["fix"].startswith("Do not import app")
    command = shlex.split(result.rows["picky-cpu"]["reproduce"])
    again = project.run(sys.executable, "-m", *command, "--gpucompat-diagnose=0")
    assert again.tally == "1 failed" and "it broke" in again.out


@pytest.mark.any_version
def test_a_conftests_change_to_the_environment_without_showing_its_value(project):
    check = FAILING_CHECK.format("'API_TOKEN' in os.environ")
    project.write("conftest.py", check + "def pytest_configure():\n    os.environ['API_TOKEN'] = 'hunter2'\n")
    result = project.diagnosed("gpucompat::picky")
    finding = result.finding("picky-cpu")
    assert finding["fix"].startswith("Leave API_TOKEN as it was") and finding["fix_verified"]
    assert "hunter2" not in result.out + str(result.report)


@pytest.mark.any_version
def test_an_intermittent_failure_is_reported_as_one(project):
    project.write("conftest.py", FAILING_CHECK.format("not os.path.exists('ran') and open('ran', 'w')"))
    result = project.diagnosed("gpucompat::picky")
    assert result.code == 1 and result.rows["picky-cpu"]["intermittent"] and "intermittent" in result.out


@pytest.mark.any_version
def test_experiments_keep_to_their_budget(project):
    project.write("conftest.py", FAILING_CHECK.format(True))
    finding = project.diagnosed("gpucompat::picky", "--gpucompat-diagnose=0.05").finding("picky-cpu")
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
    project.stub_torch()
    assert project.checks(f"gpucompat::{ONE}", "--gpucompat-preload=cvv2").finding(ONE)["cause"] == "missing-package"


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_the_projects_own_failures(project, workers):
    project.stub_torch()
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
    if not workers:
        assert "cause:" not in project.pytest("test_it.py").out
