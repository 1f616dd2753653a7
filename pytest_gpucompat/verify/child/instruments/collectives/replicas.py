"""Compare the replicas of each model that DDP or hybrid FSDP2 keeps equal, around each optimizer step."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ....ranks.divergence import AVERAGED, BYPASSED, NO_SYNC, Divergence, ReplicaState, read_divergence
from ....ranks.journal import Group
from ... import pace
from ...cuda_state import is_capturing
from ...patches import collectives
from ...recorder import Recorder
from .fingerprints import Download, as_integers, own_operators
from .membership import Membership, short_name


@dataclass(eq=False)
class _Model:
    """One wrapped model. It lets go of the parameters when the program lets go of the wrapper."""

    wrapper: weakref.ref[Any]
    name: str
    # The same on every rank
    key: str
    group: Group
    # By id: the name and the parameter, in the model's order
    parameters: dict[int, tuple[str, Any]]
    # What DDP did with the gradients of the latest step that has a state. None before the first.
    gradients: str | None = None
    # Whether the latest state was taken after a step
    is_after_step: bool = False
    # The number of collectives in its group at the latest state, and how many states have been taken since
    position: tuple[int, int] = (0, 0)
    # The rank's counts of these at the latest state
    exchanges: int = 0
    reductions: int = 0
    step: int = 0


class ReplicaWatch:
    """Takes checksums of each wrapped model's parameters, and has the last rank compare them.

    A state after a step can show a difference. One before a step or at the end can show that the program mended it.
    """

    def __init__(
        self,
        recorder: Recorder,
        membership: Callable[[], Membership | None],
        post_when_ready: Callable[[Callable[[], bool], Callable[[], None]], None],
    ) -> None:
        self._recorder = recorder
        self._membership = membership
        self._post_when_ready = post_when_ready
        self._models: list[_Model] = []
        self._made: Counter[str] = Counter()
        self._undo = contextlib.ExitStack()
        self._has_hooks = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(self, undo: contextlib.ExitStack) -> None:
        collectives.watch_wrappers()
        collectives.wrapper_listeners.append(self)
        undo.callback(collectives.wrapper_listeners.remove, self)
        undo.enter_context(self._undo)

    def watch_steps(self) -> None:
        """Begin to look at optimizer steps, now that the process is a rank."""
        if not self._has_hooks:
            self._has_hooks = True
            self._undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            pace.step_listeners.append(self._after_step)
            self._undo.callback(pace.step_listeners.remove, self._after_step)

    def wrapped(self, wrapper: Any) -> None:
        parameters = {}
        for name, parameter in wrapper.module.named_parameters():
            is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
            if is_plain and name not in wrapper.parameters_to_ignore and not parameter.is_complex():
                parameters[id(parameter)] = name, parameter
        model = self._add(wrapper, type(wrapper.module).__name__, wrapper.process_group, parameters)
        if model:
            model.reductions = self._reductions(model)

    def _add_hybrid_shards(self, optimizer: Any) -> None:
        """Find the FSDP2 model that an optimizer trains, if its shards are replicated along the mesh's first axis."""
        stepped = {}
        for group in optimizer.param_groups:
            stepped.update({id(parameter): parameter for parameter in group["params"] if _is_hybrid_shard(parameter)})
        for model in self._models:
            stepped = {key: parameter for key, parameter in stepped.items() if key not in model.parameters}
        if not stepped:
            return
        # FSDP2 has no hook for a module that it shards, and a parameter does not know its name.
        sharded = sys.modules["torch.distributed.fsdp"].FSDPModule
        modules = [candidate for candidate in gc.get_objects() if issubclass(type(candidate), sharded)]
        root = max(modules, key=lambda module: sum(id(parameter) in stepped for parameter in module.parameters()))
        mesh = next(iter(stepped.values())).device_mesh
        parameters = {}
        for name, parameter in root.named_parameters():
            if id(parameter) in stepped and parameter.device_mesh == mesh:
                parameters[id(parameter)] = name, parameter
        self._add(root, type(root).__name__, mesh.get_group(0), parameters)

    def _add(self, owner: Any, name: str, process_group: Any, parameters: dict[int, tuple[str, Any]]) -> _Model | None:
        membership = self._membership()
        device_type = next(iter(parameters.values()))[1].device.type
        group = membership.group(process_group, device_type) if membership else None
        if membership is None or group is None or len(group.ranks) == 1:
            return None
        self._made[group.key] += 1
        key = short_name(group.key, membership.journal.count(group), self._made[group.key])
        model = _Model(weakref.ref(owner), name, key, group, parameters)
        self._models.append(model)
        weakref.finalize(owner, self._drop, model).atexit = False
        return model

    def _reductions(self, model: _Model) -> int:
        membership = self._membership()
        return membership.reductions_in_backward[model.group.key] if membership else 0

    def _drop(self, model: _Model) -> None:
        with contextlib.suppress(Exception):
            self._models.remove(model)
            self._take_last_state(model)

    def _before_step(self, optimizer: Any, *hook_arguments: object) -> None:
        if torch.compiler.is_compiling():
            return
        with contextlib.suppress(Exception):  # No trouble of ours may reach the program.
            for model in list(self._models):
                # Even in a step that is not watched, since local SGD may average in any step.
                may_differ = model.is_after_step or model.gradients != AVERAGED
                if may_differ and self._may_be_mended(model):
                    self._take_state(model, _stepped_by(optimizer, model), self._recorder.step - 1, None)

    def _after_step(self, step: pace.FinishedStep) -> None:
        if step.recorder is not self._recorder or not step.was_watched:
            return
        if step.optimizer not in self._optimizers:
            self._optimizers.add(step.optimizer)
            self._add_hybrid_shards(step.optimizer)
        for model in list(self._models):
            parameters = _stepped_by(step.optimizer, model)
            wrapper = model.wrapper()
            if parameters and wrapper is not None and not _differs_on_purpose(wrapper):
                reductions = self._reductions(model)
                if reductions != model.reductions:
                    model.gradients = AVERAGED
                elif _is_told_not_to_average(wrapper):
                    model.gradients = NO_SYNC
                elif step.number != model.step:  # Otherwise this is a second optimizer of the same step.
                    model.gradients = BYPASSED
                model.reductions, model.step = reductions, step.number
                self._take_state(model, parameters, step.number, model.gradients)

    def take_last_states(self) -> None:
        for model in list(self._models):
            self._take_last_state(model)

    def _take_last_state(self, model: _Model) -> None:
        if self._may_be_mended(model):
            self._take_state(model, list(model.parameters.values()), self._recorder.step - 1, None, is_last=True)

    def _may_be_mended(self, model: _Model) -> bool:
        """Tell whether the ranks have exchanged values since the model's latest state."""
        membership = self._membership()
        return bool(membership and model.gradients and model.exchanges != membership.exchanges)

    def _take_state(
        self,
        model: _Model,
        parameters: Sequence[tuple[str, Any]],
        step: int,
        gradients: str | None,
        is_last: bool = False,
    ) -> None:
        membership = self._membership()
        if membership is None or not parameters or is_capturing():
            return
        # Ranks may count their steps differently, but they agree on the collectives that have gone before.
        count = membership.journal.count(model.group)
        if gradients:
            model.position = count, model.position[1] + 1 if count == model.position[0] else 0
        moment = "last" if is_last else f"{count}.{model.position[1]}.{'after' if gradients else 'before'}"
        has_communicated = model.exchanges != membership.exchanges
        model.exchanges, model.is_after_step = membership.exchanges, bool(gradients)
        with own_operators():
            device = parameters[0][1].device
            download = Download(
                [torch.stack([_checksum(parameter).to(device, torch.int64) for _, parameter in parameters])]
            )
        names = [name for name, _ in parameters]

        def post() -> None:
            checksums = dict(zip(names, memoryview(download.data()).cast("q").tolist()))
            state = ReplicaState(step, checksums, gradients, has_communicated)
            states = membership.mailbox.post(f"{key}.{moment}", ranks, state)
            if len(states) > 1:
                self._compare(membership, key, name, states)

        key, name, ranks = model.key, model.name, model.group.ranks
        self._post_when_ready(download.is_ready, post)

    def _compare(self, membership: Membership, key: str, name: str, states: dict[int, ReplicaState]) -> None:
        """Bring the model's history up to date. No other rank can be doing so: its next state needs one of ours."""
        path = membership.journal.folder / f"replicas.{key}.json"
        history = read_divergence(path) if path.exists() else Divergence(name)
        history.update(states)
        if history.differing or path.exists():
            self._recorder.directory.write(f"{path.parent.name}/{path.name}", history.to_json())


