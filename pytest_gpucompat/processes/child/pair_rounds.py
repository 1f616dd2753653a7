"""In a child on each member of a torchrun job: find bad nodes and links by testing the nodes in pairs.

Member 0 leads. It learns who is there, plans each round, collects the results, and at the end tells everyone what was
found. All of this goes through torchrun's store, as JSON, so that it does not rely on the network under test.
"""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Collection, Iterator, NamedTuple, Sequence, Tuple

from ...matrix.facts import machine_name
from ..deadline import Deadline, polling
from ..jobs import Backend, Join
from .pair_test import PairPlace, run_pair_test

if TYPE_CHECKING:
    from torch.distributed import Store

    from ...api.run import Run

Pair = Tuple[int, int]

# The members leave a failed check up to one deadline apart. The leader waits for this many deadlines.
_ROLL_CALL_DEADLINES = 1.5
# A member may come a deadline before the leader, and then waits for the roll call too.
LONGEST_WAIT_DEADLINES = 3.0
_SPARE_SECONDS = 10.0
_POLL_SECONDS = 0.1

_MOST_ROUNDS = 10
# If no pair has passed by then, the fault is in what all nodes share.
_ROUNDS_WITHOUT_A_PASS = 4
# Fewer pairs may all include a slow node, and then nothing shows what is normal.
_PAIRS_TO_COMPARE = 10
# A pair is slow under this share of the usual bandwidth. Gloo's depends on the CPUs' load, and so varies more.
_SLOW_SHARES = {Backend.NCCL: 0.6, Backend.GLOO: 0.25}


@dataclass
class PairSummary:
    """What the leader tells all members at the end. Nodes are named by their machines, and listed by their members."""

    rounds: int = 0
    pairs: int = 0
    usual_gigabytes_per_second: float = 0.0
    # Each has a `name`, its `ranks`, the `evidence`, and whether it `is_only_slow`.
    bad_nodes: list[dict[str, Any]] = field(default_factory=list)
    bad_links: list[dict[str, Any]] = field(default_factory=list)
    # Why no node could be named.
    note: str | None = None


class _Member(NamedTuple):
    """What a member tells the leader of itself."""

    machine: str
    # The first member of its node. A node's members are tested together, if there are nodes enough.
    node: int
    ranks: int
    has_nccl: bool
    # Speeds are compared only if this is equal on all members.
    hardware: str


def take_part(
    run: Run, join: dict[str, Any], devices: list[str], backend: str, hardware: str, seconds: float, has_failed: bool
) -> None:
    """Go through the rounds, and record the summary. `seconds` is one deadline. `has_failed`: a joint check failed."""
    import torch.distributed as dist

    place = Join(**join)
    has_nccl = backend == Backend.NCCL and dist.is_nccl_available()
    member = _Member(machine_name(), place.member - place.local_member, len(devices), has_nccl, hardware)
    patience = Deadline(seconds * LONGEST_WAIT_DEADLINES)
    while True:
        try:
            whole_store, prefix = _connect(place, seconds)
            store = dist.PrefixStore(prefix, whole_store)
            store.set(f"member/{place.member}", json.dumps(member))
            _mark_done(store, "member", place.member)
            leader = None
            if place.member == 0:
                leader = _Leader(store, dist.PrefixStore(place.key, whole_store), place.members, seconds, has_failed)
            orders = _next_orders(store, leader, 1, place.member)
            break
        except RuntimeError:
            # Where rank 0 held the store, this may have been the one that was about to end with the failed check.
            if patience.expired:
                raise
            time.sleep(1)

    number = 1
    while "summary" not in orders:
        run.progress(f"testing the nodes in pairs, round {number}")
        if orders:
            error, speed = run_pair_test(store, PairPlace(place, prefix, **orders), devices, seconds)
            store.set(f"result/{number}/{place.member}", json.dumps([error, speed]))
            _mark_done(store, f"result/{number}", place.member)
        number += 1
        orders = _next_orders(store, leader, number, place.member)
    run.record(**json.loads(store.get("summary")))
    with contextlib.suppress(RuntimeError):
        _mark_done(store, "gone", place.member)
    if leader:  # The store ends with the leader's node.
        _wait_for(store, "gone", list(leader.members), _SPARE_SECONDS)


