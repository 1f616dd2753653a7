"""Replaying workloads on the CPU, in this process."""

import os
from pathlib import Path

import pytest
from support.workloads import PRODUCT, call, left_out, program_of_fussy_operators, replayed, tensor, watched, workload

from pytest_gpucompat import CheckFailed
from pytest_gpucompat.verify.events import CTYPES, TimeSpent, WorkTime
from pytest_gpucompat.verify.workloads.reading import parse_workload, read_workload
from pytest_gpucompat.verify.workloads.recording import workload_of, workload_text

STORED = Path(__file__).parents[1] / "stored_workloads/version-1.json"


def recorded(program):
    return parse_workload(workload_text(workload_of([watched(program)])).encode())


def test_indices_masks_matrices_and_saved_state_get_valid_values(torch, tmp_path):
    run = replayed(recorded(program_of_fussy_operators("cpu")), tmp_path)
    assert not left_out(run) and not run.skipped
    assert run.details["operators"]["compared"] > 100


def test_a_recording_from_a_gpu_and_another_torch_replays_here(torch, tmp_path):
    run = replayed(read_workload(STORED), tmp_path, min_coverage=80)
    assert list(left_out(run)) == ["scale_kernel"] and not run.skipped
    details = run.details["workload"]
    assert "the generated code itself was not" in details["notes"][0]
    step_ms = sum(entry["count"] * entry.get("ms", 0) for entry in details["calls"])
    assert run.measurements["steps_per_second"]["value"] == pytest.approx(1000 / step_ms, rel=0.01)


@pytest.mark.parametrize("name", ["vision", "language"])
def test_every_operator_of_an_example_is_one_that_may_be_replayed(name, torch):
    from pytest_gpucompat.verify.workloads.child.preparing import prepared

    example = read_workload(Path(__file__).parents[2] / f"examples/workloads/{name}.json")
    assert len(example.calls) > 50
    for record in example.calls:
        with prepared(record, torch.device("cpu")) as prepared_call:
            assert prepared_call.call.op


def test_cudnns_own_kernels_are_replayed_through_the_layers_that_call_them(torch, tmp_path):
    images, channel = tensor(4, 8, 6, 6), tensor(8)
    steps, state, reserve = tensor(5, 2, 8), tensor(1, 2, 8), tensor(0, dtype="uint8")
    options = [3, 8, 0, 1, False, 0.0, True, False, [], None]
    calls = [
        call("aten.cudnn_batch_norm.default", images, *[channel] * 4, True, 0.1, 1e-5),
        call("aten.cudnn_batch_norm_backward.default", images, images, *[channel] * 5, 1e-5, reserve),
        call("aten._cudnn_rnn.default", steps, [], 4, None, state, None, *options),
        call("aten._softmax.default", tensor(8, 16, dtype="float16"), -1, True),
    ]
    run = replayed(workload(*[{**entry, "device": "cuda"} for entry in calls]), tmp_path)
    assert run.details["operators"]["compared"] == 4


