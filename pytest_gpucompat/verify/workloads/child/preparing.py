"""Turn a recorded call into one that can run on this device, or say why it cannot."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from ....processes.capacity import free_bytes
from ...operators import trials
from ...operators.calls import OperatorCall, by_name, invoke, tensors_in
from ...operators.made_up_values import Domain
from ...operators.rules import is_random
from ...records.calls import CallRecord, OpaqueValue, TensorRecord, TorchConstant
from ..workload import multiplications, tensors_of
from .allowed import NotReplayed, applied, replayable_operator
from .valid_inputs import make_valid, refuse_unknown_indices
from .values import TensorMaker, add_saved_inputs, made_up_number, overwrite, torch_constant

Work = Callable[[], object]

_GIB = 1 << 30
# Beside its inputs, a call needs room for its result and for the copies that the comparison keeps.
_ROOM_FACTOR = 2
# A call with more could take one core longer than a check's deadline. A GPU's dtypes may be slow here.
_MOST_MULTIPLICATIONS_ON_A_CPU = {"cuda": 1e11, "cpu": 1e12}
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED|size calculation overflow")
_NO_KERNEL = re.compile(r"not implemented for|Could not run|No available kernel|No viable backend|only supported on")
_FAULT_OF_THE_STACK = re.compile(
    r"CUDA (driver )?error|CU[A-Z]+_STATUS|cuDNN error|find an engine|cuDNN algorithm|nvrtc"
)

# By the number that cuDNN and oneDNN both use
_RECURRENT_MODES = ("RNN_RELU", "RNN_TANH", "LSTM", "GRU")
_EPSILON = 1e-5


@dataclass
class PreparedCall:
    """A call with its inputs. Calling it does the work."""

    call: OperatorCall
    # If it is set, it runs in the place of the operator. See `_layer_work`.
    layer: Work | None = None

    def __call__(self) -> object:
        return self.layer() if self.layer else invoke(self.call.op, self.call.arguments)


@contextlib.contextmanager
def prepared(record: CallRecord, device: torch.device) -> Iterator[PreparedCall]:
    """Give the call with its inputs, under its settings.

    An error in the block becomes NotReplayed, unless it is a fault of the stack.
    """
    if record.name == "prims.convert_element_type" and len(record.args) == 2:  # How a compiled graph casts
        arguments, options = record.args[:1], {"dtype": record.args[1]}
        record = replace(record, name="aten._to_copy", variant="default", args=arguments, kwargs=options)
    operator = replayable_operator(record)
    with applied(record.settings):
        try:
            call = _prepare(record, operator, device)
        except NotReplayed:
            raise
        except Exception as error:
            if _FAULT_OF_THE_STACK.search(str(error)) and not _is_out_of_memory(error):
                raise
            reason = _lack_of_this_device(error) or f"its inputs could not be made: {_first_line(error)}"
            raise NotReplayed(reason) from None
        try:
            yield call
        except NotReplayed:
            raise
        except Exception as error:
            excuse = _excuse(error, record, call, device)
            if excuse is None:
                raise
            raise NotReplayed(excuse) from None


def _prepare(record: CallRecord, operator: Any, device: torch.device) -> PreparedCall:
    maker = TensorMaker(record.device, device)
    _refuse_if_too_large(record, maker)
    torch.default_generator.manual_seed(0)
    if device.type == "cuda":
        torch.cuda.manual_seed(0)
    call = OperatorCall(operator, by_name(operator, record.args, record.kwargs), {}, None, device, {})
    if record.device != device.type:
        _adapt_to_the_device(call)
    call.arguments = {name: _argument(call, name, value, maker) for name, value in call.arguments.items()}
    layer = _layer_work(call)
    if layer is None:
        filled = make_valid(call)
        refuse_unknown_indices(call, filled + add_saved_inputs(call))
    return PreparedCall(call, layer)


def _refuse_if_too_large(record: CallRecord, maker: TensorMaker) -> None:
    device = maker.device
    needed = _ROOM_FACTOR * sum(maker.layout_of(tensor).stored_bytes for tensor in tensors_of(record))
    if needed > _GIB // 16 and needed > free_bytes(device):
        raise NotReplayed(f"it is too large: it needs about {needed / _GIB:,.1f} GiB of memory")
    if device.type == "cpu" and multiplications(record) > _MOST_MULTIPLICATIONS_ON_A_CPU[record.device]:
        raise NotReplayed("it is too large for a CPU")


def _adapt_to_the_device(call: OperatorCall) -> None:
    """Change the options that only a GPU's kernels take."""
    arguments = call.arguments
    arguments.pop("pin_memory", None)
    if arguments.get("half_to_float"):
        arguments.update(half_to_float=False, self=replace(arguments["self"], dtype="float32"))
    if "input_dtype" in arguments and isinstance(arguments.get("grad_output"), TensorRecord):
        arguments["input_dtype"] = TorchConstant("dtype", arguments["grad_output"].dtype)


