"""Cache mode NONE: runs a layer again in the backward pass, as it first ran.

torch's checkpoint alone would update BatchNorm twice, give spectral norm other gradients, append
to a key-value cache twice, and fail on a layer that changes its input in place.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import random
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from dlctl import torch_compat
from dlctl.errors import SettingError, TrainingError
from dlctl.model.batches import tensors_in

# BatchNorm changes its buffers with no sign of it, so those of its size are always copied.
_ALWAYS_COPIED_BYTES = 1 << 16
_SHARED = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))

# Every block gets the same mask; one copy serves them all.
_copies = WeakIdKeyDictionary()


class Recomputer:
    """Recomputes one unit. Its first step copies every input, and finds which need the copy."""

    def __init__(self, name: str, layers: Sequence[nn.Module]) -> None:
        if any(isinstance(m, torch.jit.ScriptModule) for layer in layers for m in layer.modules()):
            problem = f"{name or 'the model'} holds TorchScript, which cannot be recomputed"
            raise SettingError(("cache",), problem, "give it the mode device, or do not script it")
        self.name = name
        self.layers = list(layers)
        self.changed: set[int | tuple[int, str]] = set()
        """Inputs, by position, and buffers that do not keep their values until backward."""
        self.learning = True

    def __call__(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = [*tensors_in((args, kwargs))]
        tensors += [parameter for layer in self.layers for parameter in layer.parameters()]
        device = next((t.device for t in tensors if t.device.type != "cpu"), torch.device("cpu"))
        call = _Call(self, forward, (args, kwargs), device)
        anchor = torch.empty(0, device=device)  # checkpoint finds autocast's state by its arguments
        return checkpoint(call, anchor, use_reentrant=False, preserve_rng_state=False)


class _Randomness:
    """The state of every generator that a layer may draw from."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = torch.default_generator.clone_state()
        if device.type != "cpu":
            self._on_device = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch.get_state())
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self._on_device, self.device)


class _Held:
    """A tensor's value from before the forward pass."""

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.version = torch_compat.version_counter(tensor)
        self.requires_grad = tensor.requires_grad
        self.copied = copied
        self.value = _shared_copy(tensor) if copied else tensor.detach()
        self._witness = tensor.detach()  # shares the version counter, and next drops the memory
        if _is_plain(tensor):
            self._witness.data = tensor.new_empty(0)

    @property
    def changed(self) -> bool:
        return torch_compat.version_counter(self._witness) != self.version

    def restore(self) -> Tensor:
        value = self.value.detach().requires_grad_(self.requires_grad)
        return _copy(value) if self.changed else value


