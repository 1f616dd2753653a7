"""A script's changes to sys.path are followed, and nothing else in it runs."""

import os
import sys
import types

import pytest

from pytest_gpucompat.processes.child.script_paths import PathFollower

START = "import os, site, sys\nfrom pathlib import Path\n"
HARM = "open('the body ran', 'w')"
SCRIPTS = {
    "insert": "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'vendor'))",
    "pathlib": "ROOT = Path(__file__).resolve().parents[1]\nsys.path.append(str(ROOT / 'app' / 'vendor'))",
    "relative": "sys.path.append('app/vendor')",
    "site": "here: str = os.path.dirname(os.path.abspath(__file__))\nsite.addsitedir(f'{here}/vendor')",
    "slice": "sys.path[:0] = [str(folder) for folder in Path(__file__).parent.glob('ven*')]",
    "assignment": "sys.path = [sys.path[0] + '/vendor'] + sys.path",
    "augmented": "sys.path += ['%s/vendor' % os.path.dirname(sys.argv[0])]",
    "aliases": "import os.path as osp\nfrom sys import path as p\np.append(osp.join(osp.dirname(__file__), 'vendor'))",
    "guard": "V = Path(__file__).with_name('vendor')\nif str(V) not in sys.path:\n    sys.path.append(V.as_posix())",
    "branch": "if os.path.isdir('app'):\n    v = 'app/vendor'\nelse:\n    v = 'wrong'\nsys.path.append(v)",
    "undecided": f"if {HARM}:\n    sys.path.append('app/vendor')",
    "loop": f"dirs = []\ndirs.append('vendor')\nfor d in dirs:\n    {HARM}\n    sys.path.append('app/' + d)",
    "function": f"def add(name, at=0):\n    {HARM}\n    sys.path.insert(at, 'app/' + name)\nadd('vendor')",
    "result": f"def root():\n    {HARM}\n    return Path(__file__).parent\nsys.path.append(str(root() / 'vendor'))",
    "chdir": "os.chdir(os.path.dirname(__file__))\nsys.path.append('vendor')",
    "environment": "sys.path.append(os.environ.get('NO_SUCH_VARIABLE', 'app/vendor'))",
    "inspect": "import inspect\nme = inspect.getfile(inspect.currentframe())\nsys.path.append(me[:-8] + 'vendor')",
    "try": "try:\n    here = Path(__file__).parent\nexcept NameError:\n    here = 1\nsys.path.append(f'{here}/vendor')",
    "upwards": "d = Path(__file__)\nwhile not (d / 'vendor').is_dir():\n    d = d.parent\nsys.path += [f'{d}/vendor']",
    "break": "for d in ('no', 'app/vendor', '.'):\n    if os.path.isdir(d):\n        break\nsys.path.append(d)",
    "main": f"def main():\n    sys.path.append('app/vendor')\n    {HARM}\nif __name__ == '__main__':\n    main()",
    "class": "class Folders:\n    sys.path.append('app/vendor')",
}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    (tmp_path / "app/vendor").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "app"), *sys.path])

    def followed(source):
        script = tmp_path / "app/train.py"
        script.write_text(f"{START}{HARM}\n{source}\n{HARM}\n")
        before = list(sys.path)
        follower = PathFollower(str(script), set())
        follower.finish()
        files = sorted(path.name for path in tmp_path.rglob("*"))
        assert files == ["app", "train.py", "vendor"]
        return follower, [os.path.relpath(entry, tmp_path) for entry in sys.path if entry not in before]

    return followed


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_ways_to_reach_a_vendored_folder(follow, name):
    follower, added = follow(SCRIPTS[name])
    assert added == ["app/vendor"] and not follower.missed_a_change


@pytest.mark.parametrize(
    "source",
    [
        f"sys.path.append({HARM}.name)",
        "import tempfile\nfolder = tempfile.mkdtemp(dir='.')\nsys.path.append(folder)",
        "sys.path.append(Path('made').mkdir() or 'made')",
        "sys.path.extend(map(os.mkdir, ['made']))",
        "sys.path.extend(sorted(['made'], key=os.mkdir))",
        "sys.path.append(str(Path(__file__).replace('moved')))",
        "v = 'old'\nv = input()\nsys.path.append(v)",
        "def again():\n    return again()\nsys.path.append(again())",
    ],
)
def test_a_folder_that_only_running_would_tell_is_left_out(follow, source):
    follower, added = follow(source)
    assert added == [] and follower.missed_a_change


def test_a_script_with_vendored_packages_passes(project):
    for folder, module in [("first", "early"), ("second", "fallback"), ("third", "late")]:
        project.write(f"app/{folder}/{module}.py", f"open('{module} was imported', 'w')")
    project.write("app/first/config.py", "import os\nHERE = os.path.dirname(os.path.dirname(__file__))")
    project.write("app/third/early.py", "raise SystemExit('this folder is added later')")
    project.write(
        "app/train.py",
        f"""
        import os, sys; sys.path.insert(0, os.path.join(os.path.dirname(__file__), "first")); import early
        from config import HERE
        try:
            import fallback
        except ImportError:
            sys.path.append(HERE + "/second")
            import fallback
        sys.path.insert(0, HERE + "/third")
        import late
        sys.path.append({HARM}.name)
        import only_running_would_find
        """,
    )
    assert project.checks("gpucompat::inverse-cpu-float32-single", "--gpucompat-preload=app/train.py").code == 0
    assert len(list(project.folder.glob("* was imported"))) == 3
    assert not (project.folder / "the body ran").exists()


@pytest.mark.parametrize(
    ("source", "missed"),
    [
        ("from folders import add_vendor as add\nadd()", True),
        ("import folders\nfolders.add_vendor()", True),
        ("import folders\nfolders.other()", False),
    ],
)
def test_an_imported_function_that_changes_the_path_is_noticed_and_not_run(follow, monkeypatch, source, missed):
    folders = types.ModuleType("folders")
    exec(f"import sys\ndef add_vendor(): {HARM}; sys.path.append('x')\ndef other(): {HARM}", vars(folders))
    monkeypatch.setitem(sys.modules, "folders", folders)
    follower, added = follow(source)
    assert added == [] and follower.missed_a_change == missed
