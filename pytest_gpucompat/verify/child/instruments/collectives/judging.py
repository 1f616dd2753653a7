"""Judge each collective from the fingerprints of what went into it and what came out, and report what that shows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist

from .....model.words import name_ranks
from ....events import WRONG_RESULT, CallJudged, Fault
from ....operators.judgements import Unverified
from ....ranks.journal import Group
from ....records.calls import CallRecord, Site
from ....records.live import record_call
from ...recorder import Recorder
from .calls import Collective, PieceKey
from .fingerprints import CHECKSUMS, FLOATS, MAGNITUDES, SUMS, Fingerprint

SUMMING = ("sum", "avg")
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# A GPU's thread adds up to this many values in a row, when we sum a stretch.
_ROUNDINGS_OF_OUR_SUMS = 256

# The kind of a collective's record
_COLLECTIVE = "collective"
NOT_COMPARED = "a collective whose result could not be held against the inputs of all its ranks"
_FIX = (
    "Do not train on this stack. Look for a replaced NCCL in LD_PRELOAD, then try NCCL_P2P_DISABLE=1, "
    "NCCL_IB_DISABLE=1 and NCCL_ALGO=Ring to find the broken path. "
    "Also check that nothing writes to the tensor while the collective runs."
)
# Of the wrong calls of one name
_MOST_DESCRIBED = 3
_MOST_RANKS_DESCRIBED = 2


@dataclass(frozen=True)
class Share:
    """One rank's part in one collective."""

    pid: int
    # The number and record of the distinct call that it counts as
    number: int
    call: CallRecord
    kind: str
    terms: str
    reduction: str
    # A place in the group
    root: int | None
    inputs: Mapping[PieceKey, Fingerprint]
    outputs: Mapping[PieceKey, Fingerprint]


@dataclass
class CollectiveOutcome:
    """What the comparison of a collective showed."""

    # The ranks with a part in a result that was held against its inputs, if those were not all zeros
    compared: set[int]
    # By rank, how its result is wrong
    wrong: dict[int, str]


class CollectiveResults:
    """Counts the distinct collectives of one process, and reports what the comparison of each call shows.

    Any rank may judge a collective, and reports for all of them.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._distinct: dict[tuple[object, ...], int] = {}
        # The distinct calls, by process id and number, that are known to be reported as compared
        self._reported: set[tuple[int, int]] = set()
        self._described: Counter[str] = Counter()

    def begin(self, collective: Collective, terms: str, source: str) -> Share:
        """Return this rank's share in a collective, still without fingerprints."""
        recorder, first = self._recorder, collective.first
        call, _ = record_call(_COLLECTIVE, f"c10d.{collective.kind}", [first], {})
        call = replace(call, site=Site(source), rank=dist.get_rank(), step=recorder.step)
        # Sizes may differ in every step, so those of one power of two count as one call.
        key = collective.kind, collective.reduction, first.dtype, first.device, first.numel().bit_length()
        if key not in self._distinct:
            self._distinct[key] = recorder.new_number()
            recorder.report_call(self._distinct[key], call, Unverified(NOT_COMPARED))
        number = self._distinct[key]
        return Share(recorder.pid, number, call, collective.kind, terms, collective.reduction, collective.root, {}, {})

    def report(self, shares: Mapping[int, Share], group: Group) -> None:
        """Judge a collective, and report it for each of its ranks."""
        outcome = judge(shares, group.ranks)
        for rank in outcome.compared - set(outcome.wrong):
            share = shares[rank]
            if (share.pid, share.number) not in self._reported:
                self._send_judgement(share, is_wrong=False)
        if not outcome.wrong:
            return
        call: CallRecord = shares[min(outcome.wrong)].call
        self._described[call.name] += 1
        if self._described[call.name] > _MOST_DESCRIBED:
            return
        for rank in outcome.wrong:
            self._send_judgement(shares[rank], is_wrong=True)
        evidence = list(outcome.wrong.values())[:_MOST_RANKS_DESCRIBED]
        evidence.append(f"wrong on {name_ranks(outcome.wrong)}, in step {call.step}, over {group.backend}")
        reason = f"{call.name} gave a wrong result"
        self._recorder.report_fault(Fault(reason, WRONG_RESULT, call.name, tuple(evidence), _FIX, call=call))

    def _send_judgement(self, share: Share, is_wrong: bool) -> None:
        self._reported.add((share.pid, share.number))
        self._recorder.directory.send(CallJudged(share.pid, share.number, share.call, None, True, is_wrong))


