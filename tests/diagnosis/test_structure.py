"""Errors that no text of the catalogue knows, from libraries that do not exist, in logs written for these tests."""

import json

import pytest

from pytest_gpucompat.diagnosis.explaining import explain_failure_text, explain_log, unexplained
from pytest_gpucompat.diagnosis.facts import Facts
from pytest_gpucompat.diagnosis.text.logs import LoggedMachine, read_text
from pytest_gpucompat.diagnosis.text.matching import BLOCK

SITE = "/venv/lib/python3.11/site-packages"
OWN = "/srv/train.py"
COLLECT_ENV = """PyTorch version: 1.12.1+cu113
CUDA used to build PyTorch: 11.3
Python version: 3.9.18 (main)
GPU models and configuration: GPU 0: NVIDIA GeForce RTX 4090
Nvidia driver version: 535.104.05
[pip3] numpy==2.0.1
[conda] voxel_ops    0.3.1    pypi_0    pypi
"""
NVIDIA_SMI = """| NVIDIA-SMI 470.82.01    Driver Version: 470.82.01    CUDA Version: 11.4     |
|   0  Tesla T4            Off  | 00000000:00:04.0 Off |                    0 |
| N/A   41C    P0    26W /  70W |  {}MiB / 15109MiB |      0%      Default |
"""
PIP_LIST = "Package      Version\n------------ -------\ntorch        2.4.0+cu121\nVoxel_Ops    0.3.1\n"


def raised(error, *paths):
    paths = [path if path[0] == "/" else f"{SITE}/{path}" for path in (OWN, *paths)]
    frames = "".join(f'  File "{path}", line 7, in step\n    go()\n' for path in paths)
    return f"Traceback (most recent call last):\n{frames}{error}\n"


def diagnosed(log):
    return [(each.cause, each.confidence.value, each.culprit) for each in explain_log(read_text(log))]


