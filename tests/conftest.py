import contextlib

import pytest
from support.project import Project

# The README's main command loads this file too, with none of the tests' dependencies installed.
with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "project" in item.fixturenames:
            item.add_marker("slow")


@pytest.fixture
def project(tmp_path):
    """An empty folder to run the real pytest in, with every real GPU hidden."""
    with Project(tmp_path, CUDA_VISIBLE_DEVICES="") as project:
        yield project