def _connect(place: Join, seconds: float) -> tuple[Store, str]:
    """Return torchrun's store, and the prefix of these pair tests in it."""
    import torch.distributed as dist

    timeout = timedelta(seconds=seconds * _ROLL_CALL_DEADLINES)
    store = dist.TCPStore(place.address, place.port, is_master=place.hosts_store, timeout=timeout)
    store.set_timeout(timedelta(seconds=seconds * LONGEST_WAIT_DEADLINES + _SPARE_SECONDS))
    # The store keeps an earlier run's keys, so each run in this job counts itself a new prefix.
    visit = store.add(f"{place.key}/pairs/visits/{place.member}", 1)
    return store, f"{place.key}/pairs/{visit}"


def _next_orders(store: Store, leader: _Leader | None, number: int, member: int) -> dict[str, Any]:
    """Return this member's place in a round's pair, nothing if it rests, or the news that there is a summary."""
    if leader:
        leader.give_orders(number)
    orders: dict[str, Any] = json.loads(store.get(f"orders/{number}/{member}"))
    return orders


def _mark_done(store: Store, topic: str, member: int) -> None:
    store.add(f"{topic}/done/{member}", 1)
    store.add(f"{topic}/count", 1)


def _wait_for(store: Store, topic: str, members: Sequence[int], seconds: float) -> list[int]:
    """Wait for these members to be done with a topic, and return those that were in time."""
    for _ in polling(seconds, _POLL_SECONDS):
        if store.add(f"{topic}/count", 0) >= len(members):
            return list(members)
    return [member for member in members if store.add(f"{topic}/done/{member}", 0)]


