"""Read a workload file. It may come from anyone, so every value in it is checked here, before torch sees any."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

from ...model.findings import did_you_mean
from ..records.calls import (
    OPERATOR,
    STRIDED,
    CallRecord,
    OpaqueValue,
    Settings,
    Site,
    TensorRecord,
    TorchConstant,
    dense_strides,
)
from .workload import FORMAT, MOST_BYTES, MOST_CALLS, OPTION_WORD, SETTINGS, VERSION, Workload, WorkloadError

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_OPERATOR_NAME = re.compile(r"[A-Za-z_]\w{0,99}(\.[A-Za-z_]\w{0,99}){2}", re.ASCII)
_DEVICES = ("cpu", "cuda")
_FILE_FIELDS = ("$schema", "format", "version", "torch", "compiled", "measured_percent", "calls")
_CALL_FIELDS = ("operator", "kind", "count", "module", "backward", "device", "args", "kwargs", "settings")
_TENSOR_FIELDS = ("tensor", "shape", "strides", "offset", "device", "layout", "is_conjugate")
_LONGEST_LABEL = 300
_DEEPEST_LIST = 4
_MOST_DIMENSIONS = 64
_LARGEST_SIZE = 1 << 62


def read_workload(path: Path) -> Workload:
    """Raise WorkloadError for a file that is missing, cut short, foreign, damaged, too new or too large."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as stream:
            content = stream.read(MOST_BYTES + 1)
        return parse_workload(content)
    except OSError as error:
        raise WorkloadError(f"cannot read the workload {path}: {error.strerror}") from None
    except ValueError as error:
        raise WorkloadError(f"cannot use the workload {path}: {error}") from None


def parse_workload(content: bytes) -> Workload:
    """Raise ValueError, with words that follow the file's name, unless this is a whole workload."""
    data = _json_of(content)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        hint = ", but a report" if isinstance(data, dict) and "verdict" in data else ""
        raise ValueError(f"it is not a workload{hint}. `gpucompat verify --record PATH` makes one.")
    version = _integer(data.get("version"), "its version", least=1)
    if version > VERSION:
        raise ValueError(
            f"it has version {version}, newer than the {VERSION} that this release reads. Upgrade gpucompat."
        )
    _check_fields(data, _FILE_FIELDS)
    entries = data.get("calls")
    if not isinstance(entries, list) or not entries:
        raise ValueError("it lists no calls")
    if len(entries) > MOST_CALLS:
        raise ValueError(f"it has {len(entries):,} calls, and the limit is {MOST_CALLS:,}")
    calls = []
    for number, entry in enumerate(entries, 1):
        try:
            calls.append(_call(entry))
        except ValueError as error:
            raise ValueError(f"call {number} is damaged: {error}") from None
    torch_version = _label(data.get("torch"), "torch") or "unknown"
    measured = _percentages(data.get("measured_percent", {}))
    return Workload(tuple(calls), torch_version, _flag(data, "compiled"), measured)


def _percentages(given: object) -> dict[str, int]:
    if not isinstance(given, dict):
        raise ValueError(f"measured_percent must be an object, not {_shown(given)}")
    return {str(_label(name, "a name")): _integer(share, "a percentage", least=1) for name, share in given.items()}


