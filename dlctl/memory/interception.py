"""Hands every operator that this thread runs to a function.

A TorchDispatchMode would do that too, but while one is active torch avoids in-place operators,
in gradient accumulation for one, so the step that is seen is not the step that trains. The
dispatch key used here lies just below autograd, and torch behaves as ever above it.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_KEY_NAME = "Fake"
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Tensor subclasses need the first two with results that Python has not seen. The rest is for speed.
_UNSEEN = ("detach", "alias", "view", "_unsafe_view", "t", "transpose.int", "expand", "permute")
_WITHOUT_DATA = ("_unsafe_view", "set_", "is_pinned", "is_same_size", "is_set_to", "unsafe_split")

_handlers: list[Handler] = []
_taken = {f"aten::{name}" for name in _UNSEEN}


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """The handler runs with interception paused. It is not shown views, which hold no memory."""
    if not _install()[0]:
        _take_each_operator()
    _handlers.append(handler)
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        _handlers.pop()


def paused() -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


@functools.cache
def _install() -> tuple[bool, list[torch.library.Library]]:
    """Whether one fallback takes all operators, and the libraries that registrations last for."""
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    if is_free := not torch._C._dispatch_has_backend_fallback(_KEY):
        every.fallback(_on_operator, _KEY_NAME)
    for name in _UNSEEN:
        aten.impl(name, torch.library.fallthrough_kernel, _KEY_NAME)
    return is_free, [every, aten]


def _take_each_operator() -> None:
    """Newer torch has a fallback of its own on this key, and a key can have only one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name in set(torch._C._dispatch_get_all_op_names()) - _taken:
            _taken.add(name)
            kernel = functools.partial(_on_named_operator, name)
            _library_for(name.partition("::")[0]).m.impl(name, _KEY, kernel, False)


@functools.cache
def _library_for(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")


def _on_named_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _on_operator(_operator(name), *args, **kwargs)


@functools.cache
def _operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _on_operator(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_composite(op):  # autograd takes these apart, but not in inference mode
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    with paused(), torch._C.DisableTorchFunction():
        return op(*args, **kwargs) if _touches_no_data(op) else _handlers[-1](op, args, kwargs)


@functools.cache
def _is_composite(op: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU")


@functools.cache
def _touches_no_data(op: Any) -> bool:
    name = op.overloadpacket.__name__
    reshapes = torch.Tag.inplace_view in op.tags and not name.startswith("resize")
    return op.is_view or reshapes or op.namespace == "profiler" or name.startswith(_WITHOUT_DATA)
