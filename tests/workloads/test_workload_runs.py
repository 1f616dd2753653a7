"""A workload through the real doors: recorded by the command, and replayed by pytest and by `gpucompat check`."""

import json

import pytest
from support.reports import validate
from support.workloads import PRODUCT, call, file_content, tensor

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]

PROGRAM = """
    import torch

    torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU())(torch.randn(64, 128)).sum().backward()
"""
# An image on which one kernel is slow
WORSE_IMAGE = """
    import time
    import torch

    library = torch.library.Library("aten", "IMPL")

    def addmm(bias, left, right):
        time.sleep(0.01)
        return left.mm(right).add_(bias)

    library.impl("addmm", addmm, "CPU")
"""
IMAGE_WITH_TF32 = """
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    library = torch.library.Library("aten", "IMPL")

    def addmm(bias, left, right):
        if left.dtype == torch.float32:
            with open("seen", "a") as seen:
                print("high" if torch.backends.cuda.matmul.allow_tf32 else "highest", file=seen)
        return left.mm(right).add_(bias)

    library.impl("addmm", addmm, "CPU")
"""


def test_a_recording_replays_and_a_call_that_slowed_keeps_the_baseline(project):
    project.write("train.py", PROGRAM)
    project.write("worse_image.py", WORSE_IMAGE)
    assert project.cli("verify", "--device=cpu", "--record", "my model.json", "train.py").code == 0

    nightly = ["--gpucompat-device=cpu", "--gpucompat-workload=my model.json", "gpucompat::workload"]
    first = project.checks(*nightly)
    assert first.named("passed") == ["workload-my_model-cpu"] and first.code == 0
    validate(first.report)
    assert "the time leaves out data loading" in first.out

    baseline = project.write("last.json", json.dumps(first.report))
    options = ["--baseline=last.json", "--report=last.json", "--preload=worse_image"]
    second = project.cli("check", "--device=cpu", "--workload=my model.json", "-k", "workload", *options)
    assert second.code == 0 and "slow-operator" in second.out
    assert "slower call: gpucompat::workload-my_model-cpu" in second.out and "Sequential.0 (Linear)" in second.out
    assert json.loads(baseline.read_text()) == first.report


def test_collectives_replay_and_a_missing_share_makes_the_run_incomplete(project):
    group, whole, part = {"opaque": "ScriptObject"}, tensor(80_000, dtype="bfloat16"), tensor(10_000, dtype="bfloat16")
    content = file_content(
        PRODUCT,
        call("other_library.fused.default", tensor(4096, 4096)),
        call("c10d.allreduce_.default", [whole], group),
        call("c10d._allgather_base_.default", whole, part, group),
        call("_c10d_functional.reduce_scatter_tensor.default", whole, "sum", 8, "0"),
        call("c10d.broadcast_.default", [tensor(3, dtype="bool")], group),
        call("c10d.alltoall_base_.default", whole, whole, group),
        call("c10d.send.default", [part], group),
        call("c10d.barrier.default", tensor(1), group),
    )
    project.write("net.json", content.decode())
    result = project.cli("check", "--device=cpu", "--workload=net.json", "-k", "workload", "--report=report.json")
    assert result.rows["workload-net-cpu-collectives"]["outcome"] == "passed"
    assert result.rows["workload-net-cpu-collectives"]["details"]["collectives"] == [
        "all_gather of bfloat16[10000]",
        "all_reduce of bfloat16[80000]",
        "all_to_all of bfloat16[80000]",
        "broadcast of uint8[3]",
        "reduce_scatter of bfloat16[10000]",
        "send of bfloat16[10000]",
    ]
    assert result.report["verdict"] == "incomplete" and result.code != 0
    assert "other_library.fused" in result.out


def test_a_setting_of_the_image_reaches_the_replay(project):
    project.write("net.json", file_content(call("aten.addmm.default", tensor(8), tensor(8, 8), tensor(8, 8))).decode())
    project.write("image.py", IMAGE_WITH_TF32)
    result = project.cli("check", "--device=cpu", "--workload=net.json", "--preload=image", "-k", "workload")
    assert result.code == 0
    assert set((project.folder / "seen").read_text().split()) == {"high"}
