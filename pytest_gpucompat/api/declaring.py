"""Declaring checks, and finding the declared ones."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, Callable, Container, Dict, Iterable, Iterator, Mapping, Sequence

from ..model.words import DeviceKind, Level

if TYPE_CHECKING:
    from ..matrix.facts import Matrix

# Starts the names that no project can have, since no family has a dot.
BUILT_IN_PREFIX = "builtin."
_ON_DEMAND = "on-demand"
_LEVELS = (*map(str, Level), _ON_DEMAND)
_DEVICES = tuple(DeviceKind)
# For a burn that is chosen by its id, with no length given.
_BURN_SECONDS = 10.0
# A check's keyword arguments, whose types only its own function knows.
Params = Dict[str, Any]


@dataclass(frozen=True)
class Stack:
    """What a `discover` function is told."""

    matrix: Matrix
    # The kind of device that the run is for.
    device: DeviceKind
    # The architectures of other hosts' GPUs that the run was asked about, such as "9.0".
    targets: tuple[str, ...]
    # The driver of those hosts, such as "535" or "535.104.05", if the run was told.
    target_driver: str | None = None


@dataclass(frozen=True)
class Variant:
    """One parameter set, with what it needs beyond its check."""

    params: Params
    label: str
    requires: tuple[str, ...] = ()
    devices: tuple[DeviceKind, ...] = _DEVICES
    level: Level = Level.QUICK
    # It also runs at a lower level, if the user has shown an interest in it or in its library.
    on_demand: bool = False


@dataclass(frozen=True, eq=False)
class Check:
    """A declared check: its function, its parameter sets, and how it has to be run. `@check` returns one."""

    family: str
    function: Callable[..., None]
    variants: tuple[Variant, ...]
    distributed: bool = False
    # Checks of one group take turns in one process, until one of them fails.
    group: str = ""
    gpu_memory: float = 0.0
    # An audit reads state and runs no kernel, so it needs no context.
    audit: bool = False
    # Variants that depend on what is installed. Their ids name no device, and they run once for each host.
    discover: Callable[[Matrix, Sequence[str], str, str | None], Iterable[Variant]] | None = field(
        default=None, repr=False
    )
    # The globals of the module whose top level declared it.
    namespace: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # It runs only when a burn is asked for, last and on all devices at once. Its function takes `seconds`.
    burn: bool = False
    own_process: bool = False
    # Modules that its process imports before the run's own preloads.
    preload: tuple[str, ...] = ()
    # Modules that its process imports while the driver opens the GPU.
    imports: tuple[str, ...] = ()
    # Its function starts with torch's switches as the image and the preloads left them, and resets them itself.
    keeps_settings: bool = False

    def __call__(self, *arguments: object, **params: object) -> None:
        """Call the check's function. This lets a decorator stand above `@check` too."""
        return self.function(*arguments, **params)

    @property
    def is_built_in(self) -> bool:
        """Whether this package declared the check, and not a project."""
        return _is_ours(self.namespace)

    @functools.cached_property
    def address(self) -> tuple[str, str, str]:
        """The module, its file and the name in it by which a child finds the check, with all its decorators."""
        for name, value in list(self.namespace.items()):
            if _check_behind(value) is self:
                return self.namespace["__name__"], self.namespace["__file__"], name
        function = inspect.unwrap(self.function)
        return function.__module__, function.__globals__["__file__"], function.__name__


# Every declared check, by the id of its module's globals and then by its line and family. It is used to notice a
# check that no name in its module refers to any more.
_declared: dict[int, dict[tuple[int, str], Check]] = {}


