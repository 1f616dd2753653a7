"""Dotted modules, alternatives, and the facts that are found only when a condition asks."""

import os
import sys

import pytest
from support.fake_nvml import environment, zoo

from pytest_gpucompat import ConditionError, DetectionError, Matrix
from pytest_gpucompat.matrix.conditions import parse_condition, unmet
from pytest_gpucompat.matrix.hardware import Gpu, Hardware
from pytest_gpucompat.matrix.rare_facts import TorchBuild

ADA = Gpu(0, "NVIDIA GeForce RTX 4090", "GPU-a", "8.9", 24564)
T4 = Gpu(1, "Tesla T4", "GPU-b", "7.5", 15360)


def host(*gpus, cuda="12.4", hip=None, **hardware):
    return Matrix(lambda: Hardware(gpus, "535.104.05", **hardware), lambda: TorchBuild("2.5.1", cuda, hip))


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name in ("Pkg/__init__.py", "Pkg/Leaf.py", "Pkg/sub/__init__.py", "Pkg/sub/deep.py", "space/part/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('never import me')")
    (tmp_path / "pkg-1.2.dist-info").mkdir()
    (tmp_path / "pkg-1.2.dist-info/METADATA").write_text("Name: pkg\nVersion: 1.2\n")
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    "text, holds",
    [
        *((text, True) for text in ("Pkg.Leaf", "pkg.leaf", "Pkg.sub.deep>=1.2", "space.part", "not Pkg.absent")),
        *((text, True) for text in ("torch.fft", "torch.cuda", "numpy.linalg>=1", "os.path", "linux")),
        *((text, False) for text in ("Pkg.absent", "Pkg.sub>=2", "absent.sub", "space.absent", "os.absent")),
        *((text, True) for text in ("absent or Pkg.Leaf", "sm>=9 OR sm<9", "not linux or not rocm", "fp8 or sm==7.5")),
        *((text, False) for text in ("absent or gpus>=3", "tf32", "fp8 or tf32", "rocm", "not linux", "glom")),
    ],
)
def test_on_two_unlike_cards(site, text, holds):
    assert host(ADA, T4).satisfies(text) is holds
    assert "Pkg" not in sys.modules


def test_a_skip_names_every_alternative_and_an_id_keeps_its_spelling():
    condition = parse_condition("torch.absent or tf32", host(T4))
    assert unmet([condition], host(T4)) == [
        "needs torch.absent or tf32, found torch.absent not installed and sm 7.5 on cuda:1 (Tesla T4)"
    ]
    assert [parse_condition(text, host()).label for text in ("not ruamel.yaml", "a or b>1")] == [
        "not-ruamel-yaml",
        "a-or-b>1",
    ]


def test_doubt_matters_only_if_no_alternative_holds():
    unknown = host(error="NVML hung")
    assert unknown.satisfies("sm>=8 or linux")
    for text in ("sm>=8 or not linux", "not tf32"):
        with pytest.raises(DetectionError):
            unknown.satisfies(text)


@pytest.mark.parametrize("text", ["a or", "or b", "a or or b", "gpu>=1 or b", "linux>=5", "tf23", "nvlnk", "a and b"])
def test_mistakes(text):
    with pytest.raises(ConditionError):
        host().satisfies(text)


def test_rocm():
    assert host(cuda=None, hip="6.2.41133-dd7f95766").satisfies("rocm>=6.1", "not cuda", "not tf32")


def test_nvcc_is_the_one_that_torch_would_use(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert host().satisfies("not nvcc")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho Cuda compilation tools, release 12.4, V12.4.131")
    with pytest.raises(DetectionError, match="does not run"):
        host().satisfies("nvcc")
    (tmp_path / "bin/nvcc").chmod(0o755)
    assert host().satisfies("nvcc==12.4")


@pytest.mark.slow
def test_gloo_is_asked_of_torch():
    assert Matrix().satisfies("gloo") and Matrix(torch=lambda: None).satisfies("not gloo")


@pytest.mark.parametrize("links, holds", [([18, 18], True), ([18, 0], False), ([None], False)])
def test_nvlink(monkeypatch, links, holds):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in environment({}, [{**zoo.H100, "nvlinks": count} for count in links]).items():
        monkeypatch.setenv(name, value)
    assert Matrix().satisfies("gpu_memory>=80") and Matrix().satisfies("nvlink") is holds


def test_the_platform_names_the_glibc_of_this_host():
    version = os.confstr("CS_GNU_LIBC_VERSION").split()[1]
    system = os.uname()
    assert host().to_dict()["platform"] == f"Linux-{system.release}-{system.machine}-with-glibc{version}"
