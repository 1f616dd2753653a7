"""From a file to JSON data that is within limits and has the types that schema.json gives."""

from __future__ import annotations

import contextlib
import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable

MOST_GIB = 2
MOST_LEVELS = 100
_BLOCK = 2**20
_BEFORE_THE_BRACE = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # Byte order marks, the padding of UTF-16, and white space.
_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
# All that a reader insists on. The schema asks more of a writer.
_ESSENTIAL = frozenset(["hosts", "checks", "id", "host", "device", "outcome", "cause"])
# To pass over one of these would lose results, so a wrong type is refused.
_CONTAINERS = frozenset(["gpus", "libraries", "loaded", "environment", "findings", "evidence"])


class ReportError(ValueError):
    pass


def load_json(path: str | Path) -> Any:
    too_deep = f"{path} is nested deeper than the limit of {MOST_LEVELS} levels"
    try:
        data = json.loads(_read(path))  # From bytes, json detects a BOM and UTF-16.
    except ReportError:
        raise
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise ReportError(f"cannot read {path}: out of memory") from None
    except RecursionError:
        raise ReportError(too_deep) from None
    except ValueError as error:
        raise ReportError(f"{path} is corrupt or is not a JSON report: {error}") from None
    level: list[Any] = [[data]]
    for _ in range(MOST_LEVELS + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for each in members for member in each if isinstance(member, (dict, list))]
    if level:
        raise ReportError(too_deep)
    return data


def _read(path: str | Path) -> bytearray:
    most = MOST_GIB * 2**30
    too_large = ReportError(f"{path} is larger than the limit of {MOST_GIB} GiB")
    with open(path, "rb") as stream:
        if os.fstat(stream.fileno()).st_size > most:
            raise too_large
        content = bytearray(stream.read(_BLOCK))
        if len(content) == _BLOCK and not content.lstrip(_BEFORE_THE_BRACE).startswith(b"{"):
            raise ValueError("it does not start with {")
        while block := stream.read(_BLOCK):  # A pipe or a device has no size to ask for.
            content += block
            if len(content) > most:
                raise too_large
    return content


def well_typed(data: dict[str, Any], path: str | Path) -> dict[str, Any]:
    import fastjsonschema

    try:
        return dict(_validator()(data))
    except fastjsonschema.JsonSchemaValueException:
        data = _mended(data, _schema())
    try:
        return dict(_validator()(data))
    except fastjsonschema.JsonSchemaValueException as error:
        problem = " ".join(error.message.replace("data", "report", 1).split())
        raise ReportError(f"{path} is a corrupt report: {problem[:300]}") from None


@lru_cache(maxsize=None)
def _validator() -> Callable[[Any], Any]:
    import fastjsonschema

    return fastjsonschema.compile(_schema())


@lru_cache(maxsize=None)
def _schema() -> dict[str, Any]:
    """schema.json as a reader takes it: the types hold, and any word but an outcome may be one that we do not know."""
    whole = json.loads(Path(__file__).with_name("schema.json").read_bytes())
    definitions = whole["definitions"]

    def loosened(rule: dict[str, Any]) -> dict[str, Any]:
        rule = definitions[rule["$ref"].rpartition("/")[2]] if "$ref" in rule else rule
        loose = {"type": rule.get("type", ["string", "null"] if None in rule.get("enum", ()) else "string")}
        loose.update((key, loosened(rule[key])) for key in ("items", "additionalProperties") if key in rule)
        if "properties" in rule:
            loose["required"] = [name for name in rule.get("required", ()) if name in _ESSENTIAL]
            loose["properties"] = {
                name: each if name == "outcome" else loosened(each)
                for name, each in rule["properties"].items()
                if name != "schema"
            }
        return loose

    return loosened(whole)


def _mended(value: Any, rule: dict[str, Any]) -> Any:
    """What other tools and hand edits make of a report: a null for an absent field, 580.1 for "580.1", 0 for false."""
    wanted = _wanted(rule)
    if value is None:
        return None
    if wanted is str and not isinstance(value, str):
        return json.dumps(value)
    if wanted in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return wanted(value)
    if wanted is bool:
        return bool(value) and str(value).lower() != "false"
    if isinstance(value, list) and "items" in rule:
        return [_mended(each, rule["items"]) for each in value if each is not None or _wanted(rule["items"]) is dict]
    if isinstance(value, dict) and "additionalProperties" in rule:
        inner = rule["additionalProperties"]
        table = {name: _mended(each, inner) for name, each in value.items()}
        # A null version is a package that is absent, but a host never drops out.
        return {name: each for name, each in table.items() if _fits(each, inner) or _wanted(inner) is dict}
    if isinstance(value, dict):
        for name, inner in rule.get("properties", {}).items():
            if name not in value or (name in rule["required"] and _wanted(inner) is str):
                continue
            given = value.pop(name)
            mended = _mended(given, inner)
            if _fits(mended, inner) or name in rule["required"] or (given and name in _CONTAINERS):
                value[name] = mended
    return value


def _fits(value: Any, rule: dict[str, Any]) -> bool:
    return type(value) is _wanted(rule) or (type(value) is int and _wanted(rule) is float)


def _wanted(rule: dict[str, Any]) -> Any:
    names = rule.get("type", "string")
    return _TYPES[names if isinstance(names, str) else names[0]]
