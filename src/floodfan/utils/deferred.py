"""Modules and other objects that are created at their first use, because a command waits for all that it imports."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from threading import RLock
from types import ModuleType
from typing import Any


class Deferred:
    """A proxy for the result of `create`, which is called at the first use."""

    def __init__(self, create: Callable[[], Any]) -> None:
        self._create = create
        self._lock = RLock()
        self._target: Any = None

    def get_target(self) -> Any:
        if self._target is None:
            with self._lock:
                if self._target is None:
                    self._target = self._create()
        return self._target

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.get_target()(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # introspection, as by pickle or pytest, is no use
            raise AttributeError(name)
        value = getattr(self.get_target(), name)
        if isinstance(self._target, ModuleType):  # a later access then costs what a module's does
            setattr(self, name, value)
        return value


def defer_import(module_name: str) -> Any:
    return Deferred(partial(import_module, module_name))


optimize = defer_import("scipy.optimize")
special = defer_import("scipy.special")
