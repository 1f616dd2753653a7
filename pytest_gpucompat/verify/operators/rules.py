"""Which rule judges which operator."""

from __future__ import annotations

from typing import Any, Iterable

import torch

from . import (
    attention,
    convolutions,
    elementwise,
    indexing,
    linear_algebra,
    normalisations,
    optimizers,
    products,
    randomness,
    recurrent,
    reductions,
    special_cases,
)
from .calls import OperatorCall, plain_name, tensors_in
from .parts import Part
from .rerun import Rerun, rerun_part
from .special_cases import sparse_part

BOOKKEEPING = frozenset(
    """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor _unsafe_view
    _reshape_alias unsafe_split unsafe_split_with_sizes lift lift_fresh resize resize_as set _resize_output
    _pin_memory record_stream _coalesced _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    _sparse_compressed_tensor_with_dims sparse_compressed_tensor sparse_resize sparse_resize_and_clear resize_as_sparse
    _new_zeros_with_same_feature_meta _cudnn_rnn_flatten_weight _make_dep_token _empty_affine_quantized
    """.split()
)

_RULES = {
    **attention.RULES,
    **convolutions.RULES,
    **randomness.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **linear_algebra.RULES,
    **normalisations.RULES,
    **optimizers.RULES,
    **products.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **special_cases.RULES,
}

# The other outputs of these are workspaces, which each device fills in its own way or not at all.
_FIRST_OUTPUT_ONLY = frozenset(
    """
    _ctc_loss _embedding_bag _embedding_bag_forward_only log_sigmoid_forward multilabel_margin_loss_forward
    _linalg_det linalg_lstsq _sparse_mm_reduce_impl
    """.split()
)


def is_random(op: Any) -> bool:
    """Dropout, attention and RNNs are tagged as random too, but their rules know how much of them is."""
    return torch.Tag.nondeterministic_seeded in op.tags and plain_name(op) not in _RULES


def parts_of(call: OperatorCall) -> Iterable[Part]:
    keep = [0] if call.name in _FIRST_OUTPUT_ONLY else None
    if any(tensor.layout != torch.strided for tensor in tensors_in([call.arguments, call.result])):
        return [sparse_part(Rerun(call, keep))]
    if call.name in _RULES:
        return _RULES[call.name](call)
    if call.name.startswith("_foreach_") and call.name not in ("_foreach_max", "_foreach_powsum", "_foreach_mm"):
        return elementwise.foreach(call)
    if call.op.namespace == "aten" and is_pointwise(call.op):
        return elementwise.elementwise(call)
    return [rerun_part(Rerun(call, keep))]


def is_pointwise(op: Any) -> bool:
    """Not every overload carries the tag."""
    packet = getattr(torch.ops.aten, plain_name(op), op.overloadpacket)
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())