def _stepped_by(optimizer: Any, model: _Model) -> list[tuple[str, Any]]:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [named for key, named in model.parameters.items() if key in stepped and named[1].requires_grad]


def _is_hybrid_shard(parameter: Any) -> bool:
    # Tensor parallelism replicates too, but each rank computes those gradients itself, and kernels may differ in bits.
    is_replicated = [placement.is_replicate() for placement in getattr(parameter, "placements", [])]
    return is_replicated[:2] == [True, False]


def _is_told_not_to_average(wrapper: Any) -> bool:
    if not isinstance(wrapper, DistributedDataParallel):
        return True  # FSDP2 cannot be bypassed.
    return not (wrapper.require_backward_grad_sync and wrapper.require_forward_param_sync)


def _checksum(parameter: Any) -> Any:
    """Sum a parameter's bits, in the widest integers that its place in memory allows."""
    bits = as_integers(getattr(parameter, "_local_tensor", parameter).detach())
    if bits.is_contiguous() and not (bits.nbytes | bits.data_ptr() | bits.storage_offset() * bits.element_size()) % 8:
        bits = bits.view(-1).view(torch.int64)
    return bits.sum(dtype=bits.dtype)


def _differs_on_purpose(wrapper: Any) -> bool:
    """Tell whether the model trains by torch's own local SGD, or goes on while some ranks have run out of data."""
    if not isinstance(wrapper, DistributedDataParallel):
        return False
    hooks = [hook for hook, _ in wrapper._comm_hooks]
    return wrapper._join_config.enable or any("localSGD" in getattr(hook, "__name__", "") for hook in hooks)
