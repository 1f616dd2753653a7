"""Faults that come late in a run, on a GPU, where calls are held and looked at later."""

import contextlib
import itertools
import math
import warnings
from pathlib import Path

import pytest
from support import blocks
from support.stack import MATRIX, compile_library

TRAIN = """
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.GELU(), nn.Linear(256, 128, bias=False)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(120):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(1024, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
# From the 400th call on, one in 23 drops the last eight terms of its sums.
WRONG_NOW_AND_THEN = """
    #include <dlfcn.h>
    #define PARAMETERS void *h, int ta, int tb, int m, int n, int k, void *alpha, void *a, int at, int lda, \\
        void *b, int bt, int ldb, void *beta, void *c, int ct, int ldc, int compute, int algorithm
    static int calls;
    int cublasGemmEx(PARAMETERS) {
        int (*real)(PARAMETERS) = dlsym(dlopen(CUBLAS, RTLD_NOW), "cublasGemmEx");
        int terms = ++calls >= 400 && calls % 23 == 0 ? k - 8 : k;
        return real(h, ta, tb, m, n, terms, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, compute, algorithm);
    }
"""
LATE_NAN = Path(__file__).parents[3] / "shared/real-bugs/cudnn_attn_nan_dq_late.py"


@pytest.fixture
def torch(gpu_lock):
    torch = pytest.importorskip("torch", minversion="2.4")
    torch.manual_seed(0)
    return torch


@contextlib.contextmanager
def verified():
    with blocks.verified(device="cuda") as block:
        yield block
    assert "some later calls" not in block.rows[0].details["operators"]["unverified"]


@pytest.fixture
def flip_a_bit(torch):
    """Append a bit's number to the list, and the next product has that bit flipped in one element."""
    pending, library = [], torch.library.Library("aten", "IMPL")

    def mm(left, right):
        product = torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
        if pending and left.dtype == torch.bfloat16:
            row = product[3]
            row.view(torch.int16)[row.abs().argsort()[len(row) // 2]] ^= 1 << pending.pop()
        return product

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("mm", mm, "CUDA")
    yield pending
    library._destroy()


def train(torch, steps, loss_of=lambda output, step: output.square().mean(), before_step=lambda step: None):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(inplace=True), nn.Linear(64, 64)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        before_step(step)
        with torch.autocast("cuda", torch.bfloat16):
            output = model(torch.randn(128, 64, device="cuda"))
        loss_of(output.float(), step).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("bit", "late_step"), [(7, 500), (10, 20), (13, 20), (14, 20)])
def test_one_flipped_exponent_bit(torch, flip_a_bit, bit, late_step):
    with verified() as block:
        train(torch, late_step + 2, before_step=lambda step: step == late_step and flip_a_bit.append(bit))
    (found,) = block.findings
    assert (found.cause, found.culprit, block.rows[0].intermittent) == ("wrong-result", "aten.mm", True)
    text = "\n".join(found.evidence)
    assert f"in step {late_step}, on cuda:0 ({torch.cuda.get_device_name()}" in text and "rounding explains" in text


def test_the_peaks_of_many_tensors_are_those_of_each(torch):
    from pytest_gpucompat.verify.child.later.peaks import peak_kernel, peaks_of

    tensors = []
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    for dtype, size, value in itertools.product(dtypes, (3, 64, 300_001), (0, 1e-6, -300, math.inf, math.nan)):
        for place in (0, size // 2, -1):
            tensor = torch.zeros(size, dtype=dtype, device="cuda")
            tensor[place] = value
            tensors += [tensor, tensor[1:], tensor[:-1], tensor[::2]]
    tensors.append(torch.randn(64, 32, device="cuda").t())
    _, readable, others = peak_kernel(tensors[0].device).describe(tensors)
    assert len(readable) > len(others) > 0
    assert repr(peaks_of(tensors)) == repr([float(tensor.abs().max()) for tensor in tensors])


def test_a_nan_is_traced_through_the_held_calls(torch):
    with verified() as block:
        train(torch, 12, lambda output, step: (output.square() + (-9.0 if step == 10 else 1.0)).sqrt().mean())
    (found,) = block.findings
    assert (found.cause, found.culprit) == ("non-finite", "aten.sqrt")
    text = "\n".join(found.evidence)
    assert "forward pass, in step 10" in text and "not finite in float64" in text and ".sqrt().mean()" in text


def test_an_overflow_is_the_precisions_fault(torch):
    with verified() as block:
        train(torch, 6, lambda output, step: (output.half() + (20 if step == 4 else 0)).exp().float().mean())
    (found,) = block.findings
    assert (found.cause, found.culprit) == ("non-finite", "aten.exp") and "bfloat16 or float32" in found.fix


def test_attention_with_dropout_and_memory_that_is_freed_under_a_tensor(torch):
    def work():
        torch.manual_seed(0)
        results = []
        for _ in range(12):
            query = torch.randn(2, 2, 64, 64, device="cuda", dtype=torch.float16)
            weight = torch.randn(64, 64, device="cuda", dtype=torch.float16)
            results.append(torch.nn.functional.scaled_dot_product_attention(query, query, query, None, 0.3) @ weight)
            weight.untyped_storage().resize_(0)
        return [*results, torch.cuda.get_rng_state()]

    expected = work()
    with verified() as block:
        actual = work()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (block.rows[0].outcome, block.findings) == ("passed", [])


def test_a_cublas_that_is_wrong_now_and_then(project):
    cublas = f'#define CUBLAS "libcublas.so.{MATRIX.cuda.split(".")[0]}"\n'
    project.environ["LD_PRELOAD"] = str(compile_library(project.folder / "libfault.so", cublas + WRONG_NOW_AND_THEN))
    project.write("train.py", TRAIN)
    result = project.cli("verify", "--report", "report.json", "train.py")
    found = result.finding("verify-train.py")
    assert (result.code, found["cause"], found["culprit"]) == (1, "wrong-result", "aten.mm")
    assert "does not repeat" in " ".join(found["evidence"])


@pytest.mark.skipif(not LATE_NAN.exists(), reason="needs the real bugs")
def test_cudnns_nan_in_the_fourth_batch(project):
    result = project.cli("verify", "--report", "report.json", str(LATE_NAN), "cuda", "--truth")
    if "BUG ABSENT" in result.out:
        assert result.code == 0
    else:
        found = result.finding(f"verify-{LATE_NAN.name}")
        assert (found["cause"], "cudnn_attention_backward" in found["culprit"]) == ("wrong-result", True)
