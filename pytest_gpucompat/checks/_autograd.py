"""Verify an operator's forward and backward against the same operator in float64 on the CPU."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from ..api.run import Run
from ._precision import expect_dtype


def verify_both_ways(
    run: Run,
    operator: Callable[..., Any],
    inputs: Mapping[str, Any],
    dtype: str,
    reference: Callable[..., Any] | None = None,
) -> None:
    exact = [tensor.clone().requires_grad_() for tensor in inputs.values()]
    expected = (reference or operator)(*exact)
    slopes = run.randn(*expected.shape, dtype=dtype)
    # A loss, because backward(slopes) imports sympy.
    (expected * slopes).sum().backward()

    placed = [run.put(tensor, dtype, requires_grad=True) for tensor in inputs.values()]
    output = operator(*placed)
    expect_dtype(output, dtype)
    run.verify(output, expected)
    (output * run.put(slopes, dtype)).sum().backward()
    for name, actual, wanted in zip(inputs, placed, exact):
        run.verify(actual.grad, wanted.grad, f"gradient of {name}")