class _Leader:
    """Making one holds the roll call. Then call `give_orders` for each round, until it sends the summary instead."""

    def __init__(self, store: Store, checks_store: Store, count: int, seconds: float, has_failed: bool) -> None:
        """`store` is that of the pair tests, and `checks_store` that of the joint checks before them."""
        self._store = store
        self._checks_store = checks_store
        self._count = count
        self._seconds = seconds
        self._has_failed = has_failed
        self._pairs: list[Pair] = []
        self.members: dict[int, _Member] = {}
        # By node, its members.
        self._nodes: dict[int, list[int]] = {}
        for number in _wait_for(store, "member", range(count), seconds * _ROLL_CALL_DEADLINES):
            member = self.members[number] = _Member(*json.loads(store.get(f"member/{number}")))
            self._nodes.setdefault(member.node, []).append(number)

        self._absent = [number for number in range(count) if number not in self.members]
        self._backend = Backend.NCCL if all(member.has_nccl for member in self.members.values()) else Backend.GLOO
        kinds = {(len(members), self.members[members[0]].hardware) for members in self._nodes.values()}
        slow_share = _SLOW_SHARES[self._backend] if len(kinds) == 1 else 0.0
        nodes = list(self._nodes)
        if len(nodes) <= 2 and not self._absent:
            # Of two nodes, no test can tell which is the bad one. Their members can be told apart, but not by speed.
            self._nodes = {number: [number] for number in self.members}
            nodes = list(self._nodes) if has_failed else []
            slow_share = 0.0
        self._search = PairSearch(nodes, has_failed and not self._absent, slow_share)

    def give_orders(self, number: int) -> None:
        self._collect_results(number - 1)
        self._pairs = self._search.next_round()
        if not self._pairs:
            self._store.set("summary", json.dumps(asdict(self._summarise())))
            for member in range(self._count):  # One that comes late need not wait either.
                self._store.set(f"orders/{number if member in self.members else 1}/{member}", '{"summary": true}')
            return
        orders: dict[int, dict[str, object]] = {member: {} for member in self.members}
        for pair in self._pairs:
            members = self._members_of(pair)
            world_size = sum(self.members[member].ranks for member in members)
            group = {"key": f"group/{number}/{pair[0]}", "backend": self._backend, "world_size": world_size}
            first_rank = 0
            for member in members:
                orders[member] = {**group, "first_rank": first_rank}
                first_rank += self.members[member].ranks
        for member, own_orders in orders.items():
            self._store.set(f"orders/{number}/{member}", json.dumps(own_orders))

    def _members_of(self, pair: Pair) -> list[int]:
        return self._nodes[pair[0]] + self._nodes[pair[1]]

    def _collect_results(self, number: int) -> None:
        """Wait for a round's results. All its pairs began together, so those that hang share one deadline."""
        if not self._pairs:
            return
        expected = []
        for pair in self._pairs:
            expected += self._members_of(pair)
        answered = set(_wait_for(self._store, f"result/{number}", expected, self._seconds + _SPARE_SECONDS))
        for pair in self._pairs:
            errors = []
            speeds = []
            for member in self._members_of(pair):
                error, speed = "it stopped answering", 0.0
                if member in answered:
                    error, speed = json.loads(self._store.get(f"result/{number}/{member}"))
                speeds.append(speed)
                if error:
                    errors.append(error)
            # A member that gave up for its partner's sake has no error and no speed.
            self._search.add(PairResult(pair, errors[0] if errors else None, min(speeds)))

    def _name(self, node: int) -> str:
        return f"{self.members[self._nodes[node][0]].machine} (rank {node})"

    def _name_of_absent(self, member: int) -> str:
        if self._checks_store.add(f"named/{member}", 0):
            return f"{self._checks_store.get(f'machines/{member}').decode()} (rank {member})"
        return f"rank {member}"

    def _summarise(self) -> PairSummary:
        known = self._search.conclude()
        summary = PairSummary(self._search.rounds, len(self._search.results), _rounded(known.usual_speed))

        def describe(result: PairResult) -> str:
            speed = f"{result.gigabytes_per_second:.3g} GB/s, against the usual {known.usual_speed:.3g}"
            return f"{' with '.join(map(self._name, result.pair))}: {result.error or speed}"

        for node, tests in known.bad_nodes.items():
            evidence = [describe(test) for test in tests]
            cleared = [self._name(test.partner_of(node)) for test in tests if test.partner_of(node) in known.good]
            evidence.append(f"{' and '.join(cleared)} passed with other partners")
            is_only_slow = not any(test.error for test in tests)
            summary.bad_nodes.append(_fault(self._name(node), self._nodes[node], evidence, is_only_slow))
        # If most members are absent, it may be the leader that is cut off.
        if self._has_failed and known.good and len(self._absent) < len(self.members):
            for member in self._absent:
                name = self._name_of_absent(member)
                evidence = [f"{name} never came to the pair tests, which other nodes passed"]
                summary.bad_nodes.append(_fault(name, [member], evidence, is_only_slow=False))
        for result in known.bad_links:
            name = " to ".join(map(self._name, result.pair))
            evidence = [describe(result), "each of them passed with another partner"]
            summary.bad_links.append(_fault(name, self._members_of(result.pair), evidence, not result.error))

        if not self._search.results:
            summary.note = (
                f"only {len(self.members)} of {self._count} ranks answered: too few to tell which is at fault"
            )
        elif not known.good:
            summary.note = f"all {summary.pairs} pairs failed too, so the fault is in what the nodes share"
        elif not (summary.bad_nodes or summary.bad_links):
            summary.note = (
                f"{summary.pairs} pairs were tested in {summary.rounds} rounds, and no node or link stood out"
            )
        return summary


def _fault(name: str, ranks: list[int], evidence: list[str], is_only_slow: bool) -> dict[str, Any]:
    return {"name": name, "ranks": ranks, "evidence": evidence, "is_only_slow": is_only_slow}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


class PairResult(NamedTuple):
    """How one test of one pair ended."""

    pair: Pair
    # None if the sums were right.
    error: str | None
    gigabytes_per_second: float = 0.0

    def partner_of(self, node: int) -> int:
        return self.pair[0] if self.pair[1] == node else self.pair[1]


@dataclass
class PairConclusion:
    """What the tests so far show."""

    # Nodes that have been in a pair which was right and fast.
    good: set[int] = field(default_factory=set)
    # Each bad node with its tests.
    bad_nodes: dict[int, list[PairResult]] = field(default_factory=dict)
    # Pairs of good nodes that failed together, or that were slow together twice.
    bad_links: list[PairResult] = field(default_factory=list)
    # Pairs of good nodes that were slow together once.
    doubtful_links: list[Pair] = field(default_factory=list)
    usual_speed: float = 0.0


