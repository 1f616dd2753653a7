"""Finding the calls whose values would hide a fault, and trying them again on made-up inputs of the same layout.

Such values are blank tensors, and steps too small to change anything. A tensor is blank if it holds only zeros, or if
it has overflowed. Three times a zero is still zero, so a wrong kernel matches its reference on such a tensor.

A trial writes only to tensors of its own, and draws nothing from the program's generators. It keeps the program's
indices and masks, which are known to be valid. Only operators that are known to take any values get a trial: an
extension may have side effects, and a value that a GPU kernel refuses would end the program's CUDA context.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

from . import attention, convolutions, elementwise, indexing, normalisations, optimizers, products, reductions
from .calls import Arguments, OperatorCall, invoke, map_tensors, out_names, tensors_in, written_names
from .judgements import Judgement, Matched, Mismatched, Unverified
from .judging import Captured, unobserved
from .made_up_values import Domain, TensorLayout, ValueMaker, constant
from .randomness import draws_a_mask
from .rounding import inexact
from .rules import is_pointwise

PROVED_NOTHING = "it saw only zeros or overflows"

# These take only a shape and a type from their inputs.
_CONSTANTS = frozenset("zero zeros_like new_zeros ones_like new_ones full_like new_full fill".split())
# Zero is an ordinary value of these arguments, and so is minus infinity in a mask.
MASKS = ("attn_mask", "attn_bias", "mask")
_FLAGS = ("found_inf", "state_steps")
# A kernel that takes one of these computes little when it is blank, whatever the bias then adds.
_MAIN_OPERANDS = ("input", "query", "key", "value")
_MAIN_MATRICES = ("mat1", "mat2", "weight")
# By operator, the numbers that scale all that it adds, as a learning rate does
_STEP_ARGUMENTS = {
    **dict.fromkeys("add sub addmm addmv addbmm baddbmm addr index_add".split(), ("alpha",)),
    **dict.fromkeys("addcmul addcdiv".split(), ("value", "scalars")),
    **dict.fromkeys("_fused_adam _fused_adamw _fused_sgd _fused_adagrad".split(), ("lr",)),
    "lerp": ("weight",),
    "mul": ("other", "scalar", "scalars"),
}
# A step of fewer roundings than this is lost in the value that it is added to.
_FEWEST_ROUNDINGS = 8

_TABLES = (
    attention.GENERAL_RULES,
    convolutions.RULES,
    elementwise.GENERAL_RULES,
    indexing.RULES,
    normalisations.GENERAL_RULES,
    optimizers.RULES,
    products.RULES,
    reductions.RULES,
)
_TAKE_ANY_VALUES = frozenset(name for table in _TABLES for name in table).union(
    """
    diag_embed block_diag rot90 linalg_cross _chunk_cat split_with_sizes_copy max_unpool2d max_unpool3d
    addr embedding _embedding_bag _embedding_bag_forward_only glu log_sigmoid_forward _trilinear
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d _fft_r2c _fft_c2c _weight_norm_interface
    mse_loss smooth_l1_loss huber_loss nll_loss_forward nll_loss2d_forward binary_cross_entropy
    binary_cross_entropy_with_logits _addmm_activation _local_scalar_dense
    """.split()
)
_OPERATORS_OF_FRACTIONS = frozenset(
    """
    log log2 log10 log1p logit logit_backward xlogy sqrt rsqrt pow asin acos atanh erfinv lgamma digamma polygamma
    nll_loss_forward nll_loss2d_forward binary_cross_entropy binary_cross_entropy_with_logits
    """.split()
)
_POSITIVE_ARGUMENTS = frozenset(
    "running_var exp_avg_sqs max_exp_avg_sqs state_sums lr grad_scale inv_scale scale_a scale_b".split()
)
# A fused optimizer is tried in a step that is neither skipped nor its first.
FLAG_VALUES = {"found_inf": 0, "state_steps": 3}
_TRIAL_STEP_SIZE = 0.375
# An optimizer's lists hold the whole model several times over, so they are tried this many bytes at a time.
_GROUP_BYTES = 256 << 20
# Beside a trial's own tensors, there must be room for their copies and for the kernel's workspace.
_ROOM_FACTOR = 3


@dataclass(frozen=True)
class Conclusion:
    """What is known of a call, once its inputs have been taken into account."""

    judgement: Judgement
    # True if a later call of this kind, with other values, could show more
    is_open: bool = False
    # The trial's call, if that is what was wrong
    wrong_trial: Captured | None = None


def conclude(captured: Captured, result: object, judgement: Judgement, may_try: bool) -> Conclusion:
    """Decide what a call proves in which no fault was seen, with a trial if it needs one and `may_try` allows it."""
    with unobserved():
        call = captured.call(result)
        names = _replaceable(call)
        given = _operands(call)
        is_idle = _has_blank_result(call) or _was_skipped(call)
        hides_faults = (
            is_idle or bool(_vanishing_steps(call)) or any(map(is_blank, tensors_in([given[name] for name in names])))
        )
        kept = {name: value for name, value in call.arguments.items() if name not in names}
        if _has_blank_main_operand(replace(call, arguments=kept)):
            return Conclusion(Unverified(PROVED_NOTHING), is_open=True)
        if not hides_faults:
            return Conclusion(judgement)
        if not (names and may_try):
            return Conclusion(Unverified(PROVED_NOTHING), is_open=True)
        trial = _try(replace(call, arguments=captured.given), names)
        if isinstance(trial.judgement, Matched):
            # A fault may also depend on the size of the values, which only the program's own will show.
            return replace(trial, is_open=is_idle or call.name in optimizers.RULES)
        return trial


def holds_numbers(tensor: Tensor) -> bool:
    """Whether it has floating-point or complex values, and not indices, counts or a mask."""
    return inexact(tensor.dtype) and tensor.numel() > 0


def is_blank(tensor: Tensor) -> bool:
    """Whether it holds only zeros, or has overflowed. Some values of minus infinity are taken for a mask."""
    if tensor.is_sparse:
        tensor = tensor._values()
    if tensor.layout != torch.strided or not holds_numbers(tensor):
        return False
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if tensor.element_size() == 1:  # float8 has no reductions.
        return not tensor.view(torch.uint8).amax()
    least, most = float(tensor.amin()), float(tensor.amax())
    return least == most == 0 or not math.isfinite(most)


def domain_of(call: OperatorCall, name: str) -> Domain:
    if name in _POSITIVE_ARGUMENTS or call.name.replace("_foreach_", "") in _OPERATORS_OF_FRACTIONS:
        return Domain.FRACTION
    return Domain.SIGNED


def _operands(call: OperatorCall) -> dict[str, list[Tensor]]:
    """By name, the tensors of numbers that the result is computed from."""
    if call.name in _CONSTANTS:
        return {}
    ignored = [*out_names(call.op), *MASKS, *_FLAGS]
    if call.name == "copy":
        ignored.append("self")
    found = {}
    for name, value in call.arguments.items():
        tensors = list(filter(holds_numbers, tensors_in(value)))
        if tensors and name not in ignored:
            found[name] = tensors
    return found


def _vanishing_steps(call: OperatorCall) -> list[str]:
    """The names of the step sizes that are zero, as in a warm-up, or so small that rounding hides the step."""
    given = _operands(call)
    if not given:
        return []
    operator = call.name.replace("_foreach_", "")
    dtype = next(iter(given.values()))[0].dtype
    # A product keeps its digits however small the factor is.
    limit = 0.0 if operator == "mul" else _FEWEST_ROUNDINGS * torch.finfo(dtype).eps
    names = []
    for name in _STEP_ARGUMENTS.get(operator, ()):
        if any(abs(size) <= limit for size in _numbers_in(call.arguments.get(name))):
            names.append(name)
    return names


def _numbers_in(value: Any) -> list[complex]:
    if isinstance(value, Tensor):
        return [value.item()] if value.numel() == 1 else []
    values = value if isinstance(value, (list, tuple)) else [value]
    return [number for number in values if isinstance(number, (int, float, complex))]


def _was_skipped(call: OperatorCall) -> bool:
    """Whether it is a fused optimizer's step that did nothing, since the gradients had overflowed."""
    return call.name.startswith("_fused_") and call["found_inf"] is not None and bool(call["found_inf"])