HEADS = tensor(1, 2, 16, 8)
WRONG = {
    "mm": PRODUCT,
    "native_layer_norm_backward": call(
        "aten.native_layer_norm_backward.default",
        *[tensor(8, 32), tensor(8, 32), [32], tensor(8, 1), tensor(8, 1), None, None, [True, False, False]],
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": call(
        "aten._scaled_dot_product_flash_attention_for_cpu_backward.default", *[HEADS] * 5, tensor(1, 2, 16), 0.0, True
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails_with_its_name_and_module(name, spoil, tmp_path):
    model = workload({**WRONG[name], "module": "Net.block (Block)"})
    assert replayed(model, tmp_path).comparisons
    spoil(name)
    with pytest.raises(CheckFailed) as failure:
        replayed(model, tmp_path)
    (finding,) = failure.value.findings
    assert (finding.cause, finding.culprit) == ("wrong-result", f"aten.{name}")
    assert "module Net.block (Block)" in finding.evidence


NOT_REPLAYED = {
    "no such operator": call("aten.from_the_future.default", tensor(4)),
    "preload the package": call("antigravity.fly.default", tensor(4)),
    "it is absent here": call("load_library.__globals__.clear"),
    "not an operator that only computes": call("aten.from_file.default", "victim", True, 4),
    "too large: it needs": call("aten.neg.default", tensor(1 << 20, 1 << 20)),
    "too large for this device": call("aten.ones.default", [1 << 20, 1 << 16]),
    "refuses its arguments": call("aten.addmm.default", tensor(2), tensor(2, 3), tensor(4, 5)),
    "has no dtype load": call("aten.neg.default", tensor(4, dtype="load")),
    "no valid values": call(
        "aten._unsafe_masked_index.default", tensor(4), tensor(4, dtype="bool"), [tensor(4, dtype="int64")], 0
    ),
}


@pytest.mark.parametrize("reason", NOT_REPLAYED)
def test_a_call_that_cannot_or_may_not_run_is_named_and_counts_against_the_share(reason, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = replayed(workload(PRODUCT, NOT_REPLAYED[reason]), tmp_path)
    assert reason in run.skipped and NOT_REPLAYED[reason]["operator"].rpartition(".")[0] in run.skipped
    assert run.details["operators"]["coverage"] < 0.9 and not list(tmp_path.iterdir())


def test_a_small_share_that_is_absent_still_passes(torch, tmp_path):
    run = replayed(workload({**PRODUCT, "count": 100}, NOT_REPLAYED["no such operator"]), tmp_path)
    assert not run.skipped and list(left_out(run)) == ["aten.from_the_future"]


def test_a_library_that_bypassed_the_operators_counts_with_its_measured_time(torch, tmp_path):
    log = watched(lambda: torch.ones(8, 8).mm(torch.ones(8, 8)))
    work = [WorkTime("aten.mm", "cpu", 0, None, 1, 0.7), WorkTime("libfused.so", "cpu", None, CTYPES, 3, 0.1)]
    log.add(TimeSpent(os.getpid(), work))
    run = replayed(parse_workload(workload_text(workload_of([log])).encode()), tmp_path)
    assert "only 70.0%" in run.skipped and "libfused.so" in run.skipped


def test_the_programs_settings_count_and_the_images_fill_in_the_rest(torch):
    from pytest_gpucompat.verify.workloads.child.allowed import applied, changed_settings

    torch.backends.cudnn.allow_tf32 = True  # torch's default, which an earlier check in this process has reset
    assert not changed_settings("aten.mm")
    with applied({"cuda.matmul.allow_tf32": True, "cudnn.benchmark": True}):
        assert changed_settings("aten.mm") == {"cuda.matmul.allow_tf32": True}
        assert changed_settings("aten.convolution")["cudnn.benchmark"] and not changed_settings("aten.add")
    assert not changed_settings("aten.convolution")


class TimerOfAlignment:
    """Stands in for a GPU, on which a product with an odd size or attention's math kernel is slow."""

    def times(self, records):
        from pytest_gpucompat.verify.workloads.child.timing import CallTime

        slow = [("1001" in record.signature or "softmax" in record.name) for record in records]
        return [CallTime(0.004 if is_slow else 0.001) for is_slow in slow]


def advice_for(torch, records):
    from pytest_gpucompat.verify.workloads.child.advice import TimedCall, measured_advice

    timer = TimerOfAlignment()
    calls = [TimedCall(record, time.seconds) for record, time in zip(records, timer.times(records))]
    return [str(advice) for advice in measured_advice(calls, torch.device("cpu"), timer, lambda: None)]


def test_advice_must_save_a_tenth_of_the_step_and_be_right(torch, spoil):
    head = call("aten.mm.default", tensor(8, 16), tensor(16, 1001, strides=[1, 16]))
    words = call("aten.embedding.default", tensor(1001, 16), tensor(8, dtype="int64"))
    expected = "a vocabulary of 1,024 in place of 1,001 takes this call from 4 to 1 ms, which saves 38% of the step"
    assert advice_for(torch, workload(head, words).calls) == [expected]
    assert not advice_for(torch, workload(head, {**PRODUCT, "count": 30}).calls)
    spoil("mm")
    assert not advice_for(torch, workload(head, words).calls)


def test_attention_on_the_math_kernel_is_recognised_in_its_parts(torch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if not hasattr(torch.ops.aten, "_safe_softmax"):
        pytest.skip("needs torch 2.5")

    def program():
        query = torch.ones(1, 2, 32, 8, requires_grad=True)
        with sdpa_kernel(SDPBackend.MATH):
            torch.nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()

    (advice,) = advice_for(torch, recorded(program).calls)
    assert advice.startswith("a fused attention kernel in place of math") and "to 2 ms" in advice