class PairSearch:
    """Plans the rounds and draws the conclusions. It runs no test itself.

    All nodes are paired in the first round. A pair that passes clears both of its nodes. In the next round each
    remaining suspect meets a cleared node, and is bad if that fails too. So two rounds are enough for any number of
    nodes, unless most of them are bad. DLRover's node check works this way.

    Call `next_round`, `add` each pair's result, and repeat until the round is empty. Then `conclude`.
    """

    def __init__(self, nodes: Sequence[int], must_find_a_fault: bool, slow_share: float) -> None:
        """`must_find_a_fault`: the nodes failed together.

        `slow_share`: under this share of the usual, a pair is slow.
        """
        self.rounds = 0
        self.results: list[PairResult] = []
        self._nodes = sorted(nodes)
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._must_find_a_fault = must_find_a_fault
        self._slow_share = slow_share
        self._partners: dict[int, set[int]] = {node: set() for node in nodes}

    def add(self, result: PairResult) -> None:
        first, second = result.pair
        self.results.append(result)
        self._partners[first].add(second)
        self._partners[second].add(first)

    def next_round(self) -> list[Pair]:
        """Return the pairs to test side by side next. No node is in two of them."""
        known = self.conclude()
        if self.rounds >= (_MOST_ROUNDS if known.good else _ROUNDS_WITHOUT_A_PASS):
            return []
        free = set(self._nodes) - set(known.bad_nodes)
        suspects = free - known.good

        pairs = self._match(suspects, known.good, free)
        for link in known.doubtful_links:
            if free.issuperset(link):
                pairs.append(link)
                free.difference_update(link)
        # With no good node left for them, suspects meet each other, which may clear some.
        pairs += self._match(suspects, suspects, free)
        has_found_nothing = not (known.bad_nodes or known.bad_links)
        if len(self.results) < _PAIRS_TO_COMPARE or (self._must_find_a_fault and has_found_nothing):
            pairs += self._match(known.good, known.good, free)
        self.rounds += bool(pairs)
        return pairs

    def _match(self, seekers: Collection[int], candidates: Collection[int], free: set[int]) -> list[Pair]:
        """Pair each seeker with the nearest candidate that it has not met, and take both out of `free`."""
        pairs = []
        for node in sorted(seekers, key=lambda node: (len(self._partners[node]), node)):
            if node not in free:
                continue
            for other in self._nearest_first(node):
                if other in free and other in candidates and other not in self._partners[node]:
                    pairs.append((min(node, other), max(node, other)))
                    free.difference_update((node, other))
                    break
        return pairs

    def _nearest_first(self, node: int) -> Iterator[int]:
        """Yield the other nodes by their distance in the ring, since a collective mostly uses its neighbours' links."""
        count = len(self._nodes)
        position = self._positions[node]
        for distance in range(1, count // 2 + 1):
            yield self._nodes[(position + distance) % count]
            yield self._nodes[(position - distance) % count]

    def conclude(self) -> PairConclusion:
        """Say which nodes are good, and which nodes and links are bad."""
        speeds = sorted(result.gigabytes_per_second for result in self.results if not result.error)
        known = PairConclusion(usual_speed=speeds[len(speeds) * 9 // 10] if speeds else 0.0)
        fine_pairs = set()
        troubles: dict[Pair, list[PairResult]] = {}
        for result in self.results:
            if result.error or result.gigabytes_per_second < known.usual_speed * self._slow_share:
                troubles.setdefault(result.pair, []).append(result)
            else:
                fine_pairs.add(result.pair)
                known.good.update(result.pair)

        tests_by_suspect: dict[int, list[PairResult]] = {}
        for pair, results in troubles.items():
            for node in set(pair) - known.good:
                tests_by_suspect.setdefault(node, []).append(results[-1])
            if known.good.issuperset(pair) and pair not in fine_pairs:
                if results[-1].error or len(results) > 1:
                    known.bad_links.append(results[-1])
                else:
                    known.doubtful_links.append(pair)
        for node, tests in sorted(tests_by_suspect.items()):
            # One test could be the fault of the link, or bad luck.
            if len(tests) > 1 and any(test.partner_of(node) in known.good for test in tests):
                known.bad_nodes[node] = tests
        return known