def check(
    family: str,
    *,
    params: Mapping[str, Sequence[object]] | Sequence[Mapping[str, object]] = (),
    requires: Sequence[str] = (),
    devices: Sequence[str] = _DEVICES,
    level: str = Level.QUICK,
    distributed: bool = False,
    group: str | None = None,
    gpu_memory: float = 0.0,
    audit: bool = False,
    discover: Callable[[Stack], Iterable[Mapping[str, object]]] | None = None,
    burn: bool = False,
    own_process: bool = False,
    preload: Sequence[str] = (),
    imports: Sequence[str] = (),
) -> Callable[[Callable[..., None]], Check]:
    """Declare `function(run, **params)` as a check. docs/own-checks.md describes the arguments."""
    if not isinstance(family, str) or not re.fullmatch(r"[A-Za-z]\w*", family):
        raise ValueError(f'check() takes a family name of letters, digits and "_" first, not {family!r}')
    if discover and (params or not audit):
        raise ValueError(f"check {family!r}: discover needs audit=True, and takes the place of params")
    if audit and distributed:
        raise ValueError(f"check {family!r}: an audit opens no device, so it cannot be distributed")
    if burn and (audit or distributed):
        raise ValueError(
            f"check {family!r}: a burn loads one device in one process, so it is no audit and has no ranks"
        )
    if isinstance(params, Mapping):
        for name, values in params.items():
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise ValueError(f"check {family!r}: params[{name!r}] must be a list of values")
        params = [dict(zip(params, values)) for values in itertools.product(*params.values())]
    variant_of = functools.partial(_variant, family, requires, devices, level)
    variants = () if discover else tuple(map(variant_of, params or [{}]))
    if burn:
        variants = tuple(replace(variant, params={**variant.params, "seconds": _BURN_SECONDS}) for variant in variants)

    def declare(function: Callable[..., None]) -> Check:
        caller = sys._getframe(1)
        at_top_level = caller.f_locals is caller.f_globals and "__file__" in caller.f_globals
        if not at_top_level and not getattr(function, "__qualname__", "").isidentifier():
            raise ValueError(f"check {family!r} must be a module-level function, so that a child can import it")
        lazy_kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_lazy(function) for is_lazy in lazy_kinds):
            raise ValueError(f"check {family!r} is async or a generator, so its body would not run")
        for variant in variants:
            _refuse_wrong_arguments(family, function, variant)

        def discovered(
            matrix: Matrix, targets: Sequence[str], device: str, driver: str | None = None
        ) -> Iterator[Variant]:
            assert discover
            for variant in map(variant_of, discover(Stack(matrix, DeviceKind(device), tuple(targets), driver))):
                _refuse_wrong_arguments(family, function, variant)
                yield variant

        namespace = caller.f_globals if at_top_level else {}
        # A project's check never has to share its process with a built-in one that happens to have its name.
        group_prefix = BUILT_IN_PREFIX if _is_ours(namespace) else ""
        declared = Check(
            family,
            function,
            variants,
            distributed,
            group_prefix + (group or family),
            gpu_memory,
            audit,
            discovered if discover else None,
            namespace,
            burn,
            own_process,
            _as_tuple(preload),
            _as_tuple(imports),
        )
        if at_top_level:
            _declared.setdefault(id(namespace), {})[caller.f_lineno, family] = declared
        return declared

    return declare


def _is_ours(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("pytest_gpucompat.")


def _refuse_wrong_arguments(family: str, function: Callable[..., None], variant: Variant) -> None:
    signature = inspect.signature(function, follow_wrapped=False)  # A decorator may supply arguments.
    try:
        signature.bind(None, **variant.params)
    except TypeError as error:
        raise ValueError(f"check {family!r} cannot be called with (run, **params): {error}") from None


def _variant(
    family: str, requires: Sequence[str], devices: Sequence[str], level: str, given: Mapping[str, object]
) -> Variant:
    """Make one parameter set. Its own `requires` adds to the check's, and its `devices` and `level` replace them."""
    entry: Params = dict(given)
    requires = _as_tuple(requires) + _as_tuple(entry.pop("requires", ()))
    devices = _as_tuple(entry.pop("devices", devices))
    level = entry.pop("level", level)
    label = entry.pop("id", None)
    if level not in _LEVELS:
        raise ValueError(f"check {family!r}: level must be one of {_LEVELS}, not {level!r}")
    if not devices or not set(devices) <= set(_DEVICES):
        raise ValueError(f"check {family!r}: devices must be among {_DEVICES}, not {devices!r}")
    if not _is_plain(entry):
        raise ValueError(f"check {family!r}: parameters must be strings, numbers or lists of them: {entry!r}")
    if label is None:
        label = "-".join(map(_label, entry.values()))
    on_demand = level == _ON_DEMAND
    return Variant(
        params=entry,
        label=re.sub(r"[^\w.+-]+", "_", label),
        requires=requires,
        devices=tuple(map(DeviceKind, devices)),
        level=Level.FULL if on_demand else Level(level),
        on_demand=on_demand,
    )


def _as_tuple(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _label(value: object) -> str:
    return "x".join(map(_label, value)) if isinstance(value, (list, tuple)) else str(value)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (str, int, float))


def checks_in(namespaces: Iterable[object]) -> list[Check]:
    """Find the checks among these objects, and among the attributes of those that are modules."""
    found: dict[Check, None] = {}
    for namespace in namespaces:
        is_module = inspect.ismodule(namespace)
        values = list(vars(namespace).values()) if is_module else [namespace]
        for value in values:
            declared = _check_behind(value)
            if declared:
                found[declared] = None
        if is_module:
            _refuse_lost_checks(vars(namespace), found)
    return list(found)


def _check_behind(value: object) -> Check | None:
    """Return the check that this value is, or that it wraps as a decorated function."""
    while type(value) is FunctionType:
        value = vars(value).get("__wrapped__")
    return value if type(value) is Check else None


def _refuse_lost_checks(namespace: Mapping[str, object], found: Container[Check]) -> None:
    """Raise ValueError if the module declared a check that was not found in it."""
    for (line, family), declared in _declared.get(id(namespace), {}).items():
        if declared not in found:
            raise ValueError(
                f"check {family!r} ({namespace['__file__']}:{line}) would never run, because no name in its module "
                "refers to it. Give its function a name of its own, and put other decorators below @check."
            )
