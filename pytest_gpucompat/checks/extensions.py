"""Check the packages that bring kernels of their own to torch.

A kernel or two of each show whether its build fits this stack.
"""

from __future__ import annotations

import functools
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..api import Run, check
from ._shared import attention_inputs, causal_attention, cpu_only_build, needs_attribute

if TYPE_CHECKING:
    from torch import Tensor

_APEX_WIDTH = 128
_TORCHAO_WIDTH = 128
_PYTORCH3D_NEIGHBOURS = 3
# For bitsandbytes. The magnitudes that FP4 holds are multiples of these, and of one that is too small to matter.
_FP4 = (0, 2, 3, 4, 6, 8, 12)


@check("torchvision", params={"operator": ["nms", "roi_align"]}, requires=["torchvision"], imports=["torchvision"])
def torchvision(run: Run, operator: str) -> None:
    """Verify a compiled operator of torchvision: non-maximum suppression or RoIAlign."""
    import torch

    run.load("torchvision")
    # torch.ops, because the Python wrappers can fall back to plain torch.
    compiled = torch.ops.torchvision
    if operator == "nms":
        # Unit squares in a row, in overlapping pairs: the better of each pair stays.
        left = torch.arange(32.0).repeat_interleave(2) * 3 + torch.tensor([0.0, 0.1]).repeat(32)
        boxes, scores = torch.stack([left, left * 0, left + 1, left * 0 + 1], 1), run.randn(64)
        winners = scores.view(32, 2).argmax(1) + torch.arange(32) * 2
        run.verify(
            compiled.nms(run.put(boxes), run.put(scores), 0.5),
            winners[scores[winners].argsort(descending=True)],
        )
    else:
        # A region on pixel borders, sampled at pixel centres, is an average pooling.
        image, region = run.randn(1, 4, 16, 16), torch.tensor([[0.0, 4, 4, 12, 12]])
        pooled = compiled.roi_align(run.put(image), run.put(region), 1.0, 4, 4, 2, True)
        run.verify(pooled, image[..., 4:12, 4:12].reshape(1, 4, 4, 2, 4, 2).mean((3, 5)))


@check("torchaudio", requires=["torchaudio>=0.10"])
def torchaudio(run: Run) -> None:
    """Verify the RNN-T loss, which has no fallback in Python. One label and two frames give two paths to sum."""
    import torch

    functional = run.load("torchaudio.functional")
    if not hasattr(functional, "rnnt_loss"):
        run.skip("this torchaudio has no compiled RNN-T loss", optional=True)
    logits = run.randn(8, 2, 2, 5)
    labels = run.put(torch.full((8, 1), 3), "int32")
    frames = run.put(torch.full((8,), 2), "int32")
    lengths = run.put(torch.full((8,), 1), "int32")
    loss = functional.rnnt_loss(run.put(logits), labels, frames, lengths, blank=0, reduction="none")
    blank, label = logits.log_softmax(-1)[..., 0], logits.log_softmax(-1)[..., 3]
    early, late = label[:, 0, 0] + blank[:, 0, 1], blank[:, 0, 0] + label[:, 1, 0]
    run.verify(loss, -(torch.logaddexp(early, late) + blank[:, 1, 1]))


@check("flash_attn", requires=["flash_attn", "sm>=8.0"], devices=["cuda"], level="on-demand")
def flash_attn(run: Run) -> None:
    """Verify FlashAttention 2's causal attention and its gradients. It has kernels for the GPU only."""
    attention = functools.partial(needs_attribute(run, run.load("flash_attn"), "flash_attn_func"), causal=True)
    run.verify_with_gradients(attention, attention_inputs(run), "float16", causal_attention)


@check("xformers", requires=["xformers"], devices=["cuda"], level="on-demand")
def xformers(run: Run) -> None:
    """Verify xFormers' memory-efficient causal attention and its gradients. It raises where no GPU kernel fits."""
    ops = run.load("xformers.ops")
    mask = needs_attribute(run, ops, "LowerTriangularMask")()
    attention = functools.partial(ops.memory_efficient_attention, attn_bias=mask)
    run.verify_with_gradients(attention, attention_inputs(run), "float16", causal_attention)


