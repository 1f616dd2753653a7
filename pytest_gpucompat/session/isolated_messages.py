"""What passes between a pytest and the one that it starts for a `gpucompat_isolated` test."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TypedDict

import pytest


class Order(TypedDict):
    """As JSON in the journal's folder, since the child needs `path` before it can import this package."""

    nodeid: str
    file: str
    path: list[str]
    arguments: list[str]
    # The options that turn the checks on.
    switches: list[str]
    explain: bool
    seat: int


@dataclass(frozen=True)
class Started:
    """Collection is over, and the test's own deadline begins."""


@dataclass(frozen=True)
class Reported:
    """One phase's test report. As JSON, since a test can put any object in its properties."""

    text: str

    @classmethod
    def of(cls, config: pytest.Config, report: pytest.TestReport, nodeid: str) -> Reported:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        return cls(json.dumps({**data, "nodeid": nodeid}, default=str))

    def restored(self, config: pytest.Config) -> pytest.TestReport:
        report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(self.text))
        # JSON has made lists of the tuples.
        report.location = tuple(report.location)
        report.sections = list(map(tuple, report.sections))
        report.user_properties = list(map(tuple, report.user_properties))
        if isinstance(report.longrepr, list):
            report.longrepr = tuple(report.longrepr)
        return report


@dataclass(frozen=True)
class Finished:
    """The test has been torn down."""
