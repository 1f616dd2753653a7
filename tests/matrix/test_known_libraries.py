import subprocess
import sys
from importlib import metadata

import pytest

from pytest_gpucompat.binaries.packages import GENERAL_FIX, cuda_build_fix
from pytest_gpucompat.matrix import known_libraries as table
from pytest_gpucompat.matrix.loaded_libraries import CUDA_LIBRARY, TOOLKIT_LIBRARY
from pytest_gpucompat.matrix.requirements import dependencies, without_build


@pytest.mark.parametrize(
    "distribution, plain, module",
    [
        ("spconv_cu126", "spconv", "spconv"),
        ("CuPy-cuda12x", "cupy", "cupy"),
        ("nvidia-dali-cuda120", "nvidia-dali", "nvidia.dali"),
        ("mmcv-full", "mmcv-full", "mmcv"),
        ("opencv-python-headless", "opencv-python-headless", "cv2"),
        ("own-curves-cu118", "own-curves", "own_curves"),
    ],
)
def test_every_build_leads_to_its_library(distribution, plain, module):
    assert (without_build(distribution), table.import_name(distribution)) == (plain, module)


@pytest.mark.parametrize(
    "name, in_header, in_stack",
    [
        ("spconv-cu126", True, True),
        ("torchvision", True, True),
        ("opencv-python", True, True),
        ("torchmetrics", False, True),
        ("nvidia-cublas-cu12", False, True),
        ("flashinfer-python", False, True),
        ("requests", False, False),
    ],
)
def test_where_a_library_is_shown(name, in_header, in_stack):
    assert (table.shown_in_header(name), table.in_gpu_stack(name)) == (in_header, in_stack)


def test_libraries_are_told_from_other_words():
    libraries = ["cv2", "dali", "pytorch-lightning", "flash_attn", "nvidia-nccl-cu12", "MinkowskiEngine"]
    words = [*libraries, "broken", "cuda-oom", "flashy", "numpy-regression"]
    assert list(filter(table.names_a_gpu_library, words)) == libraries


def test_the_fix_names_the_librarys_own_switch():
    for library in table.known_libraries():
        assert library.cuda_switch in (cuda_build_fix(library.name) or "")
    assert "MMCV_WITH_OPS=1" in cuda_build_fix("mmcv-full")
    assert cuda_build_fix("torch-scatter") == GENERAL_FIX
    assert cuda_build_fix("numpy") is None and cuda_build_fix("mmcv-lite") is None


@pytest.mark.parametrize(
    "text, words",
    [
        ("[a]\nin_heder = true", "Did you mean 'in_header'"),
        ("[a]\nin_header = 'yes'", "must be a bool"),
        ("[a]\nvariants = 'b'", "list of strings"),
        ("[a]\nvariants = ['b']\n[b]", r"which \[a\] has too"),
        ("[Flash_Attn]", "write it as 'flash-attn'"),
        ("[a]\nvariants = ['b-cu126']", "write it as 'b'"),
        ("[a]\ncuda_fix = 'Set {switch}'", "needs a cuda_switch"),
    ],
)
def test_a_faulty_entry_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        table.parse_libraries(text)


def test_a_condition_does_not_wait_for_the_table():
    script = "import sys, pytest_gpucompat as g; assert g.Matrix().satisfies('pytest>=7'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert table.__name__ not in modules and "packaging.requirements" not in modules


def test_requirements_as_wheels_write_them(tmp_path):
    lines = ["Torch (>=1.9)", "nvidia_cudnn_cu12==9.1; platform_system == 'Linux'", "bad >=>", "jax; extra == 'all'"]
    (tmp_path / "METADATA").write_text("Name: a\n" + "".join(f"Requires-Dist: {line}\n" for line in lines))
    found = dependencies(metadata.Distribution.at(tmp_path))
    assert found == [("torch", False), ("nvidia-cudnn-cu12", False), ("jax", True)]


@pytest.mark.parametrize(
    "file, of_the_toolkit, recorded",
    [
        ("libcudnn_ops.so.9", True, True),
        ("libcudart-a7b20f20.so.11.0", True, True),
        ("libnvrtc-builtins.so.12.4", True, False),
        ("libnppc.so.12", True, False),
        ("libcuda.so.1", False, True),
        ("libcurl.so.4", False, False),
    ],
)
def test_nvidias_shared_libraries(file, of_the_toolkit, recorded):
    assert (bool(TOOLKIT_LIBRARY.match(file)), bool(CUDA_LIBRARY.match(file))) == (of_the_toolkit, recorded)
