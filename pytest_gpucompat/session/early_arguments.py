"""What the user's command line asks for, read before pytest has parsed it, since parsing may be what fails.

An unused plugin comes here too, for a file of arguments, so the claim and the settings are imported late.
"""

from __future__ import annotations

import argparse
import os
import traceback
from pathlib import Path
from typing import Sequence

import pytest

ISOLATED_CHILD = "gpucompat-isolated-child"
_LISTINGS = "help version collectonly showfixtures show_fixtures_per_test markers setuponly setupplan cacheshow".split()


def only_lists(options: argparse.Namespace) -> bool:
    return any(getattr(options, name, None) for name in _LISTINGS)


def claim_early(config: pytest.Config, arguments: Sequence[str], switches: Sequence[str]) -> None:
    """`switches`: the options that turn the checks on."""
    known = config.known_args_namespace
    if only_lists(known) or config.pluginmanager.hasplugin(ISOLATED_CHILD) or _in_an_xdist_worker():
        return
    given, others = _parse(arguments, switches)
    selectors = [known.keyword, *(known.deselect or ())]
    pasted = any(each.startswith("gpucompat::") and each not in selectors for each in others)
    if not (pasted or any(given.values())):
        return
    from .verdict.claim import claim_of

    # A misspelt --gpucompat-baseline must not cost the baseline, so any file that is named twice is spared.
    named = [config.invocation_params.dir / (each.partition("=")[2] or each) for each in others]
    baselines = [*_paths(config, "gpucompat_baseline", given), *named]
    claim = claim_of(config)
    if "--gpucompat-join" in others:
        claim.join_as(os.environ.get("RANK", 0))
    # Problems wait for the full settings: raised here, they would be blamed on the plugin's import.
    claim.stake(_paths(config, "gpucompat_report", given), baselines, getattr(known, "xmlpath", None))


def _parse(arguments: Sequence[str], switches: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Every value is optional, so that mistakes are left for pytest to report."""
    from_files = "@" if pytest.version_tuple >= (8, 2) else None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, fromfile_prefix_chars=from_files)
    for name in switches:
        parser.add_argument(f"--{name.replace('_', '-')}", action="append", nargs="?", const="", default=[])
    given, others = parser.parse_known_args(arguments)
    return vars(given), others


def _paths(config: pytest.Config, key: str, given: dict[str, list[str]]) -> list[Path]:
    from .settings import ini_folder, path_from

    try:
        ini = config.getini(key) or []
    except TypeError:  # Reading the settings will say so.
        ini = []
    from_ini = [path_from(ini_folder(config), str(text)) for text in (ini if isinstance(ini, list) else [ini])]
    return from_ini + [path_from(config.invocation_params.dir, text) for text in given[key] if text]


def _in_an_xdist_worker() -> bool:
    """`workerinput` is not set yet, and a pytest that a worker's test starts inherits the worker's variables."""
    return any(frame.f_globals.get("__name__") == "__channelexec__" for frame, _ in traceback.walk_stack(None))
