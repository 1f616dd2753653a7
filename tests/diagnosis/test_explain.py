import gzip
import json
import subprocess
import tempfile
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.project import H100

from pytest_gpucompat.diagnosis.explaining import explain_log
from pytest_gpucompat.diagnosis.facts import Facts
from pytest_gpucompat.diagnosis.text.logs import read_log
from pytest_gpucompat.diagnosis.text.matching import BLOCK

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT.parent / "shared" / "error-cases.jsonl"
LOG = """Traceback (most recent call last):
  File "/srv/träin.py", line 3, in <module>
ImportError: /opt/site-packages/fused/_C.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs

During handling of the above exception, another exception occurred:
OSError: /lib/libc.so.6: version `GLIBC_2.32' not found
"""


def findings(data, **facts):
    data = data.encode() if isinstance(data, str) else data
    with tempfile.NamedTemporaryFile() as log:
        log.write(data)
        log.flush()
        return explain_log(read_log(log.name), Facts(facts))


def causes(data, **facts):
    return [(finding.cause, finding.confidence) for finding in findings(data, **facts)]


@pytest.mark.skipif(not SAMPLE.exists(), reason="the labelled sample is not part of the repository")
def test_labelled_sample():
    cases = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    decisive = [case for case in cases if case["text_decides"]]
    wrong = [case["id"] for case in decisive if [each.cause for each in findings(case["error"])][:1] != [case["cause"]]]
    assert len(wrong) <= len(decisive) * 0.05, wrong
    for case in cases:
        if case["cause"] == "not-environment":
            assert {cause for cause, sure in causes(case["error"]) if sure != "possible"} <= {"not-environment"}


def each_line(template):
    return "".join(template.format(line) for line in LOG.splitlines())


