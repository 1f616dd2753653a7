"""Explain a hang from where its processes were stuck."""

from __future__ import annotations

import os
import re
from typing import Sequence

from ..binaries.names import CUDA_SYMBOL
from ..isolation.jobs import Job, JobResult
from ..isolation.stuck_calls import Call
from ..model.causes import finding
from ..model.findings import Finding
from .clues import Facts
from .remedies import stuck_preload

_MOST_PLACES = 3
_PACKAGE = re.compile(r"(?:site|dist)-packages/(?:nvidia/)?([A-Za-z_]\w*)")


def explain_hang(job: Job, outcome: JobResult, facts: Facts, from_the_text: Sequence[Finding]) -> list[Finding]:
    calls = [Call(**each) for each in outcome.facts.get("stuck", ())]
    places = _places(calls)
    shadowed = facts.holding.get("shadowed", [])[:2]
    for call in calls:
        if call.preloaded:
            symbol = os.fsencode(call.symbol or "")
            replaces_cuda = CUDA_SYMBOL.match(symbol) if symbol else call.preloaded in facts.suspects
            facts.suspects = [call.preloaded]
            evidence = [*places, *(shadowed if replaces_cuda else [f"LD_PRELOAD has {call.preloaded}"])]
            fix = f"Take {call.preloaded} out of LD_PRELOAD."
            found = finding("library-shadowed" if replaces_cuda else "hang", call.preloaded, evidence, fix)
            found.confidence, found.blame = "likely", "image"
            return [found]
    first = from_the_text[0]
    if first.confidence != "possible":  # It said what was wrong before it hung.
        first.evidence += places
        return list(from_the_text)
    if stuck := stuck_preload(job, outcome):
        preload, module, file = stuck
        facts.suspects = [file]
        fix = f"Find out what {file} waits for, or do not import {preload} in the process that starts the work."
        return [finding("hang", module, places, fix, confidence="likely")]
    if shadowed:
        return [finding("library-shadowed", facts.culprits["shadowed"], [*places, *shadowed], confidence="likely")]
    package = _PACKAGE.search(" ".join(call.library or call.file or "" for call in calls))
    # A wait in torch is most often for something else, and one in this plugin for another rank.
    culprit = package[1] if package and package[1] not in ("torch", "pytest_gpucompat") else None
    hang = finding("hang", outcome.facts.get("failed_import") or culprit, places or [outcome.message])
    return [hang, *(each for each in from_the_text if each.cause != "unknown")]


def _places(calls: Sequence[Call]) -> list[str]:
    ranks: dict[str, list[str]] = {}
    for rank, call in enumerate(calls):
        if call.file or call.library:
            ranks.setdefault(str(call), []).append(str(rank))
    lines = [f"rank {', '.join(own)}: stuck in {at}" if calls[1:] else f"stuck in {at}" for at, own in ranks.items()]
    return lines[:_MOST_PLACES]