@check("liger_kernel", requires=["liger_kernel", "sm>=7.0"], devices=["cuda"], level="on-demand")
def liger_kernel(run: Run) -> None:
    """Verify Liger's SwiGLU, which Triton compiles, and its gradients."""
    run.compiler("CC")
    # Not liger_kernel.transformers, which imports all of that library.
    swiglu = run.load("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    run.verify_with_gradients(
        # Copies, because its backward overwrites its inputs.
        lambda gate, value: swiglu.apply(gate.clone(), value.clone()),
        {"gate": run.randn(16, 100), "value": run.randn(16, 100)},
        reference=lambda gate, value: gate * gate.sigmoid() * value,
    )


@check("apex", requires=["apex"], devices=["cuda"], level="on-demand")
def apex(run: Run) -> None:
    """Verify apex's fused layer norm and its gradient against torch's."""
    from torch.nn.functional import layer_norm

    normalization = run.load("apex.normalization")
    if not find_spec("fused_layer_norm_cuda"):
        fix = "rebuild it with APEX_CPP_EXT=1 APEX_CUDA_EXT=1, or with --cpp_ext --cuda_ext for an older one."
        cpu_only_build(run, "apex", "this is apex's Python-only build, which has no fused kernels", fix)
    layer = normalization.FusedLayerNorm(_APEX_WIDTH).to(run.device)
    run.verify_with_gradients(
        layer, {"rows": run.randn(16, _APEX_WIDTH)}, reference=lambda rows: layer_norm(rows, [_APEX_WIDTH])
    )


@check("deepspeed", requires=["deepspeed"], devices=["cuda"], level="on-demand")
def deepspeed(run: Run) -> None:
    """Verify one step of FusedAdam. Unless it was built with the package, DeepSpeed compiles it at its first use."""
    adam = run.load("deepspeed.ops.adam")
    if not run.load("deepspeed.git_version_info").installed_ops.get("fused_adam"):
        run.compiler("CXX")
        if not run.load("torch.utils.cpp_extension").CUDA_HOME:
            run.skip("needs the CUDA toolkit, to compile its operators")
    # Adam's first step is the learning rate, against the gradient.
    start, slopes = run.randn(4096), run.randn(4096).sign()
    parameter = run.put(start, requires_grad=True)
    parameter.grad = run.put(slopes)
    with run.long_deadline():
        optimizer = adam.FusedAdam([parameter], lr=0.5)
    optimizer.step()
    run.verify(parameter, start - 0.5 * slopes, "parameter after a step")


@check("mmcv", requires=["mmcv"], devices=["cuda"], level="on-demand")
def mmcv(run: Run) -> None:
    """Verify MMCV's compiled RoIAlign and its gradient. It raises for a device that it was not built for."""
    import torch

    # A region on pixel borders, sampled at pixel centres, is an average pooling.
    layer = run.load("mmcv.ops").RoIAlign((4, 4), 1.0, 2)
    region = run.put(torch.tensor([[0.0, 4, 4, 12, 12]]))
    run.verify_with_gradients(
        lambda image: layer(image, region),
        {"image": run.randn(1, 4, 16, 16)},
        reference=lambda image: image[..., 4:12, 4:12].reshape(1, 4, 4, 2, 4, 2).mean((3, 5)),
    )


@check("torch_scatter", requires=["torch_scatter"], devices=["cuda"], level="on-demand")
def torch_scatter(run: Run) -> None:
    """Verify scatter_max and its gradient. torch-scatter's sums are plain torch, and would prove nothing."""
    import torch

    library = run.load("torch_scatter")
    groups = run.put(torch.arange(64) % 8, "int64")
    run.verify_with_gradients(
        lambda rows: library.scatter_max(rows, groups, dim=0)[0],
        {"rows": run.randn(64, 16)},
        reference=lambda rows: rows.view(8, 8, 16).max(0).values,
    )


