import contextlib

import pytest

from pytest_gpucompat import Run


@pytest.fixture
def run(tmp_path):
    """What a check on the CPU is given, with no process around it."""
    return Run("cpu", 0, 1, tmp_path / "scratch", contextlib.nullcontext)
