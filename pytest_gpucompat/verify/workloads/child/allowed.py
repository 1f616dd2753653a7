"""What a workload file may ask of torch: the operators that may run, and the switches that may be set."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Iterator

import torch

from ...operators.calls import by_name, written_names
from ...operators.judging import computes_nothing
from ...records.calls import COLLECTIVE_NAMESPACES, OPERATOR, CallRecord, Settings
from ...records.live import current_settings, overload_of
from ..workload import ATTENTION_BACKENDS, SETTINGS, tensors_of

# The only packages that a replay imports by itself. The user names any other with `preload`.
_IMPORTED_NAMESPACES = ("torchvision",)
# Parts of torch that read files, talk to other processes or manage state
_REFUSED_NAMESPACES = frozenset(
    """
    prim debugprims profiler export inductor inductor_prims _inductor_debug _inductor_test streams
    symm_mem _dtensor fsdp
    """.split()
).union(COLLECTIVE_NAMESPACES)
# The text arguments of torch's own operators that only choose a formula. Others name files or hold messages.
_TEXT_OPTIONS = frozenset(
    "approximate rounding_mode reduce mode UPLO driver side padding interpolation norm ord indexing activation".split()
)
_NOT_A_COMPUTATION = "it is not an operator that only computes on tensors"


class NotReplayed(Exception):
    """A call cannot be replayed here, through no fault of the stack. The message is the reason."""


def replayable_operator(call: CallRecord) -> Any:
    """Return the overload that a record names. Raise NotReplayed if it is absent, or may do more than compute.

    Of the operators that a file names, only those that compute on tensors may run.
    """
    if call.kind != OPERATOR:
        raise NotReplayed(f"it is a {call.kind} call, whose code a workload does not hold")
    namespace, _, name = call.name.partition(".")
    if namespace in _REFUSED_NAMESPACES:
        raise NotReplayed(_NOT_A_COMPUTATION)
    if namespace in _IMPORTED_NAMESPACES:
        with contextlib.suppress(ImportError):
            importlib.import_module(namespace)
    # The dispatcher is asked by text first, so that no name from the file is looked up in a Python object.
    suffix = "" if call.variant == "default" else f".{call.variant}"
    if not torch._C._dispatch_has_kernel(f"{namespace}::{name}{suffix}"):
        if namespace == "aten":
            raise NotReplayed(f"torch {torch.__version__} has no such operator for tensors")
        raise NotReplayed("it is absent here; preload the package that registers it")
    overload = overload_of(call)
    if not _only_computes(overload, call):
        raise NotReplayed(_NOT_A_COMPUTATION)
    if len(call.args) > len(overload._schema.arguments):
        raise NotReplayed(f"it takes fewer arguments in torch {torch.__version__}")
    return overload


def portable_settings() -> Settings:
    """Return the present value of each setting, by the names that a workload file uses on any version of torch."""
    now = current_settings()
    settings = {name: now[name] if now.get(name) in values else values[0] for name, values in SETTINGS.items()}
    if "cuda.matmul.fp32_precision" in now:  # From torch 2.9 on
        settings["cuda.matmul.allow_tf32"] = now["cuda.matmul.fp32_precision"] == "tf32"
        settings["cudnn.allow_tf32"] = now["cudnn.conv.fp32_precision"] == "tf32"
    settings["mkldnn.enabled"] = torch.backends.mkldnn.enabled
    settings["deterministic"] = torch.are_deterministic_algorithms_enabled()
    if torch.version.cuda and "lt" in torch.backends.cuda.preferred_blas_library().name.lower():
        settings["blas"] = "cublaslt"
    for backend in ATTENTION_BACKENDS:
        settings[f"attention.{backend}"] = getattr(torch.backends.cuda, f"{backend}_sdp_enabled")()
    return settings


def changed_settings(operator: str) -> Settings:
    """Return the settings that can affect this operator, and that differ from torch's defaults."""
    if "attention" in operator:
        prefixes: tuple[str, ...] = ("attention.", "cuda.", "mkldnn.matmul")
    elif "conv" in operator or "rnn" in operator:
        prefixes = ("cuda.", "cudnn.", "mkldnn.")
    elif "mm" in operator or "addmv" in operator:
        prefixes = ("cuda.", "blas", "mkldnn.enabled", "mkldnn.matmul")
    elif torch.are_deterministic_algorithms_enabled():
        prefixes = ()
    else:
        return {}
    changed = {}
    for name, value in portable_settings().items():
        if name.startswith((*prefixes, "deterministic")) and value != SETTINGS[name][0]:
            changed[name] = value
    return changed


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Run a block under these settings. One that this torch lacks is passed over."""
    before = portable_settings() if settings else {}
    changes = {name: value for name, value in settings.items() if value != before[name]}
    try:
        for name, value in changes.items():
            _set_switch(name, value)
        yield
    finally:
        for name in changes:
            _set_switch(name, before[name])


def _only_computes(overload: Any, call: CallRecord) -> bool:
    if computes_nothing(overload):
        return False
    schema = overload._schema
    given = by_name(overload, call.args, call.kwargs)
    texts = {argument.name for argument in schema.arguments if "str" in str(argument.type)}
    if overload.namespace == "aten":
        return texts <= _TEXT_OPTIONS
    gives_tensors = written_names(overload) or any("Tensor" in str(result.type) for result in schema.returns)
    return bool(gives_tensors and tensors_of(call)) and not any(given.get(name) for name in texts)


def _set_switch(name: str, value: bool | str) -> None:
    *path, switch = name.split(".")
    if name == "blas":
        if torch.version.cuda:
            torch.backends.cuda.preferred_blas_library(value)
    elif name == "deterministic":  # The public function imports the compiler.
        torch._C._set_deterministic_algorithms(value, warn_only=True)
    elif path == ["attention"]:
        getattr(torch.backends.cuda, f"enable_{switch}_sdp")(value)
    else:
        with contextlib.suppress(AttributeError):
            owner: Any = torch.backends
            for part in path:
                owner = getattr(owner, part)
            setattr(owner, switch, "none" if value == "ieee" else value)
