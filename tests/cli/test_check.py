"""`gpucompat check`: installed, on another Python, and as one file."""

import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from support.project import H100, heed_signals, wait_until
from support.reports import report

from pytest_gpucompat.cli.commands import main
from pytest_gpucompat.report.files import write_report
from pytest_gpucompat.run.other_python import copy_package, find_python

ROOT = Path(__file__).parents[2]
INVERSE = "inverse-cpu-float32-single"
NEEDED_BY_TORCH = ("torch", "numpy", "typing_extensions", "sympy", "mpmath")


@pytest.fixture
def bare(tmp_path):
    """An environment with torch, a pytest that cannot be used, and nothing of ours."""
    folder = tmp_path / "bare env"
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.startswith(NEEDED_BY_TORCH):
            (site / entry.name).symlink_to(entry)
    (site / "pytest.py").write_text("raise SystemExit('an ancient pytest')")
    (site / "packaging.py").write_text("THEIRS = True")
    (site / "looks_around.py").write_text(
        "import importlib.util, packaging\nassert packaging.THEIRS\n"
        "assert not any(map(importlib.util.find_spec, ['pynvml', 'jinja2', 'pluggy', 'tomli', 'webencodings']))"
    )
    return folder


def files_in(folder):
    return sorted(os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)


def test_it_needs_no_pytest_ignores_the_working_folder_and_writes_nothing_there(project):
    for module in ("pytest", "_pytest", "pluggy"):
        project.write(f"{module}.py", "raise SystemExit('pytest is blocked')")
    project.write("conftest.py", "raise SystemExit('a conftest')")
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option")
    project.write("patches.py", "import torch\nreal = torch.inverse\ntorch.inverse = lambda x: real(x) * 2")
    before = files_in(project.folder)
    foreign = {"PYTEST_ADDOPTS": "--no-such-option", "PYTEST_PLUGINS": "no_such_plugin"}
    result = project.cli("check", "-k", "inverse and float32", "--preload", "patches", "--diagnose=0", **foreign)
    assert result.code == 1 and "gpucompat verdict: failed" in result.out
    assert result.out.count("cause:     wrong-result") == 1 and "--gpucompat" not in result.out
    assert files_in(project.folder) == before
    (line,) = [line for line in result.out.splitlines() if line.startswith("reproduce")]
    again = project.run(*shlex.split(line.partition(": ")[2]), "--diagnose=0")
    assert again.code == 1 and "(1 failed)" in again.out


def check_the_bare_environment(project, bare, *command):
    before = files_in(bare)
    result = project.run(*command, INVERSE, "--preload=looks_around", "--report=report.json", "--label=rack=r1")
    assert result.code == 0 and result.named("passed") == [INVERSE]
    ((name, host),) = result.report["hosts"].items()
    assert "bare_env" in name and host["labels"] == {"rack": "r1"}
    assert "torch" in host["libraries"] and all(
        each.replace("-", "_").startswith(NEEDED_BY_TORCH) for each in host["libraries"]
    )
    assert files_in(bare) == before and project.leftovers() == []


def test_another_python_sees_nothing_of_ours_and_is_left_as_it_was(project, bare):
    check_the_bare_environment(project, bare, sys.executable, "-m", "pytest_gpucompat", "check", "--python", bare)


def check_that_signals_leave_nothing(project, *command):
    project.write("waits.py", "import time\nopen('waiting', 'w').close()\ntime.sleep(600)")
    waiting = project.folder / "waiting"

    def is_starting():
        return any(project.temp.glob("gpucompat-*/*"))

    moments = [(signal.SIGTERM, is_starting), (signal.SIGHUP, waiting.exists), (signal.SIGKILL, waiting.exists)]
    for number, is_time in moments:
        arguments = [*command, INVERSE, "--preload=waits"]
        with subprocess.Popen(arguments, cwd=project.folder, env=project.environ, preexec_fn=heed_signals) as process:
            wait_until(is_time)
            process.send_signal(number)
        wait_until(lambda: not project.processes())
        waiting.unlink(missing_ok=True)
        assert process.returncode != 0 and project.leftovers() == []


