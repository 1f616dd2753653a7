"""`reference_for`, and the references that it has registered. This module does not import torch.

- `comparing`: pass a call's arguments on to its reference, run that in float64, and judge the result
- `noise`: measure what rounding could do to a reference
- `gradients`: see what a call's own backward pass takes and gives
- `libraries/`: the references that come with this package
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Reference:
    """Plain torch code that says what the function, class or operator called `name` should compute."""

    name: str
    function: Callable[..., Any]
    overwrites: tuple[str, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith(f"{__name__}.libraries.")


# By name
registered: dict[str, Reference] = {}
# Each is called after a reference has been registered.
listeners: list[Callable[[], None]] = []


def reference_for(name: str, *, overwrites: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Say in plain torch what a function, a method, an `autograd.Function` or an operator should compute.

    `name` is "package.module.name", or "torch.ops.namespace.name" for an operator. The decorated function takes the
    same arguments, without `ctx`. While a program is verified, its own calls and their gradients are compared with it.
    It may raise NotImplementedError for options that it does not describe.

    `overwrites` names the parameters that the real function uses as scratch space. Any other input must end up as the
    reference leaves it.
    """
    if not isinstance(name, str):
        raise TypeError(f'reference_for takes a name, as in @reference_for("package.module.name"), and not {name!r}')
    if "::" in name:
        name = "torch.ops." + name.replace("::", ".")
    parts = name.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f'reference_for takes a full name, such as "package.module.name", and not {name!r}')
    scratch = (overwrites,) if isinstance(overwrites, str) else tuple(overwrites)

    def register(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"the reference for {name} must be a function, and not {function!r}")
        reference = Reference(name, function, scratch)
        if not (reference.is_built_in and name in registered):  # The user's own comes first.
            registered[name] = reference
        for listener in list(listeners):
            listener()
        return function

    return register
