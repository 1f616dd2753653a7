"""A changed or broken report gets a sensible reading, or one line and exit 2."""

import copy
import json
import os
from pathlib import Path

import pytest
from support.reports import STORED, command, enter_with_two_reports

from pytest_gpucompat.model.findings import ReportError
from pytest_gpucompat.report.reading import read_report

ABSENT = object()
WRONG = [ABSENT, None, True, -1, 1.5, "", "text", [], [None], ["text"], {}, {"key": None}, {"key": [1]}]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    enter_with_two_reports(tmp_path, monkeypatch)


def sample():
    """The stored reports' GPU host and failed check, cut down to one of each thing."""
    failed, gpu = (json.loads(path.read_text()) for path in (STORED[0], STORED[-1]))
    (host,) = gpu["hosts"].values()
    host = {key: dict(list(value.items())[:1]) if isinstance(value, dict) else value for key, value in host.items()}
    host["run"] = {"created": gpu["created"], "marked_tests": {"ran": 1}}
    row = next(row for row in failed["checks"] if row["outcome"] == "failed")
    row.update(host="a", details={"dtype": "float32"}, findings=row["findings"][:1])
    return {**failed, "hosts": {"a": host}, "checks": [row], "deselected": ["gpucompat::y"], "marked_tests": {"ran": 1}}


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        yield from places(member, (*path, key))


def write_changed(data, path, value):
    data = parent = copy.deepcopy(data)
    for key in path[:-1]:
        parent = parent[key]
    if value is ABSENT:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    Path("changed.json").write_text(json.dumps(data))


@pytest.fixture(scope="module")
def reports_seen():
    return set()


def is_new(file, reports_seen):
    """Many changes are read as the same report, which the commands then treat alike."""
    try:
        text = repr(read_report(file))
    except ReportError:
        return True
    seen_before = text in reports_seen
    reports_seen.add(text)
    return not seen_before


@pytest.mark.slow
@pytest.mark.parametrize("value", WRONG, ids=lambda value: "absent" if value is ABSENT else repr(value))
@pytest.mark.any_version
def test_any_field_with_any_value_is_read_or_refused(capsys, monkeypatch, reports_seen, value):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    # Masking reads every variable for each text, which is a quarter of this test's time.
    for name in list(os.environ):
        monkeypatch.delenv(name)
    data = sample()
    for path in places(data):
        write_changed(data, path, value)
        if not is_new("changed.json", reports_seen):
            continue
        inputs = ["changed.json", "changed.json", "./changed.json", "good.json"]
        code, out = command(capsys, "merge", *inputs, "--check", "-o", "all.json", "-o", "all.md", "-o", "all.html")
        if code == 2:
            assert len(out.splitlines()) == 1 and "changed.json" in out, (path, out)
        else:
            assert code == 1, f"the failure was lost with {path}"
            assert command(capsys, "diff", "good.json", "changed.json")[0] == 1, path
            assert command(capsys, "diff", "all.json", "all.json")[0] == 0, path


@pytest.mark.parametrize(
    "path, value, read",
    [
        (("checks", 0, "intermittent"), None, False),
        (("checks", 0, "intermittent"), 1, True),
        (("checks", 0, "intermittent"), "false", False),
        (("checks", 0, "seconds"), ABSENT, 0),
        (("checks", 0, "seconds"), True, 0),
        (("checks", 0, "seconds"), "1.5", 1.5),
        (("checks", 0, "details"), None, {}),
        (("checks", 0, "findings"), None, []),
        (("checks", 0, "id"), "no prefix", "no prefix"),
        (("checks", 0, "device"), "xpu:0", "xpu:0"),
        (("checks", 0, "kind"), "of a later release", "of a later release"),
        (("hosts", "a", "driver"), 580.1, "580.1"),
        (("hosts", "a", "libraries"), {"gone": None, "six": 1}, {"six": "1"}),
    ],
)
def test_what_has_one_meaning_is_read(path, value, read):
    write_changed(sample(), path, value)
    opened = read_report("changed.json")
    assert (vars(opened.checks[0]) if path[0] == "checks" else opened.hosts["a"])[path[-1]] == read


@pytest.mark.parametrize("levels, code", [(100, 0), (101, 2), (900, 2), (100_000, 2)])
def test_the_limit_of_nesting(capsys, levels, code):
    nested = "[" * (levels - 1) + "]" * (levels - 1)
    Path("deep.json").write_text(f'{{"schema": 1, "hosts": {{}}, "checks": [], "more": {nested}}}')
    result, out = command(capsys, "diff", "deep.json", "deep.json")
    assert result == code and ("limit of 100 levels" in out) == (code == 2)


@pytest.mark.parametrize(
    "text, words",
    [
        ('{"schema": 1, "hosts": {', "corrupt"),
        ("", "corrupt"),
        ('{"schema": 1, "hosts": {}, "checks": [{"id": "x"}]}', "corrupt"),
        ('{"schema": 1, "hosts": {"a": 3}, "checks": []}', "corrupt"),
        ('{"tests": []}', "foreign"),
        ("[1]", "foreign"),
        ('{"schema": 2, "hosts": {}, "checks": []}', "newer schema 2"),
    ],
)
def test_bad_reports_say_what_is_wrong(capsys, text, words):
    Path("bad.json").write_text(text)
    code, out = command(capsys, "diff", "bad.json", "bad.json")
    assert (code, len(out.splitlines())) == (2, 1) and words in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("padding", [0, 2**20], ids=["small", "large"])
def test_a_report_is_read_as_windows_saves_it(encoding, padding):
    text = Path("failed.json").read_text().replace("\n", "\r\n")
    Path("saved.json").write_bytes(f"\r\n{text}{' ' * padding}".encode(encoding))
    assert read_report("saved.json") == read_report("failed.json")
