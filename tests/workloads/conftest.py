import warnings

import pytest
from support.stack import MATRIX


@pytest.fixture
def torch():
    if not MATRIX.satisfies("torch>=2.4"):
        pytest.skip("needs torch 2.4")
    import torch

    torch.manual_seed(0)
    threads, tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    yield torch
    # A replay resets torch's switches, as every check does in its own process.
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = tf32


@pytest.fixture
def spoil(torch):
    """Make the first result of one of torch's CPU kernels 5% too large in float32, for this test."""
    library = torch.library.Library("aten", "IMPL")

    def spoil(name):
        if not hasattr(torch.library, "get_kernel"):
            pytest.skip("needs torch 2.9")
        usual = torch.library.get_kernel(f"aten::{name}", "CPU")

        def kernel(keys, *args, **kwargs):
            result = usual.call_boxed(keys, *args, **kwargs)
            first = result if isinstance(result, torch.Tensor) else result[0]
            if first.dtype == torch.float32:
                first.mul_(1.05)
            return result

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(name, kernel, "CPU", with_keyset=True)

    yield spoil
    library._destroy()
