"""The record of a call survives JSON, and is enough to judge the call by."""

import json
import math
from dataclasses import replace

import pytest

from pytest_gpucompat.verify.operators.judgements import Matched, Mismatched
from pytest_gpucompat.verify.records.calls import CallRecord, MeasuredError, Site, record_from_json, record_to_json


def through_json(record):
    return record_from_json(json.loads(json.dumps(record_to_json(record), allow_nan=False)))


def test_every_kind_of_argument_comes_back(torch):
    from pytest_gpucompat.verify.records.live import arguments_of, record_call

    tensors = [torch.ones(4, 6)[1:, ::2], torch.ones(2, dtype=torch.complex64).conj(), torch.eye(2).to_sparse()]
    generator = torch.Generator()
    numbers = [1, 1.0, True, None, "inf", -math.inf, -0.0, 2**70, complex(math.inf, 1), (1, [2]), {"float": "x"}]
    constants = [torch.bfloat16, torch.device("cuda:1"), torch.sparse_csr, torch.channels_last, torch.preserve_format]
    record, held = record_call("function", "f", [tensors, *numbers, math.nan], {"g": generator, "c": constants})

    args, kwargs = arguments_of(through_json(record), held)
    assert all(given is restored for given, restored in zip(tensors, args[0])) and kwargs["g"] is generator
    assert repr(args[1:]) == repr((*numbers, math.nan)) and kwargs["c"] == constants
    strided, conjugate, sparse = through_json(record).args[0]
    assert (strided.shape, strided.strides, strided.offset) == ((3, 3), (6, 2), 6)
    assert conjugate.is_conjugate and sparse.layout == "sparse_coo"


def test_the_place_the_count_and_the_error_come_back():
    site = Site("train.py:3", "x.exp()", "Net.head (Linear)", "ExpBackward0")
    record = CallRecord(
        "collective", "all_reduce", site=site, rank=1, step=7, count=9, settings={"cudnn.enabled": True}
    )
    record = replace(record, error=MeasuredError(0.25, math.inf))
    assert through_json(record) == record


@pytest.mark.parametrize("change", [{"args": [{"code": "x"}]}, {"args": [{"tensor": 3}]}, {"site": None}, {"more": 1}])
def test_what_is_no_record_is_refused(change):
    with pytest.raises(ValueError, match="not the record of a call"):
        record_from_json({**record_to_json(CallRecord("operator", "aten.mm")), **change})


def test_the_signature_and_the_script_need_only_the_record(torch):
    from pytest_gpucompat.verify.records.live import record_operator, with_inputs
    from pytest_gpucompat.verify.records.scripts import repro_script

    arguments = [torch.rand(3, 2).t(), [0]], {"dtype": torch.float16}
    record = through_json(with_inputs(record_operator(torch.ops.aten.sum.dim_IntList, *arguments)[0], *arguments))
    assert record.signature == "aten.sum.dim_IntList(float32[2, 3] strides [1, 2], [0], dtype=torch.float16)"
    with pytest.raises(SystemExit, match="False"):
        exec(repro_script(record, "2.9"), {"__file__": "/no/such/script.py"})


def test_the_tolerance_follows_the_recorded_settings_and_not_the_live_ones(torch):
    from pytest_gpucompat.verify.judging import capture_call
    from pytest_gpucompat.verify.records.live import record_operator

    left, right = torch.randn(2, 16, 16).unbind()
    rounded = left.bfloat16().float() @ right.bfloat16().float()
    record, tensors = record_operator(torch.ops.aten.mm.default, [left, right], {})
    lenient = replace(record, settings={**record.settings, "mkldnn.matmul.fp32_precision": "bf16"})
    assert isinstance(capture_call(through_json(record), tensors).judge(rounded), Mismatched)
    assert isinstance(capture_call(through_json(lenient), tensors).judge(rounded), Matched)


def test_a_run_keeps_each_calls_error_count_and_step(torch, verified):
    weight = torch.nn.Parameter(torch.randn(64))
    weight.grad = torch.ones(64)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    narrow = weight.detach().bfloat16()
    with verified() as block:
        for step in range(5):
            weight.detach().exp() * (step + 0.25)
            optimizer.step()
        narrow.sin()
    records = block.log.records()
    by_name = {record.name: record for record in records}
    exp, sin = by_name["aten.exp"], by_name["aten.sin"]
    assert (exp.count, exp.step, sin.count, sin.step) == (5, 1, 1, 6)
    assert 0 < exp.error.relative < 1e-6 < sin.error.relative < 1e-2 and sin.error.share_of_bound <= 1
    assert sum(record.count for record in records) == block.rows[0].details["operators"]["calls"]
    assert exp.site.code == "weight.detach().exp() * (step + 0.25)"


def test_a_failure_in_the_report_holds_its_record(torch, verified, replace_kernel):
    replace_kernel("cosh", lambda x: (x.exp() + (-x).exp()) / 2 * (1.5 if x.dtype == torch.float32 else 1))
    x = torch.randn(4)
    with verified() as block:
        x.cosh(), x.cosh()
    (failure,) = block.rows[0].details["failures"]
    record = record_from_json(json.loads(json.dumps(failure["record"], allow_nan=False)))
    assert (record.signature, record.count) == (failure["call"], 2)
    assert record.error.relative == pytest.approx(0.5, rel=1e-4) and record.error.share_of_bound > 1