class _Call:
    """Called once for the forward pass, and again for each backward pass."""

    def __init__(
        self, unit: Recomputer, forward: Callable[..., Any], arguments: Any, device: torch.device
    ) -> None:
        self._unit, self._forward = unit, forward
        self._first: Any = arguments
        self._inputs: dict[int, _Held] = {}
        self._enclosed: set[int] = set()
        self._arguments = _rebuild(arguments, self._hold, {})
        self._modules = [module for layer in unit.layers for module in layer.modules()]
        self._attributes = list(map(_attributes_of, self._modules))
        self._buffers = {
            (position, name): self._hold_buffer((position, name), buffer)
            for position, module in enumerate(self._modules)
            for name, buffer in torch_compat.own_buffers(module).items()
            if buffer is not None
        }
        self._randomness = _Randomness(device)

    def __call__(self, anchor: Tensor) -> Any:
        if self._first is None:
            return self._replay()
        (args, kwargs), self._first = self._first, None
        uses = _Uses()
        with uses if self._enclosed else contextlib.nullcontext():
            outputs = self._forward(*args, **kwargs)
        # A key-value cache brings along the tensors of every other layer.
        for unused in map(self._inputs.__getitem__, self._enclosed - uses.seen):
            unused.value = unused.value.new_empty(0)
        for key, (buffer, before) in self._buffers.items():
            if self._unit.learning and _is_large(buffer) and not torch.equal(buffer, before):
                self._unit.changed.add(key)
            elif _is_large(buffer) and key not in self._unit.changed:
                self._buffers[key] = buffer, buffer
        return outputs

    def _hold(self, tensor: Tensor, enclosed: bool) -> _Held:
        unit = self._unit
        changeable = _is_plain(tensor) and 0 not in tensor.stride()
        at_risk = len(self._inputs) in unit.changed or (unit.learning and not enclosed)
        if enclosed:
            self._enclosed.add(id(tensor))
        return self._inputs.setdefault(id(tensor), _Held(tensor, changeable and at_risk))

    def _hold_buffer(self, key: tuple[int, str], buffer: Tensor) -> tuple[Tensor, Tensor]:
        at_risk = self._unit.learning or key in self._unit.changed or not _is_large(buffer)
        return buffer, buffer.detach().clone() if at_risk and _is_plain(buffer) else buffer

    def _replay(self) -> None:
        self._unit.learning = False
        for position, held in enumerate(self._inputs.values()):
            if held.changed:
                self._unit.changed.add(position)
                if not held.copied and held.value.numel():
                    raise TrainingError(
                        f"an input of {self._unit.name or 'the model'} was changed in place, "
                        "unlike in its first step, so the layer cannot be recomputed",
                        "change a copy of that input, or give the layer the cache mode device",
                    )
        args, kwargs = _rebuild(self._arguments, lambda held, _: held.restore(), {})
        with self._as_before():
            self._forward(*args, **kwargs)

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        now = [dict(vars(module)) for module in self._modules]
        randomness = _Randomness(self._randomness.device)
        earlier = [{**each, "_buffers": dict(each["_buffers"])} for each in self._attributes]
        for (position, name), (buffer, before) in self._buffers.items():
            earlier[position]["_buffers"][name] = before if before is buffer else before.clone()
        _set_attributes(self._modules, earlier)
        self._randomness.restore()
        try:
            yield
        finally:
            _set_attributes(self._modules, now)
            randomness.restore()


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    attributes = dict(vars(module))
    for name in attributes.keys() - _TORCH_ATTRIBUTES:
        value = attributes[name]
        if type(value) in (list, dict):
            attributes[name] = value.copy()
        elif isinstance(value, Tensor) and value.grad_fn is not None:
            # Its graph would hold the last step's call, and that the one before.
            attributes[name] = value.detach().requires_grad_()
    return attributes


def _set_attributes(modules: list[nn.Module], attributes: list[dict[str, Any]]) -> None:
    for module, own in zip(modules, attributes, strict=True):
        vars(module).clear()
        vars(module).update(own)


def _rebuild(value: Any, change: Any, done: dict[int, Any], enclosed: bool = False) -> Any:
    """A copy of containers and plain objects, with each tensor changed once."""
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, nn.Parameter):
        return value
    if isinstance(value, Tensor | _Held):
        return done.setdefault(id(value), change(value, enclosed))
    if isinstance(value, tuple):
        items = [_rebuild(item, change, done, enclosed) for item in value]
        if hasattr(value, "_make"):
            return value._make(items)
        return type(value)(items)
    if isinstance(value, list | dict):
        twin = done[id(value)] = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            twin[key] = _rebuild(value[key], change, done, enclosed)
        return twin
    if isinstance(value, _SHARED) or not getattr(value, "__dict__", None):
        return value
    try:
        twin = done[id(value)] = copy.copy(value)
    except (TypeError, copy.Error):
        return value  # it holds a lock or a file
    if twin is not value:
        vars(twin).update(
            {k: _rebuild(item, change, done, True) for k, item in vars(value).items()}
        )
    return twin


def _shared_copy(tensor: Tensor) -> Tensor:
    version, reference = _copies.get(tensor, (None, None))
    twin = reference() if version == torch_compat.version_counter(tensor) else None
    if twin is None:
        twin = _copy(tensor.detach())
        _copies[tensor] = torch_compat.version_counter(tensor), weakref.ref(twin)
    return twin


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, as they decide which kernels run."""
    if torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor.clone()  # a trace keeps the values of a mask through this, and not below
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _is_large(buffer: Tensor) -> bool:
    return _is_plain(buffer) and buffer.nbytes > _ALWAYS_COPIED_BYTES
