import tempfile
import warnings

import pytest
from support import blocks
from support.stack import MATRIX


@pytest.fixture
def torch(tmp_path, monkeypatch):
    if not MATRIX.satisfies("torch>=2.4"):
        pytest.skip("needs torch 2.4")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def replace_kernel(torch):
    """Put a function in the place of one of torch's CPU kernels, for this test."""
    library = torch.library.Library("aten", "IMPL")

    def replace_kernel(name, function):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, function, "CPU")

    yield replace_kernel
    library._destroy()


@pytest.fixture
def verified(torch):
    return blocks.verified


@pytest.fixture
def any_torch(project):
    """For programs that never import it."""
    project.write("torch/__init__.py", "")
    return project.write("torch/version.py", "__version__ = '2.5.1'\ncuda = None\n")
