"""Replay a workload's collectives at their recorded sizes, among the ranks that this host has."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from ....api import Run
from ....processes.capacity import free_bytes
from ..workload import RecordedCollective, Workload, collectives_of, element_bytes

# Data repeats a pattern of this prime length, so that a piece in the wrong place shows.
_PERIOD = 8191
# Each rank adds zeros and ones. Only so many do, so that every dtype holds the sum exactly.
_MOST_ADDING_RANKS = 100


def verify_collectives(run: Run, workload: Workload, min_coverage: float) -> None:
    if run.on_gpu and dist.get_backend() != "nccl":
        run.skip("NCCL cannot run here: this is a MIG slice, or torch was built without it", optional=True)
    collectives = collectives_of(workload)
    # All ranks must leave out the same ones. They may share one device.
    room = torch.tensor([free_bytes(torch.device(run.device)) // run.world_size], device=run.device)
    dist.all_reduce(room, dist.ReduceOp.MIN)
    unverified = {}
    total = replayed = 0
    for collective in collectives:
        size = collective.elements * element_bytes(collective.dtype)
        total += size
        copies = run.world_size if collective.kind in ("all_gather", "reduce_scatter") else 1
        if 4 * copies * size > int(room):
            unverified[str(collective)] = "not replayed: it is too large for this device's free memory"
            continue
        _replay(run, collective)
        replayed += size
    coverage = round(replayed / total, 4) if total else 1.0
    compared = len(collectives) - len(unverified)
    counts = {"calls": len(collectives), "distinct": len(collectives), "compared": compared}
    tally = {**counts, "sampled": 0, "mismatched": 0, "unverified": unverified, "coverage": coverage}
    run.record(operators={**tally, "min_coverage": min_coverage / 100}, collectives=list(map(str, collectives)))
    if 100 * coverage < min_coverage or not compared:
        run.skip(f"only {coverage:.0%} of the collectives' data was replayed; too large: {', '.join(unverified)}")


def _replay(run: Run, collective: RecordedCollective) -> None:
    kind, elements = collective.kind, collective.elements
    rank, ranks = run.rank, run.world_size
    dtype = getattr(torch, collective.dtype)
    everyone = range(ranks)

    def data(pattern: Tensor, count: int = elements) -> Tensor:
        return pattern.to(run.device, dtype).repeat(-(-count // _PERIOD))[:count]

    def summed(part: int) -> Tensor:
        return torch.stack([_pattern(source, part) for source in everyone]).sum(0)

    if kind == "all_gather":
        result = torch.zeros(ranks * elements, dtype=dtype, device=run.device)
        dist.all_gather_into_tensor(result, data(_pattern(rank)))
        expected = [_pattern(source) for source in everyone]
    elif kind == "reduce_scatter":
        result = torch.zeros(elements, dtype=dtype, device=run.device)
        dist.reduce_scatter_tensor(result, torch.cat([data(_pattern(rank, part)) for part in everyone]))
        expected = [summed(rank)]
    elif kind in ("all_to_all", "send"):
        # A send goes to the next rank only, as the one part of an all_to_all that is not empty.
        share = -(-elements // ranks) if kind == "all_to_all" else elements
        targets = list(everyone) if kind == "all_to_all" else [(rank + 1) % ranks]
        sources = list(everyone) if kind == "all_to_all" else [(rank - 1) % ranks]
        given = torch.cat([data(_pattern(rank, target), share) for target in targets])
        result = torch.zeros_like(given)
        splits = [[share * (peer in peers) for peer in everyone] for peers in (sources, targets)]
        dist.all_to_all_single(result, given, *splits)
        expected = [_pattern(source, rank) for source in sources]
    else:
        result = data(_pattern(rank))
        if kind == "broadcast":
            dist.broadcast(result, ranks - 1)
        elif kind == "reduce":
            dist.reduce(result, 0)
        else:
            dist.all_reduce(result)
        expected = [_pattern(ranks - 1) if kind == "broadcast" else summed(0)]
        if kind == "reduce" and rank != 0:
            return

    for part, pattern in zip(result.view(len(expected), -1), expected):
        wrong = int((part != data(pattern, len(part))).count_nonzero())
        if wrong:
            problem = f"the {collective} among {ranks} ranks gave rank {rank} {wrong:,} wrong values"
            run.fail(problem, culprit=f"c10d.{kind}")
        run.verify(part[:_PERIOD].float(), pattern[: len(part)], str(collective), precision="exact")


def _pattern(rank: int, part: int = 0) -> Tensor:
    """Return the zeros and ones that a rank sends as one part of its data, on the CPU."""
    generator = torch.Generator().manual_seed(rank << 16 | part)
    bits = torch.randint(2, (_PERIOD,), generator=generator).double()
    bits[0] = 1  # Even a single value then shows a rank that is missing.
    return bits * (rank < _MOST_ADDING_RANKS)
