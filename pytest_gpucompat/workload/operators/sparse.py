"""Operators with a sparse input or output, which may store the same values in many ways."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .calls import Call
from .comparing import widened
from .parts import Expected, Operand, Part
from .rerun import Rerun, magnitude, with_sensitivity
from .rounding import growth, inexact, narrow_unit, unit


def _entries(tensor: Tensor) -> Tensor:
    return (tensor if tensor.is_sparse else tensor.to_sparse_coo()).coalesce()


def _values_at(places: Tensor, tensor: Tensor) -> Tensor:
    """`places` are sorted indices that include the tensor's own."""
    entries = _entries(tensor)
    zeros = entries.values().new_zeros(places.shape[1], *entries.values().shape[1:])
    indices, values = torch.cat([places, entries.indices()], 1), torch.cat([zeros, entries.values()])
    return (
        torch.sparse_coo_tensor(indices, values, tensor.shape, device="cpu", check_invariants=False).coalesce().values()
    )


def sparse_part(call: Call) -> Part:
    """Sparse outputs are compared at every place where either side has an entry."""
    rerun = Rerun(call)
    inputs = [widened(each) for each in rerun.inputs]
    actuals = [widened(each) for each in rerun.outputs.values()]
    references = rerun(inputs)
    places = [
        None
        if actual.layout == torch.strided
        else torch.cat([_entries(actual).indices(), _entries(other).indices()], 1)
        for actual, other in zip(actuals, references)
    ]
    places = [each if each is None or not each.numel() else each.unique(dim=1) for each in places]

    def dense(outputs: Sequence[Tensor]) -> list[Tensor]:
        return [each if at is None else _values_at(at, each) for at, each in zip(places, outputs)]

    terms = sum(each.numel() if each.layout == torch.strided else each._nnz() for each in inputs)
    share = growth(terms + 64, rerun.dtype) + 8 * narrow_unit(rerun.dtype)

    def reference() -> list[Expected]:
        return [Expected(each, share * magnitude(each)) for each in dense(references)]

    def second_look() -> list[Expected]:
        return with_sensitivity(lambda moved: dense(rerun(moved)), inputs, reference(), 4 * unit(rerun.dtype))

    outputs = {
        name if at is None else f"{name}.values()": Operand(values.to(given.dtype))
        for (name, given), at, values in zip(rerun.outputs.items(), places, dense(actuals))
    }
    return Part([], outputs, reference, second_look if inexact(rerun.dtype) else None)
