"""Make a call's indices, offsets, masks and matrices valid. A GPU kernel that meets a bad index ends the process."""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor

from ...operators.calls import OperatorCall, out_names, tensors_in
from ...operators.rounding import inexact
from ...operators.rules import is_pointwise
from .allowed import NotReplayed
from .values import overwrite

# Under these names, torch's own operators take whole numbers as plain data.
_DATA_ARGUMENTS = frozenset(
    """
    self other input tensors src source values value mat1 mat2 elements test_elements sorted_sequence boundaries
    growth_tracker grad grad_output tensor1 tensor2 end weights
    """.split()
)
_MATRIX_ARGUMENTS = ("A", "self", "input2", "LU", "L")
_FACTORISERS = ("linalg_", "_linalg_", "cholesky", "_cholesky", "triangular_solve", "lu_unpack")
# A prime, whose multiples visit every position of a smaller size once
_STEP = 1_000_003
_GROUP_ALIGNMENT = 16

# A rule fills some of a call's tensors in place, and returns the names of those arguments.
Filler = Callable[[OperatorCall], "list[str]"]


def make_valid(call: OperatorCall) -> list[str]:
    """Overwrite the arguments for which not every value will do. Return the names of those that a rule filled."""
    if call.name.startswith(_FACTORISERS):
        return _factorisable(call)
    return _RULES[call.name](call) if call.name in _RULES else []


def refuse_unknown_indices(call: OperatorCall, filled: list[str]) -> None:
    """Raise NotReplayed if whole numbers are left that the kernel may use as positions."""
    is_torchs = call.op.namespace in ("aten", "prims")
    for name, value in call.arguments.items():
        tensors = [tensor for tensor in tensors_in(value) if tensor.numel()]
        if all(inexact(tensor.dtype) or tensor.dtype == torch.bool for tensor in tensors):
            continue
        is_data = is_torchs and (name in _DATA_ARGUMENTS or name in out_names(call.op) or is_pointwise(call.op))
        if not (is_data or name in filled):
            raise NotReplayed(f"no valid values are known for its argument {name}")


def _scattered(count: int, limit: int, device: torch.device) -> Tensor:
    """Return positions under `limit`, out of order. Any `limit` of them in a row are all different."""
    if count and limit <= 0:
        raise NotReplayed("it indexes an empty dimension")
    return torch.arange(1, count + 1, device=device).mul_(_STEP).remainder_(max(limit, 1))


def _fill_positions(indices: Tensor, limit: int, dim: int = -1) -> None:
    """Keep them different along `dim`, since a kernel that writes to one place twice may keep either value."""
    moved = indices.movedim(dim, -1) if indices.dim() else indices
    overwrite(moved, _scattered(moved.numel(), limit, moved.device).view(moved.shape))


def _size_at(tensor: Tensor, dim: int) -> int:
    return int(tensor.shape[dim]) if tensor.dim() else 1


def _positions_under(name: str, limit: Callable[[OperatorCall], int]) -> Filler:
    def fill(call: OperatorCall) -> list[str]:
        _fill_positions(call[name], limit(call))
        return [name]

    return fill


def _along_a_dimension(call: OperatorCall) -> list[str]:
    index = call["index"]
    dim = call["dim"] if index.dim() > 1 else -1
    _fill_positions(index, _size_at(call["self"], call["dim"]), dim)
    return ["index"]


def _advanced_indices(call: OperatorCall) -> list[str]:
    """Fill the indices of `tensor[i, j]`. Those of one shape are filled together, so that no pair repeats."""
    sizes = iter(call["self"].shape)
    by_shape: dict[tuple[int, ...], list[tuple[Tensor, int]]] = {}
    masks = []
    for place, index in enumerate(call["indices"]):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            masks.append((place, index))
            for _ in range(index.dim()):
                next(sizes)
            continue
        size = next(sizes)
        if index is not None:
            by_shape.setdefault(tuple(index.shape), []).append((index, size))
    for shape, group in by_shape.items():
        flat = _scattered(math.prod(shape), math.prod(size for _, size in group), call["self"].device)
        for index, size in group:
            overwrite(index, (flat % max(size, 1)).view(shape))
            flat = flat // max(size, 1)
    for place, mask in masks:
        wanted = max((shape[-1] for shape in by_shape if shape), default=1)
        if wanted == 1:
            wanted = _rows_of_values(call, place, mask) or (mask.numel() + 1) // 2
        _fill_mask(mask, wanted)
    return ["indices"]


