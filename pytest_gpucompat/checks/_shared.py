"""What several families of checks share. All of it runs in a check's child."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, ContextManager, NoReturn

from ..api import Finding, Run

if TYPE_CHECKING:
    from torch import Tensor

_ATTENTION_BACKENDS = {
    "math": "MATH",
    "efficient": "EFFICIENT_ATTENTION",
    "flash": "FLASH_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
}

# In each sum of an exact product. 256, up to which bfloat16 holds every integer, is then nine standard deviations.
_NONZERO_TERMS = 768
_ELEMENTS_AT_ONCE = 1 << 23
_SMALLEST_SIDE = 512
_BIG_GPU_MULTIPROCESSORS = 64


def gpu_index(run: Run) -> int:
    """Return the number of the GPU under test."""
    return int(run.device.partition(":")[2])


def as_array(run: Run, tensor: Tensor) -> Any:
    """Convert a tensor to a float32 numpy array, by way of lists, so that it works if torch cannot reach numpy."""
    import numpy

    return numpy.array(run.put(tensor).tolist(), dtype="float32")


def as_tensor(run: Run, array: Any) -> Tensor:
    """Convert a library's array for `run.verify`. The caller must prove on which device it was computed."""
    import torch

    return torch.tensor(array.tolist(), device=run.device)


def cpu_only_build(run: Run, library: str, evidence: str, fix: str) -> NoReturn:
    """Warn and skip, which fails where the library is required."""
    run.warn(Finding("cpu-only-build", culprit=library, evidence=[evidence], fix=f"If it is to use the GPU: {fix}"))
    run.skip(f"this {library} is a CPU-only build")


def verify_crossing(run: Run, square: Callable[[Tensor], Tensor]) -> None:
    """Verify that data crosses between torch and a library, with torch multiplying before and after it.

    `square` multiplies a matrix by itself in the library.
    """
    matrix = run.randn(32, 32)
    placed = run.put(matrix)
    returned = square(placed @ placed)
    run.verify(returned, (matrix @ matrix) @ (matrix @ matrix), "the library's product of torch's tensor")
    run.verify(returned @ placed, matrix.matrix_power(5), "torch's product of the library's array")


