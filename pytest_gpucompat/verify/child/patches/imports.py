"""Act on a module as soon as the program has imported it, so that its order of imports stays its own.

This puts a finder on `sys.meta_path` until then. It holds for Python 3.8 and later.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Sequence

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action
        self._asking_the_others = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._asking_the_others:
            return None
        self._asking_the_others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking_the_others = False
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        self._action(module)


class _NotifyingLoader:
    def __init__(self, real: Any, action: Action) -> None:
        self._real, self._action = real, action

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._action(module)
