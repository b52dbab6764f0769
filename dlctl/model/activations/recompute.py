"""This module implements activation checkpointing (cache mode `none`).

The backward pass runs a layer again, from the state in which the layer first ran. torch's
`checkpoint` alone would update BatchNorm twice, give spectral norm other gradients, append to a
key-value cache twice, and fail on a layer that changes its input in place.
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

# BatchNorm updates its buffers without raising their version, so small buffers are always copied.
_ALWAYS_COPIED_BYTES = 1 << 16
_NEVER_COPIED = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))

# Blocks often get the same input, such as an attention mask, so they share one copy of it.
_copies = WeakIdKeyDictionary()


class Recomputer:
    """This runs one unit under activation checkpointing.

    The first step copies every input and buffer, and finds out which of them change before the
    backward pass. Later steps copy only those, and the small buffers.
    """

    is_first_step = True

    def __init__(self, name: str, layers: Sequence[nn.Module]) -> None:
        if any(isinstance(m, torch.jit.ScriptModule) for layer in layers for m in layer.modules()):
            problem = f"{name or 'the model'} holds TorchScript, which cannot be recomputed"
            raise SettingError(("cache",), problem, "give it the mode device, or do not script it")
        self.name = name
        self.layers = list(layers)
        self.changed: set[int | tuple[int, str]] = set()
        """The inputs (by position) and buffers (by module and name) that change before backward."""

    def __call__(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = [*tensors_in((args, kwargs))]
        tensors += [parameter for layer in self.layers for parameter in layer.parameters()]
        device = next((t.device for t in tensors if t.device.type != "cpu"), torch.device("cpu"))
        call = _CheckpointedCall(self, forward, (args, kwargs), device)
        # `checkpoint` restores autocast for the device that it finds among its arguments.
        device_marker = torch.empty(0, device=device)
        return checkpoint(call, device_marker, use_reentrant=False, preserve_rng_state=False)


class _RngState:
    """This is a snapshot of every random generator that a layer may use."""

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


class _SavedInput:
    """This keeps an input's value from before the forward pass, and notices in-place changes."""

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.version = torch_compat.version_counter(tensor)
        self.requires_grad = tensor.requires_grad
        self.copied = copied
        self.value = _shared_copy(tensor) if copied else tensor.detach()
        # This alias shares the tensor's version counter, but does not keep its memory alive.
        self._alias = tensor.detach()
        if _is_dense(tensor):
            self._alias.data = tensor.new_empty(0)

    @property
    def changed(self) -> bool:
        return torch_compat.version_counter(self._alias) != self.version

    def restore(self) -> Tensor:
        value = self.value.detach().requires_grad_(self.requires_grad)
        return _copy(value) if self.changed else value


