"""CuPy's own kernels, and its products through cuBLAS."""

from __future__ import annotations

from ..api import Run, check


@check("cupy", params={"operator": ["elementwise", "matmul"]}, requires=["cupy"], devices=["cuda"])
def cupy(run: Run, operator: str) -> None:
    import torch

    cupy = run.load("cupy")
    left, right = run.randn(64, 64), run.randn(64, 64)
    with cupy.cuda.Device(torch.device(run.device).index):
        x, y = cupy.asarray(run.put(left)), cupy.asarray(run.put(right))
        output = x * y if operator == "elementwise" else x @ y
        cupy.cuda.Device().synchronize()
    expected = left * right if operator == "elementwise" else left @ right
    run.verify(torch.from_numpy(output.get()).to(run.device), expected)
