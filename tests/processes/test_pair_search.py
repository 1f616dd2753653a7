"""The plan of the pair tests, on simulated fleets."""

import random
from itertools import combinations

import pytest

from pytest_gpucompat.processes.child.pair_rounds import PairResult, PairSearch


def simulate(count, broken=(), slow=(), broken_links=(), slow_links=()):
    """Return the search, its conclusion, and how many rounds had a pair that hung."""
    noise = random.Random(count)
    search = PairSearch(range(count), must_find_a_fault=bool(broken or broken_links), slow_share=0.6)
    deadlines = 0
    while pairs := search.next_round():
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
        hung = [pair for pair in pairs if set(pair) & set(broken) or pair in broken_links]
        deadlines += bool(hung)
        for pair in pairs:
            speed = 20 if set(pair) & set(slow) or pair in slow_links else 45
            search.add(PairResult(pair, "hung" if pair in hung else None, speed * noise.uniform(0.9, 1.05)))
    return search, search.conclude(), deadlines


@pytest.mark.parametrize("fault", ["broken", "slow"])
@pytest.mark.parametrize("count", range(3, 14))
def test_any_one_or_two_bad_nodes_are_named_and_no_other(count, fault):
    for size in range(min(3, count - 1)):
        for bad in combinations(range(count), size):
            _, known, deadlines = simulate(count, **{fault: bad})
            assert (tuple(known.bad_nodes), known.bad_links) == (bad, [])
            assert deadlines <= (2 if size == 1 and count > 3 else 5)


@pytest.mark.parametrize("count", range(3, 9))
def test_any_broken_link_of_a_small_fleet_is_named_and_no_node(count):
    for link in combinations(range(count), 2):
        _, known, _ = simulate(count, broken_links=[link])
        assert (known.bad_nodes, [result.pair for result in known.bad_links]) == ({}, [link])


def test_a_slow_link_is_measured_twice():
    search, known, _ = simulate(40, slow_links=[(6, 7)])
    assert not known.bad_nodes and [result.pair for result in known.bad_links] == [(6, 7)]
    assert [result.pair for result in search.results].count((6, 7)) == 2


@pytest.mark.parametrize(
    "count, bad, rounds", [(1000, 0, 1), (1000, 1, 2), (1001, 2, 3), (1000, 100, 2), (1000, 400, 3)]
)
def test_a_thousand_nodes_take_as_few_rounds_as_ten(count, bad, rounds):
    chosen = random.Random(bad).sample(range(count), bad)
    search, known, _ = simulate(count, broken=chosen[::2], slow=chosen[1::2])
    assert set(known.bad_nodes) == set(chosen) and search.rounds <= rounds


def test_a_broken_link_between_neighbours_is_found_among_a_thousand():
    search, known, _ = simulate(1000, broken_links=[(501, 502)])
    assert [result.pair for result in known.bad_links] == [(501, 502)] and search.rounds == 2


def test_a_fault_of_all_nodes_names_none_and_ends_soon():
    search, known, _ = simulate(1000, broken=range(1000))
    assert (known.bad_nodes, known.bad_links, search.rounds) == ({}, [], 4)
