"""A script as a preload: its imports are made as it would make them, and its body never runs."""

import textwrap

import pytest

from pytest_gpucompat.processes.scripts import imports_of


def names(tmp_path, source):
    script = tmp_path / "train.py"
    script.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
    return [each.name for each in imports_of(str(script))]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from __future__ import annotations\nimport b, a.c as d\nfrom e import f, g", "b a.c e e.f e.g"),
        ("from a import *\ndef later():\n    import b\nclass C:\n    import c", "a c"),
        ("if typing.TYPE_CHECKING:\n    import a\nelse:\n    import b", "b"),
        ("if not TYPE_CHECKING:\n    import a\nif flag and TYPE_CHECKING:\n    import b", "a"),
        ("if sys.version_info[0] < 3 or sys.platform.startswith('win'):\n    import a", ""),
        ("if __name__ == '__main__':\n    import a\nif False:\n    import b", "a"),
        ("if os.system('exit 1'):\n    import a\nelse:\n    import b", "a b"),
        (b"\xef\xbb\xbfimport a\r\nimport b\r\n", "a b"),
        (b"# coding: latin-1\nname = '\xe9\\d'\nimport a", "a"),
    ],
)
def test_the_imports_that_a_run_would_make(tmp_path, source, expected):
    assert names(tmp_path, source) == expected.split()


@pytest.mark.parametrize(
    ("source", "message"),
    [("import a\ndef (", "line 2 is not valid"), ("from . import a", "relative import"), (b"x = '\xff'", "not valid")],
)
def test_a_script_that_cannot_run_is_refused(tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        names(tmp_path, source)


@pytest.mark.any_version
def test_experiments_name_the_guilty_import_of_a_script_among_its_vendored_packages(project):
    project.write("my app/vendor/parts/__init__.py", "")
    project.write(
        "my app/vendor/parts/patches.py", "import torch\nreal = torch.inverse\ntorch.inverse = lambda x: real(x) * 2"
    )
    project.write("my app/never.py", "raise SystemExit('the script would not import this')")
    project.write(
        "my app/train.py",
        """
        import os, sys
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), "vendor"))
        try:
            import not_installed
            import never
        except ImportError:
            from parts import patches
        else:
            import never
        if os.flag:
            import not_installed_either
        open("the body ran", "w")
        """,
    )
    result = project.diagnosed("gpucompat::inverse-cpu-float32-single", "--gpucompat-preload=my app/train.py")
    assert result.finding("inverse-cpu-float32-single")["culprit"] == "parts.patches"
    assert not (project.folder / "the body ran").exists()
