"""The checks among pytest's own ways to choose and report tests."""

import re
import sys
import xml.etree.ElementTree as ElementTree

import pytest
from support.packages import Package

ONE = "inverse-cpu-float32-batched"
BROKEN = "import torch\nreal = torch.inverse\ntorch.inverse = lambda m: m if m.dim() == 2 else real(m)"


def collected(project, *arguments):
    return re.findall(r"^\S+::\S+$", project.pytest("--co", "-q", *arguments).out, re.M)


def test_unused_plugin_changes_and_loads_nothing(project):
    project.write(
        "pytest.ini",
        "[pytest]\ngpucompat_device = cuda\ngpucompat_require = gpus>=9\ngpucompat_report = report.json",
    )
    project.write(
        "test_it.py",
        """
        import sys
        def test_it():
            ours = sorted(name for name in sys.modules if name.startswith(("pytest_gpucompat", "torch", "pynvml")))
            assert ours == ["pytest_gpucompat", "pytest_gpucompat.options", "pytest_gpucompat.plugin"]
            # pytest's own loader would leave the installed bytecode unused.
            assert type(sys.modules["pytest_gpucompat.plugin"].__loader__).__name__ == "SourceFileLoader"
        """,
    )
    result = project.pytest()
    assert (result.tally, result.report) == ("1 passed", None) and "gpucompat:" not in result.out


def test_unused_plugin_leaves_no_finder_to_keep_pytest_alive_at_exit(project):
    project.write(
        "start.py",
        """
        import atexit, sys
        atexit.register(lambda: print("left:", [each for each in sys.meta_path if "gpucompat" in repr(each)]))
        import pytest
        pytest.main([])
        assert "pytest_gpucompat.plugin" in sys.modules
        """,
    )
    result = project.run(sys.executable, "start.py")
    assert result.code == 0 and "left: []" in result.out


def test_collection(project):
    project.stub_torch()
    project.write("pytest.ini", "[pytest]\ntestpaths = tests")
    project.write("tests/test_it.py", "def test_it(): pass")
    *checks, own = collected(project, "--gpucompat")
    assert own == "tests/test_it.py::test_it" and f"gpucompat::{ONE}" in checks
    assert collected(project, "--gpucompat", "-m", "gpucompat") == checks
    assert collected(project, f"gpucompat::{ONE}", "tests") == [f"gpucompat::{ONE}", own]
    assert len(collected(project, "--gpucompat", "-k", "inverse", "-p", "no:xdist")) == 4
    project.write("tests/test_broken.py", "raise SystemExit('collected')")
    assert collected(project, "--gpucompat-only") == checks


def test_unknown_id_suggests_one(project):
    project.stub_torch()
    result = project.pytest("gpucompat::inverse-cuda-float32-batched")
    assert result.code != 0 and f"Did you mean '{ONE}'?" in result.out


def test_last_failed_and_junit(project):
    project.write("broken.py", BROKEN)
    project.write("test_it.py", "def test_inverse(): pass")
    arguments = ["-k", "inverse", "--gpucompat-preload=broken", "--junitxml=junit.xml"]
    failed = project.checks(*arguments).named("failed")
    assert failed == ["inverse-cpu-float32-single", "inverse-cpu-float64-single"]
    cases = ElementTree.parse(project.folder / "junit.xml").iter("testcase")
    assert sorted(case.get("name") for case in cases if case.find("failure") is not None) == failed
    assert project.checks("--lf").named("passed") == failed


def test_xdist_runs_each_check_once(project):
    project.write("count.py", "open('imports', 'a').write('x')")
    project.write("test_it.py", "def test_inverse(): pass")
    result = project.checks("-n", "2", "-k", "inverse", "--gpucompat-preload=count", "-W", "error")
    assert result.tally == "5 passed" and len(result.report["checks"]) == 4 and len(result.report["hosts"]) == 1
    assert (project.folder / "imports").read_text() == "x"
    assert project.leftovers() == []


def test_a_projects_hooks_and_autouse_fixtures_do_not_break_or_drop_checks(project):
    project.write(
        "conftest.py",
        """
        import pytest

        @pytest.fixture(autouse=True)
        def database(): raise RuntimeError("no database")

        def pytest_collection_modifyitems(items):
            items[:] = [item for item in items if item.cls or item.module.__name__ == "mine" or item.function is None]
        """,
    )
    assert len(project.checks("-k", "inverse").named("passed")) == 4


@pytest.mark.parametrize(
    "deselect",
    [
        ["--gpucompat-only", "-k", "nothing"],
        ["-m", "not gpucompat"],
        ["--deselect=gpucompat"],
        ["gpucompat::require", "--lf", "--lfnf=none"],
    ],
)
def test_requirements_survive_deselection(project, deselect):
    project.stub_torch()
    project.write("conftest.py", "import pytest\ndef pytest_itemcollected(item): item.add_marker(pytest.mark.skip)")
    result = project.checks("--gpucompat-require=gpus>=1", "--gpucompat-require=pytest", *deselect)
    assert (result.code, result.named("failed"), result.named("passed")) == (
        1,
        ["require-gpus>=1"],
        ["require-pytest"],
    )
    assert "needs gpus>=1, found gpus=0" in result.out


def test_device_cuda_without_a_gpu_is_one_failure(project):
    project.stub_torch()
    result = project.checks("--gpucompat-device=cuda", "-k", "inverse")
    assert (result.code, result.named("failed"), result.named("passed")) == (1, ["require-device-cuda"], [])


def test_quick_names_what_it_did_not_check(project):
    project.stub_torch()
    Package(project.folder, "mmcv").record("mmcv-lite")
    result = project.checks("-k", "mcv", "--gpucompat-require=python")
    (host,) = result.report["hosts"].values()
    assert host["unchecked"] == ["mmcv"] and "not checked: mmcv" in result.out


def test_a_required_librarys_checks_may_not_skip(project):
    project.write("torchsparse/__init__.py", "")
    assert project.checks("-k", "torchsparse and not import").report["verdict"] == "incomplete"
    result = project.checks("-k", "torchsparse and not import", "--gpucompat-require=torchsparse")
    assert len(result.named("failed")) == 2 and "its checks may not skip" in result.out


def test_accepted_failures(project):
    project.write("broken.py", BROKEN)
    project.write(
        "pytest.ini",
        """
        [pytest]
        gpucompat_xfail =
            gpucompat::inverse-*-float32-* | python>=3 | not gpus | known
            inverse | sm==8.9 | only on Ada
            require-* | requirements cannot be excused
        """,
    )
    result = project.checks("gpucompat::inverse", "--gpucompat-preload=broken", "--gpucompat-require=gpus")
    assert result.tally == "2 failed, 1 passed, 1 xfailed, 1 xpassed"
    assert (result.named("xfailed"), result.named("xpassed")) == (["inverse-cpu-float32-single"], [ONE])
