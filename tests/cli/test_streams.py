"""The commands on huge files, pipes, full disks and poor terminals."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.reports import command, report

from pytest_gpucompat.report.files import write_report

pytestmark = pytest.mark.slow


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
    monkeypatch.setattr("pytest_gpucompat.report.reading.MOST_GIB", 0.01)
    # Not endless, or a reader that lost its limit would take all of the machine's memory.
    with subprocess.Popen("yes { | head -c 100M", shell=True, stdout=subprocess.PIPE) as long:
        code, out = command(capsys, "diff", "good.json", f"/dev/fd/{long.stdout.fileno()}")
        assert long.stdout.read(1)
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
