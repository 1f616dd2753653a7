"""What the shadow run has to know of torch's operators."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import torch

# They only move or choose values, so they add no rounding.
_MOVES = frozenset(
    """clone copy cat stack where index gather index_select embedding flip roll repeat masked_fill amax amin max min
    maximum minimum neg abs relu clamp clamp_min clamp_max constant_pad_nd slice_scatter select_scatter tril triu sort
    topk argmax argmin diagonal_scatter slice_backward select_backward threshold_backward max_pool2d_with_indices
    max_pool3d_with_indices _low_memory_max_pool_with_offsets _unsafe_index _unsafe_masked_index lift_fresh_copy
    cummax cummin median kthvalue aminmax inductor_force_stride_order""".split()
)
_CASTS = ("_to_copy", "convert_element_type")
# Generated code computes these approximately, even where the result is a whole number.
_APPROXIMATE = ("div", "reciprocal", "sqrt", "rsqrt", "pow", "log2", "log10", "exp2", "mean")
# They read only the shape of their first argument.
_IGNORE_FIRST = ("copy", "fill", "zero", "full_like", "zeros_like", "ones_like", "new_zeros", "new_ones", "new_full")
_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# They compute nothing, and a second run would print, or could stop the GPU.
_SKIPPED = ("_assert_async", "_print", "record_stream", "_assert_tensor_metadata")
# Words in the names of operators that have no float64 kernel, or that depend on the layout of their inputs
_OWN_PRECISION = ("attention", "cudnn_", "mkldnn_", "as_strided", "view_copy", "_scaled_", "grouped_mm")
_PRODUCTS = ("mm", "conv", "attention", "addmv", "dot", "linear")
_SIGN_IS_FREE = ("eig", "svd", "qr")


class OperatorKind:
    """The facts about one overload. Get it from `kind_of`."""

    def __init__(self, overload: Any) -> None:
        full_name = overload._schema.name.partition("::")[2]
        name = self.name = full_name.rstrip("_")
        tags = overload.tags
        self.argument_names = [argument.name for argument in overload._schema.arguments]
        self.is_torchs = overload.namespace in ("aten", "prims")
        self.is_skipped = name in _SKIPPED
        self.is_view = overload.is_view or torch.Tag.inplace_view in tags or overload.namespace == "profiler"
        self.is_empty = name in _EMPTY
        self.moves_values = name in _MOVES
        self.is_approximate = name in _APPROXIMATE
        self.ignores_first = name in _IGNORE_FIRST
        self.is_product = any(word in name for word in _PRODUCTS)
        self.keeps_its_precision = any(word in name for word in _OWN_PRECISION)
        is_elementwise = torch.Tag.pointwise in tags or name in _CASTS or name.startswith("_foreach")
        self.adds_up = not (is_elementwise or self.moves_values or self.ignores_first)
        self._is_seeded = torch.Tag.nondeterministic_seeded in tags or name.startswith("inductor_rand")
        self._has_dynamic_shape = torch.Tag.dynamic_output_shape in tags
        self._written = []
        for argument in overload._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self._written.append(argument.name)

    def by_name(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.argument_names, args)), **kwargs}

    def written_names(self, arguments: Mapping[str, Any]) -> list[str]:
        """Name the arguments that a call writes to. The schemas of batch norm leave its statistics out."""
        if self.name in ("native_batch_norm", "cudnn_batch_norm") and arguments["training"]:
            return ["running_mean", "running_var"]
        return self._written

    def computes_its_shape(self, inputs: Sequence[torch.Tensor]) -> bool:
        if self.name == "index":
            return any(tensor.dtype == torch.bool for tensor in inputs[1:])
        return self._has_dynamic_shape

    def is_random(self, arguments: Mapping[str, Any]) -> bool:
        if not self._is_seeded:
            return False
        if "attention" in self.name:
            return bool(arguments.get("dropout_p")) and "backward" not in self.name
        return arguments.get("train") is not False

    def has_several_right_results(self, arguments: Mapping[str, Any]) -> bool:
        """Tell whether a kernel may choose: among equal values, among writes to one place, or a vector's sign."""
        if any(word in self.name.split("_")[-1] for word in _SIGN_IS_FREE) and "linalg" in self.name:
            return True
        if self.name in ("sort", "topk", "kthvalue", "median", "mode") and not arguments.get("stable"):
            return _has_ties(arguments)
        if self.name in ("index_put", "_unsafe_index_put", "_index_put_impl", "scatter", "index_copy"):
            return _writes_twice(self.name, arguments)
        return False


@functools.lru_cache(maxsize=None)
def kind_of(overload: Any) -> OperatorKind:
    return OperatorKind(overload)


def _has_ties(arguments: Mapping[str, Any]) -> bool:
    values = arguments["self"]
    if values.dim() == 0:
        return False
    is_top = "k" in arguments and arguments.get("largest", True)
    ordered = values.movedim(arguments.get("dim", -1), -1).sort(descending=is_top).values
    if is_top:
        ordered = ordered[..., : arguments["k"] + 1]
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def _writes_twice(name: str, arguments: Mapping[str, Any]) -> bool:
    source = arguments.get("values", arguments.get("src", arguments.get("source")))
    if arguments.get("accumulate") or arguments.get("reduce") or source is None or source.numel() == 1:
        return False
    writes = torch.zeros_like(arguments["self"], dtype=torch.float32)
    ones = torch.ones_like(source, dtype=torch.float32)
    if name == "scatter":
        writes.scatter_add_(arguments["dim"], arguments["index"], ones)
    elif name == "index_copy":
        writes.index_add_(arguments["dim"], arguments["index"], ones)
    else:
        torch.ops.aten.index_put_(writes, arguments["indices"], ones, True)
    return bool((writes > 1).any())
