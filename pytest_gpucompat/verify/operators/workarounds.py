"""Look for another way to make a wrong call, and try it on the same inputs before it is recommended."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator

import torch
from torch import Tensor

from .calls import OperatorCall, map_tensors, tensors_in
from .derivatives import in_a_clean_thread
from .judgements import Matched
from .judging import Captured, unobserved
from .rounding import unit

# By a word in the operator's name, from the fastest to the slowest
_ATTENTION_BACKENDS = {
    "flash": "FLASH_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "math": "MATH",
}
_MOST_ATTENTION_WEIGHTS = 1 << 27


def tried_workaround(captured: Captured) -> str | None:
    """Return a change under which a repeatably wrong call came out right, as a sentence, if there is one."""
    call = captured.call(None)
    if call.name.startswith("_scaled_dot_product"):
        backend = _right_attention_backend(call)
        if backend:
            return f"Run this attention inside `torch.nn.attention.sdpa_kernel(SDPBackend.{backend})`."
        return None

    if "conv" in call.name or (call.on_cpu and "mm" in call.name):
        library = "mkldnn" if call.on_cpu else "cudnn"
        with _switched_off(library):
            if isinstance(captured.repeat(), Matched):
                return f"Set `torch.backends.{library}.enabled = False`."

    tensors = tensors_in(call.arguments)
    if all(tensor.layout == torch.strided for tensor in tensors) and not all(map(Tensor.is_contiguous, tensors)):
        with unobserved():
            plain = Captured(call.op, map_tensors(Tensor.contiguous, call.arguments), call.settings)
        if isinstance(plain.repeat(), Matched):
            return "Make its inputs `.contiguous()`; for a backward call, those of the forward call too."
    return None


@contextlib.contextmanager
def _switched_off(library: str) -> Iterator[None]:
    was_enabled = getattr(torch._C, f"_get_{library}_enabled")()
    set_enabled = getattr(torch._C, f"_set_{library}_enabled")
    set_enabled(False)
    try:
        yield
    finally:
        set_enabled(was_enabled)


def _right_attention_backend(call: OperatorCall) -> str | None:
    """Return a back end that agrees with float64 by a test that the program's own back end fails."""
    query, key = call["query"], call["key"]
    if call["dropout_p"] or query.shape[:-1].numel() * key.shape[-2] > _MOST_ATTENTION_WEIGHTS:
        return None
    if query.is_cuda:
        torch.cuda.current_stream(query.device).synchronize()
    exact = in_a_clean_thread(lambda: _attend(call, "MATH", torch.float64))

    def is_right(backend: str) -> bool:
        try:
            results = in_a_clean_thread(lambda: _attend(call, backend, query.dtype))
        except RuntimeError:  # It does not take these inputs.
            return False
        return all(_is_close(result, value) for result, value in zip(results, exact))

    own = next(backend for word, backend in _ATTENTION_BACKENDS.items() if word in call.name)
    if is_right(own):
        return None
    return next((backend for backend in _ATTENTION_BACKENDS.values() if backend != own and is_right(backend)), None)


def _attend(call: OperatorCall, backend: str, dtype: torch.dtype) -> list[Tensor]:
    """Return the output of attention, and its gradients if the call is a backward one."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    inputs = [call[name].detach().to(dtype).requires_grad_() for name in ("query", "key", "value")]
    mask = call["attn_mask"] if call["attn_bias"] is None else call["attn_bias"]
    options: dict[str, Any] = {"is_causal": bool(call["is_causal"]), "scale": call["scale"]}
    if inputs[0].shape[1] != inputs[1].shape[1]:
        options["enable_gqa"] = True
    # A back end warns of inputs that it does not take. Autograd's own thread may be the one that waits for this.
    with warnings.catch_warnings(), torch.autograd.set_multithreading_enabled(False):
        warnings.simplefilter("ignore")
        with sdpa_kernel(getattr(SDPBackend, backend)):
            mask = None if mask is None else mask.detach().to(dtype)
            results = [torch.nn.functional.scaled_dot_product_attention(*inputs, mask, **options)]
        if call.name.endswith("backward"):
            incoming = call["grad_out_"] if call["grad_out"] is None else call["grad_out"]
            results += torch.autograd.grad(results[0], inputs, incoming.detach().to(dtype))
    return [result.detach().cpu() for result in results]


def _is_close(result: Tensor, value: Tensor) -> bool:
    if not torch.equal(result.isfinite(), value.isfinite()):
        return False
    error = (result.double() - value).nan_to_num(0.0, 0.0, 0.0).norm()
    return bool(error <= max(8 * unit(result.dtype), 1e-3) * value.nan_to_num(0.0, 0.0, 0.0).norm())
