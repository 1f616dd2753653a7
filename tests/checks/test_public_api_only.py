"""A built-in check has nothing that a project's own check lacks."""

import ast
import contextlib
import inspect
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pytest_gpucompat
from pytest_gpucompat import api, checks
from pytest_gpucompat.api.declaring import checks_in

FOLDER = Path(checks.__file__).parent
SOURCES = sorted(path.relative_to(FOLDER) for path in FOLDER.rglob("*.py") if path != FOLDER / "__init__.py")
MANUAL = (Path(__file__).parents[2] / "docs" / "own-checks.md").read_text("utf-8")
# These modules report what the plugin's own readers of binaries and of the driver find.
ALSO_ALLOWED = {
    "packages": ("binaries.", "matrix."),
    "side_effects": ("binaries.", "matrix."),
    "speed": ("matrix.sensors.",),
    "hardware": ("matrix.", "model.slowness."),
}


def documented(heading):
    """The names in the first column of a section's tables."""
    section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    return {name for cell in cells for name in re.findall(r"`(\w+)", cell)}


def nodes(source):
    return ast.walk(ast.parse((FOLDER / source).read_text("utf-8")))


def imported_names(source):
    package = ".".join([checks.__name__, *source.parent.parts])
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_a_family_imports_only_the_api_and_shared_helpers(source):
    allowed = ("checks._", "options.spelled", *ALSO_ALLOWED.get(source.stem, ()))
    ours = {name.partition(".")[2] for name in imported_names(source) if name.startswith("pytest_gpucompat")}
    assert {name for name in ours if not name.startswith(allowed)} <= {f"api.{name}" for name in api.__all__}


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_a_family_uses_only_documented_members_of_run(source):
    attributes = [node for node in nodes(source) if isinstance(node, ast.Attribute)]
    owners = {node: getattr(node.value, "id", None) or getattr(node.value, "attr", None) for node in attributes}
    assert {node.attr for node, owner in owners.items() if owner in ("run", "_run")} <= documented("What `run` offers")


def test_the_api_is_public_and_documented(tmp_path):
    for name in api.__all__:
        assert getattr(pytest_gpucompat, name) is getattr(api, name) and f"`{name}" in MANUAL
    assert documented("Arguments of `check`") == set(inspect.signature(api.check).parameters)
    run = api.Run("cpu", 0, 1, tmp_path, contextlib.nullcontext)
    assert all(hasattr(run, member) for member in documented("What `run` offers"))


def test_each_family_stands_in_one_module():
    families = [{check.family for check in checks_in([module])} for module in checks.check_modules()]
    assert all(families) and sum(map(len, families)) == len(set().union(*families))
