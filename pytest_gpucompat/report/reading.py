"""Read a JSON report back into the model, within the limits of size and nesting, and checked by schema.json."""

from __future__ import annotations

import contextlib
import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Dict

from ..model.findings import ReportError
from ..model.masking import mask_report
from ..model.reports import ID_PREFIX, SCHEMA, Best, Report, Row, unknown_host
from ..model.words import Kind, Verdict
from .measurements import is_number

MOST_GIB = 2
_MOST_LEVELS = 100
_BLOCK_BYTES = 2**20

_JsonObject = Dict[str, Any]

_SCHEMA_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
# The only fields that a reader requires. The schema requires more of a writer.
_ESSENTIAL_FIELDS = frozenset(["hosts", "checks", "id", "host", "device", "outcome", "cause"])
# Dropping one of these would lose results, so a wrong type is refused.
_CONTAINER_FIELDS = frozenset(["gpus", "libraries", "loaded", "environment", "findings", "evidence"])

# For a row that does not say its kind. Every other family is a kernel.
_KINDS_OF_FAMILIES = {"binary": Kind.AUDIT, "require": Kind.REQUIREMENT}


def read_report(path: str | Path) -> Report:
    """Read a JSON report.

    Raises ReportError, which says whether the file is unreadable, past a limit, corrupt, foreign or too new.
    """
    loaded = _load_json(path)
    data = loaded if isinstance(loaded, dict) else {}
    schema = data.get("schema")
    if type(schema) is int and schema > SCHEMA:
        raise ReportError(
            f"{path} has the newer schema {schema}, and this version reads {SCHEMA}: upgrade pytest-gpucompat"
        )
    if schema not in (SCHEMA, str(SCHEMA)) or not {"hosts", "checks"} & set(data):
        raise ReportError(f"{path} is foreign: it is JSON, but not a gpucompat report")
    return _report(_well_typed(data, path))


def is_too_large(size: int) -> bool:
    """Whether a report of this many bytes is over the limit."""
    return size > MOST_GIB * 2**30


def size_limit() -> str:
    """Name the size limit, for an error message."""
    return f"the limit of {MOST_GIB} GiB"


def _load_json(path: str | Path) -> object:
    """Load a JSON file. Raises ReportError if it is unreadable, corrupt, too large or nested too deeply."""
    too_deep = f"{path} is nested deeper than the limit of {_MOST_LEVELS} levels"
    try:
        data: object = json.loads(_read_bytes(path))  # From bytes, json detects a BOM and UTF-16.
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
    if _nesting_depth(data) > _MOST_LEVELS:
        raise ReportError(too_deep)
    return data


def _read_bytes(path: str | Path) -> bytearray:
    too_large = ReportError(f"{path} is larger than {size_limit()}")
    with open(path, "rb") as stream:
        if is_too_large(os.fstat(stream.fileno()).st_size):
            raise too_large
        content = bytearray(stream.read(_BLOCK_BYTES))
        if len(content) == _BLOCK_BYTES:
            # Refuse a log or a checkpoint that was given by mistake, before it fills the memory.
            beginning = content.decode(json.detect_encoding(content), "ignore")
            if not beginning.lstrip().startswith("{"):
                raise ValueError("it does not start with {")
        while block := stream.read(_BLOCK_BYTES):  # A pipe or a device has no size to ask for.
            content += block
            if is_too_large(len(content)):
                raise too_large
    return content


def _nesting_depth(data: object) -> int:
    """Count how deeply the data is nested, without recursion."""
    depth = 0
    containers = [data] if isinstance(data, (dict, list)) else []
    while containers:
        depth += 1
        inner = []
        for container in containers:
            members = container.values() if isinstance(container, dict) else container
            inner += [member for member in members if isinstance(member, (dict, list))]
        containers = inner
    return depth


def _well_typed(data: _JsonObject, path: str | Path) -> _JsonObject:
    """Return the data with the schema's types, mended if need be. Raises ReportError if it cannot be mended.

    A report that we wrote passes as it is. One that a tool or a hand has changed is mended first, because schema 1 has
    always been read without a look at the fields that no result depends on.
    """
    import fastjsonschema  # Only a run that reads a report pays for it.

    with contextlib.suppress(fastjsonschema.JsonSchemaValueException):
        return _validator()(data)
    try:
        return _validator()(_mended_object(data, _readers_schema()))
    except fastjsonschema.JsonSchemaValueException as error:
        problem = " ".join(error.message.replace("data", "report", 1).split())
        raise ReportError(f"{path} is a corrupt report: {problem[:300]}") from None


@lru_cache(maxsize=None)
def _validator() -> Callable[[_JsonObject], _JsonObject]:
    import fastjsonschema

    return fastjsonschema.compile(_readers_schema())


