import json
from pathlib import Path

import pytest
from support.reports import command, report, validate

from pytest_gpucompat.report.files import write_report
from pytest_gpucompat.report.reading import read_report

OUTPUTS = ["-o", "all.md", "-o", "all.json", "-o", "all.html"]


def written():
    return sorted(path.name for path in Path().glob("all.*"))


@pytest.mark.parametrize(
    "outcome, device, code",
    [("passed", "cuda:0", 0), ("passed", "cpu", 0), ("failed", "cpu", 1), ("skipped", "cpu", 1)],
)
def test_merge_check(capsys, outcome, device, code):
    one = report(x=outcome)
    one.checks[0].device = device
    write_report(one, Path("a.json"))
    assert command(capsys, "merge", "a.json", "--check")[0] == code
    assert command(capsys, "merge", "a.json", "--check", "-o", "a.md")[0] == code and Path("a.md").exists()
    assert command(capsys, "merge", "a.json", "-o", "a.md")[0] == 0
    assert command(capsys, "merge", "a.json") == (2, "gpucompat: merge needs -o PATH, --check or --drain\n")


def test_namesakes_are_kept_apart_and_a_host_that_died_fails(capsys):
    died = report("b", x="passed")
    died.interrupted = True
    namesake = report("a", x="passed")
    namesake.checks[0].seconds = 0.1
    write_report(namesake, Path("namesake.json"))
    write_report(died, Path("died.json"))
    command(capsys, "merge", "good.json", "namesake.json", "died.json", *OUTPUTS)
    merged = json.loads(Path("all.json").read_text())
    validate(merged)
    assert (list(merged["hosts"]), merged["verdict"]) == (["a", "a#2", "b"], "failed")
    (lost,) = (row for row in merged["checks"] if row["id"] == "gpucompat::host")
    assert (lost["host"], lost["findings"][0]["cause"]) == ("b", "host-lost")


@pytest.mark.parametrize("fault", [["missing.json"], ["corrupt.json"], ["-o", "notes.txt"]])
def test_a_refused_merge_leaves_no_earlier_green(capsys, fault):
    Path("corrupt.json").write_text("{")
    Path("notes.txt").write_text("not a report")
    assert command(capsys, "merge", "good.json", *OUTPUTS)[0] == 0
    code, out = command(capsys, "merge", "failed.json", *fault, *OUTPUTS)
    assert (code, written(), Path("notes.txt").exists()) == (2, [], True)
    assert fault[-1] in out and out.endswith("; removed as out of date: all.md, all.json, all.html\n")
    assert "removed" not in command(capsys, "merge", "failed.json", *fault, *OUTPUTS)[1]


def test_a_merge_that_breaks_leaves_no_earlier_green(capsys, monkeypatch):
    command(capsys, "merge", "good.json", *OUTPUTS)
    monkeypatch.setattr("pytest_gpucompat.cli.merge.read_report", lambda path: 1 / 0)
    assert (command(capsys, "merge", "failed.json", *OUTPUTS)[0], written()) == (2, [])


@pytest.mark.parametrize("output", ["good.json", "./good.json", "link.json"])
def test_a_refused_merge_never_removes_an_input(capsys, output):
    Path("link.json").symlink_to("good.json")
    assert command(capsys, "merge", "good.json", "missing.json", "-o", output)[0] == 2
    assert read_report("good.json").verdict == "passed"


def test_what_could_not_be_read_back_is_not_written(capsys, monkeypatch):
    command(capsys, "merge", "good.json", *OUTPUTS)
    monkeypatch.setattr("pytest_gpucompat.report.reading.MOST_GIB", Path("failed.json").stat().st_size / 2**30)
    code, out = command(capsys, "merge", "good.json", "failed.json", *OUTPUTS)
    assert code == 2 and "cannot write all.json: it would be larger than the limit" in out
    assert written() == ["all.md"] and "gpucompat: failed" in Path("all.md").read_text()
    assert command(capsys, "merge", "good.json", "failed.json", "-o", "all.html")[0] == 0