def judge(shares: Mapping[int, Share], ranks: Sequence[int]) -> CollectiveOutcome:
    """Judge a collective of a group of `ranks`. `shares` has those on this host, by rank."""
    outcome = CollectiveOutcome(set(), {})
    if len({(share.kind, share.terms) for share in shares.values()}) > 1:
        return outcome  # The ranks are in different collectives, which the supervisor reports.
    for rank, share in sorted(shares.items()):
        for key, actual in share.outputs.items():
            sources = _sources(shares, ranks, rank, key, actual)
            difference = None
            if sources and (not share.reduction or _has_reference(share.reduction, actual)):
                if any(source.samples.strip(b"\0") for source in sources.values()):
                    outcome.compared.update([rank, *sources])
                if share.reduction:
                    difference = _reduction_error(actual, list(sources.values()), share.reduction)
                else:
                    ((sender, sent),) = sources.items()
                    difference = _copy_error(actual, sent, f"rank {sender} sent")
            difference = difference or _disagreement(shares, rank, key)
            if difference:
                outcome.wrong.setdefault(rank, f"on rank {rank}, {_name_piece(share, ranks, key)}{difference}")
    return outcome


def _sources(
    shares: Mapping[int, Share], ranks: Sequence[int], rank: int, key: PieceKey, actual: Fingerprint
) -> dict[int, Fingerprint]:
    """Return the inputs from which a piece of a rank's output is made, by rank, or none if one of them is not known."""
    share = shares[rank]
    index, from_place = key
    senders = ranks
    if not share.reduction:
        senders = [ranks[(share.root or 0) if from_place is None else from_place]]
    to_place = ranks.index(rank) if share.kind in ("reduce_scatter", "all_to_all", "scatter") else None
    sources = {}
    for sender in senders:
        source = shares[sender].inputs.get((index, to_place)) if sender in shares else None
        if source is None or not _are_alike(source, actual):
            return {}
        sources[sender] = source
    return sources


def _are_alike(first: Fingerprint, second: Fingerprint) -> bool:
    return (first.dtype, first.length) == (second.dtype, second.length)


def _name_piece(share: Share, ranks: Sequence[int], key: PieceKey) -> str:
    index, place = key
    name = f"output {index}" if any(other for other, _ in share.outputs) else "the output"
    return name if place is None else f"the part of {name} from rank {ranks[place]}"


def _disagreement(shares: Mapping[int, Share], rank: int, key: PieceKey) -> str | None:
    """Hold a result that all ranks share against the first rank's. This needs no input, so it works across hosts."""
    first = min(shares)
    actual, other = shares[rank].outputs[key], shares[first].outputs.get(key)
    if shares[rank].kind in ("all_reduce", "all_gather", "broadcast") and other and _are_alike(actual, other):
        return _copy_error(actual, other, f"rank {first} got")
    return None


def _copy_error(actual: Fingerprint, expected: Fingerprint, whose: str) -> str | None:
    if actual.samples != expected.samples:
        values = actual.values()
        sample = _first_difference(actual.samples, expected.samples) // values.element_size()
        found, wanted = values[sample].item(), expected.values()[sample].item()
        return f" has {found:.9g} at {actual.position(sample)} of {actual.length}, where {whose} {wanted:.9g}"
    checksums = actual.summaries.get(CHECKSUMS, b""), expected.summaries.get(CHECKSUMS, b"")
    if checksums[0] != checksums[1]:
        stretch = _first_difference(*checksums) // getattr(torch, actual.dtype).itemsize
        return f" differs from what {whose}, {actual.name_stretch(stretch)}"
    return None


