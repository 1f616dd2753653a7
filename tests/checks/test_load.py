"""The families `large`, `speed` and `burn` on the CPU. A GPU's sensors are the NVML stand-in's."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest
from support.project import H100

from pytest_gpucompat import CheckFailed, Run
from pytest_gpucompat.checks import hardware, large, speed

LOADED = {
    **H100,
    **{"mhz": [1470, 1470, 2619], "max_mhz": [1980, 1980, 2619], "bus": 5120, "celsius": 60, "throttle": 0x4},
    **{"milliwatts": [700_000, 700_000], "generation": [5, 5], "lanes": [4, 16], "replays": 3, "ecc": 0, "xids": []},
}
BURNS = """
    import itertools, time
    from pytest_gpucompat import check
    from pytest_gpucompat.checks.hardware import burn

    @check("heat", burn=True, params={"gpu": list(range(9))})
    def heat(run, gpu, seconds):
        import torch
        from unittest.mock import patch
        from pytest_gpucompat.matrix.sensors import HealthMonitor

        calls, mm, init = itertools.count(-1), torch.mm, HealthMonitor.__init__
        doubles = itertools.count(-1)

        def faulty(*arguments, **options):
            output = mm(*arguments, **options)
            if output.dtype == torch.float64:
                if gpu == 8 and next(doubles) == 3:
                    output.view(torch.int64)[300, 7] ^= 1
                return output
            repeat = next(calls)
            if gpu == 1 and repeat == 3:
                output.view(torch.int32)[300, 7] ^= 1
            if gpu == 6 and repeat > 4:
                time.sleep(0.03)
            return output

        def monitor_a_fake_gpu(self, device):
            init(self, f"cuda:{gpu}")

        with patch("torch.mm", faulty), patch.object(HealthMonitor, "__init__", monitor_a_fake_gpu):
            burn(run, 1 if gpu == 6 else seconds)
"""


@pytest.fixture
def run(tmp_path):
    return Run("cpu", 0, 1, tmp_path / "scratch", contextlib.nullcontext)


def spoil(monkeypatch, owner, name, backward=False):
    """From its second call on, if it is a reference's too, one element of its output or gradient is off by one."""
    import torch

    real = getattr(owner, name)

    def one_more(tensor):
        error = torch.zeros(tensor.shape, dtype=tensor.dtype)
        error.view(-1)[-1234] = 1
        return tensor + error

    def spoilt(*arguments, **options):
        output = real(*arguments, **options)
        if name == "conv2d" and len(output) == 1:
            return output
        if backward:
            arguments[0].register_hook(one_more)
            return output
        return output.copy_(one_more(output)) if "out" in options else one_more(output)

    monkeypatch.setattr(owner, name, spoilt)


@pytest.mark.parametrize(
    "name, backward, words",
    [
        ("linear", False, "the linear layer of size 64x64x4096 is wrong in 1 of its 64 rows, from row 44"),
        ("conv2d", False, "the convolution .* is wrong in 1 elements"),
        ("conv2d", True, "the gradient of the input .* is wrong in 1 elements"),
        ("scaled_dot_product_attention", False, "the attention .* is wrong in 1 elements"),
    ],
)
def test_one_wrong_element_of_a_large_output_fails(run, monkeypatch, name, backward, words):
    import torch

    if name == "scaled_dot_product_attention" and run.torch_version < (2, 1):
        pytest.skip("needs torch>=2.1")
    checks = {"linear": large.large_product, "conv2d": large.large_convolution}
    function = checks.get(name, lambda *given: large.large_attention(*given, "flash"))
    function(run, "float32")
    assert run.comparisons and run.details["relative_error"] == 0
    spoil(monkeypatch, torch.nn.functional, name, backward)
    with pytest.raises(CheckFailed, match=words):
        function(run, "float32")


def test_what_is_timed_is_verified(run, monkeypatch):
    import torch

    mm = torch.mm
    monkeypatch.setattr(torch, "mm", lambda left, right, out=None: mm(left, right) if out is None else out)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: target)
    monkeypatch.setattr(speed, "_size", lambda run, wanted: 1 << 20)
    for function, words in ((speed.speed_of_products, "the timed product"), (speed.speed_of_memory, "the copy")):
        with pytest.raises(CheckFailed, match=words):
            function(run)
    assert run.measurements == {}