def _argument(call: OperatorCall, name: str, value: object, maker: TensorMaker) -> object:
    if isinstance(value, (list, tuple)):
        return [_argument(call, name, member, maker) for member in value]
    if isinstance(value, TensorRecord):
        tensor = maker.tensor(value, _domain(call, name))
        return tensor.fill_(trials.FLAG_VALUES[name]) if name in trials.FLAG_VALUES else tensor
    if isinstance(value, TorchConstant):
        return maker.device_for(value.name) if value.kind == "device" else torch_constant(value.kind, value.name)
    if isinstance(value, OpaqueValue):
        return None if name == "generator" else made_up_number(name, value.type_name)
    return value


def _domain(call: OperatorCall, name: str) -> Domain:
    """Random operators take probabilities, and a negative number has no defined cast to an unsigned one."""
    target = call.arguments.get("self") if name == "src" else call.arguments.get("dtype")
    is_cast_to_unsigned = "uint" in str(target)
    if is_random(call.op) or is_cast_to_unsigned or call.name.startswith(("binary_cross_entropy", "bernoulli")):
        return Domain.FRACTION
    return trials.domain_of(call, name)


def _excuse(error: Exception, record: CallRecord, call: PreparedCall, device: torch.device) -> str | None:
    """Say why an error is no fault of the stack, or return None if it is one."""
    if _is_out_of_memory(error):
        return _lack_of_this_device(error)
    if _FAULT_OF_THE_STACK.search(str(error)):
        return None
    lack = _lack_of_this_device(error)
    if lack:
        return lack
    if record.device != device.type:
        return f"this kind of device refuses it: {_first_line(error)}"
    is_about_values = isinstance(error, (IndexError, ValueError, TypeError, torch.linalg.LinAlgError))
    if is_about_values or call.call.op.namespace != "aten" or _is_refused_without_a_kernel(call.call):
        return f"torch {torch.__version__} refuses its arguments: {_first_line(error)}"
    return None


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _lack_of_this_device(error: Exception) -> str | None:
    if _is_out_of_memory(error):
        return "it is too large for this device's free memory"
    if isinstance(error, NotImplementedError) or _NO_KERNEL.search(str(error)):
        return f"its kernel is absent on this device: {_first_line(error)}"
    return None


def _is_refused_without_a_kernel(call: OperatorCall) -> bool:
    """Tell whether the call fails on the meta device too, where only its arguments are checked."""

    def on_meta(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    try:
        invoke(call.op, tree_map(on_meta, call.arguments))
    except Exception:
        return True
    return False


def _first_line(error: Exception) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:150]


def _layer_work(call: OperatorCall) -> Work | None:
    """Return work that replays a library's kernel through its public function, or None if the operator will do.

    A recording names the kernel that its own stack chose, such as cuDNN's batch norm or flash attention. On another
    stack the user's model would get whatever torch chooses there, so the replay lets torch choose too. That also gives
    a backward kernel the opaque state of its forward kernel.
    """
    name = call.name.replace("_backward", "")
    if name.startswith("_scaled_dot_product") and "math" not in name:
        return _attention_layer(call)
    if name == "cudnn_batch_norm":
        return _batch_norm_layer(call)
    if name == "_fused_rms_norm":
        return _rms_norm_layer(call)
    if name in ("_cudnn_rnn", "mkldnn_rnn_layer"):
        return _recurrent_layer(call)
    return None


