"""The rules for ranks and streams, as plain functions."""

import contextlib
import os

import pytest

from pytest_gpucompat.api.run import Run
from pytest_gpucompat.checks.distributed import _all_reduce_a_bucket
from pytest_gpucompat.model.findings import CheckFailed
from pytest_gpucompat.verify.child.stream_order import ByteRange, StreamOrder, Use
from pytest_gpucompat.verify.directory import RunDirectory
from pytest_gpucompat.verify.ranks import mailbox
from pytest_gpucompat.verify.ranks.divergence import AVERAGED, BYPASSED, NO_SYNC, Divergence, ReplicaState
from pytest_gpucompat.verify.ranks.journal import (
    Entry,
    Group,
    Journal,
    RankState,
    find_deadlock,
    find_standoff,
    read_entries,
)

SUM = "all_reduce", "float32[4], sum"
WHOLE = ByteRange(0, 64)
# Anything that can be held weakly will do.
STORAGE = frozenset()
SEND_FROM_0 = "broadcast", "16 bytes, root 0"


def standoff(calls_by_rank, backend="gloo", key="world"):
    journals = {}
    for rank, calls in enumerate(calls_by_rank):
        journals[rank] = [Entry(number, 0.0, *call, "train.py:9") for number, call in enumerate(calls, 1)]
    return find_standoff(Group(key, tuple(journals), backend, 600), journals)


def blocked(*groups):
    return {rank: RankState(rank, group) for rank, group in enumerate(groups)}


def test_the_odd_rank_is_the_culprit():
    found = standoff([[SUM, SEND_FROM_0 if rank == 5 else SUM, SUM] for rank in range(8)])
    assert (found.number, found.culprits) == (2, [5])
    assert found.headline() == "rank 5 called broadcast where ranks 0-4, 6, 7 called all_reduce"


def test_ranks_that_agree_have_no_standoff():
    assert standoff([[SUM], [SUM]]) is None
    assert standoff([[("barrier", "")], [("all_reduce", "float32[1], sum")]], "nccl") is None


@pytest.mark.parametrize(
    ("calls", "backend", "states", "finished", "is_proven"),
    [
        ([[SUM], [SEND_FROM_0]], "gloo", blocked("world", "world"), [], True),
        ([[SUM], []], "gloo", blocked("world", None), [], False),
        ([[SUM], []], "nccl", blocked(None, None), [], False),
        ([[SUM], []], "nccl", blocked(None, None), [1], True),
        ([[SUM], []], "gloo", blocked(None, None), [1], False),
        ([[SEND_FROM_0], []], "nccl", blocked(None, None), [1], False),
        ([[], [SEND_FROM_0]], "nccl", blocked(None, None), [0], True),
    ],
    ids=["differ", "slow", "slow-nccl", "left", "not-waited-for", "root-alone", "root-left"],
)
def test_only_a_wait_that_cannot_end_is_a_deadlock(calls, backend, states, finished, is_proven):
    assert bool(find_deadlock([standoff(calls, backend)], states, finished)) == is_proven


def test_ranks_that_wait_for_each_other_in_two_groups():
    crossed = [standoff([[SUM], []], key="a"), standoff([[], [SUM]], key="b")]
    assert find_deadlock(crossed, blocked("a", "b"), []) == crossed
    assert find_deadlock(crossed, blocked("a", None), []) == []


def history(*moments):
    """Each moment is whether the replicas are equal, and what became of the gradients."""
    found = Divergence("Net")
    for step, (are_equal, gradients) in enumerate(moments, 1):
        sums = [{"same": 0, "weight": 0 if are_equal else rank} for rank in range(2)]
        found.update({rank: ReplicaState(step, sums[rank], gradients, True) for rank in range(2)})
    return found


def test_the_first_parameter_and_step_are_named():
    fault = history((True, AVERAGED), (False, AVERAGED), (False, AVERAGED)).fault(was_cut_short=True)
    assert fault.severity == "error" and fault.reason.endswith("weight differs after step 2")


def test_replicas_that_the_program_makes_equal_again_may_differ():
    assert history((False, NO_SYNC), (True, None), (False, NO_SYNC)).fault(was_cut_short=False) is None


@pytest.mark.parametrize(
    ("gradients", "was_cut_short", "severity"),
    [(NO_SYNC, True, "warning"), (NO_SYNC, False, "error"), (BYPASSED, True, "error")],
)
def test_local_sgd_may_have_been_cut_short(gradients, was_cut_short, severity):
    assert history((False, gradients), (False, gradients)).fault(was_cut_short).severity == severity


def test_files_stay_bounded_when_no_rank_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "_MOST_POSTS", 5)
    directory, group = RunDirectory(tmp_path), Group("world", (0, 1), "gloo", 600)
    journal, other = Journal(directory, "here", 0), Journal(directory, "here", 1)
    box = mailbox.Mailbox(directory, journal, 2)
    for _ in range(600):
        assert box.post(str(journal.enter(group, *SUM, "train.py:9")), group.ranks, "first") == {}
    assert len(os.listdir(journal.folder / "posts")) == 5
    assert [entry.number for entry in read_entries(journal.folder, group, 0)] == list(range(89, 601))
    assert mailbox.Mailbox(directory, other, 2).post("600", group.ranks, "last") == {0: "first", 1: "last"}
    assert Journal(directory, "here", 0).folder != journal.folder  # That is the next job at the same address.


