"""The verdict follows the share of device time that was verified."""

import ctypes
import importlib
import sysconfig
import time
from pathlib import Path

import pytest
from support.stack import compile_library

from pytest_gpucompat import CheckFailed, verify_operators
from pytest_gpucompat.model.reports import Report, Row
from pytest_gpucompat.model.words import Outcome
from pytest_gpucompat.report.html import render_html
from pytest_gpucompat.report.markdown import render_markdown
from pytest_gpucompat.verify.event_log import EventLog
from pytest_gpucompat.verify.events import CallJudged, TimeSpent, WorkTime
from pytest_gpucompat.verify.records.calls import CallRecord
from pytest_gpucompat.verify.results.rows import hold_to_coverage, tally_of


def tally(*work):
    """Each piece of work is its name, the reason that it was not compared, its runs, its seconds, and where it ran."""
    events, times = [], []
    for number, (name, reason, runs, seconds, inside) in enumerate(work):
        events.append(CallJudged(1, number, CallRecord("operator", name, device="cuda:0"), reason))
        times.append(WorkTime(name, "cuda:0", number, None, runs, seconds, runs_inside=inside))
    return tally_of(EventLog([*events, TimeSpent(1, times)]), ["cuda:0"])


def row_of(counts, least=90):
    row = Row("gpucompat::verify-train.py", "host", "cuda:0", Outcome.PASSED, details={"operators": counts})
    hold_to_coverage([row], least, "--min-coverage")
    return row


PRODUCTS = "aten.mm", None, 10, 0.3, {}
KERNEL = "my.<kernel>", "no float64 kernel on the CPU", 2, 0.5, {}


def test_the_share_is_of_time_and_not_of_calls():
    assert tally(PRODUCTS, KERNEL)["coverage"] == pytest.approx(0.75)


def test_random_fills_copies_and_waiting_do_not_count_but_random_attention_does():
    idle = [
        ("aten.normal_", "random", 9, 1, {}),
        ("aten._to_copy", None, 9, 1, {}),
        ("symm_mem.all_reduce", "collective", 9, 1, {}),
    ]
    assert tally(PRODUCTS, KERNEL, *idle)["coverage"] == pytest.approx(0.75)
    assert tally(PRODUCTS, ("aten._flash_attention_forward", "random", 1, 3, {}))["coverage"] == pytest.approx(0.5)


def test_work_inside_other_work_counts_once_and_is_verified_with_it():
    inside = tally(("region", None, 2, 1.0, {}), ("kernel", "compiled", 4, 0.25, {0: 4}))
    assert (inside["coverage"], inside["unverified"]) == (1, {})
    around = tally(("wrapper", "its own reference", 2, 1.0, {}), ("kernel", None, 4, 0.25, {0: 4}))
    assert around["coverage"] == pytest.approx(0.5)


def test_too_small_a_share_is_incomplete_and_names_the_largest_work():
    row = row_of(tally(PRODUCTS, KERNEL))
    assert row.reason.startswith("only 75% of the GPU's time was verified")
    assert "my.<kernel> (25%" in row.reason and "@reference_for" in row.reason
    other = Row("gpucompat::inverse", "host", "cuda:0", Outcome.PASSED)
    assert Report(checks=[other, row]).verdict == "incomplete"
    assert row_of(tally(PRODUCTS, KERNEL), least=70).outcome == "passed"


def test_integer_bookkeeping_on_the_cpu_counts_only_beyond_its_dispatch():
    products = "aten.mm", None, 1000, 3e-5, {}
    assert tally(products, ("aten.eq", "its own reference", 1000, 3e-5, {}))["coverage"] > 0.99
    assert tally(products, ("aten.sort", "its own reference", 10, 0.01, {}))["coverage"] < 0.3


def test_microseconds_decide_nothing_unless_all_is_asked_for():
    tiny = ("aten.mm", None, 1, 1e-5, {}), ("my.add", "its own reference", 5, 1e-5, {})
    assert (row_of(tally(*tiny)).outcome, row_of(tally(*tiny), least=100).outcome) == ("passed", "skipped")
    assert row_of(tally(tiny[1])).outcome == "skipped"  # Nothing at all was verified.


