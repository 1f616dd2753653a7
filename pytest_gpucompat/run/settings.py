"""The values of the options and ini keys, checked and joined into one immutable value."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Mapping, Sequence, TypeVar

from ..matrix.conditions import Condition, parse_condition
from ..matrix.facts import Matrix
from ..model.findings import did_you_mean
from ..model.words import DeviceKind, Level
from ..options import DEFAULT_MIN_COVERAGE, OptionError, from_command, spelled
from ..processes.jobs import Join
from ..report.text_safety import printable
from .accepted_failures import AcceptedFailure

if TYPE_CHECKING:
    from ..report.slowdowns import Floor

DEFAULT_TIMEOUT = 120.0
_DEFAULT_DIAGNOSE = 180.0
_DEVICES = {"auto": None, "cuda": DeviceKind.CUDA, "cpu": DeviceKind.CPU}
_LEVELS = {"quick": Level.QUICK, "full": Level.FULL}
T = TypeVar("T")


@dataclass(frozen=True)
class GivenValue:
    """One value as the user gave it. A flag's text is empty."""

    text: str
    # For error messages, such as "--timeout" or "ini key gpucompat_timeout".
    origin: str
    # Where a relative path starts.
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / os.path.expanduser(self.text)


# By the names in options.py. Of the values for an option that takes only one, the last counts.
GivenValues = Mapping[str, Sequence[GivenValue]]


@dataclass(frozen=True)
class Settings:
    """What the user asked for. docs/running.md describes each option."""

    only: bool
    # None is auto.
    device: DeviceKind | None
    level: Level
    targets: tuple[str, ...]
    target_driver: str | None
    timeout: float
    diagnose: float
    burn: float | None
    required: tuple[Condition, ...]
    preload: tuple[str, ...]
    reports: tuple[Path, ...]
    baseline: Path | None
    # This run becomes the baseline, whatever changed.
    accept: bool
    floors: tuple[Floor, ...]
    labels: tuple[tuple[str, str], ...]
    accepted: tuple[AcceptedFailure, ...]
    join: Join | None
    leaks: bool
    fail_skips: bool
    # In percent of the device time
    min_coverage: float
    references: tuple[Path, ...]
    record: Path | None
    workloads: tuple[Path, ...]
    # In percent of the program's own time. None watches every step.
    overhead: float | None


def read_settings(given: GivenValues) -> Settings:
    """Check the given values. Raise OptionError for a bad one, naming where it came from."""
    installed = Matrix()

    def many(name: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        return tuple(_parse(value, parse) for value in given.get(name, ()))

    def one(name: str, parse: Callable[[str], T], default: T) -> T:
        return _parse(given[name][-1], parse) if given.get(name) else default

    baselines = _paths(given.get("baseline", ()))
    records = _paths(given.get("record", ()))
    return Settings(
        only=bool(given.get("only")),
        device=one("device", partial(_choice, _DEVICES), None),
        level=one("level", partial(_choice, _LEVELS), Level.QUICK),
        targets=one("target", _targets, ()),
        target_driver=one("target-driver", _driver, None),
        timeout=one("timeout", _positive_seconds, DEFAULT_TIMEOUT),
        diagnose=one("diagnose", _seconds_or_zero, _DEFAULT_DIAGNOSE),
        burn=one("burn", _seconds_or_zero, None) or None,
        required=many("require", lambda text: parse_condition(text, installed)),
        preload=_preloads(given.get("preload", ())),
        reports=_paths(given.get("report", ())),
        baseline=baselines[-1] if baselines else None,
        accept=bool(given.get("accept")),
        floors=many("floor", _floor),
        labels=many("label", _label),
        accepted=many("xfail", lambda line: AcceptedFailure.parse(line, installed)),
        join=_torchrun_job(os.environ) if given.get("join") else None,
        leaks=bool(given.get("leaks")),
        fail_skips=one("skips", partial(_choice, {"allow": False, "fail": True}), False),
        min_coverage=one("min-coverage", _percentage, DEFAULT_MIN_COVERAGE),
        references=_python_files(given.get("references", ())),
        record=records[-1] if records else None,
        workloads=_paths(given.get("workload", ())),
        overhead=one("overhead", _positive_percentage, None),
    )


def _parse(value: GivenValue, parse: Callable[[str], T]) -> T:
    try:
        return parse(value.text.strip())
    except ValueError as error:
        raise OptionError(printable(f"{value.origin}: {error}")) from None


def _paths(values: Sequence[GivenValue]) -> tuple[Path, ...]:
    for value in values:
        if not value.text:
            raise OptionError(f"{value.origin}: the path is empty")
    return tuple(value.path for value in values)


def _python_files(values: Sequence[GivenValue]) -> tuple[Path, ...]:
    for value, path in zip(values, _paths(values)):
        if not os.path.isfile(path):
            raise OptionError(printable(f"{value.origin}: there is no file {path}"))
    return tuple(dict.fromkeys(value.path for value in values))


def _percentage(text: str) -> float:
    try:
        percent = float(text[:-1] if text.endswith("%") else text)
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise ValueError(f"{text!r} is not a percentage from 0 to 100")
    return percent


def _positive_percentage(text: str) -> float:
    percent = _percentage(text)
    if not percent:
        raise ValueError("the percentage must be more than 0")
    return percent


def _choice(choices: Mapping[str, T], text: str) -> T:
    if text.lower() not in choices:
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}.{did_you_mean(text, choices)}")
    return choices[text.lower()]


