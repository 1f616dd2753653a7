"""Machines that we have only simulated: NVLink boards, cloud T4s, MIG slices and two sockets."""

import json
import os
import sys

import pytest
from support import fake_nvml
from support.fake_nvml import zoo
from support.project import Project

from pytest_gpucompat.matrix.hardware import Gpu
from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.model.slowness import own_findings, slow_finding
from pytest_gpucompat.processes.capacity import Capacity
from pytest_gpucompat.processes.child.ranks import combine_results, keep_what_is_each_gpus_own
from pytest_gpucompat.processes.jobs import Job, JobResult, Startup

HGX = zoo.HGX_H100
A100 = {**zoo.A100, "nvlinks": 12}
BRIDGED = {**A100, "name": "NVIDIA A100 80GB PCIe"}
V100 = {**zoo.V100, "nvlinks": 6}
# For each machine, words of each GPU's fault, or None if it is healthy.
MACHINES = {
    "one link down": ([HGX, {**HGX, "nvlinks_down": [5]}], [None, "only 17 of 18 NVLinks are up (down: 5)"]),
    "a dead switch": ([{**HGX, "nvlinks": 14}] * 2, ["only 14 of 18"] * 2),
    "all links down": ([A100, {**A100, "nvlinks": 0}], [None, "only 0 of 12"]),
    "a link between V100s": ([V100, V100, V100, {**V100, "nvlinks": 5}], [None, None, None, "only 5 of 6"]),
    "degraded": ([{**HGX, "fabric_mask": 0x1A9}], ["degraded bandwidth"]),
    "unhealthy route": ([{**HGX, "fabric_mask": 0x19A}], ["unhealthy route"]),
    "no partition": ([{**HGX, "fabric_mask": 0x4AA}], ["configured wrongly (code 4)"]),
    "reset": ([{**HGX, "recovery": action} for action in (1, 2, 3)], ["needs a reset", "needs a reboot", None]),
    "unrepairable": ([{**HGX, "unrepairable": 1}], ["cannot be repaired"]),
    "one GPU of a board": ([{**HGX, "nvlinks": 0}], [None]),
    "a bridged pair and a spare": ([BRIDGED, BRIDGED, {**BRIDGED, "nvlinks": 0}], [None] * 3),
    "half a V100 board": ([{**V100, "nvlinks": links} for links in (4, 4, 5, 5)], [None] * 4),
    "MIG on one": ([A100, {**A100, "nvlinks": 11}, zoo.A100_WITH_MIG], [None] * 3),
}
SURVEY = """
import json, os, sys, types
from pytest_gpucompat import CheckFailed
from pytest_gpucompat.checks.hardware import read_health
from pytest_gpucompat.matrix.sensors import Sensors

def health(index):
    try:
        read_health(types.SimpleNamespace(device=f"cuda:{index}"))
    except CheckFailed as error:
        return str(error)

def sensors():
    gpu = Sensors("cuda:0")
    gpu.watch_xids()
    with gpu.on_nearby_cores():
        near = sorted(os.sched_getaffinity(0))
    after = sorted(os.sched_getaffinity(0))
    return dict(conditions=gpu.conditions(), peak=gpu.link_peak(), xids=list(gpu.new_xids()), near=near, after=after)

found = {}
for name, (description, count) in json.load(sys.stdin).items():
    os.environ["FAKE_NVML"] = description
    found[name] = {"health": [health(index) for index in range(count)], **sensors()}
print(json.dumps(found))
"""
CORES = sorted(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    machines = {name: {"gpus": gpus} for name, (gpus, _) in MACHINES.items()}
    machines["MIG on one"]["cuda_sees"] = [0, 1, (2, 0)]
    machines["t4"] = {"gpus": [{**zoo.CLOUD_T4, "cores": 1 << CORES[0] % 64}]}
    events = {"xids": [94, 48, 79], "xid_instances": [9, 2, 0xFFFFFFFF]}
    machines["slice"] = {"gpus": [{**zoo.A100_WITH_MIG, **events}], "cuda_sees": [(0, 0)]}
    given = {}
    for name, machine in machines.items():
        given[name] = (fake_nvml.environment({}, **machine)["FAKE_NVML"], len(machine["gpus"]))
    with Project(tmp_path_factory.mktemp("machines")) as project:
        project.fake_gpus(libcuda=True)
        return json.loads(project.run(sys.executable, "-Wignore", "-c", SURVEY, input=json.dumps(given)).out)


@pytest.mark.parametrize("name", MACHINES)
def test_only_a_faulty_gpu_fails(found, name):
    for error, words in zip(found[name]["health"], MACHINES[name][1]):
        assert error is None if words is None else words in error


def test_a_cloud_t4_is_healthy_on_eight_lanes_at_its_default_clock(found):
    t4 = found["t4"]
    copies = {"conditions": t4["conditions"], "share_of_peak": {"copy": 6.3 / t4["peak"]}, "over_link": True}
    launches = {"conditions": {"sm_mhz": 585, "max_sm_mhz": 1590}, "host_bound": True}
    for details in (copies, launches, {"conditions": t4["conditions"]}):
        assert own_findings({"copy": {"value": 6.3, "unit": "GB/s"}}, details) == []
        assert slow_finding(["slow for another reason"], details).fix.startswith("Run it again")
    assert "x8 wide, against x16" in slow_finding([], copies, {"conditions": {"pcie_width": 16}}).evidence[0]


def test_a_slice_is_not_blamed_for_another_slices_xid(found):
    assert found["slice"]["xids"] == [48, 79]


@pytest.mark.skipif(CORES[0] >= 64, reason="the stand-in knows only 64 cores")
def test_pinned_memory_is_allocated_near_the_gpu(found):
    assert (found["t4"]["near"], found["t4"]["after"], found["slice"]["near"]) == (CORES[:1], CORES, CORES)


def test_the_contexts_that_a_peer_copy_opens_on_other_gpus_are_counted():
    def jobs(opens_all_gpus):
        startup = Startup((), (), "")
        return [Job(startup, "", "", "", "", (f"cuda:{n}",), "", opens_all_gpus=opens_all_gpus) for n in range(8)]

    small = Capacity(64, 500, tuple(Gpu(index, "T4", "", "7.5", free_mib=6000) for index in range(8)))
    assert small.fits(jobs(False)) and small.fits(jobs(True)[:4]) and not small.fits(jobs(True))


def test_each_gpu_keeps_its_own_ranks_warning_and_conditions():
    results = [JobResult("passed", details={"conditions": {"sm_mhz": clock}}) for clock in (1980, 400)]
    results[1].findings = [Finding("slow-device", "warning")]
    combined = combine_results(results, "nccl")
    keep_what_is_each_gpus_own(combined, list(zip(["cuda:0", "cuda:1"], results)))
    own = [JobResult.from_json(text) for text in combined.plain().by_device.values()]
    assert [(result.details["conditions"]["sm_mhz"], len(result.findings)) for result in own] == [(1980, 0), (400, 1)]


def test_eight_ranks_do_not_start_in_one_cpus_share_of_the_memory(monkeypatch):
    from pytest_gpucompat.api.declaring import checks_in
    from pytest_gpucompat.checks import distributed
    from pytest_gpucompat.matrix.facts import Matrix
    from pytest_gpucompat.matrix.hardware import Hardware
    from pytest_gpucompat.model.words import DeviceKind
    from pytest_gpucompat.run import placement, plan

    matrix = Matrix(lambda: Hardware(tuple(Gpu(index, "H100", "", "9.0") for index in range(8))))
    case = plan.cases_of(checks_in([distributed.nccl]), DeviceKind.CUDA, matrix)[0]
    for ram, skip in ((4, "needs 12 GiB of RAM for 8 ranks, found 4.0; ask the scheduler for more"), (64, None)):
        monkeypatch.setattr(placement, "available_ram", lambda ram=ram: ram)
        assert placement.place(case, matrix, Startup((), (), ""))[0].skip == skip
