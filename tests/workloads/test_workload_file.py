"""Reading workload files: stored ones, those that users have saved again, and damaged ones."""

import codecs
import json
import os
import random
from pathlib import Path

import jsonschema
import pytest
from support.workloads import PRODUCT, call, file_content, tensor

from pytest_gpucompat.model.words import DeviceKind
from pytest_gpucompat.options import OptionError
from pytest_gpucompat.run.workloads import workload_cases
from pytest_gpucompat.verify import workloads
from pytest_gpucompat.verify.workloads.reading import parse_workload, read_workload
from pytest_gpucompat.verify.workloads.recording import workload_text
from pytest_gpucompat.verify.workloads.workload import MOST_BYTES, MOST_CALLS, SETTINGS, WorkloadError, call_key

ROOT = Path(__file__).parents[2]
# It is never edited: every later release must open it.
STORED = ROOT / "tests/stored_workloads/version-1.json"
SCHEMA = json.loads(Path(workloads.__file__).with_name("schema.json").read_text())


@pytest.mark.parametrize("path", [STORED, *sorted(ROOT.glob("examples/workloads/*.json"))], ids=lambda path: path.name)
def test_a_file_follows_the_schema_and_is_written_as_it_was_read(path):
    jsonschema.validate(json.loads(path.read_text()), SCHEMA)
    assert workload_text(read_workload(path)) == path.read_text()


def test_the_stored_file_opens_whole_and_its_calls_keep_their_keys():
    stored = read_workload(STORED)
    assert (len(stored.calls), stored.torch, stored.compiled) == (9, "2.11.0+cu130", True)
    product = stored.calls[0]
    assert product.signature == "aten.mm.default(float32[64, 32] strides [1, 64], float32[32, 48])"
    assert (product.count, product.site.module, product.site.backward) == (3, "Net.head (Linear)", "MmBackward0")
    assert product.settings == {"cuda.matmul.allow_tf32": True}
    # Stored baselines match their calls by this.
    assert call_key(product) == "34d7eeedc749"


def test_the_schema_and_the_reader_take_the_same_settings():
    for name, values in SETTINGS.items():
        for value in values:
            content = file_content({**PRODUCT, "settings": {name: value}})
            jsonschema.validate(json.loads(content), SCHEMA)
            assert parse_workload(content).calls[0].settings == {name: value}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        lambda text: text.replace('"count": 3', '"count": 3.0').encode(),
    ],
    ids=["bom", "crlf", "utf-16", "reformatted", "decimal point"],
)
def test_a_file_that_was_saved_again_reads_the_same(save):
    assert parse_workload(save(STORED.read_text())) == read_workload(STORED)


def nested(depth):
    return [nested(depth - 1)] if depth else []


REFUSED = {
    "it is empty": b"",
    "cut short": file_content(PRODUCT)[:-20],
    "not JSON": b"import os",
    "not JSON text": b"\x80\x04pickle",
    "not a workload, but a report": b'{"schema": 1, "verdict": "passed"}',
    "not a workload.": b"[1]",
    "Upgrade gpucompat": file_content(PRODUCT, version=2),
    "lists no calls": file_content(),
    "nested too deeply": b"[" * 100_000,
    "arguments are nested too deeply": file_content(call("aten.mm.default", nested(20))),
    "stands twice": b'{"format": "gpucompat-workload", "version": 1, "version": 2}',
    "call 2 is damaged: count must": file_content(PRODUCT, {**PRODUCT, "count": -1}),
    "not an operator's name": file_content(call("os.system('id')")),
    "holds no path or code": file_content(call("aten.from_file.default", "/etc/passwd")),
    '"LD_PRELOAD" is not a known field': file_content({**PRODUCT, "settings": {"LD_PRELOAD": "x"}}),
    "cudnn.enabled cannot be 1": file_content({**PRODUCT, "settings": {"cudnn.enabled": 1}}),
    "do not fit the shape": file_content(call("aten.neg.default", tensor(2, 3, strides=[1]))),
    "no tensor can have": file_content(call("aten.neg.default", tensor(1 << 40, 1 << 40))),
    "must be one line": file_content({**PRODUCT, "module": "\x1b[2J"}),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_reason(problem, tmp_path):
    path = tmp_path / "model.json"
    path.write_bytes(REFUSED[problem])
    with pytest.raises(WorkloadError) as refusal:
        read_workload(path)
    assert str(path) in str(refusal.value) and problem in str(refusal.value)


def test_an_oversized_or_endless_file_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="the limit is 16 MiB"):
        parse_workload(b" " * (MOST_BYTES + 1))
    with pytest.raises(ValueError, match="the limit is 20,000"):
        parse_workload(file_content(*[0] * (MOST_CALLS + 1)))
    os.mkfifo(tmp_path / "pipe.json")
    with pytest.raises(WorkloadError, match="not a regular file"):
        read_workload(tmp_path / "pipe.json")


def test_any_damaged_value_gives_a_plan_or_a_refusal(tmp_path):
    chance = random.Random(0)
    odd_values = [None, True, -1, 1.5, 1e400, "x", "", [], [[]], {}, {"tensor": 1}, {"float": []}, 1 << 70]
    path = tmp_path / "model.json"
    refusals = 0
    for _ in range(400):
        parent = data = json.loads(STORED.read_text())
        key = "calls"
        while isinstance(parent[key], (list, dict)) and parent[key] and chance.random() < 0.9:
            parent = parent[key]
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        parent[key] = chance.choice(odd_values)
        path.write_text(json.dumps(data))
        try:
            workload_cases([path], DeviceKind.CPU, 90)
        except OptionError:
            refusals += 1
    assert 200 < refusals < 400


def test_checks_are_named_after_the_file_and_two_files_may_not_share_a_name(tmp_path):
    cases = workload_cases([STORED, STORED], DeviceKind.CUDA, 90)
    names = ["workload-version-1-cuda-collectives", "workload-version-1-cuda"]
    assert [case.name for case in cases] == names
    with pytest.raises(OptionError, match="would both be named workload-version-1"):
        workload_cases([STORED, tmp_path / STORED.name], DeviceKind.CPU, 90)
