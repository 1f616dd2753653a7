"""Bad input and bad luck in the commands: a sensible reading, or one line and exit 2."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.reports import STORED, command, report

from pytest_gpucompat.report.files import write_report
from pytest_gpucompat.report.reading import read_report

ABSENT = object()
WRONG = [ABSENT, None, True, -1, 1.5, "", "text", [], [None], ["text"], {}, {"key": None}, {"key": [1]}]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_report(report(x="passed"), Path("good.json"))
    write_report(report(x="failed"), Path("failed.json"))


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


@pytest.mark.parametrize("value", WRONG, ids=lambda value: "absent" if value is ABSENT else repr(value))
def test_any_field_with_any_value_is_read_or_refused(capsys, monkeypatch, value):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    data = sample()
    for path in places(data):
        write_changed(data, path, value)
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


def gpucompat(*arguments, **options):
    """With too little memory to read a large file."""
    limited = ["sh", "-c", 'ulimit -v 500000; exec "$@"', "sh", sys.executable, "-m", "pytest_gpucompat"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([*limited, *arguments], text=True, timeout=120, **options)


@pytest.mark.parametrize(
    "path, size, words",
    [("big.json", 3 * 10**9, "limit of 2 GiB"), ("big.json", 10**9, "out of memory"), ("/dev/zero", 1, "not a JSON")],
)
def test_what_is_too_large_is_refused(path, size, words):
    Path("big.json").write_text("{")
    os.truncate("big.json", size)
    result = gpucompat("diff", "good.json", path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1) and words in result.stderr


def test_a_pipe_is_read_up_to_the_limit(capsys, monkeypatch):
    assert gpucompat("diff", "good.json", "/dev/stdin", input=Path("failed.json").read_text()).returncode == 1
    monkeypatch.setattr("pytest_gpucompat.report.loading.MOST_GIB", 0.01)
    with subprocess.Popen(["yes", "{"], stdout=subprocess.PIPE) as endless:
        code, out = command(capsys, "diff", "good.json", f"/dev/fd/{endless.stdout.fileno()}")
    assert code == 2 and "larger than the limit" in out


@pytest.mark.parametrize(
    "arguments, code",
    [("diff good.json good.json", 0), ("diff good.json failed.json --json", 1), ("merge good.json --check", 0)],
)
def test_a_full_disk_is_an_error_and_a_closed_pipe_is_not(arguments, code):
    with open("/dev/full", "w") as full:
        result = gpucompat(*arguments.split(), stdout=full)
        assert (result.returncode, result.stderr) == (
            2,
            "gpucompat: cannot write the output: No space left on device\n",
        )
        assert gpucompat(*arguments.split(), stdout=full, stderr=full).returncode == 2
    reader, writer = os.pipe()
    os.close(reader)
    result = gpucompat(*arguments.split(), stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (code, "")


def test_a_terminal_that_lacks_a_character():
    write_report(report(driver="580\u20131", x="passed"), Path("dash.json"))
    result = gpucompat("diff", "good.json", "dash.json", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and "580\\u20131" in result.stdout


def test_an_internal_error_is_not_a_regression(capsys, monkeypatch):
    monkeypatch.setattr("pytest_gpucompat.cli.diff.compare", lambda old, new: 1 / 0)
    code, out = command(capsys, "diff", "good.json", "good.json")
    assert code == 2 and "ZeroDivisionError" in out
