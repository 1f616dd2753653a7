import json

import pytest
from support.fake_nvml import uuid
from support.project import H100, T4

from pytest_gpucompat.matrix.hardware import Gpu, interpret


def device(uuid, sm="9.0", slices=None):
    return {"name": f"card {sm}", "uuid": uuid, "sm": sm, "memory_mib": 81559, "slices": slices}


THREE = [device("GPU-aa11"), device("GPU-aa22"), device("GPU-bb33")]
SLICES = [{"uuid": f"MIG-{name}", "memory_mib": 9984, "instance": f"{name}/0"} for name in "78"]


def visible(devices, setting, **environ):
    if setting is not None:
        environ["CUDA_VISIBLE_DEVICES"] = setting
    return interpret({"devices": devices}, environ, node=True, pci=True)


@pytest.mark.parametrize(
    "setting, expected",
    [
        *[(None, "11 22 33"), ("2,0", "33 11"), (" 1, 2", "22 33"), ("0,-1,1", "11"), ("1,7,0", "22")],
        *[
            ("GPU-bb,GPU-aa22", "33 22"),
            ("GPU-aa", ""),
            ("", ""),
            ("-1", ""),
            ("NoDevFiles", ""),
            ("0,0", ""),
        ],
    ],
)
def test_cuda_visible_devices(setting, expected):
    hardware = visible(THREE, setting)
    assert [gpu.uuid[-2:] for gpu in hardware.gpus] == expected.split()
    assert [gpu.index for gpu in hardware.gpus] == list(range(len(hardware.gpus)))
    assert hardware.expects_gpu == bool(expected)


@pytest.mark.parametrize(
    "setting, uuid", [(None, "MIG-7"), ("0", "MIG-7"), ("MIG-8", "MIG-8"), ("MIG-GPU-aa/8/0", "MIG-8")]
)
def test_a_mig_slice_reports_its_own_memory(setting, uuid):
    (gpu,) = visible([device("GPU-aa", slices=SLICES)], setting).gpus
    assert (gpu.uuid, gpu.memory, gpu.mig, gpu.sm) == (uuid, 10, True, "9.0")


def test_order_is_cudas_and_not_nvmls():
    cards = [device("GPU-slow", "7.5"), device("GPU-fast")]
    assert visible(cards, "0").gpus[0].uuid == "GPU-fast"
    assert visible(cards, "0", CUDA_DEVICE_ORDER="PCI_BUS_ID").gpus[0].uuid == "GPU-slow"
    told = interpret({"devices": cards, "cuda_devices": cards[:1]}, {}, node=True, pci=True)
    assert [gpu.uuid for gpu in told.gpus] == ["GPU-slow"]


@pytest.mark.parametrize(
    "mib, nominal",
    [(24564, 24), (23028, 24), (15360, 16), (46068, 48), (81559, 80), (143771, 141), (11264, 11)],
)
def test_memory_is_nominal(mib, nominal):
    assert Gpu(0, "", "", "8.0", mib).memory == nominal


def test_absent_nvml_is_an_error_only_beside_a_device_node():
    answer = {"error": "NVML: not found", "absent": True}
    on_the_bus = interpret(answer, {}, node=False, pci=True)
    assert (on_the_bus.error, on_the_bus.expects_gpu) == (None, False)
    assert "--gpus" in on_the_bus.warnings[0]
    with_node = interpret(answer, {}, node=True, pci=True)
    assert (with_node.error, with_node.expects_gpu) == ("NVML: not found", True)


def test_matrix_command(project):
    project.fake_gpus(H100, H100, cuda_torch=True)
    host = json.loads(project.cli("matrix", "--json", CUDA_VISIBLE_DEVICES="1").out)
    assert [(gpu["uuid"], gpu["sm"], gpu["memory"]) for gpu in host["gpus"]] == [(uuid(2), "9.0", 80)]
    assert (host["driver"], host["cuda"]) == ("535.104.05", "12.4")
    assert "2 x NVIDIA H100 80GB HBM3 (sm 9.0, 80 GiB), driver 535.104.05" in project.cli("matrix").out


@pytest.mark.parametrize(
    "fault, words", [("mismatch", "version mismatch"), ("hang", "did not answer"), ("crash", "crashed")]
)
def test_sick_nvml_is_reported_and_never_skips_a_test(project, fault, words):
    project.fake_gpus(T4, init=fault, libcuda=True, cuda_init="unknown", cuda_torch=True)
    project.write("test_it.py", "import pytest\n@pytest.mark.gpucompat_requires('gpus>=1')\ndef test_it(): pass")
    result = project.pytest("--gpucompat-timeout=2")
    assert result.tally == "1 error" and words in result.out
    assert project.processes() == []


@pytest.mark.parametrize(
    "driver, setting, uuids",
    [("565.57", None, "7"), ("570.86", None, "7 8"), ("570.86", "MIG-9,MIG-7", "9 7"), ("570.86", "MIG-8,MIG-9", "8")],
)
def test_from_driver_570_a_process_sees_a_slice_of_each_gpu_instance(driver, setting, uuids):
    slices = [*SLICES, {"uuid": "MIG-9", "instance": "8/1"}]
    environ = {"CUDA_VISIBLE_DEVICES": setting} if setting else {}
    hardware = interpret({"devices": [device("GPU-aa", slices=slices)], "driver": driver}, environ, True, True)
    assert [gpu.uuid[-1] for gpu in hardware.gpus] == uuids.split()
