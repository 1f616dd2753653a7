"""Reports of hosts that do not exist."""

import json
from pathlib import Path

import jsonschema

import pytest_gpucompat
from pytest_gpucompat.report.model import Finding, Report, Row

SCHEMA = json.loads((Path(pytest_gpucompat.__file__).parent / "report/schema.json").read_text())


def validate(data):
    jsonschema.validate(data, SCHEMA)


def report(host="a", driver="580.1", libraries=(), culprit="thing", **outcomes):
    facts = {"gpus": [], "driver": driver, "libraries": {"torch": "2.11.0", **dict(libraries)}}
    rows = [Row(f"gpucompat::{name}", host, "cuda:0", outcome) for name, outcome in outcomes.items()]
    for row in rows:
        if row.outcome == "failed":
            row.reason, row.findings = (
                "it broke",
                [Finding("abi-mismatch", culprit=culprit, evidence=["why"], fix="mend it")],
            )
    return Report({host: facts}, rows)
