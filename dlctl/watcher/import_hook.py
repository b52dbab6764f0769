"""This module runs code around another program's import of a given module."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Context = Callable[[], contextlib.AbstractContextManager[None]]


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once `name` has been imported, in the thread that imported it."""

    @contextlib.contextmanager
    def then_call() -> Iterator[None]:
        yield
        callback()

    around_import(name, then_call)


def around_import(name: str, context: _Context) -> None:
    """Have `name` imported inside this context. If it has been imported, enter and leave it now."""
    if name in sys.modules:
        with context():
            return
    sys.meta_path.insert(0, _Finder(name, context))


class _Finder:
    """A finder that lets the other finders locate one module, and wraps that module's loader."""

    def __init__(self, name: str, context: _Context) -> None:
        self._name, self._context = name, context

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            self._wrap(spec.loader)
        return spec

    def _wrap(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != self._name or self not in sys.meta_path:
                execute(module)
                return
            with self._context():
                execute(module)
                sys.meta_path.remove(self)

        loader.exec_module = exec_module
