"""Check cuDNN's layers and each back end of scaled_dot_product_attention, forward and backward."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import TYPE_CHECKING, Callable, Iterator

from ..api import CheckFailed, Run, check
from ._shared import attend

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import LSTM


@check(
    "cudnn",
    params=[
        {"id": f"conv{rank}d-{dtype}", "rank": rank, "dtype": dtype, "devices": devices}
        for rank in (2, 3)
        for dtype, devices in (("float32", ("cuda", "cpu")), ("float16", "cuda"))
    ],
)
def cudnn_convolution(run: Run, rank: int, dtype: str) -> None:
    """Verify a convolution with `rank` spatial dimensions, and its gradients."""
    import torch

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        if x.is_cuda:
            return torch.cudnn_convolution(x, weight, [1] * rank, [1] * rank, [1] * rank, 1, False, False, False)
        return getattr(torch.nn.functional, f"conv{rank}d")(x, weight, padding=1)

    x, weight = run.randn(2, 8, *[10] * rank, dtype=dtype), run.randn(16, 8, *[3] * rank, dtype=dtype)
    with _cudnn_enabled(run):
        run.verify_with_gradients(convolve, {"input": x, "weight": weight}, dtype)


@check("cudnn", params=[{"id": "batch_norm"}])
def cudnn_batch_norm(run: Run) -> None:
    """Verify batch normalisation and its gradients."""
    import torch

    def normalise(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return _from_cudnn(torch.nn.functional.batch_norm(x, None, None, scale, shift, training=True))

    inputs = {"input": run.randn(8, 16, 12, 12), "scale": run.randn(16), "shift": run.randn(16)}
    with _cudnn_enabled(run):
        run.verify_with_gradients(normalise, inputs, "float32")


@check("cudnn", params=[{"id": "rnn"}])
def cudnn_rnn(run: Run) -> None:
    """Verify an LSTM of two layers, and its gradients."""
    import torch

    exact = torch.nn.LSTM(16, 32, num_layers=2).double()
    for parameter in exact.parameters():
        parameter.data = run.randn(*parameter.shape) / 4
    with _cudnn_enabled(run):
        # In float64, since cuDNN's float32 activations are approximations that use half of the tolerance.
        layer = copy.deepcopy(exact).to(run.device)
        inputs = {"input": run.randn(6, 4, 16)}
        run.verify_with_gradients(lambda x: _from_cudnn(layer(x)[0]), inputs, "float64", _lstm_by_definition(exact))
    for (name, parameter), reference in zip(layer.named_parameters(), exact.parameters()):
        run.verify(parameter.grad, reference.grad, f"gradient of {name}")


@contextlib.contextmanager
def _cudnn_enabled(run: Run) -> Iterator[None]:
    """Switch cuDNN on for a block, or skip the check if torch was built without it."""
    import torch

    if run.on_gpu and not torch.backends.cudnn.is_available():
        run.skip("this torch was built without cuDNN")
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = True
    yield
    torch.backends.cudnn.enabled = before


def _from_cudnn(output: Tensor) -> Tensor:
    """Return the output, or fail if torch has silently used its own kernels in place of cuDNN."""
    if output.is_cuda and "Cudnn" not in type(output.grad_fn).__name__:
        raise CheckFailed(f"torch did not use cuDNN, but {type(output.grad_fn).__name__}")
    return output


def _lstm_by_definition(lstm: LSTM) -> Callable[[Tensor], Tensor]:
    import torch

    def run_layers(steps: Tensor) -> Tensor:
        for input_weight, hidden_weight, *biases in lstm.all_weights:
            hidden = cell = steps.new_zeros(steps.shape[1], lstm.hidden_size)
            outputs = []
            for step in steps:
                gates = step @ input_weight.T + hidden @ hidden_weight.T + sum(biases)
                input_gate, forget_gate, update, output_gate = gates.chunk(4, 1)
                cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * update.tanh()
                hidden = output_gate.sigmoid() * cell.tanh()
                outputs.append(hidden)
            steps = torch.stack(outputs)
        return steps

    return run_layers


@check(
    "attention",
    params=[
        {"backend": "math"},
        {"backend": "efficient", "devices": "cuda"},
        {"backend": "flash", "requires": ["sm>=8.0", "torch>=2.1"]},
    ],
    requires=["torch>=2"],
    group="blas",
)
def attention(run: Run, backend: str) -> None:
    """Verify one back end's causal attention and its gradients, with the other back ends switched off."""
    dtype = "float16" if run.on_gpu else "float32"
    inputs = {name: run.randn(2, 2, 128, 64, dtype=dtype) for name in ("query", "key", "value")}
    run.verify_with_gradients(functools.partial(attend, run, backend), inputs, dtype, _attention_by_definition)


@check("attention", params=[{"id": "cudnn"}], requires=["torch>=2.5", "sm>=8.0"], devices=["cuda"], group="cudnn")
def attention_by_cudnn(run: Run) -> None:
    """Verify cuDNN's attention and its gradients."""
    attention(run, "cudnn")


def _attention_by_definition(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    future = scores.new_ones(scores.shape[-2:]).triu(1).bool()
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value