FORMS = {
    "crlf": LOG.replace("\n", "\r\n"),
    "utf-16": LOG.encode("utf-16"),
    "utf-16-be": b"\xfe\xff" + LOG.encode("utf-16-be"),
    "utf-16 with no mark": LOG.encode("utf-16-le"),
    "bom": LOG.encode("utf-8-sig"),
    "invalid bytes": b"\xff\xfe" + LOG.encode("latin-1").replace(b"\n", b"\xff\n"),
    "colours": each_line("\x1b[1;31m{}\x1b[0m\n").replace("symbol", "\x1b[4msymbol\x1b[0m"),
    "timestamps": each_line("2026-01-02T03:04:05.6789012Z {}\n"),
    "ranks": each_line("[rank3]: {}\n"),
    "one line": each_line("{} "),
    "wrapped": LOG.replace("undefined ", "undefined\n    "),
    "json": json.dumps({"log": each_line("\x1b[31m{}\n")}).replace("/", "\\/"),
    "json twice": json.dumps(json.dumps(LOG)),
    "curly quotes": LOG.replace("`", "\u2018").replace("'", "\u2019"),
    "gzip": gzip.compress(LOG.encode()),
    "gzip cut short": gzip.compress(LOG.encode("utf-16"))[:-6],
    "gzip in two members": gzip.compress(LOG[:120].encode()) + gzip.compress(LOG[120:].encode()),
    "gzip with a damaged end": gzip.compress(LOG.encode()) + b"junk",
    "utf-16 continued in utf-8": "Starting the job\r\n".encode("utf-16") + LOG.encode(),
    "latin-1": LOG.encode("latin-1"),
    "framed": LOG.replace("undefined ", "undefined \u2502\n\u2502 "),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_findings(form):
    clean = findings(LOG)
    assert [(each.cause, each.culprit) for each in clean] == [("system-abi", None), ("abi-mismatch", "fused")]
    assert findings(FORMS[form]) == clean


@pytest.mark.parametrize("folder", ["/home/zoë", "/home/zoe\u0308", "/home/李雷", "/Émile/données"])
@pytest.mark.parametrize("save", [str.encode, lambda text: text.encode("utf-16"), json.dumps])
def test_a_path_is_quoted_as_it_was_written(folder, save):
    for message in (f"{folder}/_C.so: undefined symbol: _ZN3c105ErrorC2Ev", f"File mapping failed: {folder}"):
        (found,) = findings(save(f"Größe: 3\nRuntimeError: {message}\nÜbersicht"))
        assert found.evidence == [f'the error says "{message}"']


def test_the_content_decides_how_a_log_is_read_and_nothing_is_started(tmp_path, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    monkeypatch.delattr(threading.Thread, "start")
    for name, data in {"unpacked.gz": LOG.encode(), "packed.log": FORMS["gzip"]}.items():
        (tmp_path / name).write_bytes(data)
        assert explain_log(read_log(str(tmp_path / name))) == findings(LOG)


def test_a_log_is_never_held_whole():
    archive = gzip.compress(b"x" * 1_000_000) * 30 + FORMS["gzip"]
    tracemalloc.start()
    try:
        assert findings(archive) == findings(LOG)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@settings(max_examples=60)
@given(st.sampled_from([BLOCK - 4096, BLOCK, 2 * BLOCK]), st.integers(-400, 50), st.sampled_from(["x", "x ", "\n"]))
@pytest.mark.any_version
def test_findings_do_not_depend_on_where_blocks_end(boundary, shift, filler):
    padding = (filler * BLOCK * 2)[: boundary + shift]
    assert findings(f"{padding} {FORMS['json']} {padding}") == findings(LOG)


@given(st.binary(max_size=200))
def test_any_bytes_can_be_read(data):
    assert findings(b" " + data + b"\n CUDA out of memory")[0].cause == "out-of-memory" or data.endswith(b"\\")


@pytest.mark.parametrize(
    "text",
    [
        "host:1:1 [0] NCCL INFO NET/Plugin : dlerror=libnccl-net.so: cannot open shared object file: No such file",
        "W dso_loader.cc:64] dlerror: libnvinfer.so.7: cannot open shared object file",
        "validation error 0.12, expected 0.10",
        "CUDA 12.4 does not match the version torch was compiled with 12.1, but accepting this combination",
        "",
    ],
)
def test_harmless_lines_match_nothing(text):
    assert findings(text) == []


def test_a_plain_error_without_frames_is_only_a_guess():
    assert causes("KeyError: 'loss'") == [("not-environment", "possible")]


def test_an_earlier_assertion_decides_an_ambiguous_error():
    error = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
    assert {sure for _, sure in causes(error)} == {"possible"}
    assert all("to tell: " in finding.evidence[-1] for finding in findings(error))
    assert causes("Assertion `srcIndex < srcSelectDimSize` failed.\n" + error) == [("not-environment", "likely")]


def test_a_warning_does_not_take_the_blame_for_a_bug():
    warning = "UserWarning: Failed to initialize NumPy: _ARRAY_API not found\n"
    assert causes(warning) == [("numpy-abi", "likely")]
    bug = "RuntimeError: Expected all tensors to be on the same device"
    assert causes(warning + bug) == [("not-environment", "likely"), ("numpy-abi", "possible")]
    assert "shm-too-small" not in dict(causes("OutOfResources: out of resource: shared memory, Required: 1"))


def test_facts_decide_between_candidates():
    error = "RuntimeError: FIND was unable to find an engine to execute this computation"
    assert causes(error, memory_low=["12 MiB"]) == [("out-of-memory", "likely")]
    assert causes(error, shadowed=["loaded /x"]) == [("library-shadowed", "likely")]
    assert causes(error, memory_plenty=[], driver_current=[]) == [("library-shadowed", "possible")]


@pytest.mark.slow
def test_command_uses_this_machine_only_when_told_and_needs_no_torch(project):
    project.fake_gpus({**H100, "free": 100}, cuda_torch=True)
    error = "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
    anywhere = json.loads(project.cli("explain", "-", "--json", input=error).out)["findings"]
    assert [each["confidence"] for each in anywhere] == ["possible"] * 3
    here = project.cli("explain", project.write("log", error), "--here")
    assert here.code == 0 and "out-of-memory (likely)" in here.out and "100 MiB of GPU memory was free" in here.out


@pytest.mark.slow
def test_command_exit_codes(project):
    nothing = project.cli("explain", "-", "--json", input="all fine")
    assert (nothing.code, json.loads(nothing.out)) == (0, {"findings": []})
    assert "unknown" in project.cli("explain", "-", input="").out
    (project.folder / "bad.gz").write_bytes(b"\x1f\x8bnonsense")
    for path in ("missing.log", ".", "bad.gz"):
        result = project.cli("explain", path)
        assert (result.code, len(result.out.splitlines())) == (2, 1) and f"cannot read {path}" in result.out
