"""A fleet's report hides no host, and counts none twice."""

import json
import shutil
from pathlib import Path

import pytest
from support.reports import STORED, command, merge, report, validate

from pytest_gpucompat.model.reports import Report, Row
from pytest_gpucompat.report.diff import compare
from pytest_gpucompat.report.files import write_report
from pytest_gpucompat.report.html import render_html
from pytest_gpucompat.report.markdown import render_markdown
from pytest_gpucompat.report.merging import free_name
from pytest_gpucompat.report.reading import read_report
from pytest_gpucompat.report.terminal import verdict_line

OUTCOMES = {"p": "passed", "f": "failed", "s": "skipped", "x": "xfailed"}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fleet(letters, names="abcdefgh"):
    """A host for each letter, which gives the outcome of its check x; with a dash it has no such check."""
    return merge(
        report(name, other="passed", **({"x": OUTCOMES[letter]} if letter != "-" else {}))
        for name, letter in zip(names, letters)
    )


@pytest.mark.parametrize("outcomes", [{}, {"x": "skipped"}, {"x": "xfailed"}])
def test_a_host_that_verified_nothing_is_named_and_the_fleet_does_not_pass(outcomes):
    merged = merge([report("good", x="passed"), report("idle", **outcomes)])
    write_report(merged, Path("all.json"))
    assert merged.verdict == merge([read_report("all.json"), report("more", x="passed")]).verdict == "incomplete"
    failed = merge([report("bad", x="failed"), report("idle", **outcomes)])
    assert failed.verdict == "failed"
    for render in (verdict_line, render_markdown, render_html):
        assert all("nothing was verified on 1 of 2 hosts: idle" in render(each) for each in (merged, failed))


def test_diff_names_a_new_host_that_verified_nothing():
    difference = compare(fleet("pp"), merge([fleet("pp"), report("idle")]))
    assert (difference.regression, difference.lines()) == (True, ["nothing was verified on: idle"])


def test_a_report_without_hosts_does_not_vanish_in_a_merge():
    assert merge([report(x="passed"), Report()]).verdict == "incomplete"
    assert merge([report(x="passed"), Report(interrupted=True)]).verdict == "failed"


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize(
    "given",
    ["a b ./a", "a copy b", "resaved a b", "a ab", "ab a b", "ab ba", "ba b", "converted b a", "released a b"],
)
@pytest.mark.any_version
def test_one_run_given_twice_counts_once(capsys, given, interrupted):
    a = {**json.loads(STORED[-1].read_text()), "marked_tests": {"ran": 2}, "interrupted": interrupted}
    Path("a.json").write_text(json.dumps(a))
    Path("b.json").write_text(json.dumps({**a, "created": "2030-01-01T00:00:00+00:00"}))
    shutil.copy("a.json", "copy.json")
    as_jq_would = json.loads(json.dumps(a), parse_float=lambda text: float(text) if float(text) else 0)
    as_jq_would["checks"].reverse()
    Path("resaved.json").write_text(json.dumps(as_jq_would, indent=2, sort_keys=True), "utf-16")
    for inputs, output in (("a b", "ab"), ("b a", "ba"), ("a", "converted")):
        command(capsys, "merge", *(f"{name}.json" for name in inputs.split()), "-o", f"{output}.json")
    released = json.loads(Path("ab.json").read_text())
    for host in released["hosts"].values():
        host.pop("run", None)
    Path("released.json").write_text(json.dumps(released))

    code, out = command(capsys, "merge", *(f"{name}.json" for name in given.split()), "-o", "all.json")
    merged = json.loads(Path("all.json").read_text())
    assert (code, len(merged["hosts"]), merged["marked_tests"]) == (0, 2, {"ran": 4}) and "counted once" in out
    assert len(merged["checks"]) == 2 * (len(a["checks"]) + interrupted)
    validate({**merged, "checks": merged["checks"][-1:]})


def test_naming_namesakes_takes_a_step_for_each(monkeypatch):
    lookups = []

    class Counting:
        def __init__(self, taken):
            self.taken = taken

        def __contains__(self, name):
            lookups.append(name)
            return name in self.taken

    monkeypatch.setattr(
        "pytest_gpucompat.report.merging.free_name", lambda name, taken, *rest: free_name(name, Counting(taken), *rest)
    )
    merged = merge(report("a", driver=str(number), x="passed") for number in range(500))
    assert list(merged.hosts) == ["a", *(f"a#{number}" for number in range(2, 501))]
    assert 500 <= len(lookups) <= 1000


@pytest.mark.parametrize("names", ["abcdefgh", "stuvwxyz"], ids=["same names", "new names"])
@pytest.mark.parametrize(
    "old, new, regression, line",
    [
        ("fpp", "fff", True, "newly fail: gpucompat::x (on 3 of 3 hosts, was 1 of 3)"),
        ("spp", "sss", True, "newly skip: gpucompat::x (ran on 0 of 3 hosts, was 2 of 3)"),
        ("fpp", "fss", True, "newly skip: gpucompat::x (ran on 1 of 3 hosts, was 3 of 3)"),
        ("ppp", "pp-", True, "gone: gpucompat::x (ran on 2 of 3 hosts, was 3 of 3)"),
        ("spp", "---", True, "gone: gpucompat::x"),
        ("fff", "fpp", False, "still fail, on fewer hosts: gpucompat::x (on 1 of 3 hosts, was 3 of 3)"),
        ("fpp", "fpp", False, "no check changed"),
        ("fpp", "fppfpp", False, "no check changed"),
        ("ppp", "ppp-", False, "no check changed"),
    ],
)
def test_diff_counts_hosts(old, new, names, regression, line):
    difference = compare(fleet(old), fleet(new, names))
    assert (difference.regression, difference.lines()) == (regression, [line])


def test_a_failure_that_moves_is_news_only_where_names_identify_hosts():
    assert compare(fleet("fp"), fleet("pf")).lines() == [
        "newly fail: gpucompat::x (on 1 of 2 hosts, was 1 of 2; new on b)"
    ]
    assert not compare(fleet("fp"), fleet("pf", "yz")).regression
    assert not compare(fleet("fp", "aa"), fleet("pf", "aa")).regression


def test_a_failure_that_spreads_over_a_hosts_gpus():
    old, new = (
        Report({"a": {}}, [Row("gpucompat::x", "a", f"cuda:{n}", OUTCOMES[each]) for n, each in enumerate(letters)])
        for letters in ("fpp", "fff")
    )
    assert compare(old, new).lines() == ["newly fail: gpucompat::x (on 3 of 3 devices, was 1 of 3)"]


@pytest.mark.parametrize("names, told", [("ac", "b"), ("yz", "names have changed, so which is not known")])
def test_a_vanished_host_is_a_regression(capsys, names, told):
    write_report(fleet("ppp"), Path("old.json"))
    write_report(fleet("pp", names), Path("new.json"))
    assert command(capsys, "diff", "old.json", "new.json") == (1, f"vanished: 1 of the hosts ({told})\n")
    assert command(capsys, "diff", "new.json", "old.json") == (0, "no check changed\n")