def test_a_signal_leaves_nothing_behind_a_check_of_another_python(project, bare):
    check_that_signals_leave_nothing(project, sys.executable, "-m", "pytest_gpucompat", "check", "--python", bare)


def test_the_single_file(project, bare):
    pyz, python = project.folder / "gpucompat.pyz", bare / "bin/python"
    subprocess.run([sys.executable, ROOT / "tools/build_pyz.py", pyz], check=True)
    with zipfile.ZipFile(pyz) as packed:
        records = [packed.read(name).decode() for name in packed.namelist() if name.endswith("/METADATA")]
        assert not any(name.startswith(("pytest/", "_pytest/", "pluggy/", "xdist/")) for name in packed.namelist())
    floors = [floor for record in records for floor in re.findall(r"^Requires-Python: (.*)", record, re.M)]
    assert floors and all("3.8.18" in SpecifierSet(floor) for floor in floors)
    project.environ["HOME"] = "/nonexistent"
    check_the_bare_environment(project, bare, python, pyz, "check")
    explained = project.run(python, pyz, "explain", "-", input="RuntimeError: CUDA out of memory.")
    assert "out-of-memory" in explained.out
    check_that_signals_leave_nothing(project, python, pyz, "check")


def test_the_python_of_a_folder_is_not_resolved(bare):
    assert find_python(str(bare)) == find_python(str(bare / "bin")) == str(bare / "bin/python")


@pytest.mark.parametrize(
    ("python", "message"),
    [("nowhere/python", "does not exist"), (".", "has no bin/python"), ("false", "is not a working Python")],
)
def test_a_bad_python_is_a_usage_error(capsys, python, message):
    assert main(["check", "--python", python]) == 4
    assert message in capsys.readouterr().err


def test_options_for_a_projects_tests_are_refused():
    with pytest.raises(SystemExit) as ended:
        main(["check", "--leaks"])
    assert ended.value.code == 4


@pytest.mark.any_version
def test_another_python_judges_conditions_and_is_held_to_the_baseline(project, bare):
    write_report(report(gone="passed"), project.folder / "base.json")
    arguments = ["-k", "gone", "--require=looks_around", "--require=jinja2", "--baseline=base.json"]
    result = project.cli("check", "--python", bare, *arguments, "--report=report.json")
    assert (result.code, result.named("failed")) == (1, ["baseline", "require-jinja2"])
    assert shlex.split(result.rows["require-jinja2"]["reproduce"])[-3:] == [
        f"--python={bare}/bin/python",
        "gpucompat::require-jinja2",
        "--require=jinja2",
    ]
    refused = project.cli("check", "--python", bare, "--require=gpu>=1", "--report=report.json")
    assert (refused.code, refused.finding("startup")["cause"]) == (4, "bad-input") and "'gpus>=1'" in refused.out


def test_another_python_reads_nvml_with_our_bindings(project, bare):
    project.fake_gpus(H100)
    result = project.cli(
        "check", "--python", bare, "--device=cuda", "--diagnose=0", "nvml_health", "--report=report.json"
    )
    assert result.rows["nvml_health-cuda"]["outcome"] == "passed"


@pytest.mark.slow
def test_all_that_runs_in_another_python_imports_there(tmp_path, bare):
    kit = tmp_path / "kit"
    copy_package(kit, platform.python_version(), [])
    modules = [
        "run.runner",
        "run.investigation",
        "diagnosis.experiments",
        "binaries.audit",
        "run.running",
    ]
    source = "\n".join(f"import pytest_gpucompat.{module}" for module in modules)
    subprocess.run([bare / "bin/python", "-B", "-c", source], cwd=kit, check=True)


def test_a_failure_in_another_python_is_diagnosed_there(project, bare):
    project.write("broken.py", "import torch\ntorch.inverse = lambda matrix: matrix")
    result = project.cli("check", "--python", bare, INVERSE, "--preload=broken", "--diagnose=0", "--report=report.json")
    assert (result.code, result.finding(INVERSE)["cause"]) == (1, "wrong-result")
