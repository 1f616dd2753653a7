"""The list to drain has every machine that is at fault, and no other."""

import socket

import pytest
from support.hosts import GEMM, fail, node, require, row_of, set_speed
from support.reports import STORED, merge

from pytest_gpucompat.cli import main
from pytest_gpucompat.matrix.facts import machine_name
from pytest_gpucompat.model import causes
from pytest_gpucompat.model.reports import Report, Row
from pytest_gpucompat.model.slowness import own_findings
from pytest_gpucompat.processes.child.pair_rounds import PairSummary
from pytest_gpucompat.processes.jobs import Join
from pytest_gpucompat.report.files import write_report
from pytest_gpucompat.report.fleet import machines_to_drain
from pytest_gpucompat.run.endings import refusal_row
from pytest_gpucompat.run.pair_findings import PairFindings


def drained(*reports):
    return [machine.name for machine in machines_to_drain(merge(reports))]


def healthy(count=5):
    return [node(number) for number in range(count)]


def interrupted(report):
    report.interrupted = True
    return report


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, socket.gethostname()),
        ({"SLURMD_NODENAME": "gpu17"}, "gpu17"),
        ({"NODE_NAME": "worker-3", "KUBERNETES_SERVICE_HOST": "api"}, "worker-3"),
        ({"NODE_NAME": "built-in"}, socket.gethostname()),
    ],
)
def test_a_machine_has_the_name_that_its_scheduler_knows(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    assert machine_name() == expected


def test_merge_prints_each_machine_once_and_nothing_else(tmp_path, capsys):
    hostile = fail(node(9, machine="a; reboot"), "hardware-fault")
    reports = [*healthy(), hostile, fail(node(17), "hardware-fault"), fail(node(17, environment="b"), "hardware-fault")]
    for number, report in enumerate(reports):
        write_report(report, tmp_path / f"{number}.json")
    paths = sorted(map(str, tmp_path.iterdir()))
    assert main(["merge", "--drain", *paths]) == 0
    out, err = capsys.readouterr()
    assert out == "gpu0017\n" and "gpu0017: hardware-fault in cublas-cuda" in err and "a; reboot: " in err
    assert (main(["merge", "--drain", "--check", *paths[-1:]]), capsys.readouterr().out) == (1, "gpu0017\n")
    assert (main(["merge", "--drain", *paths[:5]]), capsys.readouterr().out) == (0, "")
    assert main(["merge", "--drain", *map(str, STORED)]) == 0


def test_a_report_without_a_machine_lists_its_hosts_name():
    old = fail(node(17), "hardware-fault")
    del old.hosts["gpu0017-venv-3fa2"]["machine"]
    assert drained(*healthy(), old) == ["gpu0017-venv-3fa2"]


def test_a_lost_gpu_is_the_machines_fault_but_a_smaller_model_or_a_library_is_not():
    fleet = [require(node(number, gpus=8), "gpus>=8", True) for number in range(4)]
    fleet += [require(node(7, gpus=7), "gpus>=8", False), require(node(8, gpus=4, model="T4"), "gpus>=8", False)]
    assert drained(*fleet) == ["gpu0007"]
    assert drained(*(require(node(number), "gpus>=8", False) for number in range(4))) == []
    assert drained(*(require(node(number), "spconv", number > 0) for number in range(4))) == []


def test_a_host_that_is_interrupted_after_a_failure_is_lost():
    cut_short = interrupted(fail(node(7), "abi-mismatch"))
    assert [row.findings[0].cause for row in merge([cut_short]).checks[-1:]] == ["host-lost"]
    assert drained(*healthy(), cut_short) == ["gpu0007"]


def test_a_cancelled_job_or_one_that_cannot_start_drains_none():
    assert drained(*map(interrupted, healthy())) == []
    refused = Report({"a": {"machine": "a"}}, [refusal_row("a", "pytest", "no such option")], interrupted=True)
    assert drained(*healthy(), refused) == []


@pytest.mark.parametrize(
    "cause, on_one, on_all",
    [
        ("shm-too-small", False, False),
        ("memlock-limit", False, False),
        ("out-of-memory", False, False),
        ("abi-mismatch", False, False),
        ("no-device", True, False),
        ("driver-too-old", True, False),
        ("nccl-transport", True, False),
        ("wrong-result", True, False),
        ("hardware-fault", True, True),
        ("fabric-manager", True, True),
    ],
)
def test_what_follows_the_job_drains_none(cause, on_one, on_all):
    assert drained(*healthy(), fail(node(7), cause)) == ["gpu0007"] * on_one
    assert len(drained(*(fail(report, cause) for report in healthy()))) == 5 * on_all


def test_a_failure_of_one_environment_or_of_one_gpu_model_drains_none():
    assert drained(*healthy(), fail(node(0, environment="old"), "unknown")) == []
    assert drained(*healthy(), *(fail(node(number, model="T4"), "unknown") for number in (7, 8))) == []
    assert drained(*healthy(), fail(node(7, notes=["CUDA_VISIBLE_DEVICES='' hides every GPU"]), "no-device")) == []


def test_gpus_that_the_job_hides_or_a_driver_that_the_image_brings_drain_none():
    fleet = [require(node(number, gpus=8), "gpus>=8", True) for number in range(4)]
    assert drained(*fleet, require(node(7, gpus=4, hidden_gpus=4), "gpus>=8", False)) == []
    for path, expected in (("/usr/local/cuda/compat/libcuda.so.1", []), ("/usr/lib/libcuda.so.1", ["gpu0007"])):
        assert drained(*healthy(), fail(node(7, loaded={"libcuda": path}), "driver-mismatch")) == expected


def test_a_wrong_result_is_held_only_against_hosts_with_the_same_libraries():
    newer = [node(number, libraries={"torch": "2.12.0"}) for number in (7, 8)]
    assert drained(*healthy(), *(fail(report, "wrong-result") for report in newer)) == []


@pytest.mark.parametrize("comes_and_goes", [False, True])
def test_a_users_program_drains_its_host_only_for_a_kernel_that_is_wrong_now_and_then(comes_and_goes):
    fleet = healthy()
    for report in fleet:
        report.checks.append(Row("gpucompat::verify-train.py", *report.hosts, "cuda:0", "passed"))
    row = row_of(fail(fleet[3], "wrong-result", check="verify"), "verify")
    row.intermittent, row.findings = comes_and_goes, [causes.finding("wrong-result", "aten.mm", [])]
    assert drained(*fleet) == ["gpu0003"] * comes_and_goes


@pytest.mark.parametrize("name, value", [("NCCL_DEBUG", "TRACE"), ("CUDA_LAUNCH_BLOCKING", "1")])
@pytest.mark.parametrize("conditions", [{"power_limit_w": 400, "throttle": ["power_cap"]}, {}])
def test_a_variable_that_all_hosts_have_does_not_hide_a_slow_gpu(name, value, conditions):
    fleet = healthy()
    set_speed(fleet[3], 434, gpu=1, **conditions)
    for report in fleet:
        for row in report.checks:
            if row.id == GEMM:
                row.details["conditions"]["variables"] = {name: value}
                row.findings = own_findings(row.measurements, row.details)
    assert drained(*fleet) == ["gpu0003"]
    slow = row_of(fleet[3], "gemm", 1).findings[0]
    assert (slow.blame, slow.culprit) == ("host", None) and ("400 W" in slow.evidence[-1]) == bool(conditions)


@pytest.mark.parametrize("model, expected", [("NVIDIA H100 80GB HBM3", ["gpu0001"]), ("NVIDIA A100 80GB PCIe", [])])
def test_peer_copies_are_compared_within_a_host_only_where_nvlink_joins_all(model, expected):
    report = node(1, gpus=8, model=model)
    for index in range(8):
        row = Row("gpucompat::speed-cuda-peer", *report.hosts, f"cuda:{index}", "passed")
        row.details = {"problem": f"128 MiB from cuda:{(index + 1) % 8}"}
        row.measurements = {"peer_copy": {"value": 20 if index == 3 else 370, "unit": "GB/s"}}
        report.checks.append(row)
    assert drained(report) == expected


@pytest.mark.parametrize("own_cause, expected", [("nccl-transport", ["gpu0002"]), ("cpu-only-build", [])])
def test_a_bad_node_is_drained_unless_its_image_is_at_fault(own_cause, expected):
    fault = {"name": "gpu0002", "ranks": [2], "evidence": ["it failed with two others"], "is_only_slow": False}
    fleet = healthy()
    for rank, report in enumerate(fleet):
        fail(report, own_cause if rank == 2 else "nccl-transport")
        join = Join("gpu0000", 1, rank, 5, 0, 1, False, "")
        PairFindings(join, PairSummary(bad_nodes=[fault]), has_failed=True).explain([row_of(report, "cublas")])
    assert drained(*fleet) == expected


def test_a_node_that_was_cut_off_is_drained_on_the_word_of_the_others():
    fleet = [fail(report, "nccl-transport") for report in healthy()]
    for rank, report in enumerate(fleet):
        pair_tests = {"job": "a:1", "rank": rank, "bad_ranks": [] if rank == 2 else [2]}
        row_of(report, "cublas").details["pair_tests"] = pair_tests
    assert drained(*fleet) == ["gpu0002"]
