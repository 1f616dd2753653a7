"""In a child: put the global settings of Python and torch where the checks and their tolerances assume them.

Any imported code may have changed them for the whole process.
"""

from __future__ import annotations

import contextlib
import faulthandler
import io
import os
import signal
import sys
import warnings
from types import ModuleType
from typing import Iterator

_DEFAULT_RECURSION_LIMIT = 1000
# Setters in torch._C, which differs between versions: one that is absent has no switch behind it.
_TORCH_SWITCHES = {
    "_set_grad_enabled": True,
    "_set_fwd_grad_enabled": True,
    "set_anomaly_enabled": False,
    "set_flush_denormal": False,
    "_set_cudnn_enabled": True,
    "_set_cudnn_deterministic": False,
    "_set_mkldnn_enabled": True,
    "_set_mkldnn_deterministic": False,
    "_set_sdp_use_math": True,
    "_set_sdp_use_flash": True,
    "_set_sdp_use_mem_efficient": True,
    "_set_math_sdp_allow_fp16_bf16_reduction": False,
}
_MATMUL_SWITCHES = {
    "allow_tf32": False,
    "allow_fp16_accumulation": False,
    "allow_fp16_reduced_precision_reduction": True,
    "allow_bf16_reduced_precision_reduction": True,
}
# Switches in the form of variables, which their libraries read on first use. Images for Arm set the first two.
_SWITCH_VARIABLES = ("DNNL_DEFAULT_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE", "TRITON_INTERPRET")

# A stream that a preload made may close its descriptor when it is collected.
_replaced_streams: list[object] = []


def reset_interpreter() -> None:
    """Put back the interpreter's settings that would make a check fail, or hide why it did."""
    kept = []
    for entry in warnings.filters:
        action, message, category = entry[:3]
        covers_all_warnings = message is None and category is Warning
        if action != "error" and not covers_all_warnings:
            kept.append(entry)
    warnings.filters = kept
    if "multiprocessing" in sys.modules:  # It can be set only once, and a spawned rank starts with it set.
        sys.modules["multiprocessing"].set_start_method(None, force=True)
    if "socket" in sys.modules:
        sys.modules["socket"].setdefaulttimeout(None)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _DEFAULT_RECURSION_LIMIT))
    vars(sys).pop("tracebacklimit", None)


@contextlib.contextmanager
def keeping_process_state() -> Iterator[None]:
    """A block after which the working folder, the output streams and the signals are as a worker needs them."""
    folder = os.getcwd()
    descriptors = {1: os.dup(1), 2: os.dup(2)}
    yield
    os.chdir(folder)
    for stream in (sys.stdout, sys.stderr):
        _replaced_streams.append(stream)
        with contextlib.suppress(Exception):
            stream.flush()
    for number, copy in descriptors.items():
        os.dup2(copy, number)
        os.close(copy)
    sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)
    _reset_signals()


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Reset torch's switches, so that no preload, conftest or earlier check decides what a check computes.

    `cudnn.benchmark` and the preferred BLAS and linear algebra libraries are left alone. They choose among kernels that
    must all work, and changing them is a remedy that the diagnosis tries and recommends.
    """
    import torch

    # These first: the end of inference_mode puts back the dispatch keys that it found, theirs among them.
    _leave_modes(torch)
    _leave_autocast(torch)
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        _reset_torch_switches(torch)
        _reset_float32_precision(torch)
        stack.callback(torch._C._set_cudnn_benchmark, torch.backends.cudnn.benchmark)
        yield


def reset_gpu_settings() -> None:
    """For the current device. These can only have been set by something that started CUDA."""
    import torch

    if hasattr(torch.cuda, "set_sync_debug_mode"):
        torch.cuda.set_sync_debug_mode(0)
    with contextlib.suppress(RuntimeError):  # An allocator from another library may have neither switch.
        torch.cuda.set_per_process_memory_fraction(1.0)
        if hasattr(torch.cuda.memory, "caching_allocator_enable"):
            torch.cuda.memory.caching_allocator_enable(True)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _reset_signals() -> None:
    signal.alarm(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored or handled, it loses the children's exit codes.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    faulthandler.enable(2)


def _leave_modes(torch: ModuleType) -> None:
    for position in reversed(range(getattr(torch._C, "_len_torch_dispatch_stack", int)())):
        torch._C._get_dispatch_stack_at(position).__exit__(None, None, None)
    depth = getattr(torch._C, "_len_torch_function_stack", int)()
    modes = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    # The default device is one of those modes. torch remembers it, and expects to take it off the stack itself.
    remembered = getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None)
    default_device = getattr(remembered, "device_context", remembered)
    if default_device in modes:
        torch._C._push_on_torch_function_stack(default_device)
        torch.set_default_device(None)


def _leave_autocast(torch: ModuleType) -> None:
    if hasattr(torch, "set_autocast_dtype"):
        for device, dtype in (("cuda", torch.float16), ("cpu", torch.bfloat16)):
            torch.set_autocast_enabled(device, False)
            torch.set_autocast_dtype(device, dtype)
    else:
        torch.set_autocast_enabled(False)
        if hasattr(torch, "set_autocast_gpu_dtype"):
            torch.set_autocast_cpu_enabled(False)
            torch.set_autocast_gpu_dtype(torch.float16)
            torch.set_autocast_cpu_dtype(torch.bfloat16)
    # While torch counts a region as open, it goes on using its casts of weights that have since changed.
    for _ in range(torch.autocast_increment_nesting()):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _reset_torch_switches(torch: ModuleType) -> None:
    # Undoes torch.backends.disable_global_flags(), which has no opposite.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    for setter, value in _TORCH_SWITCHES.items():
        if hasattr(torch._C, setter):
            getattr(torch._C, setter)(value)
    for name, value in _MATMUL_SWITCHES.items():
        if hasattr(torch._C, f"_set_cublas_{name}"):
            setattr(torch.backends.cuda.matmul, name, value)
    if torch._C._get_default_device() != "cpu":  # References are made without naming a device.
        torch.set_default_tensor_type(torch.FloatTensor)
    torch.set_default_dtype(torch.float32)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)  # It would refuse kernels that work.
    # Checks run side by side, and spconv's CPU build is wrong at random with more threads.
    torch.set_num_threads(1)
    torch.multiprocessing.set_sharing_strategy("file_descriptor")
    for name in _SWITCH_VARIABLES:
        os.environ.pop(name, None)
    if "numpy" in sys.modules:
        sys.modules["numpy"].seterr(all="warn", under="ignore")


def _reset_float32_precision(torch: ModuleType) -> None:
    """torch raises where its two interfaces to TF32 disagree, so the new one is cleared and the old one decides."""
    if hasattr(torch._C, "_set_fp32_precision_setter"):
        torch._C._set_fp32_precision_setter("generic", "all", "none")
        for backend in ("cuda", "mkldnn"):
            for operator in ("all", "matmul", "conv", "rnn"):
                torch._C._set_fp32_precision_setter(backend, operator, "none")
    if hasattr(torch, "set_float32_matmul_precision"):
        torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
