"""Check submanifold and strided sparse convolution against dense conv3d, with each algorithm of each library."""

from __future__ import annotations

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterator, NamedTuple, Sequence

from ..api import Run, check

if TYPE_CHECKING:
    from torch import Tensor

_SHAPE = (2, 16, 11, 13, 15)
_MODES = {"submanifold": 1, "strided": 2}


def _variants() -> Iterator[dict[str, object]]:
    for library, requires in (("spconv", "spconv"), ("torchsparse", "torchsparse>=2")):
        for dtype, devices in (("float32", ("cuda", "cpu")), ("float16", ("cuda",))):
            for mode in _MODES:
                yield {
                    "library": library,
                    "dtype": dtype,
                    "mode": mode,
                    "requires": requires,
                    "devices": devices,
                }


@check("sparse_conv", params=list(_variants()))
def sparse_conv(run: Run, library: str, dtype: str, mode: str, shape: Sequence[int] = _SHAPE) -> None:
    """Verify a sparse convolution with each of the library's algorithms."""
    problem = _SparseProblem(run, dtype, _MODES[mode], shape)
    run.record(shape=list(shape))
    for result in problem.convolve(library):
        run.verify(result.features, problem.expected(result), result.label, precision=result.precision)


@check(
    "sparse_conv",
    params=[
        {**entry, "devices": "cuda", "id": "{library}-{dtype}-{mode}-backward".format(**entry)} for entry in _variants()
    ],
    level="full",
)
def sparse_conv_backward(run: Run, library: str, dtype: str, mode: str) -> None:
    """Verify a sparse convolution's gradients with each algorithm that has a backward pass."""
    import torch

    problem = _SparseProblem(run, dtype, _MODES[mode], _SHAPE)
    for result in problem.convolve(library):
        if result.weight_gradient is None:
            continue
        expected = problem.expected(result)
        slopes = run.randn(*expected.shape, dtype=dtype)
        volume, weight = torch.autograd.grad(expected, [problem.volume, problem.weight], slopes, retain_graph=True)
        result.features.backward(run.put(slopes, dtype))
        features = _at(volume, problem.sites)
        run.verify(result.inputs.grad, features, f"{result.label}: input gradient", precision=result.precision)
        run.verify(result.weight_gradient(), weight, f"{result.label}: weight gradient", precision=result.precision)


class _SparseProblem:
    """Sparse data and weights, with their dense convolution."""

    def __init__(self, run: Run, dtype: str, stride: int, shape: Sequence[int]) -> None:
        import torch

        self._run = run
        self._dtype = dtype
        self._stride = stride
        self._shape = shape
        occupied = run.randn(shape[0], 1, *shape[2:]) > 1
        # Some libraries take the grid's size from its outermost points.
        occupied[:, :, 0, 0, 0] = occupied[:, :, -1, -1, -1] = True
        self.sites = occupied[:, 0].nonzero().contiguous()
        self.volume = (run.randn(*shape, dtype=dtype) * occupied).requires_grad_()
        filters = 32 if shape[1] != 32 else 16  # Unequal, so that the weight's shape shows its layout.
        self.weight = (run.randn(filters, shape[1], 3, 3, 3, dtype=dtype) / 16).requires_grad_()
        self.dense = torch.nn.functional.conv3d(self.volume, self.weight, stride=stride, padding=1)
        reached = torch.nn.functional.max_pool3d(torch.nn.functional.pad(occupied.float(), [1] * 6), 3, stride)
        self._active = (occupied if stride == 1 else reached > 0)[:, 0]

    def convolve(self, library: str) -> Iterator[_Convolved]:
        """Yield the library's result for each of its algorithms."""
        features = _at(self.volume, self.sites)
        return _LIBRARIES[library](self._run, features, self.sites, self._shape, self.weight, self._stride, self._dtype)

    def expected(self, result: _Convolved) -> Tensor:
        """Return the dense result at the library's output sites. Fails unless they are exactly the active ones."""
        self._run.expect_dtype(result.features, self._dtype)
        sites = result.sites.cpu().long()
        got, wanted = sorted(sites.tolist()), self._active.nonzero().tolist()
        if got != wanted:
            self._run.fail(f"{result.label}: its {len(got)} output sites are not the {len(wanted)} expected")
        return _at(self.dense, sites)


def _at(volume: Tensor, positions: Tensor) -> Tensor:
    """The channels of an (N, C, *space) tensor at (n, *position) rows."""
    sample, *axes = positions.unbind(1)
    return volume[(sample, slice(None), *axes)]


class _Convolved(NamedTuple):
    """One algorithm's output, with what is needed to check its gradients."""

    label: str
    features: Tensor
    # Rows of (batch, d0, d1, d2) on the output grid.
    sites: Tensor
    inputs: Tensor
    # The gradient of the layer's weight, in conv3d's layout. None where there is no backward.
    weight_gradient: Callable[[], Tensor] | None
    precision: str | None = None


