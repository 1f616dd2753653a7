"""Naming the calls that got slower or less accurate, in a run, a diff, a history and the HTML page."""

from types import SimpleNamespace

import pytest

from pytest_gpucompat.model.reports import Report, Row
from pytest_gpucompat.model.words import Outcome
from pytest_gpucompat.report.diff import compare
from pytest_gpucompat.report.history import history_of
from pytest_gpucompat.report.html import render_html
from pytest_gpucompat.report.verified_work import workload_lines
from pytest_gpucompat.run.baseline import Expectations, SpeedLimits

TIMES = {"mm": 6.0, "convolution": 3.0, "gelu": 0.5, "add": 0.49, "neg": 0.01}


def night(slower=(), errors=(), host="a", card="H100", cudnn="9.1", **details):
    calls = []
    for name, usual in TIMES.items():
        factor = dict(slower).get(name, 1)
        calls.append(
            {
                "key": name,
                "call": f"aten.{name}.default(float32[8, 8])",
                "module": f"Net.<{name}>",
                "count": 2,
                "ms": usual * factor,
                "kernels": ["fallback" if factor > 1 else "fast"],
                "error": dict(errors).get(name, 1e-7),
            }
        )
    step_ms = sum(2 * call["ms"] for call in calls)
    row = Row("gpucompat::workload-net-cuda", host, "cuda:0", Outcome.PASSED)
    row.details = {"workload": {"calls": calls, "step_ms": step_ms, "timed_by": "kernels", "replayed": 1}, **details}
    row.measurements = {"steps_per_second": {"value": 1000 / step_ms, "unit": "1/s"}}
    return Report({host: {"gpus": [{"name": card}], "libraries": {"nvidia-cudnn-cu12": cudnn}}}, [row])


def changed(old, new):
    return [(change.after.key, change.is_slowdown) for change in compare(old, new).changed_calls]


def test_a_call_of_a_twentieth_that_doubled_is_named_beside_what_changed():
    lines = compare(night(), night({"gelu": 2}, host="renamed", cudnn="9.2")).lines()
    assert lines == [
        "slower call: gpucompat::workload-net-cuda on renamed cuda:0: aten.gelu.default(float32[8, 8]) in Net.<gelu>: "
        "0.5 -> 1 ms (2.0x), 2 in a step; kernels fast -> fallback",
        "changed: nvidia-cudnn-cu12 9.1 -> 9.2",
    ]


@pytest.mark.parametrize(
    "new",
    [
        night({"mm": 1.2}),
        night({"neg": 3}),
        night(dict.fromkeys(TIMES, 2)),
        night({"mm": 2}, card="A100"),
        night({"mm": 2}, busy=True),
        night(errors={"mm": 9e-7}),
    ],
    ids=["noise", "a trifle", "the whole device", "another card", "a neighbour", "a ninefold error"],
)
def test_no_call_is_blamed_for(new):
    assert not changed(night(), new)


def test_a_tenfold_error_is_named_even_on_a_busy_gpu():
    assert changed(night(), night(errors={"mm": 3e-4}, busy=True)) == [("mm", False)]


def causes_in_a_run(baseline, report):
    settings = SimpleNamespace(accept=False, floors=())
    environment = SimpleNamespace(settings=settings, describe_host=lambda: report.hosts["a"])
    # As xdist's workers get it
    expected = Expectations.from_json(Expectations.of(baseline).to_json())
    SpeedLimits(environment, expected).apply(None, report.checks)
    return [(finding.cause, finding.culprit) for finding in report.checks[0].findings]


def test_a_run_blames_the_device_only_for_what_the_calls_do_not_explain():
    assert not causes_in_a_run(night(), night())
    both = [("slow-operator", "aten.mm"), ("accuracy-lost", "aten.add")]
    assert causes_in_a_run(night(), night({"mm": 4}, {"add": 1e-3})) == both
    assert causes_in_a_run(night(), night(dict.fromkeys(TIMES, 2))) == [("slow-device", None)]


def test_a_history_follows_a_call_until_it_recovers():
    bad = {"slower": {"gelu": 2}, "errors": {"mm": 1e-3}}
    nights = [night(), night(**bad), night(**bad), night()]
    episodes = history_of((f"night{number}", report) for number, report in enumerate(nights)).episodes
    courses = {(episode.trouble, episode.first_bad.report, episode.recovered.report) for episode in episodes}
    assert courses == {("slowed", "night1", "night3"), ("lost accuracy", "night1", "night3")}
    assert sorted(episode.detail[:8] for episode in episodes) == ["aten.gel", "aten.mm."]


def test_the_page_and_the_summary_show_the_costliest_calls():
    new = night({"convolution": 4})
    assert workload_lines(new)[:2] == [
        "workload-net-cuda on cuda:0: 100.0% replayed, 38 ms a step",
        "   63% aten.convolution.default(float32[8, 8]) in Net.<convolution>",
    ]
    page = render_html(new, compare(night(), new))
    assert '<rect class="slow" width="100.0%"' in page and '<rect class="fine" width="25.0%"' in page
    assert "Net.&lt;mm&gt;" in page and "<mm>" not in page


@pytest.mark.parametrize("stored", [None, [], {"calls": 3}, {"calls": [1, {"count": 1, "ms": "x"}], "step_ms": "y"}])
def test_a_report_with_other_details_under_that_name_still_opens(stored):
    odd = night(workload=stored)
    assert not changed(odd, night()) and not changed(night(), odd)
    assert "gpucompat" in render_html(odd)
