"""The members of Run beside `verify`."""

import contextlib
import sys

import pytest
import torch

from pytest_gpucompat import CheckFailed, Finding, Run
from pytest_gpucompat.api.run import Skipped


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, slope):
        return slope * 3


def test_a_wrong_gradient_of_a_right_output_fails(run):
    inputs = {"x": run.randn(8)}
    run.verify_with_gradients(lambda x: x * 2, inputs)
    assert run.comparisons == 2
    with pytest.raises(CheckFailed, match="gradient of x"):
        run.verify_with_gradients(WrongSlope.apply, inputs, reference=lambda x: x * 2)


def test_an_output_of_another_dtype_fails(run):
    with pytest.raises(CheckFailed, match="the output is float64, so the float32 kernel did not run"):
        run.verify_with_gradients(lambda x: x.double(), {"x": run.randn(8)})


def test_fail_names_cause_culprit_and_fix(run):
    with pytest.raises(CheckFailed, match="stale") as error:
        run.fail("stale", cause="stale-cache", blame="project", culprit="cache", fix="Run make.")
    expected = Finding("stale-cache", blame="project", culprit="cache", evidence=["stale"], fix="Run make.")
    assert error.value.findings == (expected,)


def test_a_warning_is_never_an_error(run):
    run.warn(Finding("old-cache", blame="project", evidence=["a year old"]))
    assert run.warnings == [Finding("old-cache", "warning", blame="project", evidence=["a year old"])]


def test_recorded_details_are_plain_values(run):
    run.record(shape=(2, 3), bytes=24)
    assert run.details == {"shape": [2, 3], "bytes": 24}


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda run: run.record(relative_error=0), "of its own"),
        (lambda run: run.record(values=torch.ones(1)), "not JSON serializable"),
        (lambda run: run.record(ratio=float("nan")), "not JSON compliant"),
        (lambda run: run.warn("just words"), "takes a Finding"),
        (lambda run: run.warn(Finding("x", blame="nobody")), "not a valid Blame"),
        (lambda run: run.compiler("gcc"), '"CC" or "CXX"'),
        (lambda run: run.prefer("magma").__enter__(), "takes one of"),
        (lambda run: run.invertible(2, 3), "takes a shape"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing_for_the_report(run, mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake(run)
    assert not run.details and not run.warnings


def test_compiler_is_the_variables_and_skips_where_there_is_none(run, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("CXX", f"{sys.executable} -O2")
    assert run.compiler("CXX") == [sys.executable, "-O2"]
    monkeypatch.setenv("CXX", "g++")
    with pytest.raises(CheckFailed, match="which does not exist"):
        run.compiler("CXX")
    monkeypatch.setenv("CXX", "")
    with pytest.raises(Skipped, match="needs a compiler"):
        run.compiler("CXX")


def test_autocast_skips_on_a_torch_that_has_none(run, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.1.0a0+nv23.07")
    assert run.torch_version == (2, 1, 0)
    with pytest.raises(Skipped, match=r"needs torch>=2\.2 for float16 autocast on the CPU"):
        run.autocast("float16")


@pytest.mark.parametrize("device, chosen", [("cuda:0", ["default", "cublaslt", "default"]), ("cpu", ["default"])])
def test_a_preferred_library_is_put_back(tmp_path, monkeypatch, device, chosen):
    choices = ["default"]

    def switch(*library):
        choices.extend(library)
        return choices[-1]

    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", switch, raising=False)
    with pytest.raises(Skipped), Run(device, 0, 1, tmp_path, contextlib.nullcontext).prefer("cublaslt"):
        raise Skipped
    assert choices == chosen
