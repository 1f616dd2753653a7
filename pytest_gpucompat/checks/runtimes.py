"""Check the libraries that drive the GPU without torch: their kernels, and tensors that cross to them and back."""

from __future__ import annotations

import json
import os
import pkgutil
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ..api import Blame, CheckFailed, Run, check
from ._shared import as_array, as_tensor, cpu_only_build, gpu_index, needs_attribute, verify_crossing

if TYPE_CHECKING:
    from torch import Tensor

_JAX_PLATFORM_VARIABLES = ("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "JAX_DEFAULT_DEVICE")

# ONNX Runtime's names for what computes on each kind of device.
_CUDA_PROVIDER, _CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"
# An operator, its inputs and its output.
_ONNX_GRAPH = (("Conv", ("image", "weight"), "features"), ("MatMul", ("features", "matrix"), "output"))

_FAISS_WIDTH, _FAISS_NEIGHBOURS = 32, 4
_FAISS_WORKSPACE_BYTES = 32 << 20


@check("jax", params=[{"id": "jit"}], requires=["jax"], level="on-demand")
def jax(run: Run) -> None:
    """Verify a convolution and a product that XLA compiles, and that they ran on the device under test.

    JAX chooses the kind of device itself, so a silent fall back to the CPU shows.
    """
    from torch.nn.functional import conv2d

    library, device = _open_jax(run)
    image, weight, matrix = run.randn(2, 8, 10, 10), run.randn(8, 8, 3, 3), run.randn(64, 32)

    def network(image: Any, weight: Any, matrix: Any) -> Any:
        features = library.lax.conv(image, weight, (1, 1), "VALID", precision=library.lax.Precision.HIGHEST)
        return library.numpy.matmul(abs(features).reshape(16, 64), matrix, precision=library.lax.Precision.HIGHEST)

    arrays = [library.device_put(as_array(run, tensor), device) for tensor in (image, weight, matrix)]
    output = library.jit(network)(*arrays)
    _expect_on_jax_device(run, output, device)
    run.verify(as_tensor(run, output), conv2d(image, weight).abs().reshape(16, 64) @ matrix)


@check("jax", params=[{"id": "dlpack-torch_first"}], requires=["jax"], level="on-demand")
def jax_crossing(run: Run) -> None:
    """Verify that tensors cross between torch and JAX through DLPack."""
    import torch

    library, device = _open_jax(run)
    to_jax, to_torch = needs_attribute(run, library.numpy, "from_dlpack"), needs_attribute(run, torch, "from_dlpack")

    def square(tensor: Any) -> Any:
        array = to_jax(tensor)
        _expect_on_jax_device(run, array, device)
        return to_torch(library.numpy.matmul(array, array, precision=library.lax.Precision.HIGHEST).block_until_ready())

    verify_crossing(run, square)


@check("jax", params=[{"id": "dlpack-jax_first"}], requires=["jax"], level="on-demand", preload=["jax"])
def crossing_with_jax_first(run: Run) -> None:
    """Run `jax_crossing` in a process that has imported JAX before torch."""
    jax_crossing(run)


def _open_jax(run: Run) -> tuple[Any, Any]:
    """Import JAX, and return it with its object for the device under test."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Else it takes three quarters of the GPU.
    library = run.load("jax")
    if not run.on_gpu:
        library.config.update("jax_platforms", "cpu")
        return library, library.devices("cpu")[0]
    if not _jax_has_cuda_support(run):
        fix = 'pip install "jax[cuda12]" or "jax[cuda13]", whichever CUDA torch has.'
        cpu_only_build(run, "jax", f"jax {library.__version__} has no CUDA plugin, so it computes on the CPU", fix)
    if "jax_cuda_visible_devices" in library.config.values:  # Else it opens every GPU.
        library.config.update("jax_cuda_visible_devices", str(gpu_index(run)))
    with run.long_deadline():
        (chosen,) = _devices_of(library.device_put(0))
    if chosen.platform == "cpu":
        _fail_for_jax_on_the_cpu(run, library)
    (device,) = [gpu for gpu in library.devices() if getattr(gpu, "local_hardware_id", gpu.id) == gpu_index(run)]
    return library, device


def _expect_on_jax_device(run: Run, array: Any, device: Any) -> None:
    if _devices_of(array) != {device}:
        run.fail(f"JAX's result is on {_devices_of(array)}, so it does not prove {device}", culprit="jax")


def _devices_of(array: Any) -> set[Any]:
    return set(array.devices()) if hasattr(array, "devices") else {array.device()}


def _jax_has_cuda_support(run: Run) -> bool:
    """Whether JAX's CUDA support is installed: as a plugin, or in old releases as a part of jaxlib."""
    beside = [module.name for module in pkgutil.iter_modules()]
    in_jaxlib = [name for folder in run.load("jaxlib").__path__ for name in os.listdir(folder)]
    try:
        plugins = [module.name for module in pkgutil.iter_modules(run.load("jax_plugins").__path__)]
    except ModuleNotFoundError:
        plugins = []
    return "cuda" in in_jaxlib or any(name.startswith(("jax_cuda", "xla_cuda")) for name in beside + plugins)


def _fail_for_jax_on_the_cpu(run: Run, library: Any) -> None:
    message = f"jax {library.__version__} is a CUDA build, but it fell back to the CPU"
    for name in _JAX_PLATFORM_VARIABLES:
        if os.environ.get(name, "").startswith("cpu"):
            problem = f"{message}: {name} is {os.environ[name]}"
            run.fail(problem, cause="no-device", blame=Blame.IMAGE, culprit=name, fix=f"Unset {name}.")
    try:
        library.devices("gpu")
    except RuntimeError as error:  # It says why, and the log has the rest.
        raise CheckFailed(f"{message}: {error}") from error
    fix = "Remove the jax.config.update() that chooses the CPU."
    run.fail(message, cause="no-device", blame=Blame.PROJECT, culprit="jax", fix=fix)


@check("numba", params=[{"id": "jit"}], requires=["numba"], level="on-demand")
def numba(run: Run) -> None:
    """Verify a matrix product that numba has compiled, for the GPU or for the CPU."""
    matrix = run.randn(32, 32)
    if run.on_gpu:
        cuda, square = _open_numba_cuda(run)
        on_the_gpu = cuda.to_device(as_array(run, matrix * 0))
        square(cuda.to_device(as_array(run, matrix)), on_the_gpu)
        output = on_the_gpu.copy_to_host()
    else:
        library = run.load("numba")
        _expect_numba_compiles(run, library.config.DISABLE_JIT, "NUMBA_DISABLE_JIT")
        output = as_array(run, matrix * 0)
        with run.long_deadline():  # Compiling imports most of numba.
            library.njit(_square_on_the_cpu)(as_array(run, matrix), output)
    run.verify(as_tensor(run, output), matrix @ matrix)


@check("numba", params=[{"id": "interface-torch_first"}], requires=["numba"], devices=["cuda"], level="on-demand")
def numba_crossing(run: Run) -> None:
    """Verify that tensors cross between torch and numba through the CUDA array interface."""
    import torch

    cuda, square = _open_numba_cuda(run)

    def square_in_numba(tensor: Any) -> Any:
        output = cuda.device_array(tuple(tensor.shape), "float32")
        torch.cuda.synchronize()
        square(cuda.as_cuda_array(tensor), output)
        return torch.as_tensor(output, device=run.device)

    verify_crossing(run, square_in_numba)


@check(
    "numba",
    params=[{"id": "interface-numba_first"}],
    requires=["numba"],
    devices=["cuda"],
    level="on-demand",
    preload=["numba"],
)
def crossing_with_numba_first(run: Run) -> None:
    """Run `numba_crossing` in a process that has imported numba before torch."""
    numba_crossing(run)


def _square_on_the_cpu(matrix: Any, output: Any) -> None:
    for row in range(len(matrix)):
        for column in range(len(matrix)):
            for inner in range(len(matrix)):
                output[row, column] += matrix[row, inner] * matrix[inner, column]


def _open_numba_cuda(run: Run) -> tuple[Any, Callable[[Any, Any], None]]:
    """Compile a kernel that squares a matrix into an output. Return numba.cuda and a function that launches it."""
    library = run.load("numba")
    _expect_numba_compiles(run, library.config.ENABLE_CUDASIM, "NUMBA_ENABLE_CUDASIM")
    try:
        cuda = run.load("numba.cuda")
        cuda.select_device(gpu_index(run))

        def square(matrix: Any, output: Any) -> None:
            row, column = cuda.blockIdx.x, cuda.threadIdx.x
            total = 0.0
            for inner in range(matrix.shape[0]):
                total += matrix[row, inner] * matrix[inner, column]
            output[row, column] = total

        with run.long_deadline():
            kernel = cuda.jit("void(float32[:, :], float32[:, :])")(square)
    except Exception as error:
        if find_spec("numba_cuda"):
            raise
        # Many packages bring numba for the CPU, and its own old CUDA target works only beside a matching toolkit.
        reason = " ".join(str(error).split())[:200]
        evidence = f"numba {library.__version__} has no numba-cuda, and cannot compile for the GPU without it: {reason}"
        cpu_only_build(run, "numba", evidence, 'pip install "numba-cuda[cu12]" or [cu13], whichever CUDA torch has.')

    def launch(matrix: Any, output: Any) -> None:
        kernel[matrix.shape](matrix, output)
        cuda.synchronize()

    return cuda, launch


def _expect_numba_compiles(run: Run, is_set: object, variable: str) -> None:
    if is_set:
        message = f"numba interprets its kernels in Python, since {variable} is set"
        run.fail(message, cause="no-device", blame=Blame.IMAGE, culprit=variable, fix=f"Unset {variable}.")


@check("cupy", params={"operator": ["elementwise", "matmul"]}, requires=["cupy"], devices=["cuda"])
def cupy(run: Run, operator: str) -> None:
    """Verify an elementwise product by CuPy's own kernel, or a matrix product that CuPy gives to cuBLAS."""
    library = run.load("cupy")
    left, right = run.randn(64, 64), run.randn(64, 64)
    with library.cuda.Device(gpu_index(run)):
        x, y = library.asarray(run.put(left)), library.asarray(run.put(right))
        output = x * y if operator == "elementwise" else x @ y
        library.cuda.Device().synchronize()
    expected = left * right if operator == "elementwise" else left @ right
    run.verify(as_tensor(run, output), expected)


@check("cupy", params=[{"id": "dlpack-torch_first"}], requires=["cupy"], devices=["cuda"], level="on-demand")
def cupy_crossing(run: Run) -> None:
    """Verify that tensors cross between torch and CuPy through DLPack."""
    import torch

    library = run.load("cupy")
    to_cupy, to_torch = needs_attribute(run, library, "from_dlpack"), needs_attribute(run, torch, "from_dlpack")
    with library.cuda.Device(gpu_index(run)):
        verify_crossing(run, lambda tensor: to_torch(to_cupy(tensor) @ to_cupy(tensor)))


@check(
    "cupy",
    params=[{"id": "dlpack-cupy_first"}],
    requires=["cupy"],
    devices=["cuda"],
    level="on-demand",
    preload=["cupy"],
)
def crossing_with_cupy_first(run: Run) -> None:
    """Run `cupy_crossing` in a process that has imported CuPy before torch."""
    cupy_crossing(run)


@check("onnxruntime", requires=["onnxruntime"], level="on-demand")
def onnxruntime(run: Run) -> None:
    """Verify a convolution and a product, and that the provider for the device under test computed them.

    ONNX Runtime's profile tells which provider ran each.
    """
    from torch.nn.functional import conv2d

    runtime = run.load("onnxruntime")
    if run.on_gpu and _CUDA_PROVIDER not in runtime.get_available_providers():
        _no_cuda_provider(run, runtime)
    inputs = {"image": run.randn(2, 8, 10, 10), "weight": run.randn(8, 8, 3, 3), "matrix": run.randn(8, 16)}
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling = True
    options.profile_file_prefix = str(run.tmp_path / "profile")
    provider = _CUDA_PROVIDER if run.on_gpu else _CPU_PROVIDER
    settings = {"device_id": str(gpu_index(run))} if run.on_gpu else {}
    with run.long_deadline():  # It loads the provider's libraries.
        session = runtime.InferenceSession(
            _onnx_model(inputs), options, providers=[provider], provider_options=[settings]
        )
    session.disable_fallback()
    (output,) = session.run(None, {name: as_array(run, tensor) for name, tensor in inputs.items()})
    events = json.loads(Path(session.end_profiling()).read_text("utf-8"))
    used = {event["args"]["provider"] for event in events if "provider" in event.get("args", ())}
    if used != {provider}:
        # With no finding, so that the diagnosis reads why from what the runtime has logged.
        raise CheckFailed(f"onnxruntime {runtime.__version__} fell back from {provider} to {', '.join(sorted(used))}")
    expected = conv2d(inputs["image"], inputs["weight"]) @ inputs["matrix"]
    run.verify(as_tensor(run, output), expected, precision="tf32" if run.on_gpu else "float32")


def _no_cuda_provider(run: Run, runtime: Any) -> None:
    evidence = f"onnxruntime {runtime.__version__} has no {_CUDA_PROVIDER}"
    site = str(Path(runtime.__file__).parents[1])
    if any(True for _ in metadata.distributions(name="onnxruntime_gpu", path=[site])):
        run.fail(
            f"{evidence}: the CPU build's files have replaced those of onnxruntime-gpu",
            cause="cpu-only-build",
            culprit="onnxruntime",
            fix="Download onnxruntime-gpu first. Then uninstall it and onnxruntime, and install the download.",
        )
    fix = "download onnxruntime-gpu first, then uninstall onnxruntime and install the download."
    cpu_only_build(run, "onnxruntime", evidence, fix)


def _onnx_model(inputs: dict[str, Tensor]) -> bytes:
    """Encode the graph as a ModelProto, with the field numbers of onnx.proto. The onnx package is seldom installed."""
    graph = _field(2, b"check") + _field(12, _float_tensor("output", (2, 8, 8, 16)))
    for operator, sources, result in _ONNX_GRAPH:
        node = b"".join(_field(1, name.encode()) for name in sources)
        graph += _field(1, node + _field(2, result.encode()) + _field(4, operator.encode()))
    for name, tensor in inputs.items():
        graph += _field(11, _float_tensor(name, tensor.shape))
    ir_version, operator_set = _field(1, 7), _field(8, _field(2, 13))
    return ir_version + operator_set + _field(7, graph)


def _float_tensor(name: str, shape: Sequence[int]) -> bytes:
    """A ValueInfoProto."""
    dimensions = b"".join(_field(1, _field(1, size)) for size in shape)
    return _field(1, name.encode()) + _field(2, _field(1, _field(1, 1) + _field(2, dimensions)))


def _field(number: int, value: int | bytes) -> bytes:
    """Encode one field of a protobuf message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


@check("faiss", requires=["faiss"], level="on-demand")
def faiss(run: Run) -> None:
    """Verify an exact search for nearest neighbours in a flat index. A GPU index has no way back to the CPU."""
    library = run.load("faiss")
    if not run.on_gpu:
        index = library.IndexFlatL2(_FAISS_WIDTH)
    elif hasattr(library, "StandardGpuResources"):
        resources, config = library.StandardGpuResources(), library.GpuIndexFlatConfig()
        resources.setTempMemory(_FAISS_WORKSPACE_BYTES)  # Else it takes 1.5 GiB or more.
        resources.setPinnedMemory(_FAISS_WORKSPACE_BYTES)
        config.device = gpu_index(run)
        index = library.GpuIndexFlatL2(resources, _FAISS_WIDTH, config)
    else:
        evidence = f"faiss {library.__version__} has no GPU indexes"
        fix = "download faiss-gpu first, then uninstall faiss-cpu and install the download."
        cpu_only_build(run, "faiss", evidence, fix)
    points, queries = run.randn(512, _FAISS_WIDTH), run.randn(32, _FAISS_WIDTH)
    index.add(as_array(run, points))
    distances, neighbours = index.search(as_array(run, queries), _FAISS_NEIGHBOURS)
    squares = ((queries[:, None] - points) ** 2).sum(-1)
    nearest = squares.topk(_FAISS_NEIGHBOURS, largest=False).values
    run.verify(as_tensor(run, distances), nearest, "distances")
    # By their distances, since rounding may order two near ties either way.
    found = squares.gather(1, as_tensor(run, neighbours).cpu().clamp(0, len(points) - 1))
    run.verify(found.float().to(run.device), nearest, "the distances of the neighbours that it names")
