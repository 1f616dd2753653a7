"""Float64 references that share no kernel with the operators they judge."""

from __future__ import annotations

import itertools
from typing import Any


def patches(volume: Any, corners: Any, size: int = 3) -> Any:
    """The windows of an (N, C, *space) tensor at (n, *corner) rows, flattened like a convolution's weight."""
    import torch

    sample, *axes = corners.unbind(1)
    taps = []
    for offset in itertools.product(range(size), repeat=len(axes)):
        taps.append(volume[(sample, slice(None), *(axis + step for axis, step in zip(axes, offset)))])
    return torch.stack(taps, dim=2).flatten(1)


def at(volume: Any, positions: Any) -> Any:
    """The channels of an (N, C, *space) tensor at (n, *position) rows."""
    sample, *axes = positions.unbind(1)
    return volume[(sample, slice(None), *axes)]


def well_conditioned(noise: Any) -> Any:
    """Square matrices from normal noise, with rows out of order so that a solver has to pivot."""
    import torch

    size = noise.shape[-1]
    identity = torch.eye(size, dtype=torch.float64)
    return (noise.clamp(-2.5, 2.5) / size**0.5 + 5 * identity).roll(1, dims=-2)


def inverse(matrices: Any) -> Any:
    """By the Newton-Schulz iteration, which needs no factorisation. For well-conditioned matrices."""
    import torch

    identity = torch.eye(matrices.shape[-1], dtype=torch.float64)
    magnitudes = matrices.abs()
    bound = magnitudes.sum(-1).amax(-1) * magnitudes.sum(-2).amax(-1)
    guess = matrices.transpose(-1, -2) / bound[..., None, None]
    for _ in range(60):
        residual = identity - matrices @ guess
        guess = guess + guess @ residual
        if residual.abs().max() < 1e-9:
            break
    return guess
