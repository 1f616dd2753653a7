"""Products, convolutions and attention at the sizes of training, for which the libraries choose other kernels.

The inputs are small integers, so every precision must give exactly the right answer, in every element.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..api import Run, check
from ._shared import Product, attend, free_bytes, side_for, signs, size_for_device

if TYPE_CHECKING:
    from torch import Tensor

_GPU_MEMORY = 1.2
_HEAD_SIZE = 64
# How often a key's number is spelt out in its features, which sets it apart from all other keys.
_SPELLINGS = 5


def _variant(kind: str, precision: str, **more: object) -> dict[str, object]:
    return {"id": f"{kind}-{precision}", "precision": precision, "devices": "cuda", **more}


@check(
    "large",
    params=[
        _variant("product", "float32", devices=("cuda", "cpu")),
        _variant("product", "tf32", requires="sm>=8.0"),
        _variant("product", "float16"),
        _variant("product", "bfloat16", requires="bf16"),
        _variant("product", "float64"),
    ],
    group="speed",
    gpu_memory=_GPU_MEMORY,
)
def large_product(run: Run, precision: str) -> None:
    """Verify large matrix products and linear layers."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = "float32" if precision == "tf32" else precision
    side = side_for(run, 4 * torch.finfo(getattr(torch, dtype)).bits // 8)
    if dtype == "float64":  # Most GPUs do it at 1/64 of their speed.
        side //= 2
    # The second has the shape of a weight's gradient, whose long sums are split among the multiprocessors.
    for shape in ((side // 8, side // 8, side * 8), (side, side, side)):
        product = Product(run, shape, dtype, exact=True)
        product.verify(product.left @ product.right, "the product")
        bias = signs(run, shape[1])
        layer = torch.nn.functional.linear(product.left, product.right.T.contiguous(), run.put(bias, dtype))
        product.verify(layer, "the linear layer", bias)
        del product, layer


@check(
    "large",
    params=[
        _variant("product", "fp8", requires=["fp8", "torch>=2.5", "cuda>=12"]),
        _variant("product", "int8", requires=["sm>=8.0", "torch>=2.3", "cuda>=12.1"]),
    ],
    group="speed",
    gpu_memory=_GPU_MEMORY,
)
def large_quantised_product(run: Run, precision: str) -> None:
    """Verify a large matrix product in int8 or fp8."""
    import torch

    side = side_for(run, 12)
    product = Product(run, (side, side, side), "float16", exact=True)
    dtype = torch.int8 if precision == "int8" else torch.float8_e4m3fn
    left, right = product.left.to(dtype), product.right.T.contiguous().to(dtype).T
    if precision == "int8":
        output = torch._int_mm(left, right)
    else:
        one = torch.ones((), device=run.device)
        output = torch._scaled_mm(left, right, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    product.verify(output, "the product")
    run.record(dtype=precision)


@check(
    "large",
    params=[
        _variant("convolution", "float32", devices="cpu"),
        _variant("convolution", "tf32", requires="sm>=8.0"),
        _variant("convolution", "float16"),
        _variant("convolution", "bfloat16", requires=["bf16", "torch>=1.10"]),
    ],
    group="cudnn",
    gpu_memory=0.5,
)
def large_convolution(run: Run, precision: str) -> None:
    """Verify a layer from the middle of a ResNet, and its gradients."""
    import torch

    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    channels, side = (128, 28) if run.on_gpu else (32, 14)
    image = signs(run, 1, channels, side, side).float().requires_grad_()
    weight = signs(run, channels, channels, 3, 3, density=4 / channels).float().requires_grad_()
    slopes = signs(run, 1, channels, side, side, density=12 / side**2).float()
    # Sums of a few dozen ones are exact in float32 too, where the CPU is ten times as fast.
    expected = torch.nn.functional.conv2d(image, weight, padding=1)
    (expected * slopes).sum().backward()

    batch = _SignedCopies(run, _copies(run, 256, image.numel() * 32), "float32" if precision == "tf32" else precision)
    images = batch.of(image, batch.first).contiguous(memory_format=torch.channels_last).requires_grad_()
    filters = run.put(weight, batch.dtype).contiguous(memory_format=torch.channels_last).requires_grad_()
    output = torch.nn.functional.conv2d(images, filters, padding=1)
    run.record(shape=list(images.shape), dtype=batch.dtype)
    (output * batch.of(slopes, batch.second)).sum().backward()
    batch.verify(output, expected, batch.first, "the convolution", step=1)
    batch.verify(images.grad, image.grad, batch.second, "the gradient of the input", step=1)
    batch.verify(filters.grad[None], weight.grad[None], batch.both.sum()[None], "the gradient of the weight", step=1)


@check(
    "large",
    params=[
        _variant("attention-flash", "bfloat16", backend="flash", requires=["sm>=8.0", "torch>=2.1"]),
        _variant("attention-efficient", "float16", backend="efficient"),
        _variant("attention-flash", "float32", backend="flash", devices="cpu", requires="torch>=2.1"),
    ],
    requires=["torch>=2"],
    group="speed",
    gpu_memory=_GPU_MEMORY,
)
def large_attention(run: Run, precision: str, backend: str) -> None:
    """Verify attention over a long sequence, and its gradients.

    Each query matches two keys equally, and the others so badly that their weights round to zero.
    """
    import torch

    length = 4096 if run.on_gpu else 256
    query, key, value, matches = _attention_inputs(run, length)
    slopes = signs(run, length, _HEAD_SIZE).float()
    weights = ((query[:, None] * key[matches]).sum(2) / _HEAD_SIZE**0.5).softmax(1)
    expected = (weights[..., None] * value[matches]).sum(1)
    (expected * slopes).sum().backward()

    heads = _SignedCopies(run, _copies(run, 32, query.numel() * 64), precision)
    plain = torch.ones_like(heads.first)
    given = ((query, plain), (key, plain), (value, heads.first))
    queries, keys, values = (heads.of(tensor[None], scales).requires_grad_() for tensor, scales in given)
    output = attend(run, backend, queries[None], keys[None], values[None], causal=False)[0]
    run.record(shape=[1, *queries.shape], dtype=precision)
    (output * heads.of(slopes[None], heads.second)).sum().backward()
    heads.verify(output, expected[None], heads.first, "the attention", step=1)
    heads.verify(queries.grad, query.grad[None], heads.both, "the gradient of the query", step=1 / 8)
    heads.verify(keys.grad, key.grad[None], heads.both, "the gradient of the key", step=1 / 2)
    heads.verify(values.grad, value.grad[None], heads.second, "the gradient of the value", step=1 / 2)


@check(
    "large",
    params=[_variant("attention-cudnn", "bfloat16")],
    requires=["torch>=2.5", "sm>=8.0"],
    group="cudnn",
    level="full",
    gpu_memory=_GPU_MEMORY,
)
def large_attention_by_cudnn(run: Run, precision: str) -> None:
    """Run `large_attention` with cuDNN's back end."""
    large_attention(run, precision, "cudnn")


def _attention_inputs(run: Run, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One head's query, key and value, and for each query the places of its two keys."""
    import torch

    pairs = length // 2
    bits = (pairs - 1).bit_length()
    digits = (torch.arange(length)[:, None] >> torch.arange(bits)) & 1
    spelt = bits * _SPELLINGS
    key = signs(run, length, _HEAD_SIZE).float()
    key[:, :spelt] = (2 * digits - 1).repeat(1, _SPELLINGS)
    wanted = run.randn(length).argsort() % pairs
    query = 32 * key[wanted]
    query[:, spelt:] = 0
    value = signs(run, length, _HEAD_SIZE).float()
    matches = torch.stack([wanted, wanted + pairs], 1)
    return query.requires_grad_(), key.requires_grad_(), value.requires_grad_(), matches


def _copies(run: Run, most: int, bytes_each: int) -> int:
    """Choose the size of a batch: `most`, or fewer on a small or full GPU."""
    count = size_for_device(run, big_gpu=most, small_gpu=most // 4, cpu=4)
    while count > 4 and count * bytes_each > free_bytes(run) // 2:
        count //= 2
    return count


class _SignedCopies:
    """Copies of one sample, each with a sign of its own, so that the CPU's answer for one holds for them all."""

    def __init__(self, run: Run, size: int, dtype: str) -> None:
        self._run, self.dtype = run, dtype
        self.first = signs(run, size).float()
        # These add up to 2, which keeps a gradient that is summed over the batch small, and not zero.
        self.both = (run.randn(size).argsort() <= size // 2) * 2.0 - 1
        self.second = self.first * self.both

    def of(self, sample: Tensor, scales: Tensor) -> Tensor:
        """Make the batch on the device: one copy of `sample` for each of the `scales`."""
        return _scaled(self._run.put(sample, self.dtype), scales)

    def verify(self, actual: Tensor, sample: Tensor, scales: Tensor, what: str, step: float) -> None:
        """Fail unless `actual` is `sample` times each of the `scales`, to within half a `step`.

        Every right value is a multiple of `step`. Winograd's and FFT convolutions come only near to one.
        """
        run, sample, actual = self._run, sample.detach(), actual.detach()
        run.expect_dtype(actual, self.dtype)
        expected = _scaled(sample.to(run.device, actual.dtype), scales)
        wrong = ~((actual - expected).abs() < step / 2)
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            run.fail(
                f"{what} of shape {tuple(actual.shape)} is wrong in {int(wrong.sum())} elements; "
                f"at {place} it is {float(actual[place]):g}, expected {float(expected[place]):g}"
            )
        # The device judged itself above, so the host reads a sample too.
        nearest = (actual[-1].float() / step).round() * step
        run.verify(nearest, (sample[0] * scales[-1]).double(), what, precision="exact")


def _scaled(sample: Tensor, scales: Tensor) -> Tensor:
    return sample * scales.to(sample).view(-1, *[1] * (sample.dim() - 1))
