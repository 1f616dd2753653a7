"""The founding kernels as fixtures see them: a user's own parameters in, plain values out."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Iterable, Mapping, SupportsIndex, cast

from ..api.declaring import Check, Variant
from ..matrix.facts import Matrix
from ..model.findings import did_you_mean
from ..model.reports import Row
from ..model.words import DeviceKind

_KEYS = {
    "conv3d_ddp": ("shape", "dtype", "world_size", "benchmark"),
    "inverse": ("shape", "dtype"),
    "sparse_conv": ("shape", "dtype", "library", "mode"),
    "dali_reader": ("shape", "dtype", "files", "gpudirect"),
}
_CHOICES: dict[str, dict[str, tuple[object, ...]]] = {
    "conv3d_ddp": {"dtype": ("float16", "bfloat16", "float32"), "benchmark": (True, False)},
    "inverse": {"dtype": ("float32", "float64")},
    "sparse_conv": {
        "dtype": ("float32", "float16"),
        "library": ("spconv", "torchsparse"),
        "mode": ("submanifold", "strided"),
    },
    "dali_reader": {
        "dtype": ("float32", "float64", "float16", "uint8", "int8", "int16", "int32", "int64", "bool"),
        "gpudirect": (True, False),
    },
}


@dataclass(frozen=True)
class KernelResult:
    """A kernel that ran and matched its reference."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    relative_error: float
    seconds: float
    world_size: int = 1
    backend: str | None = None

    @classmethod
    def from_row(cls, row: Row) -> KernelResult:
        details = row.details
        shape, error = tuple(details["shape"]), details["relative_error"]
        return cls(
            row.device,
            details["dtype"],
            shape,
            error,
            row.seconds,
            details.get("ranks", 1),
            details.get("backend"),
        )


def founding_check(family: str) -> Check:
    """Return the built-in check that a kernel fixture runs. It is named after its family."""
    from .registry import built_in_checks  # Late, since importing `KernelResult` needs no check.

    return next(check for check in built_in_checks() if check.function.__name__ == family)


def variant_for(family: str, requested: object, matrix: Matrix) -> tuple[Variant, int | None]:
    """Return the variant and world size for a fixture's parameter. Raise ValueError for a bad one."""
    if isinstance(requested, Variant):
        return requested, None
    fixture = f"gpucompat_{family}"
    if not isinstance(requested, Mapping):
        raise ValueError(f"{fixture} takes a dict with any of {', '.join(_KEYS[family])}, not {requested!r}")
    for key in requested:
        if key not in _KEYS[family]:
            hint = did_you_mean(str(key), _KEYS[family])
            raise ValueError(f"{fixture}: unknown key {key!r}; it takes {', '.join(_KEYS[family])}.{hint}")
    try:
        params = {key: _checked_value(family, key, value) for key, value in requested.items()}
    except ValueError as error:
        raise ValueError(f"{fixture}: {error}") from None
    if "files" in params and {"shape", "dtype"} & set(params):
        raise ValueError(f"{fixture}: files bring their own shape and dtype; give one or the other")
    world_size = cast("int | None", params.pop("world_size", None))  # `_checked_value` has checked it.
    nearest = _nearest_variant(family, params, matrix)
    devices = tuple(DeviceKind) if family == "conv3d_ddp" else nearest.devices
    return replace(nearest, params={**nearest.params, **params}, label="custom", devices=devices), world_size


def _nearest_variant(family: str, params: Mapping[str, object], matrix: Matrix) -> Variant:
    """The declared variant that supplies the conditions, and the parameters that the user left out."""
    wanted = dict(params)
    if matrix.library("torchsparse") and not matrix.library("spconv"):
        wanted.setdefault("library", "torchsparse")

    def likeness(variant: Variant) -> int:
        return sum(variant.params.get(key) == wanted[key] for key in _CHOICES[family] if key in wanted)

    return max(founding_check(family).variants, key=likeness)


def _checked_value(family: str, key: str, value: object) -> object:
    if key == "dtype":  # Also torch.float16, np.float16 and np.dtype("float16").
        value = getattr(value, "__name__", None) or str(value).rpartition(".")[2]
    if key in _CHOICES[family] and value not in _CHOICES[family][key]:
        raise ValueError(f"{key} must be one of {', '.join(map(str, _CHOICES[family][key]))}, not {value!r}")
    if key == "world_size" and (type(value) is not int or value < 1):
        raise ValueError(f"world_size must be a positive integer, not {value!r}")
    return _shape(family, value) if key == "shape" else value


def _shape(family: str, value: object) -> list[int]:
    try:
        shape = [operator.index(extent) for extent in cast("Iterable[SupportsIndex]", value)]
    except TypeError:
        shape = []
    if not shape or min(shape) < 1:
        raise ValueError(f"shape must be a sequence of positive integers, not {value!r}")
    if family == "inverse" and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise ValueError(f"shape must be (..., n, n), not {value!r}")
    if family in ("conv3d_ddp", "sparse_conv"):
        if len(shape) not in (3, 5) or min(shape[-3:]) < 3:
            raise ValueError(f"shape must be (D, H, W) or (N, C, D, H, W) with D, H, W of 3 or more, not {value!r}")
        if len(shape) == 3:
            return [1, 1 if family == "conv3d_ddp" else 16, *shape]
    return shape