@pytest.mark.parametrize("render", [render_html, render_markdown])
def test_reports_show_the_share_and_the_operators_before_any_fold(render):
    report = Report({"host": {"gpus": [], "libraries": {}}}, [row_of(tally(PRODUCTS, KERNEL), least=70)])
    shown = render(report).partition("<details")[0]
    for text in ("train.py", "75% of the GPU", "aten.mm", "my.&lt;kernel&gt;", "no float64 kernel"):
        assert text in shown


def test_a_slow_operator_without_a_reference_makes_a_block_incomplete(torch):
    def slow(x):
        time.sleep(0.03)
        return x * 7

    with torch.library._scoped_library("gpucompat_coverage", "DEF") as library:
        library.impl(library.define("slow(Tensor x) -> Tensor"), slow, "CPU")
        with pytest.raises(CheckFailed, match=r"incomplete: .* gpucompat_coverage\.slow"), verify_operators():
            torch.ops.gpucompat_coverage.slow(torch.randn(4).exp())
        with verify_operators(min_coverage=0):
            torch.ops.gpucompat_coverage.slow(torch.randn(4).exp())
    with pytest.raises(ValueError, match="percentage"), verify_operators(min_coverage=101):
        pass


def test_initialising_a_large_model_does_not_count_against_a_short_run(torch, verified):
    with verified() as block:
        torch.empty(1 << 22).normal_()
        torch.ones(2).exp()
    assert block.rows[0].details["operators"]["coverage"] == 1


def test_a_ctypes_call_counts_by_its_time(torch, tmp_path):
    library = ctypes.CDLL(str(compile_library(tmp_path / "libslow.so", "int work(int n) { return usleep(n) + 5; }")))
    work = library.work
    with verify_operators():
        torch.ones(2).exp()
    with pytest.raises(CheckFailed, match=r"libslow\.so \(9\d%: called through ctypes"), verify_operators():
        torch.ones(2).exp()
        assert [work(50_000), work(50_000)] == [5, 5]


EXTENSION = """
#include <Python.h>
static PyObject *work(PyObject *module, PyObject *time) { usleep(PyLong_AsLong(time)); return PyLong_FromLong(5); }
static PyMethodDef methods[] = {{"work", work, METH_O, "Work."}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "slow_extension", 0, -1, methods};
PyMODINIT_FUNC PyInit_slow_extension(void) { return PyModule_Create(&definition); }
"""


def test_an_extension_costs_nothing_until_it_is_called(torch, tmp_path, monkeypatch):
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        pytest.skip("needs Python's headers")
    flags = [f"-I{headers}", "-Wl,--no-as-needed", f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_python"]
    compile_library(tmp_path / "slow_extension.so", EXTENSION, *flags)
    monkeypatch.syspath_prepend(tmp_path)
    with verify_operators(min_coverage=100):
        extension = importlib.import_module("slow_extension")
        torch.ones(2).exp()
    with pytest.raises(CheckFailed, match=r"slow_extension\.work \(9\d%"), verify_operators():
        torch.ones(2).exp()
        assert [extension.work(50_000), extension.work(50_000)] == [5, 5]


def test_the_programs_own_profiler_keeps_working(torch):
    with verify_operators(), torch.profiler.profile() as profile:
        torch.ones(4, 4) @ torch.ones(4, 4)
    assert "aten::mm" in [event.name for event in profile.events()]


SLOW = """
    import time, pytest, torch

    library = torch.library.Library("mine", "DEF")
    library.impl(library.define("slow(Tensor x) -> Tensor"), lambda x: time.sleep(0.1) or x * 7, "CPU")

    def test_quick():
        torch.randn(4).exp()

    def test_slow():
        torch.ops.mine.slow(torch.randn(4).exp())

    if __name__ == "__main__":
        test_slow()
"""


@pytest.mark.slow
def test_the_command_and_pytest_end_as_incomplete(torch, project):
    project.write("test_slow.py", SLOW)
    command = project.cli("verify", "--report=report.json", "test_slow.py")
    session = project.checks("--gpucompat-verify", "--gpucompat-record=calls.json", "-m", "not gpucompat")
    for result in (command, session):
        assert (result.code, result.report["verdict"]) == (1, "incomplete")
        assert "mine.slow" in result.out and "-min-coverage asks for 90%" in result.out
        assert min(row["details"]["operators"]["coverage"] for row in result.report["checks"]) < 0.5
    assert "aten.exp" in (project.folder / "calls.json").read_text()
