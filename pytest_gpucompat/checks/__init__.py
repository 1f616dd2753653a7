"""The built-in checks, written with the public API. A module holds one family, or several small ones of a kind.

The parent process imports these modules to list the checks, so torch is imported inside the functions.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module
from types import ModuleType

# The order of start, which decides which family of a shared process meets a fault first, and how early the slow ones
# begin. A family that is not named here follows the others.
_ORDER = (
    "binary torch_compile side_effects liger_kernel deepspeed dlpack jax numba torchao torchvision triton large "
    "cudnn attention toolchain import context peer_copy conv3d_ddp cublas numpy cublaslt amp_step cupy "
    "cusolver cufft cusparse dali_reader sparse_conv dataloader inverse nvrtc torchaudio nccl nvml_health "
    "torch_kernels random cuda_graphs"
).split()
# These wait until they have the device to themselves, so nothing should be queued behind them.
_LAST = ("speed", "memory_pattern", "burn")


def check_modules() -> list[ModuleType]:
    """Import and return each module that declares checks."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return [import_module(f".{name}", __name__) for name in names]


def starting_place(family: str) -> tuple[bool, int, str]:
    """Return a key that sorts the families in the order in which they start."""
    return family in _LAST, _ORDER.index(family) if family in _ORDER else len(_ORDER), family