def _main_results(call: OperatorCall) -> list[Tensor]:
    """The first result, or that of each member of a foreach call. Later results are statistics and workspaces."""
    results = list(filter(holds_numbers, call.outputs.values()))
    return results if call.name.startswith("_foreach_") else results[:1]


def _has_blank_result(call: OperatorCall) -> bool:
    results = _main_results(call)
    return bool(_operands(call)) and bool(results) and all(map(is_blank, results))


def _has_blank_main_operand(call: OperatorCall) -> bool:
    """Whether an operand is blank without which the call shows next to nothing. A bias or a first state is not one."""
    for name, tensors in _operands(call).items():
        if call.op.namespace == "aten":
            is_main = name in _MAIN_OPERANDS or (name in _MAIN_MATRICES and tensors[0].dim() > 1)
        else:  # An extension's names say nothing, but a bias is a vector.
            is_main = name not in written_names(call.op) and tensors[0].dim() > 1
        if is_main and all(map(is_blank, tensors)):
            return True
    return False


def _replaceable(call: OperatorCall) -> list[str]:
    """The names of the operands for which any values are valid, whatever the others hold."""
    if call.op.namespace != "aten" or draws_a_mask(call):
        return []
    # An RNN's backward kernel uses up the workspace that its forward kernel left.
    if "rnn" in call.name or any(tensor.layout != torch.strided for tensor in tensors_in(call.arguments)):
        return []
    names = list(_operands(call))
    is_elementwise = (
        is_pointwise(call.op) or call.name in elementwise.GENERAL_RULES or call.name.startswith("_foreach_")
    )
    if call.name == "convolution_backward" or (is_elementwise and "buffer" not in call.arguments):
        return names
    if "backward" in call.name:
        # The saved input, output and statistics must agree with one another. A norm's weight enters none of them.
        has_free_weight = call.name in normalisations.GENERAL_RULES
        return [name for name in names if name.startswith("grad") or (name == "weight" and has_free_weight)]
    return names if call.name in _TAKE_ANY_VALUES else []


