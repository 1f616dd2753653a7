"""Machines that we lack, through the real bindings in three ages."""

import json
import sys

import pytest
from support import fake_nvml
from support.fake_nvml import zoo
from support.project import Project
from support.stack import wheels

pytestmark = pytest.mark.slow

# By machine: each CUDA device as (name, sm, GiB, the stand-in's number for it).
A100, SLICE = "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB MIG "
EXPECTED = {
    "t4": [("Tesla T4", "7.5", 16, 1)],
    "v100": [("Tesla V100-SXM2-32GB", "7.0", 32, 1)],
    "a100-mig": [(SLICE + "1c.3g.20gb", "8.0", 20, 2)],
    "a100-mig-570": [(SLICE + "1c.3g.20gb", "8.0", 20, 2), (SLICE + "1g.5gb", "8.0", 5, 4)],
    "rtx-4090": [("NVIDIA GeForce RTX 4090", "8.9", 24, 1)],
    "mixed": [(A100, "8.0", 40, 3), ("Tesla T4", "7.5", 16, 1), ("NVIDIA GeForce RTX 4090", "8.9", 24, 2)],
    "hgx-h100": [("NVIDIA H100 80GB HBM3", "9.0", 80, number) for number in range(1, 9)],
    "gb200": [("NVIDIA GB200", "10.0", 185, number) for number in range(1, 5)],
    "gb10": [("NVIDIA GB10", "12.1", 120, 1)],
    "orin": [("Orin", "8.7", 62, 1)],
    "orin-without-nvml": [("Orin", "8.7", 62, 1)],
    "wsl2": [("NVIDIA GeForce RTX 4090", "8.9", 24, 1)],
    "slurm-cgroup": [(A100, "8.0", 40, 2), (A100, "8.0", 40, 4)],
}
# A process that the stand-in is loaded into reads FAKE_NVML at each call, so one serves many machines.
SURVEY = """
import json, os, sys, types
from pytest_gpucompat import CheckFailed, Matrix
from pytest_gpucompat.checks.hardware import read_health
from pytest_gpucompat.matrix import hardware, installed
from pytest_gpucompat.matrix.child.gpu_probe import survey

class Skipped(Exception):
    pass

def skip(reason):
    raise Skipped

def health(device):
    try:
        read_health(types.SimpleNamespace(device=device, skip=skip, load=__import__))
    except Skipped:
        return "skipped"
    except CheckFailed as error:
        return [f"{finding.cause}: {finding.fix}" for finding in error.findings] or str(error)
    return "passed"

installed.Libraries.versions = lambda self: {}  # Slow, and the same for every machine.
found = {}
for name, description in json.load(sys.stdin).items():
    os.environ["FAKE_NVML"] = description
    host = Matrix().to_dict()
    # The first machine has shown that the probe's child works with these bindings. The others are probed right here.
    hardware._survey = lambda timeout: json.loads(json.dumps(survey()))
    found[name] = {**host, "health": [health(f"cuda:{gpu['index']}") for gpu in host["gpus"]]}
json.dump(found, open("found.json", "w"))
"""
SICK = {
    "ecc": {"gpus": [zoo.T4, {**zoo.T4, "ecc": 2}, {**zoo.T4, "retiring": 1}]},
    "mig": {"gpus": [{**zoo.A100_WITH_MIG, "rows": [0, 1, 0, 1]}], "cuda_sees": [(0, 2)]},
    "hgx": {"gpus": [{**zoo.H100, "fabric": state} for state in ([0, 0], [3, 3], [1, 0], [2, 0], [3, 10])]},
    "gb200": {"gpus": [{**zoo.GB200, "fabric": [2, 0]}]},
    "cgroup": {"gpus": [{**zoo.A100, "handle": "denied"}, {**zoo.A100, "ecc": 1}, zoo.A100], "cuda_sees": [1, 2]},
    "lost": {"gpus": [zoo.H100, {**zoo.H100, "handle": "lost"}], "cuda_sees": [0]},
}
BINDINGS = {
    "oldest": lambda: wheels("nvml-oldest", "nvidia-ml-py==11.450.51", from_source=True),
    "middle": lambda: wheels("nvml-middle", "nvidia-ml-py==12.535.161"),
    "newest": lambda: wheels("nvml-newest", "nvidia-ml-py==13.620.70"),
    "old-pynvml": lambda: wheels("nvml-pynvml", "pynvml==11.0.0"),
}


@pytest.fixture(scope="module", params=BINDINGS)
def found(request, tmp_path_factory):
    machines = {**zoo.MACHINES, **{f"sick-{name}": machine for name, machine in SICK.items()}}
    descriptions = {name: fake_nvml.environment({}, **machine)["FAKE_NVML"] for name, machine in machines.items()}
    with Project(tmp_path_factory.mktemp("zoo")) as project:
        project.add_path(BINDINGS[request.param]())
        project.fake_gpus(libcuda=True)
        assert project.run(sys.executable, "-c", SURVEY, input=json.dumps(descriptions)).code == 0
        return json.loads((project.folder / "found.json").read_text())


@pytest.mark.parametrize("name", zoo.MACHINES)
def test_a_healthy_machine_is_described_and_passes(found, name):
    host, kind = found[name], "MIG" if "mig" in name else "GPU"
    expected = [(*facts, fake_nvml.uuid(number, kind)) for *facts, number in EXPECTED[name]]
    assert [(gpu["name"], gpu["sm"], gpu["memory"], gpu["uuid"]) for gpu in host["gpus"]] == expected
    assert {gpu["mig"] for gpu in host["gpus"]} == {kind == "MIG"}
    assert set(host["health"]) == {"skipped" if "orin" in name else "passed"}
    assert host["warnings"] == [] and host["driver_cuda"]


def causes(host):
    return [result if result == "passed" else result[0].partition(":")[0] for result in host["health"]]


def test_a_memory_fault_is_found_on_the_right_gpu(found):
    assert causes(found["sick-ecc"]) == ["passed", "hardware-fault", "hardware-fault"]
    assert causes(found["sick-mig"]) == ["hardware-fault"]
    assert causes(found["sick-cgroup"]) == ["hardware-fault", "passed"]


def test_an_unregistered_fabric_is_found(found):
    assert causes(found["sick-hgx"]) == ["passed", "passed", *["fabric-manager"] * 3]
    assert "on the host" in found["sick-hgx"]["health"][-1][0]
    assert "switch trays" in found["sick-gb200"]["health"][0][0]


def test_a_lost_gpu_fails_the_health_of_the_rest(found):
    assert found["sick-lost"]["health"] == ["NVML: GPU is lost"]
    assert "GPU is lost" in found["sick-lost"]["warnings"][0]
