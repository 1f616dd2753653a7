"""The record of one call: all that is known of it, apart from the values in its tensors."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Dict, Mapping, Union

# The kind of a call that went through torch's dispatcher. A call of any other kind is judged by a given reference.
OPERATOR = "operator"
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")

STRIDED = "strided"
NESTED = "nested"

# What chooses a library's kernels: a name under torch.backends, or an environment variable in capitals.
Settings = Dict[str, Union[bool, str]]

_LIBRARY_CALLS = ("mm", "conv", "rnn", "attention", "addmv")
_MOST_LISTED = 4

_TORCH_CONSTANTS = ("dtype", "device", "layout", "memory_format")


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


def record_to_json(record: CallRecord) -> dict[str, Any]:
    """Return the record as plain values, which `json.dump` writes as strict JSON.

    A value that JSON lacks becomes an object with one key, which names its type, such as {"dtype": "float16"} or
    {"float": "-inf"}.
    """
    data = dict(vars(record))
    data["args"] = _encode(list(record.args))
    data["kwargs"] = _encode_values(record.kwargs)
    data["settings"] = dict(record.settings)
    data["site"] = asdict(record.site)
    if record.error:
        data["error"] = _encode_values(asdict(record.error))
    return data


def record_from_json(data: Mapping[str, Any]) -> CallRecord:
    """Undo `record_to_json`. Raises ValueError if `data` is not such a record."""
    try:
        values = dict(data)
        values["args"] = tuple(_decode(data["args"]))
        values["kwargs"] = _decode_values(data["kwargs"])
        values["site"] = Site(**data["site"])
        if data["error"]:
            values["error"] = MeasuredError(**_decode_values(data["error"]))
        return CallRecord(**values)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"this is not the record of a call: {error!r}") from None


def _in_words(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_in_words(member)}" for name, member in value.items()) + "}"
    if not isinstance(value, (list, tuple)):
        return str(value)
    words = [_in_words(member) for member in value]
    if len(words) > _MOST_LISTED and not isinstance(value[0], int):
        words[_MOST_LISTED:] = [f"and {len(words) - _MOST_LISTED} more"]
    return f"[{', '.join(words)}]"


def _encode_values(values: Mapping[str, object]) -> dict[str, Any]:
    return {name: _encode(value) for name, value in values.items()}


def _decode_values(values: Mapping[str, object]) -> dict[str, Any]:
    return {name: _decode(value) for name, value in values.items()}


def _encode(value: object) -> Any:
    if isinstance(value, TensorRecord):
        return {"tensor": _encode_tensor(value)}
    if isinstance(value, TorchConstant):
        return {value.kind: value.name}
    if isinstance(value, OpaqueValue):
        return {"opaque": value.type_name}
    if isinstance(value, list):
        return [_encode(member) for member in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value))}
    if isinstance(value, dict):
        return {"dict": _encode_values(value)}
    if isinstance(value, complex):
        return {"complex": _encode([value.real, value.imag])}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decode(value: object) -> Any:
    if isinstance(value, list):
        return [_decode(member) for member in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return _decode_tensor(content)
    if tag in _TORCH_CONSTANTS:
        return TorchConstant(tag, content)
    if tag == "opaque":
        return OpaqueValue(content)
    if tag == "tuple":
        return tuple(_decode(content))
    if tag == "dict":
        return _decode_values(content)
    if tag == "complex":
        return complex(*_decode(content))
    if tag == "float":
        return float(content)
    raise ValueError(f"unknown type of argument {tag!r}")


def _encode_tensor(tensor: TensorRecord) -> dict[str, Any]:
    """Leave out the fields that have their defaults, since a record may hold hundreds of tensors."""
    data = {}
    for declared in fields(tensor):
        value = getattr(tensor, declared.name)
        if value != declared.default:
            data[declared.name] = _encode(list(value)) if isinstance(value, tuple) else value
    return data


def _decode_tensor(data: Mapping[str, Any]) -> TensorRecord:
    values = _decode_values(data)
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(value)
    return TensorRecord(**values)
