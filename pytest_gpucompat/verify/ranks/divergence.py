"""Keep track of the parameters of a replicated model that differ between ranks.

Local SGD and sharded optimizers let replicas differ, and then make them equal again. So a difference counts only if
the program never mends it, which is known when the program ends.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Hashable, Mapping

from ...model.words import Confidence, Severity, name_ranks
from ..events import Fault

AVERAGED = "the gradients of that step were exchanged, so a hook, the clipping or the optimizer differs between ranks"
BYPASSED = "no gradients were averaged in that step: the model ran without its DDP wrapper, or a hook left them alone"
NO_SYNC = "no gradients were averaged in that step, since it ran under `no_sync()` or its like"
# A sharded optimizer shares its results right after the step, while local SGD may go long without averaging.
_STEPS_TO_MEND = {AVERAGED: 1, BYPASSED: 0, NO_SYNC: 1000}


@dataclass(frozen=True)
class ReplicaState:
    """One rank's copy of a model at one moment."""

    step: int
    # By parameter, in the model's order
    checksums: Mapping[str, Hashable]
    # One of the sentences above, for a state just after a step. Any other state can only show a difference mended.
    gradients: str | None
    # Whether the rank has exchanged values with others since its last state
    has_communicated: bool


@dataclass
class Divergence:
    """The history of one model. The rank that compares a set of states loads it, calls `update` and saves it."""

    model: str
    # By parameter: the step after which it first differed, and the ranks that differed from most
    differing: dict[str, tuple[int, list[int]]] = field(default_factory=dict)
    # The parameters that the program has made equal again, and so lets differ on purpose
    mended: list[str] = field(default_factory=list)
    gradients: str = ""
    latest_step: int = 0

    def update(self, states: Mapping[int, ReplicaState]) -> None:
        first = states[min(states)]
        self.latest_step = max(self.latest_step, first.step)
        mended = set(self.mended)
        for name in first.checksums:
            if name in mended or not all(name in state.checksums for state in states.values()):
                continue
            sides: dict[Hashable, list[int]] = {}
            for rank, state in sorted(states.items()):
                sides.setdefault(state.checksums[name], []).append(rank)
            if len(sides) == 1 and name in self.differing:
                del self.differing[name]
                if first.has_communicated:
                    self.mended.append(name)
            elif len(sides) > 1 and name not in self.differing and first.gradients:
                if not self.differing:
                    self.gradients = first.gradients
                most = max(sides.values(), key=len)
                self.differing[name] = first.step, sorted(set(states) - set(most))

    @property
    def steps_apart(self) -> int:
        """For how many steps some parameter has differed."""
        return max((self.latest_step - step + 1 for step, _ in self.differing.values()), default=0)

    def fault(self, was_cut_short: bool) -> Fault | None:
        """Return what is to be reported of a program that has ended."""
        if not self.differing:
            return None
        name, (step, ranks) = next(iter(self.differing.items()))
        reason = f"the replicas of {self.model} diverged: {name} differs after step {step}"
        evidence = [
            f"{name} differs between the ranks after step {step}, on {name_ranks(ranks)}",
            self.gradients,
            f"{len(self.differing)} parameters of {self.model} still differed after step {self.latest_step}",
        ]
        if was_cut_short and self.steps_apart <= _STEPS_TO_MEND[self.gradients]:
            evidence.append("the run was cut short, perhaps before the program would have made them equal again")
            severity, confidence = Severity.WARNING, Confidence.POSSIBLE
        else:
            severity, confidence = Severity.ERROR, Confidence.CERTAIN
        return Fault(reason, "ranks-diverged", name, tuple(evidence), severity=severity, confidence=confidence)

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def read_divergence(path: Path) -> Divergence:
    return Divergence(**json.loads(path.read_bytes()))


def read_divergences(job_folder: Path) -> list[Divergence]:
    return [read_divergence(path) for path in sorted(job_folder.glob("replicas.*.json"))]
