"""The reference for the product that transformers' mixtures of experts use where torch's own cannot be compiled."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import reference_for


@reference_for("torch.ops.transformers.grouped_mm_fallback")
def grouped_product(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Multiply each group of rows by its expert's weight. `offs` has the groups' ends, and later rows give zeros."""
    *groups, rest = input.tensor_split(offs.tolist())
    products = [rows @ expert for rows, expert in zip(groups, weight)]
    return torch.cat([*products, rest.new_zeros(len(rest), weight.shape[-1])])
