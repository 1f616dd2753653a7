"""Fourier transforms through cuFFT, against products with the transform's matrix."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor


def _fourier_matrix(size: int) -> Tensor:
    import torch

    steps = torch.arange(size, dtype=torch.float64)
    angles = -2 * math.pi * (steps[:, None] * steps % size) / size
    return torch.complex(angles.cos(), angles.sin())


@check("cufft", params={"transform": ["complex", "real", "back_to_real"]}, group="core")
def cufft(run: Run, transform: str) -> None:
    """Verify one kind of Fourier transform."""
    import torch

    if transform == "complex":
        signal = torch.complex(run.randn(8, 97), run.randn(8, 97))  # A prime size takes another algorithm.
        run.verify(torch.fft.fft(run.put(signal, "complex64")), signal @ _fourier_matrix(97))
        return
    image = run.randn(32, 48)
    spectrum = (_fourier_matrix(32) @ image.to(torch.complex128) @ _fourier_matrix(48))[:, :25]
    if transform == "real":
        run.verify(torch.fft.rfft2(run.put(image)), spectrum)
    else:
        run.verify(torch.fft.irfft2(run.put(spectrum, "complex64")), image)