def _spconv(
    run: Run, features: Tensor, sites: Tensor, shape: Sequence[int], weight: Tensor, stride: int, dtype: str
) -> Iterator[_Convolved]:
    """Run one 3x3x3 convolution in spconv's own terms, once for each of its algorithms."""
    spconv = run.load("spconv")
    algorithms: dict[str, dict[str, object]] = {"spconv 1.x": {}}
    if importlib.util.find_spec("spconv.pytorch"):
        spconv = run.load("spconv.pytorch")
        names = ["Native", "MaskImplicitGemm"] if run.on_gpu else ["Native"]
        algorithms = {f"spconv {name}": {"algo": getattr(spconv.ConvAlgo, name)} for name in names}
    kind = spconv.SubMConv3d if stride == 1 else spconv.SparseConv3d
    filters, channels = weight.shape[:2]
    for label, options in algorithms.items():
        layer = kind(channels, filters, 3, stride=stride, padding=1, bias=False, **options)
        layout = _spconv_layout(tuple(layer.weight.shape), filters, channels)
        layer.weight.data = run.put(weight.permute(layout).contiguous(), dtype)
        inputs = run.put(features.contiguous(), dtype, requires_grad=True)
        # Non-contiguous indices give wrong results without an error.
        indices = run.put(sites, "int32").contiguous()
        output = layer(spconv.SparseConvTensor(inputs, indices, list(shape[2:]), shape[0]))
        gradient = _gradient_of(layer.weight, layout, None)
        yield _Convolved(label, output.features, output.indices, inputs, gradient)


def _spconv_layout(shape: tuple[int, ...], filters: int, channels: int) -> tuple[int, ...]:
    """Return the order of the weight's axes, which differs between spconv's versions and algorithms."""
    layouts: dict[tuple[int, ...], tuple[int, ...]] = {
        (3, 3, 3, channels, filters): (2, 3, 4, 1, 0),
        (3, 3, 3, filters, channels): (2, 3, 4, 0, 1),
        (filters, 3, 3, 3, channels): (0, 2, 3, 4, 1),
    }
    return layouts[shape]


def _gradient_of(parameter: Tensor, layout: tuple[int, ...], shape: Sequence[int] | None) -> Callable[[], Tensor]:
    back = [layout.index(axis) for axis in range(len(layout))]
    return lambda: parameter.grad.reshape(shape or parameter.shape).permute(back)


def _torchsparse(
    run: Run, features: Tensor, sites: Tensor, shape: Sequence[int], weight: Tensor, stride: int, dtype: str
) -> Iterator[_Convolved]:
    """Run one 3x3x3 convolution in torchsparse's own terms, once for each of its dataflows."""
    if not run.on_gpu:
        run.skip("torchsparse needs a GPU even to be imported")
    torchsparse, nn = run.load("torchsparse"), run.load("torchsparse.nn")
    filters, channels = weight.shape[:2]
    layout = (4, 3, 2, 1, 0)
    kernel = weight.permute(layout)
    for dataflow, options in _torchsparse_dataflows(run.load("torchsparse.nn.functional")).items():
        layer = nn.Conv3d(channels, filters, 3, stride=stride, bias=False, **options)
        layer.kernel.data = run.put(kernel.reshape(27, channels, filters), dtype)
        inputs = run.put(features.contiguous(), dtype, requires_grad=True)
        if options:
            output = layer(torchsparse.SparseTensor(inputs, run.put(sites, "int32")))
            output_sites = output.coords
        else:
            # 2.0 has the batch last, and keeps strided coordinates on the input's grid.
            output = layer(torchsparse.SparseTensor(inputs, run.put(sites.roll(-1, 1), "int32")))
            output_sites = output.coords.roll(1, 1)
            output_sites[:, 1:] //= stride
        # Its float32 kernels use TF32 wherever the GPU has it.
        precision = "tf32" if dtype == "float32" else None
        # FetchOnDemand has no backward of its own, and the one that it borrows is wrong on any stack.
        gradient = None if dataflow == "FetchOnDemand" else _gradient_of(layer.kernel, layout, kernel.shape)
        yield _Convolved(f"torchsparse {dataflow}", output.feats, output_sites, inputs, gradient, precision)


def _torchsparse_dataflows(functional: ModuleType) -> dict[str, dict[str, object]]:
    if not hasattr(functional, "Dataflow"):
        return {"2.0": {}}
    dataflows: dict[str, dict[str, object]] = {}
    for name in ("ImplicitGEMM", "GatherScatter", "FetchOnDemand"):
        default = functional.conv_config.get_default_conv_config()
        config = type(default)(default)
        config["dataflow"] = getattr(functional.Dataflow, name)
        dataflows[name] = {"padding": 1, "config": config}
    return dataflows


_LIBRARIES = {"spconv": _spconv, "torchsparse": _torchsparse}
