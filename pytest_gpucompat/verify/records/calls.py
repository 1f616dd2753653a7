"""The record of one call: all that is known of it, apart from the values in its tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, Mapping, Union

# The kind of a call that went through torch's dispatcher. A call of any other kind is judged by a given reference.
OPERATOR = "operator"
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")

STRIDED = "strided"
NESTED = "nested"

# What chooses a library's kernels: a name under torch.backends, or an environment variable in capitals.
Settings = Dict[str, Union[bool, str]]

_LIBRARY_CALLS = ("mm", "conv", "rnn", "attention", "addmv")
_MOST_LISTED = 4


@dataclass(frozen=True)
class TensorRecord:
    """A tensor without its values."""

    # Such as "float32"
    dtype: str
    device: str
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    # In elements. Only as much is kept as decides the alignment.
    offset: int = 0
    # STRIDED, NESTED, or a sparse layout such as "sparse_csr"
    layout: str = STRIDED
    is_conjugate: bool = False
    # These two are filled in only for a repro script. The range tells signs and orders of magnitude, and no value.
    value_range: tuple[float, float] | None = None
    nested_members: tuple[TensorRecord, ...] = ()

    @property
    def is_contiguous(self) -> bool:
        if 0 in self.shape:
            return True
        expected = dense_strides(self.shape)
        return all(size == 1 or stride == dense for size, stride, dense in zip(self.shape, self.strides, expected))

    def __str__(self) -> str:
        if self.layout == NESTED:
            return f"nested {self.dtype}"
        text = f"{self.dtype}{list(self.shape)}"
        if self.layout != STRIDED:
            return f"{text} torch.{self.layout}"
        if not self.is_contiguous:
            return f"{text} strides {list(self.strides)}"
        return text


@dataclass(frozen=True)
class TorchConstant:
    """An option that is one of torch's own objects."""

    # "dtype", "device", "layout" or "memory_format"
    kind: str
    # Such as "bfloat16", "cuda:0" or "channels_last"
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == "device" else f"torch.{self.name}"


@dataclass(frozen=True)
class OpaqueValue:
    """An argument that cannot be written down, such as a random generator."""

    type_name: str

    def __str__(self) -> str:
        return self.type_name


@dataclass(frozen=True)
class Site:
    """Where the program made a call. In the backward pass, that is the forward line that led to it."""

    source: str | None = None
    code: str | None = None
    module: str | None = None
    # The autograd node, in the backward pass
    backward: str | None = None


@dataclass(frozen=True)
class MeasuredError:
    """How far a result was from its reference in float64."""

    # The largest difference, divided by the largest expected value
    relative: float
    # The largest difference, as a share of what rounding explains. Above 1, the result is wrong.
    share_of_bound: float


@dataclass(frozen=True)
class CallRecord:
    """One distinct call.

    An argument is None, a number, a string, one of the three classes above, or a list, tuple or dict of arguments.
    """

    kind: str
    # Such as "aten.mm"
    name: str
    # Which form of it was called: for an operator, its overload, such as "default"
    variant: str = ""
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    device: str = "cpu"
    settings: Settings = field(default_factory=dict)
    site: Site = Site()
    rank: int | None = None
    # The training step in which it was recorded, counted from 1
    step: int = 1
    # How often its process made it
    count: int = 1
    # None unless it was compared
    error: MeasuredError | None = None

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.variant}" if self.variant else self.name

    @property
    def signature(self) -> str:
        """The call in one line, such as `aten.mm.default(float32[2, 3], float32[3, 4])`."""
        parts = [_in_words(value) for value in self.args]
        for name, value in self.kwargs.items():
            parts.append(f"{name}={_in_words(value)}")
        return f"{self.full_name}({', '.join(parts)})"

    def describe(self) -> list[str]:
        """Return lines of evidence that say what was called, and where."""
        lines = [f"{self.signature} on {self.device}"]
        if self.rank is not None:
            lines[0] += f", rank {self.rank}"
        site = self.site
        if site.backward:
            lines.append(f"in the backward pass ({site.backward})")
        if site.module:
            lines.append(f"module {site.module}")
        if site.source:
            lines.append(f"at {site.source}: {site.code}" if site.code else f"at {site.source}")
        return lines


def is_library_call(name: str) -> bool:
    """Tell whether an operator's kernel is chosen by the settings, as those of cuBLAS and cuDNN are."""
    return any(part in name for part in _LIBRARY_CALLS)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor."""
    strides = []
    elements = 1
    for size in reversed(shape):
        strides.append(elements)
        elements *= max(size, 1)
    return tuple(reversed(strides))


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_in_words(member)}" for name, member in value.items()) + "}"
    if not isinstance(value, (list, tuple)):
        return str(value)
    words = [_in_words(member) for member in value]
    if len(words) > _MOST_LISTED and not isinstance(value[0], int):
        words[_MOST_LISTED:] = [f"and {len(words) - _MOST_LISTED} more"]
    return f"[{', '.join(words)}]"
