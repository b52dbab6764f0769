"""This module passes every operator that the current thread runs to a handler.

A TorchDispatchMode could do that too, but while one is active torch avoids in-place operators, for
example in gradient accumulation. The traced step would then differ from the real one. The dispatch
key used here lies just below autograd, so torch behaves normally above it.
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
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SUBCLASS_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.Python)
_LOWER_KEYS = torch._C._dispatch_keyset_full_after(_KEY)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Tensor subclasses need `detach` and `alias` to return tensors that Python has not yet wrapped. The
# other views are skipped for speed.
_NOT_INTERCEPTED = (
    "detach",
    "alias",
    "view",
    "_unsafe_view",
    "t",
    "transpose.int",
    "expand",
    "permute",
)
_WITHOUT_DATA = ("_unsafe_view", "set_", "is_pinned", "is_same_size", "is_set_to", "unsafe_split")

_handlers: list[Handler] = []


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Pass each operator in this block to `handler`, which runs with interception paused.

    Views are not passed, as they hold no memory.
    """
    with contextlib.ExitStack() as stack:
        if _KEY_NAME == "Fake":
            _register_fallback()
        elif not _handlers:
            stack.enter_context(_overriding_every_operator())
        _handlers.append(handler)
        stack.callback(_handlers.pop)
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
        yield


def paused() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which operators are not intercepted."""
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


@functools.cache
def _register_fallback() -> list[torch.library.Library]:
    """Register one fallback for all operators. It lasts as long as the returned libraries."""
    all_namespaces, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    all_namespaces.fallback(_on_operator, _KEY_NAME)
    for name in _NOT_INTERCEPTED:
        aten.impl(name, torch.library.fallthrough_kernel, _KEY_NAME)
    return [all_namespaces, aten]


@functools.cache
def let_subclasses_go_first() -> torch.library.Library | None:
    """Make sure that the handler sees what a tensor subclass does, and not the subclass itself.

    In older releases the Fake key is above the subclasses' key, and a fallback there fails on them.
    The returned library holds a kernel for each operator, which steps aside for a subclass.
    """
    if (_FAKE_KEYS | _SUBCLASS_KEYS).highestPriorityTypeId() != _FAKE:
        return None

    def kernel(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keys.has(torch._C.DispatchKey.Python):
            return _redispatch(_operator(name), keys - _FAKE_KEYS, args, kwargs)
        return _on_named_operator(name, *args, **kwargs)

    aten: Any = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and name.removeprefix("aten::") not in _NOT_INTERCEPTED:
            aten.m.impl(name, _FAKE, functools.partial(kernel, name), True)
    return aten


@contextlib.contextmanager
def _overriding_every_operator() -> Iterator[None]:
    """Register a kernel for each operator until the block ends, as torch owns the key's fallback.

    Each kernel redispatches to the Fake key. The keys between the two, for conjugates, tensor
    subclasses and torch.func, therefore still run before the handler.
    """
    libraries: dict[str, Any] = {}
    skipped = {f"aten::{name}" for name in _NOT_INTERCEPTED}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a kernel is overridden
            for name in set(torch._C._dispatch_get_all_op_names()) - skipped:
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
    return _redispatch(_operator(name), keys, args, kwargs)


def _redispatch(op: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A kernel gets the 2 of `x * 2` as a number, but `redispatch` takes only a tensor there."""

    def as_declared(value: Any, declared: Any) -> Any:
        if not (isinstance(value, int | float | complex) and str(declared.type) == "Tensor"):
            return value
        with paused(), torch._C._DisableFuncTorch():
            dtypes = (each.dtype for each in args if isinstance(each, torch.Tensor))
            dtype = torch.result_type(torch.empty(1, dtype=next(dtypes, None)), value)
            return torch.tensor(value, dtype=dtype)

    return op.redispatch(keys, *map(as_declared, args, op._schema.arguments), **kwargs)


def _on_named_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _on_operator(_operator(name), *args, **kwargs)


@functools.cache
def _operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _on_operator(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_composite(op):  # autograd decomposes these, except in inference mode
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    if op.namespace == "fsdp":  # these only call other operators, and hide what their results alias
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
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
