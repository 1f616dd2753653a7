"""References for well-known libraries. They use `reference_for` as a project's own do.

A name that a library's version lacks is passed over. An option that a reference lacks leaves a call unverified.
"""

from __future__ import annotations

from typing import Any, Callable

# Each module here is imported when the program has imported its package.
MODULES_BY_PACKAGE = {
    "flash_attn": "attention",
    "flash_attn_interface": "attention",
    "xformers": "attention",
    "liger_kernel": "liger",
    "transformers.integrations.moe": "experts",
    "apex": "apex",
    "spconv": "sparse_convolutions",
    "torchsparse": "sparse_convolutions",
}
# Of the largest intermediate tensor of one piece, in elements
PIECE = 1 << 25


def refuse(**options: object) -> None:
    """Raise NotImplementedError if any of these options is set."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, (int, float)) and value == 0):
            raise NotImplementedError(name)


def one_piece(is_one_of_many: bool, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function. For one piece of many, save memory by computing it again in the backward pass."""
    import torch.utils.checkpoint

    if is_one_of_many and torch.is_grad_enabled():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
    return function(*args)
