"""Count the distinct collectives of a process, and report what the comparison of each call shows."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Mapping

import torch.distributed as dist

from .....model.phrases import name_ranks
from ....events import WRONG_RESULT, CallJudged, Fault
from ....operators.judgements import Unverified
from ....ranks.journal import Group
from ....records.calls import CallRecord, Site
from ....records.live import record_call
from ...recorder import Recorder
from .calls import Collective
from .judging import Share, judge

# The kind of a collective's record
COLLECTIVE = "collective"
NOT_COMPARED = "a collective whose result could not be held against the inputs of all its ranks"
_FIX = (
    "Do not train on this stack. Look for a replaced NCCL in LD_PRELOAD, then try NCCL_P2P_DISABLE=1, "
    "NCCL_IB_DISABLE=1 and NCCL_ALGO=Ring to find the broken path. "
    "Also check that nothing writes to the tensor while the collective runs."
)
# Of the wrong calls of one name
_MOST_DESCRIBED = 3
_MOST_RANKS_DESCRIBED = 2


class CollectiveResults:
    """What one process has reported of collectives. Any rank may judge a collective, and reports for all of them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._distinct: dict[tuple[object, ...], int] = {}
        # The distinct calls, by process id and number, that are known to be reported as compared
        self._reported: set[tuple[int, int]] = set()
        self._described: Counter[str] = Counter()

    def begin(self, collective: Collective, terms: str, source: str) -> Share:
        """Return this rank's share in a collective, still without fingerprints."""
        recorder, first = self._recorder, collective.first
        call, _ = record_call(COLLECTIVE, f"c10d.{collective.kind}", [first], {})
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
