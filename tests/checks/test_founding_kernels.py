"""The four founding families on the CPU, with real faults in the code that they call."""

import json
import sys

from support.stack import MATRIX, needs

DDP = "conv3d_ddp-cpu-float32-heuristic"
# A run starts new ranks after each failure, which takes seconds. These two ranks serve both faults.
FAULTY_RANKS = """
    import contextlib, json, os, pathlib, torch
    from unittest.mock import patch
    from pytest_gpucompat import CheckFailed, Run
    from pytest_gpucompat.checks.distributed import conv3d_ddp

    class Unsynced(torch.nn.parallel.DistributedDataParallel):
        def forward(self, x):
            with self.no_sync():
                return super().forward(x)

    def save_failure(name, run, dtype):
        try:
            conv3d_ddp(run, dtype, benchmark=False)
        except CheckFailed as failure:
            pathlib.Path(f"{name} {run.rank}.json").write_text(json.dumps([failure.findings[0].cause, str(failure)]))

    def main(rank):
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
        run = Run("cpu", rank, 2, pathlib.Path("scratch"), contextlib.nullcontext)
        with patch("torch.nn.parallel.DistributedDataParallel", Unsynced):
            save_failure("no averaging", run, "float32")
        if run.torch_version >= (2, 2):
            with patch.multiple(torch.autocast, __enter__=lambda *_: None, __exit__=lambda *_: None):
                save_failure("no autocast", run, "bfloat16")

    with contextlib.suppress(ImportError):
        import torch._dynamo  # Once, and not in each rank
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_ddp_that_does_not_broadcast_fails(project):
    project.write("sabotage.py", "import torch\ntorch.nn.parallel.DistributedDataParallel = lambda module, **_: module")
    result = project.checks(f"gpucompat::{DDP}", "--gpucompat-preload=sabotage")
    assert result.code == 1
    assert result.finding(DDP)["cause"] == "wrong-result" and "rank " in result.rows[DDP]["reason"]


def test_ddp_that_does_not_average_and_autocast_that_does_nothing_fail(project):
    assert project.run(sys.executable, project.write("ranks.py", FAULTY_RANKS), GLOO_SOCKET_IFNAME="lo").code == 0
    failures = {path.stem: json.loads(path.read_text()) for path in project.folder.glob("*.json")}
    for rank in range(2):
        cause, message = failures[f"no averaging {rank}"]
        assert cause == "wrong-result" and "averaged weight gradient" in message
        if MATRIX.satisfies("torch>=2.2"):
            _, message = failures[f"no autocast {rank}"]
            assert "the output is float32" in message


@needs("torch>=2.3")
def test_a_crash_during_the_import_for_ddp_shows_only_the_convolution(project):
    project.write("sabotage.py", "import os, torch\ntorch.nn.Conv3d.forward = lambda *_: os.abort()")
    name = "conv3d_ddp-cpu-float32-heuristic"
    error = project.checks(f"gpucompat::{name}", "--gpucompat-preload=sabotage").rows[name]["error"]
    assert "sabotage.py" in error and "importlib" not in error


@needs("spconv", "dali")
def test_wrong_numbers_from_the_optional_libraries_fail(project):
    project.write(
        "sabotage.py",
        """
        import numpy, spconv.pytorch as spconv
        forward, save = spconv.conv.SparseConvolution.forward, numpy.load
        spconv.conv.SparseConvolution.forward = lambda self, x: forward(self, x.replace_feature(x.features.roll(1, 0)))
        numpy.load = lambda file: save(file)[::-1]
        """,
    )
    families = [f"gpucompat::{family}" for family in ("inverse", "sparse_conv", "dali_reader")]
    result = project.checks(*families, "--gpucompat-preload=sabotage")
    assert [name.split("-")[0] for name in result.named("failed")] == ["dali_reader"] * 2 + ["sparse_conv"] * 2
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"wrong-result"}


def test_installed_but_broken_library_fails(project):
    project.write("spconv/__init__.py", "import ctypes\nctypes.CDLL('libspconv_gone.so')")
    result = project.checks("gpucompat::sparse_conv")
    assert result.named("failed") == [f"sparse_conv-cpu-spconv-float32-{mode}" for mode in ("strided", "submanifold")]
    assert "libspconv_gone.so" in result.out
