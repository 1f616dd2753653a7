import ast
import runpy
from pathlib import Path

import pytest

from pytest_gpucompat.model import causes as catalogue
from pytest_gpucompat.model.causes import cause_ids, cause_named, causes, finding, read_cause
from pytest_gpucompat.model.words import Blame, Confidence

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "pytest_gpucompat"
LEAST = 'meaning = "The fan stopped."\nfix = "Replace it."\nsource = "The manual"\n'


def read(tmp_path, text):
    (tmp_path / "fan.toml").write_text(text)
    return read_cause(tmp_path / "fan.toml")


def test_a_file_becomes_typed_values(tmp_path):
    errors = '[[errors]]\ntexts = ["fan stopped"]\n[[errors]]\ntexts = ["too hot"]\nother_candidates = ["hang"]'
    cause = read(tmp_path, f'{LEAST}blame = "host"\n{errors}')
    assert cause.id == "fan" and cause.blame is Blame.HOST
    assert [(each.texts, each.confidence, each.other_candidates) for each in cause.errors] == [
        (("fan stopped",), Confidence.LIKELY, ()),
        (("too hot",), Confidence.POSSIBLE, ("hang",)),
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('meaning = "x"', "fix is missing"),
        ("meaning = ", "line 1|end of document"),
        (LEAST + 'blame = "vendor"', "vendor"),
        (LEAST + 'blaim = "host"', "unknown key blaim"),
        (LEAST + "test = 3", "test must be a string"),
        (LEAST + 'confirmed_by = "no_gpu"', "confirmed_by must be a list"),
        (LEAST + '[errors]\ntexts = ["x"]', "tables"),
        (LEAST + "[[errors]]", "needs texts"),
        (LEAST + '[[errors]]\ntexts = ["x"]\nall_of = ["x"]', "not both"),
        (LEAST + '[[errors]]\ntexts = ["x"]\nsurvivable = "yes"', "true or false"),
        (LEAST + '[[errors]]\ntexts = ["x"]\nblame = "host"', "unknown key blame"),
        (LEAST + '[[errors]]\ntexts = ["x"]\nconfidence = "sure"', "sure"),
        (LEAST + '[[errors]]\ntexts = ["x"]\nother_candidates = ["hnag"]', "hnag"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, complaint):
    with pytest.raises(ValueError, match=rf"fan\.toml: .*({complaint})"):
        read(tmp_path, text)


def test_a_finding_reads_only_its_own_file(monkeypatch):
    files = []
    monkeypatch.setattr(catalogue, "read_cause", lambda path: files.append(path.name) or read_cause(path))
    cause_named.cache_clear()
    assert finding("disk-full", None, []).blame is Blame.HOST
    assert files == ["disk-full.toml"]


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def strings_in(node):
    if isinstance(node, ast.IfExp):
        return strings_in(node.body) + strings_in(node.orelse)
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return [text for each in node.elts for text in strings_in(each)]
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def values_used_as_causes(tree, takes_a_cause):
    """What is passed as, assigned to or compared with something named `cause`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            yield from (each.value for each in node.keywords if each.arg == "cause")
            place = takes_a_cause.get(name_of(node.func))
            if place is not None:
                yield from node.args[place : place + 1]
        elif isinstance(node, ast.Compare) and name_of(node.left) == "cause":
            yield from node.comparators
        elif isinstance(node, ast.Assign) and name_of(node.targets[0]) == "cause":
            yield node.value


def places_of_cause_parameters(trees):
    places = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            names = [each.arg for each in node.args.args if each.arg != "self"]
        elif isinstance(node, ast.ClassDef):
            names = [name_of(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        else:
            continue
        for place, name in enumerate(names):
            if name in ("cause", "cause_id"):
                places[node.name] = place
    return places


@pytest.mark.any_version
def test_every_cause_named_in_the_source_exists():
    trees = [ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")]
    places = places_of_cause_parameters(trees)
    used = {text for tree in trees for value in values_used_as_causes(tree, places) for text in strings_in(value)}
    assert {"hang", "disk-full", "coverage-lost", "abi-mismatch"} <= used
    assert used - {""} <= set(cause_ids())


def test_causes_refer_only_to_real_facts():
    source = "".join(path.read_text("utf-8") for path in (SOURCE / "diagnosis").rglob("*.py"))
    facts = {fact for cause in causes().values() for fact in cause.confirmed_by + cause.ruled_out_by}
    assert [fact for fact in facts if f'"{fact}"' not in source] == []


def test_the_page_of_causes_is_current():
    page = runpy.run_path(str(ROOT / "docs/generate_causes.py"))["page"]
    assert page() == (ROOT / "docs/causes.md").read_text("utf-8")
