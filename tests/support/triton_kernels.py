"""Triton kernels in the styles that libraries use. Each function launches some, and returns their results."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, out, stride, columns, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + lanes, mask=lanes < columns, other=-float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, axis=0))
    tl.store(out + row * stride + lanes, weights / tl.sum(weights, axis=0), mask=lanes < columns)


def softmax(x, **options):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, x.stride(0), x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]), **options)
    return out


@triton.jit
def matmul_kernel(a, b, out, M, N, K, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    left = tl.make_block_ptr(a, (M, K), (K, 1), (row, 0), (BLOCK, 32), (1, 0))
    right = tl.make_block_ptr(b, (K, N), (N, 1), (0, column), (32, BLOCK), (1, 0))
    total = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for _ in range(0, tl.cdiv(K, 32)):
        block = tl.load(left, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(block, tl.load(right, boundary_check=(0, 1), padding_option="zero"), total)
        left, right = tl.advance(left, (0, 32)), tl.advance(right, (32, 0))
    target = tl.make_block_ptr(out, (M, N), (N, 1), (row, column), (BLOCK, BLOCK), (1, 0))
    tl.store(target, total.to(out.dtype.element_ty), boundary_check=(0, 1))


def matmul(x):
    (rows, terms), other = x.shape, x.T.contiguous()
    out = x.new_empty(rows, rows)
    matmul_kernel[(triton.cdiv(rows, 32),) * 2](x, other, out, rows, rows, terms, BLOCK=32)
    return out


@triton.jit
def attention_kernel(x, out, length, stride, scale, BLOCK: tl.constexpr):
    rows, lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK)
    queries = tl.load(x + rows[:, None] * stride + lanes[None, :], mask=rows[:, None] < length, other=0.0)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    weight = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in tl.range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK, num_stages=2):
        columns = start + lanes
        keys = tl.load(x + columns[:, None] * stride + lanes[None, :], mask=columns[:, None] < length, other=0.0)
        scores = tl.where(rows[:, None] >= columns[None, :], tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, kept = tl.math.exp2(scores - new_best[:, None]), tl.math.exp2(best - new_best)
        weight = weight * kept + tl.sum(shares, 1)
        total = total * kept[:, None] + tl.dot(shares.to(keys.dtype), keys)
        best = new_best
    tl.store(out + rows[:, None] * BLOCK + lanes[None, :], total / weight[:, None], mask=rows[:, None] < length)


def attention(x):
    out = x.new_empty(len(x), 32)
    attention_kernel[(triton.cdiv(len(x), 32),)](x, out, len(x), x.stride(0), 0.05, BLOCK=32)
    return out


@triton.jit
def dropout_kernel(x, out, count, seed, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + lanes, mask=lanes < count)
    noisy = tl.where(tl.rand(seed, lanes) > 0.25, values / 0.75, 0.0) + tl.randn(seed + 1, lanes)
    tl.store(out + lanes, noisy, mask=lanes < count)


def dropout(x):
    out = torch.empty_like(x)
    dropout_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), 123, BLOCK=2048)
    return out


@triton.jit
def column_sums_kernel(x, out, columns, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * columns + lanes, mask=lanes < columns)
    tl.atomic_add(out + lanes, values.to(tl.float32), mask=lanes < columns)


def column_sums(x):
    out = torch.zeros(x.shape[1], device=x.device)
    column_sums_kernel[(len(x),)](x, out, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def _decay(first_factor, first_total, second_factor, second_total):
    return first_factor * second_factor, first_total * second_factor + second_total


@triton.jit
def scan_kernel(x, out, places, stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + lanes).to(tl.float32)
    _, states = tl.associative_scan((tl.sigmoid(values), values), 0, _decay)
    tl.store(out + row * BLOCK + lanes, states + tl.cumsum(values, 0) + tl.sort(values))
    tl.store(places + row, tl.argmax(values, 0) - (-row) // 3)


def scan(x):
    out, places = x.new_empty(len(x), 64), torch.empty(len(x), dtype=torch.int32, device=x.device)
    scan_kernel[(len(x),)](x, out, places, x.stride(0), BLOCK=64)
    return out


@triton.jit
def scatter_kernel(x, targets, out, stride, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + tl.load(targets + row) * BLOCK + lanes, tl.load(x + row * stride + lanes))


def scatter_with_repeats(x):
    """Any of several programs may write last, and half of the output is never written."""
    targets, out = torch.arange(len(x), device=x.device) % 5, x.new_empty(10, 32)
    scatter_kernel[(len(x),)](x, targets, out, x.stride(0), BLOCK=32)


@triton.jit
def locked_kernel(x, lock, out, stride, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + lanes, tl.load(out + lanes) + tl.load(x + tl.program_id(0) * stride + lanes))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def sum_under_a_lock(x):
    lock = torch.zeros(1, dtype=torch.int32, device=x.device)
    locked_kernel[(len(x),)](x, lock, x.new_zeros(32), x.stride(0), BLOCK=32)


@triton.jit
def row_starts_kernel(x, out, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    if WIDE:
        row = row.to(tl.int64)
    tl.store(out + row, tl.load(x + row * stride))


def row_starts(x, wide):
    out = x.new_empty(len(x))
    row_starts_kernel[(len(x),)](x, out, x.stride(0), WIDE=wide)
    return out


@triton.jit
def scale_kernel(x, out, factor, count, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + lanes, mask=lanes < count).to(tl.float32)
    tl.store(out + lanes, values * factor, mask=lanes < count)


def scale(x, out, factor):
    scale_kernel[(triton.cdiv(x.numel(), 128),)](x, out, factor, x.numel(), BLOCK=128)
    return out


class Tripled(torch.autograd.Function):
    """Its backward pass works in place, as Liger's do."""

    @staticmethod
    def forward(context, x):
        return scale(x, torch.empty_like(x), 3.0)

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        return scale(gradient, gradient, 3.0)


def tripled_by_an_operator():
    """Return the same as an operator, which needs torch 2.6."""

    @torch.library.triton_op("gpucompat_tests::tripled", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(scale_kernel)[(triton.cdiv(x.numel(), 128),)](x, out, 3.0, x.numel(), BLOCK=128)
        return out

    tripled.register_autograd(lambda context, gradient: tripled(gradient.contiguous()))
    return tripled
