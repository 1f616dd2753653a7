"""The references that come with the package, held to torch's own operators and to the libraries that run on a CPU."""

import sys

import pytest

from pytest_gpucompat.verify.events import CallJudged

# It has flash-attn 2's signatures, and computes with torch's attention.
FLASH_ATTN = """
import torch
from torch.nn.functional import scaled_dot_product_attention

SCALE = 1.0

def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                    alibi_slopes=None, deterministic=False, return_attn_probs=False):
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
    shift = k.shape[1] - q.shape[1]
    mask = mask.tril(shift) if causal else mask
    mask = mask.triu(shift - window_size[0]) if window_size[0] >= 0 else mask
    q, k, v = (tensor.transpose(1, 2) for tensor in (q * SCALE, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    return scaled_dot_product_attention(q, k, v, mask, dropout_p, scale=softmax_scale).transpose(1, 2)

def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                           softmax_scale=None, causal=False, window_size=(-1, -1), block_table=None):
    ends = cu_seqlens_q[1:-1].tolist(), cu_seqlens_k[1:-1].tolist(), cu_seqlens_k[1:-1].tolist()
    sequences = zip(*(tensor[None].tensor_split(end, 1) for tensor, end in zip((q, k, v), ends)))
    return torch.cat([flash_attn_func(*one, dropout_p, softmax_scale, causal, window_size)[0] for one in sequences])
"""


def reasons(block):
    events = [event for event in block.log.of_type(CallJudged) if event.call.kind == "function"]
    return {event.call.name.rpartition(".")[2]: event.unverified for event in events}


@pytest.fixture
def flash_attn(torch, tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("from .flash_attn_interface import *")
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text(FLASH_ATTN)
    monkeypatch.syspath_prepend(tmp_path)
    import flash_attn

    yield flash_attn
    del sys.modules["flash_attn"], sys.modules["flash_attn.flash_attn_interface"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("scale", [1.0, 1.2])
def test_flash_attention_is_compared_with_its_gradients(torch, verified, flash_attn, dtype, scale):
    flash_attn.flash_attn_interface.SCALE = scale
    shapes = (10, 4, 16), (14, 2, 16), (14, 2, 16)
    q, k, v = (torch.randn(shape).to(getattr(torch, dtype)).requires_grad_() for shape in shapes)
    starts = torch.tensor([0, 1, 10]), torch.tensor([0, 1, 14])
    with verified() as block:
        flash_attn.flash_attn_varlen_func(q, k, v, *starts, 9, 13, causal=True, window_size=(6, 0)).sum().backward()
    assert reasons(block)["flash_attn_varlen_func"] is reasons(block)["flash_attn_varlen_func backward"] is None
    assert block.has_failed == (scale != 1)


def test_an_option_that_a_reference_lacks_is_named(torch, verified, flash_attn):
    with verified() as block:
        flash_attn.flash_attn_func(*torch.randn(3, 1, 8, 2, 16), 0.5)
    assert not block.has_found_faults and "dropout_p" in reasons(block)["flash_attn_func"]


@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_the_reference_for_xformers_takes_each_layout(torch, heads):
    from pytest_gpucompat.verify.references.libraries.attention import memory_efficient_attention

    q, k, v = (torch.randn(2, length, *heads, 8) for length in (5, 7, 7))
    bias = torch.randn(2, *heads, 5, 7)
    expected = torch.nn.functional.scaled_dot_product_attention(*(tensor.movedim(1, -2) for tensor in (q, k, v)), bias)
    torch.testing.assert_close(memory_efficient_attention(q, k, v, bias), expected.movedim(-2, 1))


def test_the_reference_for_apex_normalises_over_the_given_axes(torch):
    from pytest_gpucompat.verify.references.libraries.apex import rms_norm

    x, weight = torch.randn(2, 3, 4), torch.randn(3, 4)
    torch.testing.assert_close(rms_norm(x, (3, 4), weight, 0.1), torch.nn.functional.rms_norm(x, (3, 4), weight, 0.1))


def test_the_references_for_torchsparse_read_both_of_its_tables(torch):
    from pytest_gpucompat.verify.references.libraries import sparse_convolutions as sparse

    x, weight = torch.randn(3, 2), torch.randn(3, 2, 4)  # Three points in a row
    kmap = {
        "sizes": (3, 3),
        "out_in_map": torch.tensor([[-1, 0, 1], [0, 1, 2], [1, 2, -1], [-1, -1, -1]]),
        "nbmaps": torch.tensor([[0, 1], [1, 2], [0, 0], [1, 1], [2, 2], [1, 0], [2, 1]]),
        "nbsizes": torch.tensor([2, 3, 2]),
    }
    expected = torch.nn.functional.conv1d(x.T, weight.permute(2, 1, 0), padding=1).T
    for reference in (sparse.torchsparse_implicit, sparse.torchsparse_gathered):
        torch.testing.assert_close(reference(x, weight, kmap, {}), expected)


def test_spconv_is_compared(torch, verified):
    spconv = pytest.importorskip("spconv.pytorch")
    layers = spconv.SparseSequential(
        spconv.SubMConv3d(4, 8, (3, 3, 1), bias=False),
        spconv.SparseConv3d(8, 8, 3, 2, bias=False, indice_key="down"),
        spconv.SparseInverseConv3d(8, 4, 3, bias=False, indice_key="down"),
    )
    points = (torch.rand(1, 7, 7, 7) < 0.3).nonzero().int().contiguous()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # With more, its CPU build is wrong at random.
    try:
        with verified() as block, torch.no_grad():
            layers(spconv.SparseConvTensor(torch.randn(len(points), 4), points, [7, 7, 7], 1))
    finally:
        torch.set_num_threads(threads)
    assert reasons(block) == dict.fromkeys(["SubMConvFunction", "SparseConvFunction", "SparseInverseConvFunction"])
    assert not block.has_failed


@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_the_product_of_transformers_experts_is_compared(torch, verified, monkeypatch, factor):
    pytest.importorskip("transformers.integrations.moe")
    usual = torch.mm
    monkeypatch.setattr(torch, "mm", lambda left, right, out: usual(left * factor, right, out=out))
    rows, weights = torch.randn(20, 8, requires_grad=True), torch.randn(3, 8, 6, requires_grad=True)
    with verified() as block:
        product = torch.ops.transformers.grouped_mm_fallback(rows, weights, torch.tensor([5, 5, 17]))
        product.backward(torch.randn(20, 6))
    assert reasons(block) == dict.fromkeys(["grouped_mm_fallback", "grouped_mm_fallback backward"])
    assert block.has_failed == (factor != 1)


def test_a_regions_reference_adds_no_call_of_an_operator(torch, verified):
    pytest.importorskip("transformers.integrations.moe")

    def experts(rows, weights):
        return torch.ops.transformers.grouped_mm_fallback(rows.sin(), weights, torch.tensor([5, 5, 17]))

    with verified() as block:
        torch.compile(experts, backend="aot_eager")(torch.randn(20, 8, requires_grad=True), torch.randn(3, 8, 6))
    assert reasons(block) == {"grouped_mm_fallback": None}
    assert "torch.ops.transformers.grouped_mm_fallback" not in block.rows[0].details["operators"]["unverified"]