def judged(kind, inputs, outputs, reduction="", size=None):
    """Judge a collective from each rank's pieces."""
    from pytest_gpucompat.verify.child.instruments.collectives.fingerprints import FingerprintBatch
    from pytest_gpucompat.verify.child.instruments.collectives.judging import Share, judge

    shares = {}
    for rank, pieces in enumerate(zip(inputs, outputs)):
        fingerprints = [FingerprintBatch(side, 3, ["checksums", "sums", "magnitudes"]).read() for side in pieces]
        shares[rank] = Share(rank, 0, None, kind, "", reduction, 0, *fingerprints)
    return judge(shares, range(size or len(inputs)))


def whole(tensors):
    return [{(0, None): tensor} for tensor in tensors]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64"])
def test_a_sum_in_any_order_is_right_and_one_without_a_rank_is_not(torch, dtype):
    inputs = list((torch.randn(8, 5000) * 50).to(getattr(torch, dtype)))
    outcome = judged("all_reduce", whole(inputs), whole([sum(reversed(inputs))] * 8), "sum")
    assert (outcome.compared, outcome.wrong) == (set(range(8)), {})
    assert len(judged("all_reduce", whole(inputs), whole([sum(inputs[1:])] * 8), "sum").wrong) == 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stretch_that_is_left_out_between_the_samples_is_found(torch, dtype):
    inputs = list((torch.rand(2, 1_000_000) + 1).to(getattr(torch, dtype)))
    total = inputs[0] + inputs[1]
    assert judged("all_reduce", whole(inputs), whole([total, total]), "sum").wrong == {}
    total[500_400:501_400] = 0
    assert "adds up to" in judged("all_reduce", whole(inputs), whole([total, total]), "sum").wrong[0]


def test_one_flipped_bit_anywhere_in_a_copy_is_found(torch):
    sent = torch.randn(100_003)
    for place in (0, 4321, 77_777, 100_002):
        received = sent.clone()
        received.view(torch.int32)[place] ^= 1
        assert list(judged("broadcast", [*whole([sent]), {}], whole([sent, received])).wrong) == [1]


def test_pieces_that_reach_the_wrong_rank_are_found(torch):
    pieces = torch.randn(2, 2, 10)
    inputs = [{(0, to): pieces[rank, to] for to in range(2)} for rank in range(2)]
    outputs = [{(0, sender): pieces[sender, rank] for sender in range(2)} for rank in range(2)]
    assert judged("all_to_all", inputs, outputs).wrong == {}
    assert list(judged("all_to_all", inputs, inputs).wrong) == [0, 1]


def test_across_hosts_the_local_ranks_must_agree(torch):
    inputs, total = list(torch.randn(2, 5000)), torch.randn(5000)
    outcome = judged("all_reduce", whole(inputs), whole([total, total]), "sum", size=4)
    assert (outcome.compared, outcome.wrong) == (set(), {})
    with_own_tails = [torch.cat([total[:-8], own[-8:]]) for own in inputs]
    assert list(judged("all_reduce", whole(inputs), whole(with_own_tails), "sum", size=4).wrong) == [1]


@pytest.mark.parametrize("spoilt", [None, 0, 3_000_001, -1])
def test_the_nccl_check_looks_at_every_value_of_a_bucket(tmp_path, monkeypatch, spoilt):
    def all_reduce(bucket):
        assert bucket.numel() * bucket.element_size() == 25 << 20
        if spoilt is not None:
            bucket.view(-1)[spoilt] = 0

    monkeypatch.setattr("torch.distributed.all_reduce", all_reduce)
    with contextlib.nullcontext() if spoilt is None else pytest.raises(CheckFailed, match="25 MiB"):
        _all_reduce_a_bucket(Run("cpu", 0, 1, tmp_path, contextlib.nullcontext))


def races(order, stream, writes, region=WHOLE):
    return order.use(STORAGE, Use(stream, order.launch(stream), region, writes, "aten.add", "train.py:9")) is not None


@pytest.mark.parametrize(
    ("between", "is_a_race"),
    [
        ([], True),
        ([("record_event", 7, 1), ("wait_for_event", 7, 0)], False),
        ([("record_event", 7, 0), ("wait_for_event", 7, 1)], True),
        ([("wait_for_event", 7, 0), ("record_event", 7, 1)], True),
        ([("record_event", 7, 1), ("wait_for_event", 7, 2), ("record_event", 8, 2), ("wait_for_event", 8, 0)], False),
        ([("record_event", 7, 1), ("synchronize_event", 7)], False),
        ([("synchronize_stream", 1)], False),
        ([("synchronize_stream", 0)], True),
        ([("synchronize_all",)], False),
        ([("forget", STORAGE)], False),
        ([("wait_for_stream", 1, 0)], False),
        ([("wait_for_stream", 0, 1)], True),
    ],
)
@pytest.mark.parametrize("writes_first", [True, False])
def test_only_a_wait_in_the_right_direction_orders_two_streams(between, is_a_race, writes_first):
    order = StreamOrder()
    assert not races(order, 1, writes_first)
    for name, *arguments in between:
        getattr(order, name)(*arguments)
    assert races(order, 0, not writes_first) == is_a_race


def test_two_reads_and_separate_parts_do_not_race():
    order = StreamOrder()
    assert not races(order, 0, False) and not races(order, 1, False)
    assert not races(order, 0, True, ByteRange(64, 128)) and not races(order, 1, True, ByteRange(128, 192))
    left, right = ByteRange(200, 280, "columns"), ByteRange(220, 300, "columns")
    assert not races(order, 0, True, left) and not races(order, 1, True, right)