@check("pytorch3d", requires=["pytorch3d"], devices=["cuda"], level="on-demand")
def pytorch3d(run: Run) -> None:
    """Verify the distances that knn_points finds, and their gradients.

    PyTorch3D raises for a GPU where it was built without CUDA.
    """
    ops = run.load("pytorch3d.ops")
    run.verify_with_gradients(
        lambda queries, points: ops.knn_points(queries, points, K=_PYTORCH3D_NEIGHBOURS).dists,
        {"queries": run.randn(2, 16, 3), "points": run.randn(2, 64, 3)},
        reference=lambda queries, points: (
            ((queries[:, :, None] - points[:, None]) ** 2).sum(-1).topk(_PYTORCH3D_NEIGHBOURS, largest=False).values
        ),
    )


@check(
    "bitsandbytes",
    params={"operator": ["matmul_4bit", "adam_8bit"]},
    requires=["bitsandbytes"],
    devices=["cuda"],
    level="on-demand",
)
def bitsandbytes(run: Run, operator: str) -> None:
    """Verify a 4-bit matrix product, or one step of 8-bit Adam, on numbers that quantise without loss."""
    import torch

    library = run.load("bitsandbytes")
    if operator == "matmul_4bit":
        matmul = needs_attribute(run, library, "matmul_4bit")
        draws = run.randn(64, 128)
        weight = torch.tensor(_FP4, dtype=torch.float64)[(draws.abs() * 1000).long() % len(_FP4)] * draws.sign()
        weight[:, ::64] = max(_FP4)  # Each block is scaled by its largest.
        packed, state = library.functional.quantize_4bit(run.put(weight, "float16"), blocksize=64, quant_type="fp4")
        for rows in (16, 1):  # One row has a kernel of its own.
            batch = run.randn(rows, 128, dtype="float16")
            output = matmul(run.put(batch, "float16"), packed.t(), quant_state=state)
            run.verify(output, batch @ weight.T, f"product of {rows} rows")
    else:
        # Adam's first step is the learning rate, against the gradient. Smaller tensors would keep 32-bit state.
        start, slopes = run.randn(8192), run.randn(8192).sign()
        parameter = run.put(start, requires_grad=True)
        parameter.grad = run.put(slopes)
        # The kernel works out 1 - beta in float32, which loses three digits at the usual 0.999.
        library.optim.Adam8bit([parameter], lr=0.5, betas=(0.5, 0.75)).step()
        run.verify(parameter, start - 0.5 * slopes, "parameter after a step")


@check("torchao", requires=["torchao"], devices=["cuda"], level="on-demand")
def torchao(run: Run) -> None:
    """Quantise a linear layer to int8 and verify its output, on numbers that lose nothing by it."""
    import torch

    quantization = run.load("torchao.quantization")
    weight, batch = _int8_rows(run, 64), _int8_rows(run, 32)
    layer = torch.nn.Linear(_TORCHAO_WIDTH, len(weight), bias=False)
    layer.weight = torch.nn.Parameter(run.put(weight))
    if hasattr(quantization, "Int8DynamicActivationInt8WeightConfig"):
        recipe = quantization.Int8DynamicActivationInt8WeightConfig()
    else:
        recipe = needs_attribute(run, quantization, "int8_dynamic_activation_int8_weight")()
    needs_attribute(run, quantization, "quantize_")(torch.nn.Sequential(layer), recipe)
    if type(layer.weight) is torch.nn.Parameter:
        run.fail("quantize_ left the layer as it was, so no int8 kernel would run", culprit="torchao")
    with torch.no_grad():
        # Versions differ in whether a row's largest value becomes 127 or 127.5, which moves results by 0.4% each.
        run.verify(layer(run.put(batch)), batch @ weight.T, precision="bfloat16")


def _int8_rows(run: Run, rows: int) -> Tensor:
    """Draw rows of whole numbers that each reach 127, so that int8 holds them without loss."""
    values = (run.randn(rows, _TORCHAO_WIDTH) * 40).round().clamp(-127, 127)
    values[:, 0] = 127 * run.randn(rows).sign()
    return values
