"""What the user's command line asks for, read before pytest has parsed it, since parsing may be what fails.

An unused plugin comes here too, for a file of arguments, so all else is imported late.
"""

from __future__ import annotations

import argparse
import os
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

import pytest

if TYPE_CHECKING:
    from ..run.settings import GivenValue

ISOLATED_CHILD = "gpucompat-isolated-child"
_LISTINGS = "help version collectonly showfixtures show_fixtures_per_test markers setuponly setupplan cacheshow".split()


def only_lists(options: argparse.Namespace) -> bool:
    """Tell whether pytest was asked to list something, and to run no test."""
    return any(getattr(options, name, None) for name in _LISTINGS)


def mark_reports_early(config: pytest.Config, arguments: Sequence[str], switches: Sequence[str]) -> None:
    """If the checks are on, mark the report files incomplete. `switches` are the options that turn them on."""
    known = config.known_args_namespace
    if only_lists(known) or config.pluginmanager.hasplugin(ISOLATED_CHILD) or _in_an_xdist_worker():
        return
    given, others = _parse(arguments, [*switches, "gpucompat_label"])
    labels = given.pop("gpucompat_label")
    selectors = [known.keyword, *(known.deselect or ())]
    pasted = any(word.startswith("gpucompat::") and word not in selectors for word in others)
    if not (pasted or any(given.values())):
        return
    from .verdict.unfinished_run import unfinished_run_of

    # A misspelt --gpucompat-baseline must not cost the baseline, so any file that is named twice is spared.
    named = [config.invocation_params.dir / (word.partition("=")[2] or word) for word in others]
    baselines = [*_paths(config, "gpucompat_baseline", given), *named]
    reports = _paths(config, "gpucompat_report", given)
    rank = os.environ.get("RANK", 0) if "--gpucompat-join" in others else None
    # Problems wait for the full settings: raised here, they would be blamed on the plugin's import.
    run = unfinished_run_of(config)
    run.mark_incomplete(reports, baselines, getattr(known, "xmlpath", None), rank)
    ini_labels = [value.text for value in _ini_values(config, "gpucompat_label")]
    run.files.describe_run([*ini_labels, *labels], _paths(config, "gpucompat_baseline", given))


def _parse(arguments: Sequence[str], switches: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Split the arguments into the switches' values and the rest.

    Every value is optional, so that mistakes are left for pytest to report.
    """
    from_files = "@" if pytest.version_tuple >= (8, 2) else None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, fromfile_prefix_chars=from_files)
    for name in switches:
        parser.add_argument(f"--{name.replace('_', '-')}", action="append", nargs="?", const="", default=[])
    given, others = parser.parse_known_args(arguments)
    return vars(given), others


def _ini_values(config: pytest.Config, key: str) -> list[GivenValue]:
    from .state import ini_values

    try:
        return list(ini_values(config, key))
    except pytest.UsageError:  # Reading the settings will say so.
        return []


def _paths(config: pytest.Config, key: str, given: dict[str, list[str]]) -> list[Path]:
    paths = [value.path for value in _ini_values(config, key)]
    return paths + [config.invocation_params.dir / os.path.expanduser(text) for text in given[key] if text]


def _in_an_xdist_worker() -> bool:
    """Look at the stack, since `workerinput` is not set yet and a test's own pytest inherits xdist's variables."""
    return any(frame.f_globals.get("__name__") == "__channelexec__" for frame, _ in traceback.walk_stack(None))
