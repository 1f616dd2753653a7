import re
import time

import pytest
from support.packages import Package, needs_nvcc


def test_cv2_among_eight_preloads(project, cv2_beside_an_old_cudnn):
    modules = ["", "import json", "import numpy", "", "import torch", "import augment", "import yaml_like", ""]
    for number, source in enumerate(modules):
        project.write(f"app{number}.py", source)
    project.write("augment.py", "import cv2")
    project.write("yaml_like.py", "")
    preloads = [f"--gpucompat-preload=app{number}" for number in range(8)]
    started = time.monotonic()
    result = project.diagnosed(
        "gpucompat::conv3d_ddp-cuda-float16", "gpucompat::inverse", "gpucompat::binary-torch", *preloads
    )
    failures = result.out[result.out.index("= FAILURES =") :]
    before_the_raw_error = re.split("Traceback|captured output:", failures)[0].count("\n")
    lines = result.out.count("\n")
    print(f"cv2: {time.monotonic() - started:.1f} s, {lines} lines, {before_the_raw_error} before the raw error")
    assert before_the_raw_error <= 24
    assert result.named("failed") == ["conv3d_ddp-cuda-float16-benchmark", "conv3d_ddp-cuda-float16-heuristic"]
    for name in result.named("failed"):
        finding = result.finding(name)
        assert (finding["cause"], finding["culprit"], finding["fix_verified"]) == ("library-shadowed", "cv2", True)
        assert f"loaded {cv2_beside_an_old_cudnn}/libcudnn" in "\n".join(finding["evidence"])
    assert result.finding("binary-torch")["severity"] == "warning"


@pytest.mark.parametrize("deadline", [6, 20])
def test_a_hung_all_reduce_costs_one_deadline_and_is_explained(project, inject, deadline):
    def timed():
        started = time.monotonic()
        return project.diagnosed("--gpucompat-only", f"--gpucompat-timeout={deadline}"), time.monotonic() - started

    healthy, usual = timed()
    inject(ncclAllReduce="hang")
    result, seconds = timed()
    not_run = [name for name, row in result.rows.items() if (row["reason"] or "").startswith("not run: see ")]
    findings = [result.finding(name) for name in result.named("failed")]
    print(f"hang: {seconds:.1f} s of {3 * deadline + usual:.1f} s, {len(result.out.splitlines())} lines")
    print(f"hang: failed {result.named('failed')}, not run {not_run}, {findings}")
    assert (healthy.code, result.code) == (0, 1) and seconds <= 3 * deadline + usual
    for finding in findings:
        assert (finding["cause"], finding["culprit"]) == ("library-shadowed", project.environ["LD_PRELOAD"])
        assert "stuck in ncclAllReduce of libfault.so" in finding["evidence"][0]
    lost = set(healthy.named("passed")) - set(result.named("passed"))
    assert "nccl-cuda-all_reduce" in lost and all(name.startswith(("conv3d_ddp", "nccl")) for name in lost)
    if deadline == 20:
        assert findings[0]["fix_verified"] and "nccl-cuda-broadcast" not in lost


def test_a_preloaded_library_is_found_and_its_removal_verified(project, inject):
    inject(cusolverDnCreate="error")
    finding = project.diagnosed("gpucompat::inverse-cuda-float32-single").finding("inverse-cuda-float32-single")
    assert (finding["cause"], finding["fix_verified"]) == ("library-shadowed", True) and "LD_PRELOAD" in finding["fix"]


@pytest.mark.parametrize(
    "name, target, works, error, fix",
    [
        (
            "inverse-cuda-float32-single",
            "torch.inverse",
            "'Magma' in str(torch.backends.cuda.preferred_linalg_library())",
            "cusolver error",
            "magma",
        ),
        (
            "nccl-cuda-all_reduce",
            "torch.distributed.all_reduce",
            "'NCCL_SHM_DISABLE' in os.environ",
            "ncclSystemError",
            "NCCL_SHM_DISABLE=1",
        ),
    ],
    ids=["linalg", "nccl"],
)
def test_remedies_that_step_around_a_fault(project, name, target, works, error, fix):
    source = f"import os, torch\nreal = {target}\ndef faulty(x):\n    if not ({works}): raise RuntimeError('{error}')\n"
    project.write("faulty.py", f"{source}    return real(x)\n{target} = faulty")
    finding = project.diagnosed(f"gpucompat::{name}", "--gpucompat-preload=faulty").finding(name)
    assert fix in finding["fix"] and finding["fix_verified"]


def test_an_interface_that_does_not_exist(project):
    name = "nccl-cuda-all_reduce"
    finding = project.checks(f"gpucompat::{name}", NCCL_SOCKET_IFNAME="nosuch0").finding(name)
    assert finding["cause"] == "nccl-transport"


@needs_nvcc
@pytest.mark.gpucompat_requires("sm<10")
def test_an_extension_for_another_gpu(project):
    package = Package(project.folder, "future")
    package.device_code("_C.so", "sm_100")
    project.write(
        "conftest.py",
        """
        import ctypes, future
        from pytest_gpucompat import check

        @check("future")
        def launch(run):
            function = future.load("_C.so").launch
            function.restype = ctypes.c_char_p
            raise RuntimeError(function().decode())
        """,
    )
    finding = project.checks("gpucompat::future").finding("future-cuda")
    assert finding["cause"] == "arch-unsupported" and "another library's" in "".join(finding["evidence"])