def needs_attribute(run: Run, owner: object, name: str) -> Any:
    """Return an attribute, or skip if the release is too old to have it, even where the library is required."""
    if not hasattr(owner, name):
        run.skip(f"needs a release that has {getattr(owner, '__name__', owner)}.{name}", optional=True)
    return getattr(owner, name)


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute causal attention by its definition, for tensors of the shape (batch, position, head, feature)."""
    import torch

    scores = torch.einsum("bqhf,bkhf->bhqk", query, key) / query.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:]).triu(1).bool()
    return torch.einsum("bhqk,bkhf->bqhf", scores.masked_fill(future, -float("inf")).softmax(-1), value)


def attention_inputs(run: Run) -> dict[str, Tensor]:
    """Draw a query, a key and a value in the shape that `causal_attention` takes."""
    return {name: run.randn(2, 96, 2, 64, dtype="float16") for name in ("query", "key", "value")}


def attend(run: Run, backend: str, query: Tensor, key: Tensor, value: Tensor, causal: bool = True) -> Tensor:
    """Run scaled_dot_product_attention by this back end alone. Skips the check if it has no kernel for the device."""
    import torch

    try:
        with _only_backend(run, backend):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            run.skip(f"this torch has no {backend} attention for this device", optional=True)
        raise


def _only_backend(run: Run, backend: str) -> ContextManager[object]:
    import torch

    if run.torch_version < (2, 3):
        return torch.backends.cuda.sdp_kernel(backend == "flash", backend == "math", backend == "efficient")
    selection = run.load("torch.nn.attention")
    return selection.sdpa_kernel(getattr(selection.SDPBackend, _ATTENTION_BACKENDS[backend]))


def free_bytes(run: Run) -> int:
    """Return how much this process can still allocate. The CPU, or a torch that cannot say, counts as 1 GiB."""
    import torch

    if not (run.on_gpu and hasattr(torch.cuda, "mem_get_info")):
        return 1 << 30
    return int(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())


def is_big_gpu(run: Run) -> bool:
    """Whether the device has so many multiprocessors that only the largest sizes fill it."""
    import torch

    return run.on_gpu and torch.cuda.get_device_properties(run.device).multi_processor_count >= _BIG_GPU_MULTIPROCESSORS


def size_for_device(run: Run, big_gpu: int, small_gpu: int, cpu: int) -> int:
    """Choose the size that suits the device under test."""
    if not run.on_gpu:
        return cpu
    return big_gpu if is_big_gpu(run) else small_gpu


def side_for(run: Run, bytes_per_element: int) -> int:
    """Choose the side of square matrices that keep every multiprocessor at work, in under half of the free memory."""
    side = size_for_device(run, big_gpu=8192, small_gpu=4096, cpu=_SMALLEST_SIDE)
    room = free_bytes(run) // 2
    while side > _SMALLEST_SIDE and side**2 * bytes_per_element > room:
        side //= 2
    return side


def fastest_dtype(run: Run) -> str:
    """Return the dtype that training uses on this device."""
    import torch

    major = torch.cuda.get_device_capability(run.device)[0] if run.on_gpu else 0
    if major >= 8 and run.torch_version >= (1, 10):
        return "bfloat16"
    return "float16" if major >= 7 else "float32"


def signs(run: Run, *shape: int, density: float = 1.0) -> Tensor:
    """Draw seeded values of 1 and -1 on the CPU, with zeros between them where `density` is under 1."""
    values = run.randn(*shape)
    kept = (values.abs() / 2**0.5).erfc() <= density
    return ((values >= 0) * 2.0 - 1).double() * kept


class Product:
    """The operands of a large matrix product on the device, and the means to verify its whole result.

    `left` is (rows, inner) and `right` is (inner, columns). With `exact` they hold only 0, 1 and -1. The caller
    multiplies them in any way, and gives the output to `verify`.

    The CPU computes no large product. Each row of an operand is the row above, moved on by one. So an operand is a
    short vector on the CPU, and the weighted sum of each row of the product (Freivalds' check) is two correlations of
    such vectors.
    """

    def __init__(self, run: Run, shape: tuple[int, int, int], dtype: str, exact: bool) -> None:
        rows, columns, inner = shape
        self._run = run
        self._shape = shape
        self._dtype = dtype
        self._exact = exact
        if exact:
            left = signs(run, rows + inner - 1)
            right = signs(run, inner + columns - 1, density=_NONZERO_TERMS / inner)
        else:
            left = run.randn(rows + inner - 1, dtype=dtype)
            right = run.randn(inner + columns - 1, dtype=dtype)
        self._weights = signs(run, columns) * (1 + (run.randn(columns).abs() * 100).round())
        self._sums = _correlate(left, _correlate(right, self._weights))
        if exact:
            self._sums = self._sums.round()
        self.left = run.put(left, dtype).as_strided((rows, inner), (1, 1)).contiguous()
        self.right = run.put(right, dtype).as_strided((inner, columns), (1, 1)).contiguous()

    def verify(self, output: Tensor, what: str, bias: Tensor | None = None) -> None:
        """Verify the weighted sum of each row of `output`. `bias`, on the CPU, is what was added to each row."""
        import torch

        run = self._run
        run.record(shape=list(self._shape), dtype=self._dtype)
        weights = self._weights.to(run.device)
        parts = output.split(max(1, _ELEMENTS_AT_ONCE // len(weights)))
        # Elementwise kernels, which share nothing with the library that made the product.
        sums = torch.cat([(part * weights).sum(1) for part in parts])
        expected = self._sums if bias is None else self._sums + (bias * self._weights).sum()
        size = "x".join(map(str, self._shape))
        if self._exact:
            wrong = (sums.cpu() != expected).nonzero().flatten().tolist()
            if wrong:
                rows = f"{len(wrong)} of its {len(sums)} rows, from row {wrong[0]} to row {wrong[-1]}"
                run.fail(f"{what} of size {size} is wrong in {rows}")
        precision = "exact" if self._exact else self._dtype
        run.verify(sums, expected, f"the sums of the rows of {what} of size {size}", precision=precision)


def _correlate(long: Tensor, short: Tensor) -> Tensor:
    """Element i is the sum over j of long[i + j] * short[j]."""
    import torch

    size = 1 << (len(long) - 1).bit_length()
    spectrum = torch.fft.rfft(long, size) * torch.fft.rfft(short, size).conj()
    return torch.fft.irfft(spectrum, size)[: len(long) - len(short) + 1]