@lru_cache(maxsize=None)
def _readers_schema() -> _JsonObject:
    """Load schema.json, loosened for reading: types still hold, but only an outcome must be a word that we know."""
    schema = json.loads(Path(__file__).with_name("schema.json").read_bytes())
    del schema["properties"]["schema"]  # read_report has its own message for another schema.
    return _loosened(schema, schema["definitions"])


def _loosened(rule: _JsonObject, definitions: _JsonObject) -> _JsonObject:
    """Copy a rule with its references resolved, keeping only its types and its essential fields."""
    if "$ref" in rule:
        rule = definitions[rule["$ref"].rpartition("/")[2]]
    loose: _JsonObject = {"type": "string"}
    if "type" in rule:
        loose["type"] = rule["type"]
    elif None in rule.get("enum", ()):
        loose["type"] = ["string", "null"]
    for key in ("items", "additionalProperties"):
        if key in rule:
            loose[key] = _loosened(rule[key], definitions)
    if "properties" in rule:
        loose["properties"] = {}
        for name, field_rule in rule["properties"].items():
            loose["properties"][name] = field_rule if name == "outcome" else _loosened(field_rule, definitions)
        loose["required"] = [name for name in rule.get("required", ()) if name in _ESSENTIAL_FIELDS]
    return loose


def _mended(value: object, rule: _JsonObject) -> object:
    """Convert a value to the rule's type, if it has only one meaning there: 580.1 to "580.1", or 0 to false."""
    wanted = _type_of(rule)
    if value is None:
        return None
    if wanted is dict and isinstance(value, dict):
        return _mended_object(value, rule)
    if wanted is list and isinstance(value, list):
        item_rule = rule["items"]
        if _type_of(item_rule) is not dict:  # A null in place of an object is left for the validator to refuse.
            value = [item for item in value if item is not None]
        return [_mended(item, item_rule) for item in value]
    if wanted is str and not isinstance(value, str):
        return json.dumps(value)
    if wanted is bool:
        return bool(value) and str(value).lower() != "false"
    if wanted in (int, float) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return wanted(value)
    return value


def _mended_object(given: _JsonObject, rule: _JsonObject) -> _JsonObject:
    """Mend each member. One that still has the wrong type is dropped, unless results depend on it."""
    fields = rule.get("properties", {})
    mended = {}
    for name, value in given.items():
        member_rule = fields.get(name, rule.get("additionalProperties"))
        is_essential = name in rule.get("required", ())
        if member_rule is None or (is_essential and _type_of(member_rule) is str):
            mended[name] = value
            continue
        is_host = name not in fields and "gpus" in member_rule.get("properties", ())
        is_filled_container = name in fields and name in _CONTAINER_FIELDS and value
        holds_results = is_essential or is_host or is_filled_container
        member = _mended(value, member_rule)
        if holds_results or _fits(member, member_rule):
            mended[name] = member
    return mended


def _fits(value: object, rule: _JsonObject) -> bool:
    return type(value) is _type_of(rule) or (type(value) is int and _type_of(rule) is float)


def _type_of(rule: _JsonObject) -> type:
    names = rule.get("type", "string")
    return _SCHEMA_TYPES[names if isinstance(names, str) else names[0]]


def _report(data: _JsonObject) -> Report:
    rows = [_row(row) for row in data["checks"]]
    # A stored report may lack the fields `interrupted` and `merged`.
    looks_interrupted = data.get("verdict") == Verdict.INCOMPLETE and bool(rows)
    looks_merged = any("run" in host for host in data["hosts"].values())
    report = Report(
        hosts=data["hosts"],
        checks=rows,
        interrupted=data.get("interrupted", looks_interrupted),
        deselected=data.get("deselected", []),
        created=data.get("created"),
        marked_tests=data.get("marked_tests", {}),
        merged=data.get("merged", looks_merged),
    )
    for row in rows:
        if row.host not in report.hosts:
            report.hosts[row.host] = unknown_host()
    mask_report(report)  # Earlier releases stored secrets as they came.
    return report


def _row(data: _JsonObject) -> Row:
    row = Row.from_dict(data)
    # Drop measurements that are not finite numbers, which can be neither compared nor drawn.
    stored = row.measurements
    row.measurements = {}
    for name, measurement in stored.items():
        if is_number(measurement.get("value")):
            row.measurements[name] = {**measurement, "unit": measurement.get("unit", "")}
    row.best = [best for best in row.best if _is_usable(best)]
    if "kind" not in data:
        family = row.id[len(ID_PREFIX) :].partition("-")[0]
        row.kind = _KINDS_OF_FAMILIES.get(family, Kind.KERNEL)
    return row


def _is_usable(best: Best) -> bool:
    has_every_key = set(Best.__annotations__) <= set(best)
    return has_every_key and is_number(best["value"])
