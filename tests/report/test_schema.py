"""The model and schema.json say the same, so a field or word cannot be added to one alone."""

import dataclasses
import sys
import typing

import pytest
from support.reports import SCHEMA

from pytest_gpucompat.model import reports
from pytest_gpucompat.model.reports import HostRecord
from pytest_gpucompat.model.words import DeviceKind, Verdict, Word

pytestmark = pytest.mark.skipif(sys.version_info < (3, 10), reason="evaluating `X | None` needs Python 3.10")

PLAIN = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# What the schema says beyond types, which the model has no way to say.
BEYOND_TYPES = {"$schema", "title", "description", "definitions", "required", "pattern", "minimum"}


def rule_for(annotation):
    """The JSON Schema that a type of the model amounts to."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in PLAIN:
        return {"type": PLAIN[annotation]}
    if origin is list:
        return {"type": "array", "items": rule_for(arguments[0])}
    if origin is dict and arguments[1] in (typing.Any, object):
        return {"type": "object"}
    if origin is dict:
        return {"type": "object", "additionalProperties": rule_for(arguments[1])}
    if type(None) in arguments:
        rule = rule_for(arguments[0])
        return {"enum": {*rule["enum"], None}} if "enum" in rule else {"type": [rule["type"], "null"]}
    if issubclass(annotation, Word):
        return {"enum": {word.value for word in annotation}}
    assert dataclasses.is_dataclass(annotation) or typing.is_typeddict(annotation), annotation
    fields = typing.get_type_hints(annotation)
    return {"type": "object", "properties": {name: rule_for(each) for name, each in fields.items()}}


def types_in(rule):
    """A rule of schema.json with its references followed, and only what it says of types."""
    if "$ref" in rule:
        return types_in(SCHEMA["definitions"][rule["$ref"].rpartition("/")[2]])
    kept = {key: value for key, value in rule.items() if key not in BEYOND_TYPES}
    kept.update((key, types_in(rule[key])) for key in ("items", "additionalProperties") if key in rule)
    if "properties" in rule:
        assert set(rule.get("required", ())) <= set(rule["properties"])
        kept["properties"] = {name: types_in(each) for name, each in rule["properties"].items()}
    if "enum" in rule:
        kept["enum"] = set(rule["enum"])
    return kept


def test_the_model_and_the_schema_have_the_same_fields_types_and_words():
    model = rule_for(reports.Report)
    model["properties"].update(schema={"const": reports.SCHEMA}, verdict=rule_for(Verdict))
    # A host is a plain dict, which holds the word as a string.
    model["properties"]["hosts"]["additionalProperties"]["properties"]["device"] = rule_for(DeviceKind)
    assert model == types_in(SCHEMA)


@pytest.mark.parametrize("name, annotation", [("new_field", str), ("python", int), ("python", typing.Optional[str])])
def test_a_drift_is_noticed(monkeypatch, name, annotation):
    monkeypatch.setitem(HostRecord.__annotations__, name, annotation)
    with pytest.raises(AssertionError):
        test_the_model_and_the_schema_have_the_same_fields_types_and_words()