def _try(call: OperatorCall, names: list[str]) -> Conclusion:
    maker = ValueMaker()
    matches = []
    for group in _groups(call):
        if not _has_room(group, names):
            return Conclusion(Unverified(f"{PROVED_NOTHING}, and the GPU had no room for other inputs"), is_open=True)
        try:
            conclusion = _try_group(group, names, maker)
        except RuntimeError:  # The program's own call ran, so this is no fault of the stack.
            return Conclusion(Unverified(PROVED_NOTHING), is_open=True)
        if not isinstance(conclusion.judgement, Matched):
            return conclusion
        matches.append(conclusion.judgement)
    worst = max(matches, key=lambda match: match.closeness)
    return Conclusion(replace(worst, sampled=any(match.sampled for match in matches)))


def _try_group(call: OperatorCall, names: list[str], maker: ValueMaker) -> Conclusion:
    arguments = _made_up_arguments(call, names, maker)
    captured = Captured(call.op, arguments, call.settings)
    result = invoke(call.op, arguments)
    judgement = captured.judge(result)
    if isinstance(judgement, Mismatched):
        return Conclusion(judgement, wrong_trial=captured)
    if isinstance(judgement, Unverified) or not _gave_numbers(captured.call(result)):
        return Conclusion(Unverified(PROVED_NOTHING), is_open=True)
    return Conclusion(judgement)


def _gave_numbers(trial: OperatorCall) -> bool:
    """Whether a result holds a finite value other than zero. Infinities may be its purpose, as in `masked_fill`."""
    results = _main_results(trial)
    for result in results:
        if not is_blank(result) or result.nan_to_num(0.0, 0.0, 0.0).any():
            return True
    return not results


def _made_up_arguments(call: OperatorCall, names: list[str], maker: ValueMaker) -> Arguments:
    vanishing = _vanishing_steps(call)
    overwritten = written_names(call.op)

    def stand_in(name: str, tensor: Tensor) -> Tensor:
        layout = TensorLayout.of(tensor)
        if name in FLAG_VALUES:
            return constant(layout, FLAG_VALUES[name])
        if inexact(tensor.dtype) and (name in names or name in overwritten):
            return maker.numbers(layout, domain_of(call, name))
        return tensor.clone() if name in overwritten else tensor

    arguments = {}
    for name, value in call.arguments.items():
        if name in vanishing and not tensors_in(value):
            arguments[name] = [_TRIAL_STEP_SIZE] * len(value) if isinstance(value, (list, tuple)) else _TRIAL_STEP_SIZE
        else:
            arguments[name] = map_tensors(partial(stand_in, name), value)
    return arguments


def _groups(call: OperatorCall) -> Iterator[OperatorCall]:
    """The call itself, or a foreach or fused call as several with shorter lists."""
    if not ("_foreach_" in call.name or call.name in optimizers.RULES):
        yield call
        return
    lists = [value for value in call.arguments.values() if isinstance(value, (list, tuple)) and value]
    start = size = 0
    for position, members in enumerate(zip(*lists)):
        member_bytes = _bytes(list(members))
        if size and size + member_bytes > _GROUP_BYTES:
            yield elementwise.members_of(call, slice(start, position))
            start, size = position, 0
        size += member_bytes
    yield elementwise.members_of(call, slice(start, None))


def _has_room(call: OperatorCall, names: list[str]) -> bool:
    """Asked beforehand, since a library that runs out of memory may settle on another algorithm for the program too."""
    if call.on_cpu:
        return True
    needed = _bytes([call[name] for name in names]) + _bytes(call.result)
    cached = torch.cuda.memory_reserved(call.device) - torch.cuda.memory_allocated(call.device)
    free, _ = torch.cuda.mem_get_info(call.device)
    return bool(_ROOM_FACTOR * needed <= free + cached)


def _bytes(value: object) -> int:
    dense = [tensor for tensor in tensors_in(value) if tensor.layout == torch.strided]
    return sum(TensorLayout.of(tensor).stored_bytes for tensor in dense)
