"""The four founding families on the CPU: healthy, and with real faults in the code that they call."""

import pytest
from support.stack import MATRIX, needs

FOUNDING = [f"gpucompat::{family}" for family in ("conv3d_ddp", "inverse", "sparse_conv", "dali_reader")]
DDP = "conv3d_ddp-cpu-float32-heuristic"


def test_healthy_stack_in_an_empty_folder(project):
    result = project.checks(*FOUNDING, "-W", "error", "--timeout=1")
    assert (result.code, result.report["verdict"]) == (0, "cpu-only")
    assert "nothing was verified on a GPU" in result.out and "preloaded nothing" in result.out
    assert result.rows[DDP]["details"]["ranks"] == 2
    for name in result.named("skipped"):
        assert "not installed" in result.rows[name]["reason"] or not MATRIX.satisfies("torch>=2.2")
    assert project.leftovers() == []


@pytest.mark.parametrize(
    "sabotage, why",
    [
        ("torch.nn.parallel.DistributedDataParallel = lambda module, **options: module", "rank "),
        (
            """
            class Unsynced(torch.nn.parallel.DistributedDataParallel):
                def forward(self, x):
                    with self.no_sync():
                        return super().forward(x)
            torch.nn.parallel.DistributedDataParallel = Unsynced
            """,
            "averaged weight gradient",
        ),
    ],
    ids=["no broadcast", "no averaging"],
)
def test_ddp_that_does_not_communicate_fails(project, sabotage, why):
    project.write("sabotage.py", f"\n            import torch\n            {sabotage.strip()}")
    result = project.checks(f"gpucompat::{DDP}", "--gpucompat-preload=sabotage")
    assert result.finding(DDP)["cause"] == "wrong-result" and why in result.rows[DDP]["reason"]


@needs("torch>=2.2")
def test_autocast_that_does_nothing_fails(project):
    project.write("sabotage.py", "import torch\ntorch.autocast.__enter__ = torch.autocast.__exit__ = lambda *_: None")
    result = project.checks("gpucompat::conv3d_ddp-cpu-bfloat16-heuristic", "--gpucompat-preload=sabotage")
    assert result.code == 1 and "the output is float32" in result.out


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
    result = project.checks(*FOUNDING[1:], "--gpucompat-preload=sabotage")
    assert [name.split("-")[0] for name in result.named("failed")] == ["dali_reader"] * 2 + ["sparse_conv"] * 2
    assert {result.finding(name)["cause"] for name in result.named("failed")} == {"wrong-result"}


def test_installed_but_broken_library_fails(project):
    project.write("spconv/__init__.py", "import ctypes\nctypes.CDLL('libspconv_gone.so')")
    result = project.checks("gpucompat::sparse_conv")
    assert result.named("failed") == [f"sparse_conv-cpu-spconv-float32-{mode}" for mode in ("strided", "submanifold")]
    assert "libspconv_gone.so" in result.out
