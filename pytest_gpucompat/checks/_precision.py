"""Mixed precision across torch versions."""

from __future__ import annotations

from typing import Any

from ..api.comparing import dtype_name, wrong_result
from ..api.run import Run


def autocast(run: Run, dtype: str) -> Any:
    """An autocast context, or a skip where this torch has none for the device and dtype."""
    import torch

    from ..matrix.versions import release

    first = (1, 10) if dtype == "bfloat16" else (1, 6) if run.on_gpu else (2, 2)
    if dtype != "float32" and release(torch.__version__) < first:
        where = "GPU" if run.on_gpu else "CPU"
        run.skip(f"needs torch>={first[0]}.{first[1]} for {dtype} autocast on the {where}, found {torch.__version__}")
    if dtype == "float32":
        return torch.enable_grad()
    if not hasattr(torch, "autocast"):
        return torch.cuda.amp.autocast()
    return torch.autocast(run.device.partition(":")[0], getattr(torch, dtype))


def expect_dtype(tensor: Any, dtype: str) -> None:
    """Autocast that does nothing gives float32, which would pass every comparison."""
    if dtype_name(tensor) != dtype:
        raise wrong_result(f"the output is {dtype_name(tensor)}, so the {dtype} kernel did not run")
