"""What the families of libraries beside torch share. These run in a check's child."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NoReturn

from ..api import Finding, Run

if TYPE_CHECKING:
    from torch import Tensor


def gpu_index(run: Run) -> int:
    return int(run.device.partition(":")[2])


def as_array(run: Run, tensor: Tensor) -> Any:
    """A float32 numpy array. It goes by way of lists, so that a torch that cannot reach numpy is not in the way."""
    import numpy

    return numpy.array(run.put(tensor).tolist(), dtype="float32")


def as_tensor(run: Run, array: Any) -> Tensor:
    """For `run.verify`, which then cannot tell where the numbers were computed: the caller has to prove that."""
    import torch

    return torch.tensor(array.tolist(), device=run.device)


def cpu_only_build(run: Run, library: str, evidence: str, fix: str) -> NoReturn:
    """Warn and skip, which fails where the library is required."""
    run.warn(Finding("cpu-only-build", culprit=library, evidence=[evidence], fix=f"If it is to use the GPU: {fix}"))
    run.skip(f"this {library} is a CPU-only build")


def verify_crossing(run: Run, square: Callable[[Tensor], Tensor]) -> None:
    """`square` multiplies a matrix by itself in the library. torch multiplies before and after, in the same process."""
    matrix = run.randn(32, 32)
    placed = run.put(matrix)
    returned = square(placed @ placed)
    run.verify(returned, (matrix @ matrix) @ (matrix @ matrix), "the library's product of torch's tensor")
    run.verify(returned @ placed, matrix.matrix_power(5), "torch's product of the library's array")


def needs_attribute(run: Run, owner: object, name: str) -> Any:
    """Skips for a release that is too old to have it, which is no fault even where the library is required."""
    if not hasattr(owner, name):
        run.skip(f"needs a release that has {getattr(owner, '__name__', owner)}.{name}", optional=True)
    return getattr(owner, name)


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Written out, for tensors of the shape (batch, position, head, feature)."""
    import torch

    scores = torch.einsum("bqhf,bkhf->bhqk", query, key) / query.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:]).triu(1).bool()
    return torch.einsum("bhqk,bkhf->bqhf", scores.masked_fill(future, -float("inf")).softmax(-1), value)


def attention_inputs(run: Run) -> dict[str, Tensor]:
    return {name: run.randn(2, 96, 2, 64, dtype="float16") for name in ("query", "key", "value")}
