"""Installs that import and are broken: libraries opened by name, lazy parts, and pure Python on top of torch."""

import contextlib
import sys

import pytest
from support.packages import FINE, Package
from support.stack import compile_library

from pytest_gpucompat import Matrix, Run
from pytest_gpucompat.api import Stack
from pytest_gpucompat.binaries.cuda_libraries import opened_by_name_findings
from pytest_gpucompat.binaries.packages import Package as Audited
from pytest_gpucompat.checks import packages
from pytest_gpucompat.matrix.hardware import Hardware

DEVICE_CODE = '__attribute__((section(".nv_fatbin"))) const char code[16] = "code";\n'


def opened_by_name(tmp_path, names, library_path="", device_code=DEVICE_CODE):
    import torch  # noqa: F401  The audit expects it to be imported.

    strings = ", ".join(f'"{name}"' for name in names)
    file = compile_library(tmp_path / "engine.so", f"{device_code}const char* names[] = {{{strings}}};")
    return list(opened_by_name_findings(Audited("engine", "1.0", (str(file),), ("json",)), library_path, tmp_path))


def test_a_cublas_that_is_opened_by_name_has_to_be_on_the_loaders_path(tmp_path, monkeypatch):
    (missing,) = opened_by_name(tmp_path, ["libcublas.so.77"])
    assert (missing.cause, missing.culprit) == ("missing-library", "engine") and "CUDA 77" in missing.fix

    folder = compile_library(tmp_path / "site/nvidia/cublas/lib/libcublas.so.77", FINE).parent
    monkeypatch.syspath_prepend(tmp_path / "site")
    (installed_only,) = opened_by_name(tmp_path, ["libcublas.so.77"])
    assert f"Add {folder} to LD_LIBRARY_PATH" in installed_only.fix
    assert opened_by_name(tmp_path, ["libcublas.so.77"], str(folder)) == []


@pytest.mark.parametrize(
    ("names", "device_code"),
    [(["libnccl.so.77"], DEVICE_CODE), (["libcublas.so.77", "libcublas.so"], DEVICE_CODE), (["libcublas.so.77"], "")],
)
def test_a_name_that_the_package_may_do_without_is_no_fault(tmp_path, names, device_code):
    assert opened_by_name(tmp_path, names, device_code=device_code) == []


def test_pure_python_on_torch_is_imported_only_at_full_and_only_by_its_main_module(tmp_path, monkeypatch):
    Package(tmp_path, "adapters").record(files=["adapters/__init__.py", "scripts/__init__.py"])
    Package(tmp_path, "scripts")
    monkeypatch.syspath_prepend(tmp_path)
    variants = packages._packages(Stack(Matrix(Hardware), "cpu", targets=("9.0",)))
    (found,) = [variant for variant in variants if variant["package"] == "adapters"]
    assert (found["modules"], found["level"]) == (["adapters"], "on-demand")


def test_a_name_that_a_library_has_silently_left_out_fails_its_import(tmp_path, monkeypatch):
    package = Package(tmp_path, "xformers", "__version__ = '0.0.36'")
    (package.folder / "ops.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    run = Run("cpu", 0, 1, tmp_path, contextlib.nullcontext)
    try:
        with pytest.raises(AttributeError, match="memory_efficient_attention"):
            packages.imports(run, "xformers", ["xformers"], has_gpu=False)
    finally:
        for name in ("xformers", "xformers.ops"):
            sys.modules.pop(name, None)


def test_a_submodule_that_the_package_does_not_import_itself_is_loaded(tmp_path, monkeypatch):
    package = Package(tmp_path, "e3nn", "__version__ = '0.4.4'")
    (package.folder / "o3.py").write_text("raise ValueError('its constants do not load')")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(ValueError, match="constants"):
            packages.imports(Run("cpu", 0, 1, tmp_path, contextlib.nullcontext), "e3nn", ["e3nn"], has_gpu=False)
    finally:
        sys.modules.pop("e3nn", None)
