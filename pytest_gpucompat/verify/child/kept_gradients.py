"""Notice when a CUDA graph writes over gradients that are being accumulated.

Autograd may take a graph's result as a parameter's `.grad`, without a copy. The next replay then uses that memory
again. Each replay is right by itself, so comparing them cannot show it.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor

from ..cuda_graphs import graph_pools
from ..events import WRONG_RESULT, Fault
from ..operators.calls import tensors_in
from ..records.calls import CallRecord
from .later.held import is_measurable
from .later.peaks import peaks_of
from .recorder import Recorder

T = TypeVar("T")

# A program that accumulates in a graph's memory does so in every step.
_WATCHED_RUNS = 32
_FIX = (
    "Before the first backward pass, give each parameter a gradient of its own with `p.grad = torch.zeros_like(p)`. "
    "Then clear them with `zero_grad(set_to_none=False)`."
)


class GradientWatch:
    """Pass each run of one CUDA graph through `run`. It looks at the first few."""

    def __init__(self) -> None:
        self._runs_left = _WATCHED_RUNS

    def run(self, recorder: Recorder, call: CallRecord, inputs: Sequence[Any], run: Callable[[], T]) -> T:
        __tracebackhide__ = True
        leaves: list[Tensor] = []
        before: list[float] = []
        if self._runs_left:
            self._runs_left -= 1
            with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
                leaves = _leaves_with_gradients(inputs)
                before = _peaks(recorder, leaves)
        result = run()
        if before:
            with contextlib.suppress(Exception):
                self._compare(recorder, call, leaves, before)
        return result

    def _compare(self, recorder: Recorder, call: CallRecord, leaves: list[Tensor], before: list[float]) -> None:
        after = _peaks(recorder, leaves)
        # As text, a NaN equals a NaN.
        changed = [(leaf, old, new) for leaf, old, new in zip(leaves, before, after) if repr(old) != repr(new)]
        pools = graph_pools() if changed else []
        for leaf, old, new in changed:
            # Outside a graph's pool, the write is one that the program asked for.
            if any(leaf.grad.data_ptr() in pool for pool in pools):
                self._runs_left = 0
                name = recorder.sites.parameter_name(leaf)
                evidence = (
                    f"a replay overwrote the gradient that a parameter had accumulated: {name}",
                    f"its largest magnitude was {old:.3g}, and is now {new:.3g}",
                    "autograd had taken that gradient from the graph's own memory, without a copy",
                )
                reason = "a CUDA graph overwrote an accumulated gradient"
                recorder.report_fault(Fault(reason, WRONG_RESULT, call.name, evidence, _FIX, call=call))
                return


def _leaves_with_gradients(inputs: Sequence[Any]) -> list[Tensor]:
    """List a graph's inputs that hold a gradient, and in a backward pass the parameters that are about to get one."""
    given = tensors_in(list(inputs))
    node = torch._C._current_autograd_node()
    targets = [getattr(following, "variable", None) for following, _ in node.next_functions] if node else []
    leaves = [tensor for tensor in tensors_in([given, targets]) if tensor.is_leaf and is_measurable(tensor.grad)]
    if not leaves:
        return []
    # A compiled optimizer is given the gradients, and may change them.
    addresses = {tensor.data_ptr() for tensor in given}
    return [leaf for leaf in leaves if leaf.grad.data_ptr() not in addresses]


def _peaks(recorder: Recorder, leaves: list[Tensor]) -> list[float]:
    if not leaves:
        return []
    with recorder.unobserved():
        return peaks_of([leaf.grad for leaf in leaves])
