"""`gpucompat check`: the checks with no project, on this Python or another."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import shutil
import sys
import warnings
import zipfile
from functools import partial
from typing import Iterator, Mapping, NoReturn, Sequence, TextIO

import pytest

from .. import plugin
from ..matrix.facts import HOST_NAME
from ..model.reports import ID_PREFIX
from ..session.other_python.interpreter import Ended, find_python, started
from ..session.other_python.remote_state import RemoteState
from ..session.standalone import Standalone, in_own_terms
from ..session.state import SessionState
from .output import complain

_PREFIX = "--gpucompat-"
_FOR_A_PROJECTS_TESTS = ("only", "gpu-per-worker", "verify", "leaks", "skips")
_OPTIONS = [
    option
    for option in plugin._OPTIONS
    if option.name.startswith(_PREFIX) and option.name[len(_PREFIX) :] not in _FOR_A_PROJECTS_TESTS
]
_NO_PROJECT = ["--gpucompat-only", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--assert=plain"]
_QUIET = ["-qq", "-s", "-rN", "--tb=no", "--disable-warnings", "-o", "console_output_style=classic"]
_PYTESTS_VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(pytest.ExitCode.USAGE_ERROR, f"{self.prog}: {message}; see --help\n")


class _InOwnTerms(io.TextIOWrapper):
    """Advice that names an option of pytest's names ours."""

    def write(self, text: str) -> int:
        with contextlib.suppress(BrokenPipeError):  # The exit code still gives the result.
            super().write(in_own_terms(text))
        return len(text)


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    sys.dont_write_bytecode = True
    with contextlib.ExitStack() as stack:
        try:
            standalone = _standalone(options.python, stack)
        except (ValueError, OSError, Ended) as error:
            complain(f"cannot check {options.python or sys.executable}: {error}")
            return pytest.ExitCode.USAGE_ERROR
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # They would be about pytest and its hooks, never about the stack.
        stack.enter_context(_variables(_PYTESTS_VARIABLES))
        stack.enter_context(contextlib.redirect_stdout(stack.enter_context(_translated(sys.stdout))))
        stack.enter_context(contextlib.redirect_stderr(stack.enter_context(_translated(sys.stderr))))
        return int(pytest.main([*_NO_PROJECT, *_QUIET, *_for_pytest(options)], plugins=[plugin, standalone]))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    description = "Run the checks with no project, and name the cause of each failure and its fix."
    parser = _Parser(prog="gpucompat check", description=description, allow_abbrev=False)
    parser.add_argument("ids", nargs="*", metavar="ID", help=f"run only this check, such as {ID_PREFIX}inverse")
    parser.add_argument("--python", metavar="PATH", help="check this Python or environment; nothing is put into it")
    parser.add_argument("-k", dest="keyword", metavar="EXPRESSION", help="run only the checks that match, as in pytest")
    for option in _OPTIONS:
        name = in_own_terms(option.name)
        if option.metavar is None:
            parser.add_argument(name, dest=option.key, action="store_true", help=option.text)
        else:
            parser.add_argument(name, dest=option.key, action="append", metavar=option.metavar, help=option.text)
    # Advice in a report spells the options as pytest does.
    return parser.parse_intermixed_args([in_own_terms(it) if it.startswith(_PREFIX) else it for it in arguments])


def _for_pytest(options: argparse.Namespace) -> Iterator[str]:
    yield from (name if name.startswith(ID_PREFIX) else ID_PREFIX + name for name in options.ids)
    if options.keyword:
        yield f"-k={options.keyword}"
    for option in _OPTIONS:
        given = getattr(options, option.key)
        if option.metavar:
            yield from (f"{option.name}={value}" for value in given or ())
        elif given:
            yield option.name


def _standalone(asked: str | None, stack: contextlib.ExitStack) -> Standalone:
    # The single file brings a pytest that must stay out of the checks, so its Python is treated as another one.
    single_file = zipfile.is_zipfile(sys.argv[0])
    program = [sys.executable, sys.argv[0], "check"] if single_file else [*_installed_program(), "check"]
    if asked is None and not single_file:
        return Standalone(SessionState, program)
    python = sys.executable if asked is None else find_python(asked)
    interpreter = stack.enter_context(started(python))
    stack.enter_context(_variables({HOST_NAME: interpreter.call("host_name")}))
    if asked is not None:
        program.append(f"--python={python}")
    return Standalone(partial(RemoteState, interpreter=interpreter), program)


def _installed_program() -> list[str]:
    """What starts us from the user's shell. After uvx and `pipx run`, that has no gpucompat on its PATH."""
    if os.path.basename(sys.argv[0]) != "gpucompat":
        return [sys.executable, "-m", "pytest_gpucompat"]
    on_path = shutil.which("gpucompat") == sys.argv[0] and "UV" not in os.environ
    return ["gpucompat" if on_path else sys.argv[0]]


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _translated(stream: TextIO) -> Iterator[TextIO]:
    wrapper = _InOwnTerms(stream.buffer, stream.encoding, "backslashreplace", line_buffering=True)
    try:
        yield wrapper
    finally:
        wrapper.detach()