def test_one_stuck_bit_of_memory_fails(run, monkeypatch):
    import torch

    stack = torch.stack

    def sample_and_spoil(tensors):
        if tensors[0].dtype == torch.int32:
            tensors[1]._base[5] |= 1 << 30
        return stack(tensors)

    monkeypatch.setattr(torch, "stack", sample_and_spoil)
    with pytest.raises(CheckFailed, match="1 words of memory did not keep the pattern 0x2aaaaaaa"):
        hardware.memory_pattern(run)


def test_conditions_and_peaks_come_from_the_cards_own_answers(project):
    project.fake_gpus(LOADED, {**H100, "throttle": "unknown"})
    script = """if True:
        import json
        from pytest_gpucompat.matrix.sensors import Sensors
        gpus = Sensors("cuda:0"), Sensors("cuda:1")
        print(json.dumps([(gpu.conditions(), gpu.memory_peak(), gpu.link_peak()) for gpu in gpus]))
    """
    (conditions, memory, link), silent = json.loads(project.run(sys.executable, "-c", script).out)
    assert (round(memory), round(link), silent) == (3352, 63, [{}, None, None])
    assert conditions == {
        **{"sm_mhz": 1470, "max_sm_mhz": 1980, "memory_mhz": 2619, "max_memory_mhz": 2619, "throttle": ["power_cap"]},
        **{"power_limit_w": 700, "default_power_limit_w": 700, "temperature_c": 60, "pcie_replays": 3},
        **{"pcie_generation": 5, "max_pcie_generation": 5, "pcie_width": 4, "max_pcie_width": 16},
    }


def test_a_burn_fails_on_a_flipped_bit_an_xid_an_ecc_error_or_throttling(project):
    states = [{"xids": [31]}, {}, {"xids": [79]}, {"ecc_growth": [0, 1]}, {"ecc_growth": [1, 0]}]
    states += [{"throttle": 0x20}, {"throttle": 0x48}, {"xids": [63, 94]}, {}]
    project.fake_gpus(*({**LOADED, **state} for state in states))
    project.write("conftest.py", BURNS)
    result = project.checks("gpucompat::heat", "--gpucompat-device=cpu", "--gpucompat-burn=0.001")
    rows = [result.rows[f"heat-cpu-{gpu}"] for gpu in range(9)]
    assert [(row["outcome"], *(each["cause"] for each in row["findings"])) for row in rows] == [
        ("passed",),
        ("failed", "wrong-result"),
        ("failed", "hardware-fault"),
        ("failed", "hardware-fault"),
        ("passed", "hardware-fault"),
        ("passed", "slow-device"),
        ("failed", "slow-device"),
        ("passed", "hardware-fault"),
        ("failed", "wrong-result"),
    ]
    assert rows[0]["details"]["xids"] == [31] and "sustained_gemm_float32" in rows[0]["measurements"]
    assert "repeat 3 of" in rows[1]["reason"] and "GPU-00000002" in rows[1]["findings"][0]["culprit"]
    assert "Xid 79" in rows[2]["reason"] and "uncorrected ECC" in rows[3]["reason"]
    assert "Xid 94" in rows[7]["findings"][0]["evidence"][1] and "float64 product" in rows[8]["reason"]


@pytest.mark.any_version
def test_a_burn_outlasts_the_deadline_shows_progress_and_ends_on_ctrl_c(project):
    arguments = ["gpucompat::burn", "--gpucompat-burn=600", "--gpucompat-timeout=2", "--gpucompat-report=report.json"]
    with project.start(*arguments, stdout=subprocess.PIPE, text=True) as process:
        lines = (line for line in process.stdout if "of 600 s" in line)
        assert all("equal repeats" in next(lines) for _ in range(3))
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 2 and json.loads((project.folder / "report.json").read_text())["interrupted"]
    assert project.leftovers() == []
