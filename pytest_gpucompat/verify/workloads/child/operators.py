"""Decide which of the operators that a file names may run. Only those that compute on tensors do."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch

from ...operators.calls import by_name, written_names
from ...operators.judging import computes_nothing
from ...records.calls import COLLECTIVE_NAMESPACES, OPERATOR, CallRecord
from ...records.live import overload_of
from ..workload import tensors_of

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
    """Return the overload that a record names. Raise NotReplayed if it is absent, or may do more than compute."""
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