CASES = [
    ("ImportError: cannot import name 'Grid' from 'meshkit.io'", "voxel_ops/a.py", "package-mismatch", "meshkit"),
    ("AttributeError: module 'torch' has no attribute 'uint3'", "voxel_ops/a.py", "package-mismatch", "torch"),
    ("ModuleNotFoundError: No module named 'torch._six'", "voxel_ops/a.py", "package-mismatch", "voxel-ops"),
    ("ModuleNotFoundError: No module named 'sklearn'", "voxel_ops/a.py", "missing-package", "scikit-learn"),
    ("ImportError: cannot import name '_C' from 'voxel_ops'", "voxel_ops/a.py", "missing-library", "voxel-ops"),
    ("AttributeError: module 'voxel_ops._C' has no attribute 'pool_cuda'", OWN, "cpu-only-build", "voxel-ops"),
    ("OSError: libcudart.so.11.0: cannot open shared object file", "voxel_ops/a.py", "missing-library", "voxel-ops"),
    ("ModuleNotFoundError: No module named 'voxel_ops.pool_cpu'", OWN, "missing-library", "voxel-ops"),
    ("ImportError: this needs mesh_kit. Run `pip install mesh_kit`", OWN, "missing-package", "mesh-kit"),
    (f"ImportError: {SITE}/_vox.so: undefined symbol: _ZN2at5zerosEv", "voxel_ops/a.py", "abi-mismatch", "voxel-ops"),
    ("ImportError: cannot import name '_fit' from 'meshkit.io'", "voxel_ops/a.py", "package-mismatch", "meshkit"),
    ("AttributeError: Module 'scipy' has no attribute 'ndim'", "voxel_ops/a.py", "package-mismatch", "scipy"),
    ("RuntimeError: jaxlib/gpu/prng.cc:33: no kernel image is available", OWN, "arch-unsupported", "jaxlib"),
    ("RuntimeError: this copy hasn't been built with GPU kernels", "voxel_ops/a.py", "cpu-only-build", "voxel-ops"),
    ("RuntimeError: voxel_ops needs meshkit>=2.1 to run", "voxel_ops/a.py", "package-mismatch", "meshkit"),
    ("RuntimeError: pooling needs a GPU of sm_90 or later", "voxel_ops/a.py", "gpu-lacks-feature", None),
    ("RuntimeError: no cubin for compute capability 12.0", "voxel_ops/a.py", "arch-unsupported", "voxel-ops"),
    ("RuntimeError: CUDA error: no kernel image is available", "transformers/a.py", "arch-unsupported", "torch"),
    (f"OSError: version `GLIBC_2.38' not found (required by {SITE}/cv2/x.so)", OWN, "system-abi", "opencv-python"),
    (f"ImportError: {SITE}/torch/lib/libshm.so: undefined symbol: _ZN3c105ErrorC2Ev", OWN, "library-shadowed", None),
]
FORMS = {
    "plain": str,
    "ranks": lambda log: "".join(f"[rank3]: {line}\n" for line in log.splitlines()),
    "one line": lambda log: " ".join(log.splitlines()),
    "json": json.dumps,
    "across blocks": lambda log: "step 1\n" * ((BLOCK - 4200) // 7) + log + "done\n" * (BLOCK // 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_structure_gives_the_cause_and_the_culprit(form):
    for error, path, cause, culprit in CASES:
        first, confidence, blamed = diagnosed(FORMS[form](raised(error, path)))[0]
        assert (first, blamed) == (cause, culprit) and confidence != "possible", error


def test_an_operator_that_is_not_registered_names_its_package():
    log = raised("RuntimeError: No such operator voxel_ops::pool", "voxel_ops/a.py", "torch/_ops.py")
    assert diagnosed(log)[0] == ("abi-mismatch", "possible", "voxel-ops")


@pytest.mark.parametrize("caller", ["pytest_gpucompat/checks/cudnn.py", "transformers/trainer.py"])
def test_a_package_that_only_called_torch_is_not_the_culprit(caller):
    log = raised("OSError: libcudnn.so.9: cannot open shared object file", caller, "torch/nn/modules/conv.py")
    assert diagnosed(log) == [("missing-library", "likely", "torch")]


def test_a_windows_path_names_its_package():
    log = "File \"C:\\env\\Lib\\site-packages\\newlib\\run.py\", line 3, in f\nOSError: Could not find module 'x.dll'"
    assert diagnosed(log) == [("missing-library", "likely", "newlib")]


SURVIVED = [
    "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n",
    "The installed version of bitsandbytes was compiled without GPU support.\n",
    raised("ImportError: libcudart.so.11.0: cannot open shared object file", "voxel_ops/a.py") + "going on without\n",
    COLLECT_ENV + "Is CUDA available: False\n",
]


@pytest.mark.parametrize("noise", SURVIVED)
def test_a_plain_error_gets_no_advice_about_cuda_whatever_was_survived(noise):
    for error in ("KeyError: 'loss'", "AssertionError", "NameError: name 'lr' is not defined"):
        (found,) = explain_log(read_text(noise + raised(error)))
        assert (found.cause, found.confidence) == ("not-environment", "likely") and "CUDA" not in str(found)


@pytest.mark.parametrize("noise", ["", *SURVIVED])
@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: The size of tensor a (3) must match the size of tensor b (4)",
        "ValueError: expected 4D input (got 3D input)",
        "AttributeError: module 'torch' has no attribute 'zerros'. Did you mean: 'zeros'?",
        "TypeError: fit() got an unexpected keyword argument 'epoch'",
        "ModuleNotFoundError: No module named 'helpers'",
        "ModuleNotFoundError: No module named 'torch.nn'; 'torch' is not a package",
        "RuntimeError: the run folder is taken",
    ],
)
def test_a_bug_of_the_program_is_never_blamed_on_the_stack(noise, error):
    assert {cause for cause, sure, _ in diagnosed(noise + raised(error)) if sure != "possible"} <= {"not-environment"}