def _positive_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return seconds


def _seconds_or_zero(text: str) -> float:
    return 0.0 if text == "0" else _positive_seconds(text)


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError(f"{text!r} is not a label; write KEY=VALUE, such as rack=r12")
    return key.strip(), value.strip()


# The next three import their parsers late, because the import of torch cannot begin until the settings are read.


def _targets(text: str) -> tuple[str, ...]:
    from ..binaries.compatibility import parse_targets

    return parse_targets(text)


def _driver(text: str) -> str:
    from ..binaries.compatibility import parse_driver

    return parse_driver(text)


def _floor(text: str) -> Floor:
    from ..report.slowdowns import Floor

    return Floor.parse(text)


def _preloads(values: Sequence[GivenValue]) -> tuple[str, ...]:
    names = []
    for value in values:
        names += _parse(value, partial(_split_preloads, value.folder))
    return tuple(dict.fromkeys(names))


def _split_preloads(folder: Path, text: str) -> list[str]:
    """Return module names, and the absolute paths of scripts. The path of a file may hold spaces and commas."""
    script = folder / os.path.expanduser(text)
    if text.endswith(".py") and os.path.isfile(script):
        return [str(script)]
    for separator in (r"\s*,[,\s]*", r"\s+"):
        parts = re.split(separator, text)
        if len(parts) > 1:
            return [name for part in parts for name in _split_preloads(folder, part)]
    if text.endswith(".py"):
        raise ValueError(f"there is no script {script}")
    if not all(part.isidentifier() for part in text.split(".")):
        raise ValueError(f"{text!r} is not a module name; write it as you would after 'import', or give a .py file")
    return [text]


def _torchrun_job(environ: Mapping[str, str]) -> Join:
    try:
        rank = int(environ["RANK"])
        return Join(
            environ["MASTER_ADDR"],
            int(environ["MASTER_PORT"]),
            rank,
            int(environ["WORLD_SIZE"]),
            int(environ.get("LOCAL_RANK", 0)),
            int(environ.get("LOCAL_WORLD_SIZE", 1)),
            hosts_store=rank == 0 and environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            key=f"gpucompat/{environ.get('TORCHELASTIC_RESTART_COUNT', 0)}",
        )
    except (KeyError, ValueError) as error:
        problem = f"{error} is not set" if isinstance(error, KeyError) else str(error)
        program = "gpucompat" if from_command() else "pytest"
        raise OptionError(f"{spelled('join')}: {problem}; start {program} with torchrun --no-python") from None