def _first_difference(first: bytes, second: bytes) -> int:
    return next(place for place, (one, other) in enumerate(zip(first, second)) if one != other)


def _has_reference(reduction: str, actual: Fingerprint) -> bool:
    dtype = getattr(torch, actual.dtype)
    if dtype in FLOATS:
        return reduction in (*SUMMING, "min", "max")
    return dtype in _INTEGERS and reduction in ("sum", "min", "max")


def _reduction_error(actual: Fingerprint, sources: Sequence[Fingerprint], reduction: str) -> str | None:
    found = actual.values()
    terms = torch.stack([source.values() for source in sources])
    if found.is_floating_point():
        expected, is_wrong = _compare_floats(found, terms.double(), reduction)
    else:
        expected = terms.sum(0, dtype=terms.dtype) if reduction == "sum" else _extreme(terms, reduction)
        is_wrong = found != expected
    if not is_wrong.any():
        return _stretch_error(actual, sources, reduction) if actual.summaries.get(SUMS) else None
    wrong = is_wrong.nonzero().flatten().tolist()
    first, last = wrong[0], wrong[-1]
    return (
        f" has {found[first].item():.7g} at {actual.position(first)} of {actual.length}, "
        f"where the {reduction} of the ranks' inputs is {expected[first].item():.7g} "
        f"({len(wrong)} of {len(found)} compared values are wrong, the last at {actual.position(last)})"
    )


def _stretch_error(actual: Fingerprint, sources: Sequence[Fingerprint], reduction: str) -> str | None:
    """Find a fault between the samples: each stretch of a sum must add up to what the inputs' stretches do."""
    found, limits = actual.summary(SUMS), torch.finfo(getattr(torch, actual.dtype))
    divisor = len(sources) if reduction == "avg" else 1
    expected = torch.stack([source.summary(SUMS) for source in sources]).double().sum(0) / divisor
    magnitude = torch.stack([source.summary(MAGNITUDES) for source in sources]).double().sum(0)
    share = (len(sources) + 1) * limits.eps + _ROUNDINGS_OF_OUR_SUMS * torch.finfo(found.dtype).eps
    bound = share * magnitude / divisor + len(sources) * actual.length * limits.tiny
    # A value or a partial sum that has overflowed makes its stretch's sum infinite, and decides nothing.
    is_decided = (magnitude < limits.max / 2) | (found.isfinite() & expected.isfinite())
    is_wrong = is_decided & ~((found - expected).abs() <= bound)
    if not is_wrong.any():
        return None
    first = int(is_wrong.nonzero()[0])
    return (
        f" adds up to {found[first].item():.7g} {actual.name_stretch(first)}, "
        f"where the {reduction} of the ranks' inputs adds up to {expected[first].item():.7g}"
    )


def _extreme(terms: Any, reduction: str) -> Any:
    return terms.amin(0) if reduction == "min" else terms.amax(0)


def _compare_floats(found: Any, terms: Any, reduction: str) -> tuple[Any, Any]:
    """Return the expected values in float64, and which of the found ones rounding cannot explain."""
    limits = torch.finfo(found.dtype)
    magnitude = terms.abs().sum(0)
    if reduction in SUMMING:
        divisor = len(terms) if reduction == "avg" else 1
        expected = terms.sum(0) / divisor
        # Each rank's addition rounds once, in any order, and an average rounds its factor and its products too.
        bound = (len(terms) + 1) * (limits.eps * magnitude / divisor + limits.tiny)
    else:
        expected, bound = _extreme(terms, reduction), limits.tiny
    # A partial sum may overflow, and backends differ in what they make of a NaN.
    is_decided = magnitude < limits.max / 2
    return expected, is_decided & ~((found.double() - expected).abs() <= bound)