def test_the_root_of_a_chain_counts_and_its_aftermath_does_not():
    root = raised("AttributeError: module 'torch' has no attribute 'uint3'", "voxel_ops/a.py")
    wrapped = "The above exception was the direct cause of the following exception:\n" + raised(
        "RuntimeError: no model"
    )
    cleanup = "Exception ignored in: <function close>\n" + raised("KeyError: 3")
    launcher = raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", "torch/run.py")
    assert diagnosed(root + wrapped + cleanup + launcher) == [("package-mismatch", "likely", "torch")]


def test_the_error_that_ended_the_program_is_the_one_quoted():
    survived = raised("OSError: libnvinfer.so.7: cannot open shared object file", "rt/a.py")
    error = "OSError: libcudart.so.11.0: cannot open shared object file"
    (found,) = explain_log(read_text(survived + raised(error, "voxel_ops/a.py") + f"FAILED test_a.py - {error}"))
    assert found.culprit == "voxel-ops" and "libcudart" in found.evidence[0]


def test_a_source_line_that_quotes_an_error_is_not_that_error():
    log = raised("NameError: name 'e' is not defined").replace("go()", 'if "CUDA out of memory" in str(e):')
    assert [each for each in diagnosed(log) if each[1] != "possible"] == [("not-environment", "likely", None)]


def test_what_is_pasted_becomes_a_typed_value():
    packages = {"numpy": "2.0.1", "voxel-ops": "0.3.1"}
    assert read_text(COLLECT_ENV).machine == LoggedMachine(
        "1.12.1+cu113", "11.3", False, "3.9.18", "535.104.05", "12.2", "NVIDIA GeForce RTX 4090", "8.9", None, packages
    )
    machine = read_text(NVIDIA_SMI.format(15000) + "step 1\n" * BLOCK + PIP_LIST + "it wants numpy==1.2").machine
    assert (machine.driver_cuda, machine.capability, machine.free_mib) == ("11.4", "7.5", 109)
    assert (machine.torch, machine.torch_cuda, machine.packages["voxel-ops"]) == ("2.4.0+cu121", "12.1", "0.3.1")
    assert "numpy" not in machine.packages


def test_the_header_of_a_newer_nvidia_smi_is_read():
    machine = read_text("| NVIDIA-SMI 700.10.02   KMD Version: 700.10.02   CUDA UMD Version: 14.1 |").machine
    assert (machine.driver, machine.driver_cuda) == ("700.10.02", "14.1")


def test_what_is_pasted_chooses_among_the_candidates():
    cusparse = raised("RuntimeError: CUDA error: operation not supported when calling `cusparseCreate(handle)`")
    cudnn = raised("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")
    assert {sure for _, sure, _ in diagnosed(cusparse) + diagnosed(cudnn)} == {"possible"}
    assert diagnosed(cusparse + COLLECT_ENV) == [("arch-unsupported", "likely", "torch")]
    assert diagnosed(NVIDIA_SMI.format(15000) + cudnn) == [("out-of-memory", "likely", None)]
    assert diagnosed(NVIDIA_SMI.format(3) + cudnn + PIP_LIST) == [("driver-too-old", "likely", None)]


def test_what_is_measured_overrules_what_is_pasted():
    log = NVIDIA_SMI.format(15000) + raised("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")
    assert "out-of-memory" not in [each.cause for each in explain_log(read_text(log), Facts({"memory_plenty": []}))]


def test_a_failed_check_or_test_gets_no_guesses():
    assert explain_failure_text(raised("KeyError: 'loss'"), printed="CUDA out of memory") == []
    assert explain_failure_text(raised("TypeError: fit() got an unexpected keyword argument 'epoch'")) == []
    error, path, cause, culprit = CASES[0]
    assert [(each.cause, each.culprit) for each in explain_failure_text(raised(error, path))] == [(cause, culprit)]
    assert "CUDA" not in unexplained("KeyError: 'loss'").fix and "CUDA" in unexplained("NCCL error 77").fix