class _CheckpointedCall:
    """This is the function that `checkpoint` calls: in the forward pass, then in each backward."""

    def __init__(
        self, unit: Recomputer, forward: Callable[..., Any], arguments: Any, device: torch.device
    ) -> None:
        self._unit, self._forward = unit, forward
        self._original_arguments: Any = arguments
        self._inputs: dict[int, _SavedInput] = {}
        self._in_objects: set[int] = set()
        """The IDs of inputs that are attributes of an object, such as a key-value cache."""
        self._arguments = _copy_structure(arguments, self._save_input, {})
        self._modules = [module for layer in unit.layers for module in layer.modules()]
        self._attributes = list(map(_snapshot_attributes, self._modules))
        self._buffers = {
            (position, name): self._save_buffer((position, name), buffer)
            for position, module in enumerate(self._modules)
            for name, buffer in torch_compat.own_buffers(module).items()
            if buffer is not None
        }
        self._rng_state = _RngState(device)

    def __call__(self, device_marker: Tensor) -> Any:
        if self._original_arguments is None:
            return self._recompute()
        (args, kwargs), self._original_arguments = self._original_arguments, None
        used = _UsedTensors()
        with used if self._in_objects else contextlib.nullcontext():
            outputs = self._forward(*args, **kwargs)
        # A key-value cache also holds every other layer's tensors. Do not keep those alive.
        for unused in map(self._inputs.__getitem__, self._in_objects - used.seen):
            unused.value = unused.value.new_empty(0)
        # Keep the copy of a large buffer only if the forward pass changes that buffer.
        for key, (buffer, before) in self._buffers.items():
            if self._unit.is_first_step and _is_large(buffer) and not torch.equal(buffer, before):
                self._unit.changed.add(key)
            elif _is_large(buffer) and key not in self._unit.changed:
                self._buffers[key] = buffer, buffer
        return outputs

    def _save_input(self, tensor: Tensor, in_object: bool) -> _SavedInput:
        unit = self._unit
        changeable = _is_dense(tensor) and 0 not in tensor.stride()
        may_change = len(self._inputs) in unit.changed or (unit.is_first_step and not in_object)
        if in_object:
            self._in_objects.add(id(tensor))
        return self._inputs.setdefault(id(tensor), _SavedInput(tensor, changeable and may_change))

    def _save_buffer(self, key: tuple[int, str], buffer: Tensor) -> tuple[Tensor, Tensor]:
        may_change = self._unit.is_first_step or key in self._unit.changed or not _is_large(buffer)
        return buffer, buffer.detach().clone() if may_change and _is_dense(buffer) else buffer

    def _recompute(self) -> None:
        self._unit.is_first_step = False
        for position, saved in enumerate(self._inputs.values()):
            if saved.changed:
                self._unit.changed.add(position)
                if not saved.copied and saved.value.numel():
                    raise TrainingError(
                        f"an input of {self._unit.name or 'the model'} was changed in place, "
                        "unlike in its first step, so the layer cannot be recomputed",
                        "change a copy of that input, or give the layer the cache mode device",
                    )
        args, kwargs = _copy_structure(self._arguments, lambda saved, _: saved.restore(), {})
        with self._restored_state():
            self._forward(*args, **kwargs)

    @contextlib.contextmanager
    def _restored_state(self) -> Iterator[None]:
        """Restore the attributes, buffers and random state from before the forward pass."""
        now = [dict(vars(module)) for module in self._modules]
        rng_state = _RngState(self._rng_state.device)
        earlier = [{**each, "_buffers": dict(each["_buffers"])} for each in self._attributes]
        for (position, name), (buffer, before) in self._buffers.items():
            earlier[position]["_buffers"][name] = before if before is buffer else before.clone()
        _set_attributes(self._modules, earlier)
        self._rng_state.restore()
        try:
            yield
        finally:
            _set_attributes(self._modules, now)
            rng_state.restore()


class _UsedTensors(TorchFunctionMode):
    """This records the IDs of all tensors that are passed to torch functions inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _snapshot_attributes(module: nn.Module) -> dict[str, Any]:
    attributes = dict(vars(module))
    for name in attributes.keys() - _TORCH_ATTRIBUTES:
        value = attributes[name]
        if type(value) in (list, dict):
            attributes[name] = value.copy()
        elif isinstance(value, Tensor) and value.grad_fn is not None:
            # Its graph would keep the previous step's snapshot alive, and so every earlier one.
            attributes[name] = value.detach().requires_grad_()
    return attributes


def _set_attributes(modules: list[nn.Module], attributes: list[dict[str, Any]]) -> None:
    for module, values in zip(modules, attributes, strict=True):
        vars(module).clear()
        vars(module).update(values)


def _copy_structure(value: Any, change: Any, done: dict[int, Any], in_object: bool = False) -> Any:
    """Copy nested containers and objects, and apply `change` once to each distinct tensor.

    pytree cannot do this: it neither looks at an object's attributes nor keeps shared references.
    """
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, nn.Parameter):
        return value
    if isinstance(value, Tensor | _SavedInput):
        return done.setdefault(id(value), change(value, in_object))
    if isinstance(value, tuple):
        items = [_copy_structure(item, change, done, in_object) for item in value]
        if hasattr(value, "_make"):
            return value._make(items)
        return type(value)(items)
    if isinstance(value, list | dict):
        duplicate = done[id(value)] = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            duplicate[key] = _copy_structure(value[key], change, done, in_object)
        return duplicate
    if isinstance(value, _NEVER_COPIED) or not getattr(value, "__dict__", None):
        return value
    try:
        duplicate = done[id(value)] = copy.copy(value)
    except (TypeError, copy.Error):
        return value  # It holds something like a lock or a file.
    if duplicate is not value:
        vars(duplicate).update(
            {k: _copy_structure(item, change, done, True) for k, item in vars(value).items()}
        )
    return duplicate


def _shared_copy(tensor: Tensor) -> Tensor:
    version, reference = _copies.get(tensor, (None, None))
    duplicate = reference() if version == torch_compat.version_counter(tensor) else None
    if duplicate is None:
        duplicate = _copy(tensor.detach())
        _copies[tensor] = torch_compat.version_counter(tensor), weakref.ref(duplicate)
    return duplicate


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with the same strides, because strides decide which kernels run."""
    if torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        # The memory trace keeps a mask's values through `clone`, but not through the copy below.
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _is_large(buffer: Tensor) -> bool:
    return _is_dense(buffer) and buffer.nbytes > _ALWAYS_COPIED_BYTES
