"""Which rank decides a distributed test, when ranks are reused, and how a hang is told, without any processes."""

import time

import pytest

from pytest_gpucompat.processes.jobs import Backend
from pytest_gpucompat.session.messages import Paused
from pytest_gpucompat.session.project_tests.ranks.pool import RankLayout
from pytest_gpucompat.session.project_tests.ranks.rank_group import (
    can_run_another_test,
    deciding_rank,
    format_hang,
    others_time_is_up,
)
from pytest_gpucompat.session.project_tests.ranks.rank_process import RankOutcome


class ScriptedRank:
    def __init__(self, outcome="PASSED", seconds_ago=0.0, busy=False, collectives=1, has_its_group=True, rank=0):
        self.rank = rank
        self.outcome = RankOutcome[outcome]
        self.outcome_at = time.monotonic() - seconds_ago
        self.busy = busy
        self.collectives = collectives
        self.paused = None if busy else Paused(collectives, has_its_group)
        self.reports = []


def test_the_cause_decides_and_not_the_rank_that_only_lost_it():
    victim, late, early = ScriptedRank("LOST_A_PEER", 9), ScriptedRank("FAILED", 1), ScriptedRank("FAILED", 2)
    assert deciding_rank([victim, late, early], hung=False) is early


def test_the_others_are_waited_for_unless_a_rank_has_stopped_short_a_while_ago():
    running = ScriptedRank(busy=True)
    assert others_time_is_up([ScriptedRank("FAILED", 1), running])
    assert not others_time_is_up([ScriptedRank("PASSED", 600), running])
    assert not others_time_is_up([ScriptedRank("FAILED", 600, busy=True), running])  # A subtest has failed.


@pytest.mark.parametrize(
    "other, reusable",
    [
        ({}, True),
        ({"outcome": "FAILED"}, False),
        ({"outcome": "SKIPPED"}, False),
        ({"collectives": 2}, False),
        ({"has_its_group": False}, False),
    ],
)
def test_ranks_are_reused_only_if_they_went_the_same_way(other, reusable):
    assert can_run_another_test([ScriptedRank(), ScriptedRank(**other)]) == reusable


def test_a_queued_collective_shows_in_the_count_where_no_stack_has_it():
    ahead, behind = ScriptedRank(busy=True, collectives=2), ScriptedRank(rank=1)
    text = format_hang([ahead, behind], {ahead: "in synchronize"}, 3)
    assert "within 3 s; rank 1 never reached the collective" in text
    assert "rank 0 waits in a collective that it has queued" in text and "rank 1 had finished" in text


def test_local_rank_is_the_gpus_index_even_where_ranks_share_gpus(tmp_path):
    setups = RankLayout(("cuda:0", "cuda:1", "cuda:0"), Backend.NCCL).rank_setups(tmp_path, False)
    assert [setup.variables["LOCAL_RANK"] for setup in setups] == ["0", "1", "0"]
    assert [setup.variables["LOCAL_WORLD_SIZE"] for setup in setups] == ["2", "2", "1"]
    assert all(setup.shares_gpus for setup in setups)