def _json_of(content: bytes) -> object:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is too large: the limit is {MOST_BYTES >> 20} MiB")
    if not content.strip():
        raise ValueError("it is empty")
    try:
        return json.loads(content, object_pairs_hook=_object_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeDecodeError:
        raise ValueError("it is not JSON text in UTF-8") from None
    except json.JSONDecodeError as error:
        problem = "cut short or damaged" if FORMAT in error.doc[:200] else "not JSON"
        raise ValueError(f"it is {problem} ({error.msg}: line {error.lineno}, column {error.colno})") from None


def _object_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {_shown(name)} stands twice in one object")
        fields[name] = value
    return fields


def _call(entry: Any) -> CallRecord:
    _check_fields(entry, _CALL_FIELDS)
    kind = _label(entry.get("kind"), "kind") or OPERATOR
    name, variant = _label(entry.get("operator"), "operator") or "", ""
    if kind == OPERATOR:
        if not _OPERATOR_NAME.fullmatch(name):
            raise ValueError(f"{_shown(name)} is not an operator's name, such as aten.mm.default")
        name, _, variant = name.rpartition(".")
    device = _device(entry.get("device"))
    args, given_kwargs = entry.get("args"), entry.get("kwargs", {})
    if not (isinstance(args, list) and isinstance(given_kwargs, dict)):
        raise ValueError("args must be a list, and kwargs an object")
    kwargs = {_identifier(key, "a keyword"): _argument(value, device) for key, value in given_kwargs.items()}
    return CallRecord(
        kind,
        name,
        variant,
        tuple(_argument(args, device)),
        kwargs,
        device,
        _settings(entry.get("settings", {})),
        Site(module=_label(entry.get("module"), "module"), backward=_label(entry.get("backward"), "backward")),
        count=_integer(entry.get("count"), "count", least=1),
    )


def _argument(value: Any, device: str, depth: int = 0) -> Any:
    if isinstance(value, list):
        if depth > _DEEPEST_LIST:
            raise ValueError("its arguments are nested too deeply")
        return [_argument(member, device, depth + 1) for member in value]
    if isinstance(value, str) and not OPTION_WORD.fullmatch(value):
        raise ValueError(f"the text {_shown(value)} is not an option's word. A workload holds no path or code.")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        raise ValueError("a number has more than 64 bits")
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return _tensor(value, device)
    tag, content = next(iter(value.items())) if len(value) == 1 else (None, None)
    if tag in ("dtype", "layout", "memory_format"):
        return TorchConstant(tag, _identifier(content, tag))
    if tag == "device":
        return TorchConstant(tag, _device(content))
    if tag == "opaque":
        return OpaqueValue(_identifier(content, tag))
    if tag == "float" and content in ("inf", "-inf", "nan"):
        return float(content)
    if tag == "complex":
        parts = _argument(content, device, depth + 1) if isinstance(content, list) else []
        if len(parts) == 2 and all(isinstance(part, (int, float)) for part in parts):
            return complex(*parts)
    raise ValueError(f"{_shown(value)} is not an argument")


def _tensor(fields: dict[str, Any], device: str) -> TensorRecord:
    _check_fields(fields, _TENSOR_FIELDS)
    shape = _sizes(fields.get("shape"), "a shape")
    if math.prod(size or 1 for size in shape) > _LARGEST_SIZE:
        raise ValueError(f"no tensor can have the shape {_shown(list(shape))}")
    layout = _identifier(fields.get("layout", STRIDED), "a layout")
    strides = _sizes(fields["strides"], "strides") if "strides" in fields else dense_strides(shape)
    if len(strides) != len(shape):
        raise ValueError(f"the strides {list(strides)} do not fit the shape {list(shape)}")
    return TensorRecord(
        _identifier(fields["tensor"], "a dtype"),
        _device(fields.get("device", device)),
        shape,
        strides,
        _integer(fields.get("offset", 0), "an offset"),
        layout,
        _flag(fields, "is_conjugate"),
    )


def _settings(given: Any) -> Settings:
    _check_fields(given, tuple(SETTINGS))
    for name, value in given.items():
        if not isinstance(value, (bool, str)) or value not in SETTINGS[name]:
            raise ValueError(f"the setting {name} cannot be {_shown(value)}")
    return dict(given)


def _check_fields(fields: object, known: tuple[str, ...]) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{_shown(fields)} is not an object")
    for name in fields:
        if name not in known:
            raise ValueError(f"{_shown(name)} is not a known field.{did_you_mean(name[:100], known)}")


def _sizes(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > _MOST_DIMENSIONS:
        raise ValueError(f"{what} must be a list of up to {_MOST_DIMENSIONS} sizes, not {_shown(value)}")
    return tuple(_integer(size, f"a size in {what}") for size in value)


def _integer(value: object, what: str, least: int = 0) -> int:
    if isinstance(value, float) and value.is_integer():  # Some tools write every number with a point.
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= _LARGEST_SIZE:
        raise ValueError(f"{what} must be a whole number from {least} to 2**62, not {_shown(value)}")
    return value


def _flag(fields: dict[str, Any], name: str) -> bool:
    value = fields.get(name, False)
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {_shown(value)}")
    return value


def _device(value: object) -> str:
    if value not in _DEVICES:
        raise ValueError(f"a device must be cpu or cuda, not {_shown(value)}")
    return str(value)


def _identifier(value: object, what: str) -> str:
    if not (isinstance(value, str) and _IDENTIFIER.fullmatch(value)):
        raise ValueError(f"{what} must be one word, not {_shown(value)}")
    return value


def _label(value: object, what: str) -> str | None:
    """Check a text that is only ever shown."""
    if value is None or (isinstance(value, str) and value.isprintable() and len(value) <= _LONGEST_LABEL):
        return value
    raise ValueError(f"{what} must be one line of up to {_LONGEST_LABEL} characters, not {_shown(value)}")


def _shown(value: object) -> str:
    return json.dumps(value)[:60]
