"""Triton reads a kernel's source from its module, so this one is imported only in a child."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def row_softmax(source, target, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(source + places, mask=columns < width, other=-1e30)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(target + places, powers / tl.sum(powers, 0), mask=columns < width)


def softmax(rows: Tensor) -> Tensor:
    """Launch `row_softmax` once for each row, and return the result."""
    output = rows.new_zeros(rows.shape)
    row_softmax[(len(rows),)](rows, output, rows.shape[1], BLOCK=triton.next_power_of_2(rows.shape[1]))
    return output
