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

from dlctl import torch_compat

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_KEY_NAME = torch_compat.tracing_dispatch_key()
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
_FAKE: Any = torch._C._parse_dispatch_key("Fake")
_FAKE_KEYS = torch._C.DispatchKeySet(_FAKE)
_LOWER_KEYS = torch._C._dispatch_keyset_full_after(_KEY)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Tensor subclasses need the first two with results that Python has not seen. The rest is for speed.
_UNSEEN = ("detach", "alias", "view", "_unsafe_view", "t", "transpose.int", "expand", "permute")
_WITHOUT_DATA = ("_unsafe_view", "set_", "is_pinned", "is_same_size", "is_set_to", "unsafe_split")

_handlers: list[Handler] = []


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """The handler runs with interception paused. It is not shown views, which hold no memory."""
    with contextlib.ExitStack() as stack:
        if _KEY_NAME == "Fake":
            _register_fallback()
        elif not _handlers:
            stack.enter_context(_borrowing_the_key())
        _handlers.append(handler)
        stack.callback(_handlers.pop)
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
        yield


def paused() -> contextlib.AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


@functools.cache
def _register_fallback() -> list[torch.library.Library]:
    """Take all operators with one fallback, which lasts as long as the returned libraries."""
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(_on_operator, _KEY_NAME)
    for name in _UNSEEN:
        aten.impl(name, torch.library.fallthrough_kernel, _KEY_NAME)
    return [every, aten]


@contextlib.contextmanager
def _borrowing_the_key() -> Iterator[None]:
    """Give each operator a kernel on a key that has torch's fallback, until the block ends.

    That kernel sends the operator on to the key Fake, so that the keys between the two, for
    conjugates, tensor subclasses and torch.func, still come first.
    """
    libraries: dict[str, Any] = {}
    unseen = {f"aten::{name}" for name in _UNSEEN}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of overriding a kernel
            for name in set(torch._C._dispatch_get_all_op_names()) - unseen:
                namespace = name.partition("::")[0]
                if namespace not in libraries:
                    libraries[namespace] = torch.library.Library(namespace, "IMPL")
                register = libraries[namespace].m.impl
                register(name, _KEY, functools.partial(_send_to_fake_key, name), True)
                register(name, _FAKE, functools.partial(_on_named_operator, name), False)
        yield
    finally:
        for library in libraries.values():
            library._destroy()


def _send_to_fake_key(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    keys = keys & _LOWER_KEYS | _FAKE_KEYS
    if keys.highestPriorityTypeId() == _FAKE:
        return _on_named_operator(name, *args, **kwargs)
    return _operator(name).redispatch(keys, *args, **kwargs)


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
