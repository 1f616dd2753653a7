"""The way in: `capture` a call before it runs, and judge its result afterwards."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch.utils._pytree import tree_flatten, tree_map

from . import judgements
from .judgements import Judgement, Matched, Mismatched, Unverified


def computes_nothing(op: Any) -> bool:
    """Views, allocations and bookkeeping."""
    return op.is_view or "empty" in op._schema.name or op.namespace in ("profiler", "prim")


def capture(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Captured:
    return Captured(op, args, kwargs)


def _widen(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else value.dtype, copy=True)


class Captured:
    def __init__(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._op = op
        self._args, self._kwargs = tree_map(_widen, (tuple(args), dict(kwargs)))

    def judge(self, result: Any) -> Judgement:
        if torch.Tag.nondeterministic_seeded in self._op.tags:
            return Unverified(judgements.RANDOM)
        try:
            expected = self._op(*self._args, **self._kwargs)
        except Exception as error:
            return Unverified(judgements.NO_CPU_KERNEL, str(error))
        for got, want in zip(tree_flatten(result)[0], tree_flatten(expected)[0]):
            if isinstance(got, torch.Tensor) and got.is_floating_point() and got.numel() and got.shape == want.shape:
                bound = (4 * torch.finfo(got.dtype).eps + 1e-3) * float(want.abs().max())
                got, want = _widen(got).flatten(), _widen(want).flatten()
                errors = (got - want).abs()
                at, wrong = int(errors.argmax()), int((errors > bound).sum())
                if wrong:
                    values = float(got[at]), float(want[at]), float(errors[at])
                    return Mismatched("result", (at,), *values, bound, wrong, got.numel())
        return Matched()
