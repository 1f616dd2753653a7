"""`gpucompat check --node-health` fails only for what is the host's fault, and ends in time."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.fake_nvml import zoo
from support.hosts import fail, node, require, set_speed
from support.reports import merge

from pytest_gpucompat.cli.node_health import health_of
from pytest_gpucompat.matrix.child import gpu_probe

RECIPES = Path(__file__).parents[2] / "examples/node_health"
IMPATIENT = """
import sys
from pytest_gpucompat.cli import main, node_health
node_health._DRIVER_SECONDS, node_health._TOTAL_SECONDS = map(float, sys.argv[1:])
sys.exit(main(["check", "--node-health"]))
"""


@pytest.mark.parametrize(
    "report, code",
    [
        (node(1), 0),
        (merge([set_speed(node(1), 300)]), 0),
        (fail(node(1), "hardware-fault"), 1),
        (fail(node(1), "driver-mismatch"), 1),
        (fail(node(1), "no-device"), 1),
        (fail(node(1), "wrong-result"), 1),
        (require(node(1), "gpus>=8", False), 1),
        (fail(fail(node(1), "abi-mismatch"), "hardware-fault", gpu=1), 1),
        (fail(fail(node(1), "wrong-result"), "wrong-result", gpu=1), 2),
        (require(node(1), "spconv", False), 2),
        *((fail(node(1), cause), 2) for cause in ("abi-mismatch", "shm-too-small", "driver-too-old", "unknown")),
        *((fail(node(1), cause), 2) for cause in ("out-of-memory", "device-busy", "disk-full")),
    ],
)
def test_the_code_says_whose_fault_it_is(report, code):
    assert health_of(report).code == code


def test_a_healthy_host_prints_one_line_and_writes_its_report(project):
    result = project.cli("check", "--node-health", "--device=cpu", "--report=gpu.prom")
    assert (result.code, result.out) == (0, "healthy: the checks passed, but no kernel ran on a GPU\n")
    assert 'verdict="cpu-only"} 1' in (project.folder / "gpu.prom").read_text() and project.leftovers() == []


@pytest.mark.parametrize(
    "torch_code", ["", "raise ImportError('libcudnn.so.9')"], ids=["healthy image", "broken image"]
)
@pytest.mark.any_version
def test_faulty_memory_is_the_hosts_fault(project, torch_code):
    project.stub_torch()
    project.write("torch/__init__.py", torch_code)
    project.fake_gpus(zoo.T4, {**zoo.T4, "ecc": 2})
    result = project.cli("check", "--node-health")
    assert result.code == 1 and result.out.startswith("faulty: hardware-fault on cuda:1: 2 uncorrected ECC errors")


@pytest.mark.parametrize("arguments", [[], ["--level=no"], ["--no-such-option"]])
@pytest.mark.any_version
def test_a_broken_image_or_a_bad_option_drains_nothing(project, arguments):
    project.write("torch/__init__.py", "import ctypes\nctypes.CDLL('libcudnn.so.99')")
    result = project.cli("check", "--node-health", *arguments)
    assert result.code == 2 and result.out.count("\n") == 1


def test_a_driver_that_hangs_is_given_up(project):
    project.stub_torch()
    project.fake_gpus(zoo.T4, init="hang")
    result = project.run(sys.executable, "-c", IMPATIENT, 2, 3)
    assert (result.code, result.out) == (1, "faulty: NVML did not answer within 2 s\n")


def test_a_probe_whose_parent_has_gone_does_not_wait_for_the_driver(project):
    project.fake_gpus(zoo.T4, init="hang")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as abandoned:
        command = [sys.executable, gpu_probe.__file__, json.dumps(sys.path)]
        assert subprocess.run(command, stdout=abandoned, env=project.environ, timeout=60).returncode


def test_an_import_that_hangs_is_given_up(project):
    project.write("torch/__init__.py", "import time\ntime.sleep(600)")
    result = project.run(sys.executable, "-c", IMPATIENT, 40, 2)
    assert (result.code, result.out) == (2, "unknown: the checks did not finish within 2 s\n")


@pytest.mark.parametrize("code", [0, 1, 2])
@pytest.mark.any_version
def test_the_recipes_act_only_on_a_fault_of_the_host(project, code):
    yaml = pytest.importorskip("yaml")
    programs = {"gpucompat": f"echo why; exit {code}", "scontrol": 'echo "$@"', "logger": ""}
    for name, body in programs.items():
        project.write(f"bin/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    folder = str(project.folder / "bin")
    prolog = (RECIPES / "prolog.sh").read_text().replace("/opt/gpucompat/bin", folder)
    result = project.run("bash", "-c", prolog, SLURMD_NODENAME="gpu17")
    assert result.code == (code == 1) and ("NodeName=gpu17 State=DRAIN" in result.out) == (code == 1)

    *shell, script = yaml.safe_load((RECIPES / "pod.yaml").read_text())["spec"]["initContainers"][0]["command"]
    script = script.replace("/dev/termination-log", "log")
    assert project.run(*shell, script, PATH=f"{folder}:{os.environ['PATH']}").code == (code == 1)


@pytest.mark.any_version
def test_the_recipes_are_well_formed(project):
    from pytest_gpucompat.cli.check import _parse

    (rule,) = json.loads((RECIPES / "node-problem-detector.json").read_text())["rules"]
    assert _parse(rule["args"][1:]).node_health
    if shutil.which("shellcheck"):
        assert project.run("shellcheck", RECIPES / "prolog.sh").code == 0
