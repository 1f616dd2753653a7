"""Triton kernels, Liger, flash-attn, xformers and spconv under verification, healthy and broken."""

import re

import pytest
from support.blocks import verified

from pytest_gpucompat.verify.events import CallJudged


@pytest.fixture
def torch(gpu_lock):
    pytest.importorskip("triton", "3.0")
    return pytest.importorskip("torch", "2.4")


@pytest.fixture
def kernels(torch):
    from support import triton_kernels

    return triton_kernels


@pytest.fixture
def miscompile(torch, tmp_path, monkeypatch):
    """Have Triton's compiler change the PTX of the kernels that it compiles with this many warps, or of all."""
    from triton.backends.nvidia.compiler import CUDABackend

    def miscompile(pattern, replacement, warps=None):
        usual = CUDABackend.make_ptx

        def make_ptx(backend, source, metadata, options, *others):
            ptx = usual(backend, source, metadata, options, *others)
            return re.sub(pattern, replacement, ptx) if warps in (None, options.num_warps) else ptx

        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(CUDABackend, "make_ptx", make_ptx)

    return miscompile


def reasons(block, kind):
    return {event.call.name: event.unverified for event in block.log.of_type(CallJudged) if event.call.kind == kind}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_healthy_kernels_are_compared_and_give_the_same_bits(torch, kernels, dtype):
    x = torch.randn(200, 300, device="cuda").to(getattr(torch, dtype))
    repeatable = [kernels.softmax, kernels.matmul, kernels.attention, kernels.dropout, kernels.scan]
    with verified(device="cuda") as block:
        watched = [launch(x) for launch in repeatable]
        kernels.column_sums(x)
    assert not block.findings
    assert list(reasons(block, "triton").values()) == [None] * 6
    assert all(map(torch.equal, watched, [launch(x) for launch in repeatable]))


def test_programs_that_share_memory_are_no_alarm(torch, kernels):
    x = torch.randn(200, 32, device="cuda")
    with verified(device="cuda") as block:
        kernels.scatter_with_repeats(x)
        kernels.sum_under_a_lock(x)
    assert not block.has_found_faults


def test_only_the_configuration_that_the_autotuner_chose_is_compared(torch, kernels):
    import triton

    configurations = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2)]
    tuned = triton.autotune(configurations, ["columns"], reset_to_zero=["out"])(kernels.column_sums_kernel)
    x, out = torch.randn(50, 64, device="cuda"), torch.zeros(64, device="cuda")
    with verified(device="cuda") as block:
        tuned[(50,)](x, out, 64)
    assert not block.findings and reasons(block, "triton") == {"triton.column_sums_kernel": None}
    torch.testing.assert_close(out, x.sum(0), atol=1e-4, rtol=1e-4)


def test_a_miscompile_under_one_configuration_is_found_with_its_fix(torch, kernels, miscompile):
    miscompile("0f3FB8AA3B", "0f3FBA0000", warps=4)  # log2(e), by which exp multiplies, becomes 0.7% larger.
    x = torch.randn(500, 2000, device="cuda")
    with verified(device="cuda") as block:
        kernels.softmax(x, num_warps=2)
        kernels.softmax(x, num_warps=4)
    (found,) = block.findings
    assert found.culprit == "triton.softmax_kernel" and found.fix_verified and "num_warps=2" in found.fix


@pytest.mark.parametrize("wide", [True, False])
def test_an_offset_that_overflows_is_found(torch, kernels, wide):
    # The wrapped offset lands in the first half, so the GPU raises no error.
    x = torch.ones(2**32 + 8, dtype=torch.int8, device="cuda")[2**31 :].as_strided([3, 1], [2**30, 1])
    with verified(device="cuda") as block:
        kernels.row_starts(x, wide)
    del x
    torch.cuda.empty_cache()
    assert block.has_failed != wide
    assert wide or "overflows 32 bits" in str(block.findings[0].evidence)


def liger_step(torch, dtype, width):
    liger = pytest.importorskip("liger_kernel.transformers.functional")
    shapes = (64, width), (width,), (500, width)
    x, scale, head = (torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes)
    hidden = liger.liger_swiglu(liger.liger_rms_norm(x, scale, 1e-6), x * 1)
    liger.liger_fused_linear_cross_entropy(hidden, head * 0.05, torch.randint(500, [64], device="cuda")).backward()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_liger_is_compared_with_its_references(torch, dtype):
    with verified(device="cuda") as block:
        liger_step(torch, getattr(torch, dtype), 256)
    assert not block.findings
    assert list(reasons(block, "function").values()) == [None] * 6
    assert set(reasons(block, "triton").values()) == {None}


def test_liger_under_a_broken_compiler_is_found(torch, miscompile):
    miscompile(r"rsqrt\.approx", "sqrt.approx")
    with verified(device="cuda") as block:
        liger_step(torch, torch.bfloat16, 2048)
    assert any("rms_norm_forward_kernel" in found.culprit for found in block.findings)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scale", [0.125, 0.14])