def _rows_of_values(call: OperatorCall, place: int, mask: Tensor) -> int | None:
    """Return how many rows `tensor[mask] = values` assigns, or None if the values fit any number."""
    values = call["values"]
    if values is None:
        return None
    dim = place - (call["self"].dim() - mask.dim() + 1 - values.dim())
    return int(values.shape[dim]) if 0 <= dim < values.dim() and values.shape[dim] != 1 else None


def _fill_mask(mask: Tensor, true_count: int) -> None:
    overwrite(mask, (_scattered(mask.numel(), mask.numel(), mask.device) < true_count).view(mask.shape))


def _masked_scatter(call: OperatorCall) -> list[str]:
    mask = call["mask"]
    for dim, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[dim]:
            mask = mask.narrow(dim, 0, 1)
    repeats = max(call["self"].numel() // max(mask.numel(), 1), 1)
    _fill_mask(mask, call["source"].numel() // repeats)
    return ["mask"]


def _even_steps(tensor: Tensor, total: int, parts: int, first: int = 0) -> Tensor:
    """Return where each of `parts` equal parts of `total` begins, or with `first=1` ends."""
    return torch.arange(first, first + tensor.numel(), device=tensor.device) * total // max(parts, 1)


def _bags(call: OperatorCall) -> list[str]:
    rows = call["num_weights"] if call["weight"] is None else len(call["weight"])
    _fill_positions(call["indices"], rows)
    offsets = call["offsets"]
    bags = len(call["grad"]) if call["weight"] is None else len(offsets) - bool(call["include_last_offset"])
    overwrite(offsets, _even_steps(offsets, call["indices"].numel(), bags))
    return ["indices", "offsets"]


def _group_ends(call: OperatorCall) -> list[str]:
    ends, left, right = call["offs"], call["self"], call["mat2"]
    if ends is not None:
        total = right.shape[1] if left.dim() == 3 else left.shape[0 if right.dim() == 3 else 1]
        values = _even_steps(ends, total, len(ends), first=1) // _GROUP_ALIGNMENT * _GROUP_ALIGNMENT
        values[-1] = total
        overwrite(ends, values)
    return ["offs"]


def _repeats(call: OperatorCall) -> list[str]:
    repeats, total = call["repeats"], call["output_size"]
    if total is not None and isinstance(repeats, Tensor):
        ends = _even_steps(repeats, total, repeats.numel(), first=1)
        overwrite(repeats, (ends - _even_steps(repeats, total, repeats.numel())).view(repeats.shape))
    return ["repeats"]


def _packed_lengths(call: OperatorCall) -> list[str]:
    longest = call["input"].shape[1 if call["batch_first"] else 0]
    call.arguments["lengths"] = torch.full(call["lengths"].shape, longest, dtype=torch.int64)
    return ["lengths"]


def _transcripts(call: OperatorCall) -> list[str]:
    """CTC takes log-probabilities, and targets that are not the blank."""
    log_probs, targets = call["log_probs"], call["targets"]
    overwrite(log_probs, log_probs.log_softmax(-1))
    labels = _scattered(targets.numel(), log_probs.shape[-1] - 1, targets.device).view(targets.shape)
    overwrite(targets, labels + (labels >= call["blank"]))
    if isinstance(call["input_lengths"], Tensor):
        call["input_lengths"].fill_(len(log_probs))
        call["target_lengths"].fill_(targets.numel() // len(call["target_lengths"]))
    return ["targets", "input_lengths", "target_lengths"]


def _sorted_sequence(call: OperatorCall) -> list[str]:
    for sequence in tensors_in([call["sorted_sequence"], call["boundaries"]]):
        overwrite(sequence, sequence.sort(-1).values)
    return []


def _grid_within_the_image(call: OperatorCall) -> list[str]:
    overwrite(call["grid"], call["grid"] / 2)
    return []


def _samples_between_zero_and_one(call: OperatorCall) -> list[str]:
    overwrite(call["random_samples"], call["random_samples"].abs() / 3)
    return []


def _regions(call: OperatorCall) -> list[str]:
    """Give torchvision's pooling boxes of a usual size, all in the first image."""
    boxes = call["rois"]
    corner = boxes[:, 1:3].abs() * 2
    scaled = torch.cat([corner, corner + boxes[:, 3:].abs() * 8], 1) / call["spatial_scale"]
    overwrite(boxes, torch.cat([torch.zeros_like(boxes[:, :1]), scaled], 1))
    return []


def _factorisable(call: OperatorCall) -> list[str]:
    """Make each matrix positive definite and well conditioned, with eigenvalues that are all different."""
    if call.name.endswith(("norm", "cross", "exp")):
        return []
    for matrix in tensors_in([call[name] for name in _MATRIX_ARGUMENTS]):
        if matrix.dim() < 2 or not inexact(matrix.dtype) or not matrix.numel():
            continue
        values = matrix / (2 * max(matrix.shape[-2:]))
        if matrix.shape[-1] == matrix.shape[-2]:
            values = (values + values.mH) / 2
        diagonal = values.diagonal(0, -2, -1)
        diagonal += torch.linspace(2, 4, diagonal.shape[-1], device=matrix.device)
        overwrite(matrix, values)
    for pivots in tensors_in([call["pivots"], call["LU_pivots"]]):
        overwrite(pivots, torch.arange(1, pivots.shape[-1] + 1))
    return ["pivots", "LU_pivots"]


def _rules(names: str, rule: Filler) -> dict[str, Filler]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Filler] = {
    **_rules(
        "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill index_reduce",
        _along_a_dimension,
    ),
    **_rules("index _unsafe_index index_put _index_put_impl _unsafe_index_put", _advanced_indices),
    **_rules("take put", _positions_under("index", lambda call: call["self"].numel())),
    "embedding": _positions_under("indices", lambda call: len(call["weight"])),
    "embedding_renorm": _positions_under("indices", lambda call: len(call["self"])),
    "embedding_dense_backward": _positions_under("indices", lambda call: call["num_weights"]),
    **_rules("max_unpool2d max_unpool3d", _positions_under("indices", lambda call: math.prod(call["output_size"]))),
    **_rules(
        """
        nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
        multi_margin_loss multi_margin_loss_backward
        """,
        _positions_under("target", lambda call: call["self"].shape[min(call["self"].dim() - 1, 1)]),
    ),
    **_rules("fractional_max_pool2d fractional_max_pool3d", _samples_between_zero_and_one),
    "fractional_max_pool2d_backward": _positions_under("indices", lambda call: math.prod(call["self"].shape[-2:])),
    "fractional_max_pool3d_backward": _positions_under("indices", lambda call: math.prod(call["self"].shape[-3:])),
    **_rules("_embedding_bag _embedding_bag_forward_only _embedding_bag_backward", _bags),
    **_rules("_grouped_mm _scaled_grouped_mm", _group_ends),
    **_rules("_ctc_loss _ctc_loss_backward _cudnn_ctc_loss", _transcripts),
    **_rules("searchsorted bucketize", _sorted_sequence),
    **_rules("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", _grid_within_the_image),
    **_rules("torchvision::roi_align torchvision::_roi_align_backward torchvision::roi_pool", _regions),
    "masked_scatter": _masked_scatter,
    "repeat_interleave": _repeats,
    "_pack_padded_sequence": _packed_lengths,
}