def _forward_or_backward(call: OperatorCall, forward: Callable[[], Tensor], inputs: Sequence[Tensor | None]) -> Work:
    """Return the forward function itself, or for a backward call one that computes the gradients of `inputs`."""
    leaves = [tensor.requires_grad_() for tensor in tensors_in(list(inputs))]
    if not call.name.endswith("_backward"):
        return forward
    output = forward()
    gradient = next(iter(tensors_in([call["grad_out"], call["grad_out_"], call["grad_output"]])), None)
    if gradient is None or gradient.shape != output.shape:
        gradient = output.detach().roll(1)
    # A loss with this gradient would add kernels, and giving it to autograd.grad imports sympy, which takes seconds.
    engine = torch.autograd.Variable._execution_engine
    return lambda: engine.run_backward(
        (output,), (gradient,), True, False, tuple(leaves), allow_unreachable=True, accumulate_grad=False
    )


def _attention_layer(call: OperatorCall) -> Work:
    query, key, value = call["query"], call["key"], call["value"]
    mask = call["attn_mask"] if call["attn_bias"] is None else call["attn_bias"]
    options: dict[str, Any] = {"is_causal": bool(call["is_causal"]), "scale": call["scale"]}
    if query.shape[-3] != key.shape[-3]:
        options["enable_gqa"] = True
    if mask is not None and options["is_causal"]:  # The public function takes only one of the two.
        options["is_causal"] = False
    has_learned_mask = bool(call["grad_input_mask"] and call["grad_input_mask"][3])

    def forward() -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, mask, call["dropout_p"], **options)

    if call["compute_log_sumexp"] is False:
        return forward
    return _forward_or_backward(call, forward, [query, key, value, mask if has_learned_mask else None])


def _batch_norm_layer(call: OperatorCall) -> Work:
    values, weight = call["input"], call["weight"]
    bias = weight.flip(0) if call["bias"] is None else call["bias"]
    statistics = call["running_mean"], call["running_var"]
    is_training = call["training"] is not False

    def forward() -> Tensor:
        return functional.batch_norm(values, *statistics, weight, bias, is_training, eps=call["epsilon"])

    return _forward_or_backward(call, forward, [values, weight, bias])


def _rms_norm_layer(call: OperatorCall) -> Work:
    values, weight = call["input"], call["weight"]

    def forward() -> Tensor:
        return torch.rms_norm(values, call["normalized_shape"], weight, call["eps"] or _EPSILON)

    return _forward_or_backward(call, forward, [values, weight])


def _recurrent_layer(call: OperatorCall) -> Work:
    values = call["input"]
    if call.name.startswith("mkldnn"):  # oneDNN takes one layer and one direction at a time, with the time first.
        options = {"bias": call["has_biases"]}
    else:
        options = {name: call[name] for name in ("num_layers", "batch_first", "dropout", "bidirectional", "proj_size")}
        options["bias"] = call["weight_stride0"] >= 4
    mode = _RECURRENT_MODES[call["mode"]]
    sizes = values.shape[-1], call["hidden_size"]
    if mode.startswith("RNN"):
        options.pop("proj_size", None)
        layer = torch.nn.RNN(*sizes, nonlinearity=mode[len("RNN_") :].lower(), **options)
    else:
        if mode == "GRU":
            options.pop("proj_size", None)
        layer = getattr(torch.nn, mode)(*sizes, **options)
    layer.to(values.device, values.dtype).train(bool(call["train"]))
    overwrite(values, values / 2)
    steps = call["batch_sizes"]

    def forward() -> Tensor:
        if steps:
            return layer(torch.nn.utils.rnn.PackedSequence(values, torch.tensor(steps)))[0].data
        return layer(values)[0]

    return _forward_or_backward(call, forward, [values, *layer.parameters()])