def test_the_reference_for_flash_attention_fits_torchs_copy_of_its_kernels(torch, monkeypatch, dtype, scale):
    from pytest_gpucompat.verify import references
    from pytest_gpucompat.verify.references.libraries.attention import flash_attention

    def flash(q, k, v, causal):
        lengths = q.shape[1], k.shape[1]
        return torch.ops.aten._flash_attention_forward(q, k, v, None, None, *lengths, 0.0, causal, False, scale=scale)[
            0
        ]

    name = f"{references.__name__}.flash"
    monkeypatch.setattr(references, "flash", flash, raising=False)
    monkeypatch.setitem(references.registered, name, references.Reference(name, flash_attention))
    shapes = (2, 700, 8, 64), (2, 1000, 2, 64), (2, 1000, 2, 64)
    q, k, v = (torch.randn(shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=True) for shape in shapes)
    with verified(device="cuda") as block:
        flash(q, k, v, causal=True).square().sum().backward()
    assert list(reasons(block, "function").values()) == [None, None]
    assert block.has_failed == (scale != 0.125)


def spoil_results(monkeypatch, owner, name, spoil):
    """Pass what a library's function returns through `spoil`, which changes it in place."""
    usual = getattr(owner, name)

    def spoiled(*args, **kwargs):
        results = usual(*args, **kwargs)
        spoil(results)
        return results

    monkeypatch.setattr(owner, name, spoiled)


def attention_inputs(torch, dtype, key_heads):
    shapes = (2, 700, 8, 64), (2, 700, key_heads, 64), (2, 700, key_heads, 64)
    return [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "spoiled"), [("bfloat16", None), ("float16", None), ("bfloat16", "fwd"), ("bfloat16", "varlen_bwd")]
)
def test_flash_attn_is_compared_with_its_references(torch, monkeypatch, dtype, spoiled):
    flash_attn = pytest.importorskip("flash_attn")
    if spoiled:
        kernels = flash_attn.flash_attn_interface.flash_attn_gpu
        spoil_results(monkeypatch, kernels, spoiled, lambda results: results[0].mul_(1.2))
    q, k, v = attention_inputs(torch, dtype, key_heads=2)
    starts = torch.tensor([0, 90, 1000, 1400], dtype=torch.int32, device="cuda")
    with verified(device="cuda") as block:
        flash_attn.flash_attn_func(q, k, v, causal=True).square().sum().backward()
        packed = [tensor.flatten(0, 1) for tensor in (q, k, v)]
        flash_attn.flash_attn_varlen_func(*packed, starts, starts, 910, 910).square().sum().backward()
    assert set(reasons(block, "function").values()) == {None}
    assert block.has_failed == bool(spoiled)
    assert all(("varlen" in found.culprit) == (spoiled == "varlen_bwd") for found in block.findings)


@pytest.mark.parametrize(
    ("dtype", "is_spoiled"), [("float32", False), ("bfloat16", False), ("float16", False), ("float32", True)]
)
def test_xformers_is_compared_with_its_reference(torch, monkeypatch, dtype, is_spoiled):
    ops = pytest.importorskip("xformers.ops")
    if is_spoiled:
        spoil_results(monkeypatch, ops.fmha, "_memory_efficient_attention_backward", lambda found: found.dk.mul_(1.05))
    q, k, v = attention_inputs(torch, dtype, key_heads=8)
    with verified(device="cuda") as block:
        for bias in (None, ops.LowerTriangularMask()):
            ops.memory_efficient_attention(q, k, v, bias).square().sum().backward()
    assert set(reasons(block, "function").values()) == {None}
    assert block.has_failed == is_spoiled


@pytest.mark.parametrize(("dtype", "is_spoiled"), [("float32", False), ("float16", False), ("float32", True)])
def test_spconv_is_compared_with_its_references(torch, monkeypatch, dtype, is_spoiled):
    spconv = pytest.importorskip("spconv.pytorch")
    if is_spoiled:
        spoil_results(monkeypatch, spconv.ops, "implicit_gemm_backward", lambda gradients: gradients[1].mul_(1.05))
    layers = spconv.SparseSequential(
        spconv.SubMConv3d(16, 32, 3, bias=False),
        spconv.SparseConv3d(32, 32, 3, 2, bias=False, indice_key="down"),
        spconv.SparseInverseConv3d(32, 16, 3, bias=False, indice_key="down"),
    ).to("cuda", getattr(torch, dtype))
    points = (torch.rand(1, 15, 15, 15, device="cuda") < 0.3).nonzero().int().contiguous()
    features = torch.randn(len(points), 16, device="cuda", dtype=getattr(torch, dtype), requires_grad=True)
    with verified(device="cuda") as block:
        layers(spconv.SparseConvTensor(features, points, [15, 15, 15], 1)).features.square().sum().backward()
    assert set(reasons(block, "function").values()) == {None}
    assert block.has_failed == is_spoiled
