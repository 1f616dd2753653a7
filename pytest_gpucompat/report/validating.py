"""Holding JSON data to the types in schema.json.

A report that we wrote passes as it is. One that a tool or a hand has changed is mended first, because schema 1 has
always been read without a look at the fields that no result depends on.
"""

from __future__ import annotations

import contextlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Dict

from .loading import ReportError

JsonObject = Dict[str, Any]

_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
# All that a reader insists on. The schema asks more of a writer.
_ESSENTIAL = frozenset(["hosts", "checks", "id", "host", "device", "outcome", "cause"])
# To pass over what one of these holds would lose results, so a wrong type is refused.
_CONTAINERS = frozenset(["gpus", "libraries", "loaded", "environment", "findings", "evidence"])


def well_typed(data: JsonObject, path: str | Path) -> JsonObject:
    import fastjsonschema  # Only a run that reads a report pays for it.

    with contextlib.suppress(fastjsonschema.JsonSchemaValueException):
        return _validator()(data)
    try:
        return _validator()(_mended_object(data, _readers_schema()))
    except fastjsonschema.JsonSchemaValueException as error:
        problem = " ".join(error.message.replace("data", "report", 1).split())
        raise ReportError(f"{path} is a corrupt report: {problem[:300]}") from None


@lru_cache(maxsize=None)
def _validator() -> Callable[[JsonObject], JsonObject]:
    import fastjsonschema

    return fastjsonschema.compile(_readers_schema())


@lru_cache(maxsize=None)
def _readers_schema() -> JsonObject:
    """schema.json as a reader takes it: the types hold, and any word but an outcome may be one that we do not know."""
    whole = json.loads(Path(__file__).with_name("schema.json").read_bytes())
    del whole["properties"]["schema"]  # The reader has its own words for another schema.

    def loosened(rule: JsonObject) -> JsonObject:
        if "$ref" in rule:
            rule = whole["definitions"][rule["$ref"].rpartition("/")[2]]
        loose = {"type": rule.get("type", ["string", "null"] if None in rule.get("enum", ()) else "string")}
        loose.update((key, loosened(rule[key])) for key in ("items", "additionalProperties") if key in rule)
        if "properties" in rule:
            fields = rule["properties"].items()
            loose["properties"] = {name: each if name == "outcome" else loosened(each) for name, each in fields}
            loose["required"] = [name for name in rule.get("required", ()) if name in _ESSENTIAL]
        return loose

    return loosened(whole)


def _mended(value: object, rule: JsonObject) -> object:
    """The value in the rule's type, if it has one meaning there: "580.1" for 580.1, false for 0."""
    wanted = _type_of(rule)
    if value is None:
        return None
    if wanted is dict and isinstance(value, dict):
        return _mended_object(value, rule)
    if wanted is list and isinstance(value, list):
        items = rule["items"]
        return [_mended(each, items) for each in value if each is not None or _type_of(items) is dict]
    if wanted is str and not isinstance(value, str):
        return json.dumps(value)
    if wanted is bool:
        return bool(value) and str(value).lower() != "false"
    if wanted in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return wanted(value)
    return value


def _mended_object(given: JsonObject, rule: JsonObject) -> JsonObject:
    """A member that still has the wrong type is left out, or, if results hang on it, left for the validator."""
    fields, mended = rule.get("properties", {}), {}
    for name, value in given.items():
        inner = fields.get(name, rule.get("additionalProperties"))
        is_essential = name in rule.get("required", ())
        if inner is None or (is_essential and _type_of(inner) is str):
            mended[name] = value
            continue
        is_host = name not in fields and "gpus" in inner.get("properties", ())
        holds_results = is_essential or is_host or (name in fields and name in _CONTAINERS and value)
        member = _mended(value, inner)
        if holds_results or _fits(member, inner):
            mended[name] = member
    return mended


def _fits(value: object, rule: JsonObject) -> bool:
    return type(value) is _type_of(rule) or (type(value) is int and _type_of(rule) is float)


def _type_of(rule: JsonObject) -> type:
    names = rule.get("type", "string")
    return _TYPES[names if isinstance(names, str) else names[0]]
