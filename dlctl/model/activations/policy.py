"""This module gives layers their cache modes, without changing their class, names or results."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dlctl import torch_compat
from dlctl.errors import SettingError, did_you_mean
from dlctl.model.activations.layer_selection import (
    CacheUnit,
    choose_modes,
    default_units,
    matching_units,
)
from dlctl.model.activations.offload import can_offload, offload_hooks
from dlctl.model.activations.recompute import Recomputer
from dlctl.spec.run.activations import CacheMode, CacheSettings

OFFLOAD_ON_CPU_WARNING = "cache mode host has no effect on a CPU, where host RAM is the device's"
NO_PLAN_WARNING = (
    "cache.default is auto, but there is no memory report to plan from: nothing is dropped"
)


class _EnclosingMode(threading.local):
    """This is the mode of the innermost running layer that has one."""

    mode = CacheMode.DEVICE


_enclosing = _EnclosingMode()


def set_cache_mode(
    model: nn.Module, mode: CacheMode | str, layers: str | Iterable[str] | None = None
) -> nn.Module:
    """Choose where the activations of these layers wait for the backward pass.

    `layers` takes the patterns of `cache.layers`. The default is the outermost repeated blocks,
    or else the root's children. The model is changed in place, and returned.
    """
    name, known = str(getattr(mode, "value", mode)).lower(), [each.value for each in CacheMode]
    if name not in known:
        hint = did_you_mean(name, known) or "use device, host or none"
        raise SettingError((), f"{mode} is not a cache mode", hint)
    if layers is None:
        units = default_units(model)
    else:
        patterns = [layers] if isinstance(layers, str) else layers
        units = [unit for pattern in patterns for unit in matching_units(model, pattern)]
    for unit in units:
        _set_mode(unit, CacheMode(name))
    return model


def apply_cache_settings(
    model: nn.Module, settings: CacheSettings, device: torch.device
) -> list[str]:
    """Apply a run file's `cache` section. Return warnings about settings that have no effect."""
    chosen = choose_modes(model, settings)
    for unit, mode in chosen:
        _set_mode(unit, mode)
    warnings = [NO_PLAN_WARNING] if settings.default == "auto" else []
    if not can_offload(device) and any(mode is CacheMode.HOST for _, mode in chosen):
        warnings.append(OFFLOAD_ON_CPU_WARNING)
    return warnings


def cached_units(model: nn.Module) -> Iterator[tuple[CacheUnit, CacheMode]]:
    """Yield every unit that was given a mode, outermost first."""
    for name, module in model.named_modules():
        if isinstance(forward := vars(module).get("forward"), _CachedForward):
            if forward.rule:
                yield CacheUnit(name, module), forward.rule.mode
            keys = list(torch_compat.child_modules(module))
            for span, rule in forward.segments.items():
                label = f"{name}.{keys[span[0]]}-{keys[span[-1]]}".lstrip(".")
                yield CacheUnit(label, module, span), rule.mode


@contextlib.contextmanager
def temporary_cache_settings(model: nn.Module, settings: CacheSettings) -> Iterator[None]:
    """Apply settings for the length of the block, on top of the modes that the model has."""
    before = {module: vars(module).get("forward") for module in model.modules()}
    for module, forward in before.items():
        if isinstance(forward, _CachedForward):
            vars(module)["forward"] = forward.clone()
    try:
        for unit, mode in choose_modes(model, settings):
            _set_mode(unit, mode)
        yield
    finally:
        for module, forward in before.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


def _set_mode(unit: CacheUnit, mode: CacheMode) -> None:
    module = unit.module
    forward = vars(module).get("forward")
    if not isinstance(forward, _CachedForward):
        forward = vars(module)["forward"] = _CachedForward(module, forward)
    rule = _Rule(unit, mode)
    if unit.span is None:
        forward.rule = rule
        return
    # A new segment replaces those that overlap it, and the modes of the layers inside it.
    disjoint = {span: r for span, r in forward.segments.items() if not set(span) & set(unit.span)}
    forward.segments = {**disjoint, unit.span: rule}
    for _, layer in unit.layers():
        if isinstance(inner := vars(layer).get("forward"), _CachedForward):
            inner.rule = None


class _Rule:
    """This runs a unit in its mode. Where units nest, the innermost rule handles a saved tensor."""

    def __init__(self, unit: CacheUnit, mode: CacheMode) -> None:
        self.mode = mode
        self._module = unit.module
        layers = [layer for _, layer in unit.layers()]
        self._recomputer = Recomputer(unit.name, layers) if mode is CacheMode.NONE else None

    # Compiled code ignores saved-tensor hooks, so it would use more memory than the report says.
    @torch.compiler.disable
    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._recomputer:
            return self._recomputer(partial(self._call_in_mode, forward), args, kwargs)
        keep_on_device = saved_tensors_hooks(Tensor.detach, _identity)
        with offload_hooks(self._module) if self.mode is CacheMode.HOST else keep_on_device:
            return self._call_in_mode(forward, *args, **kwargs)

    def has_effect(self) -> bool:
        return torch.is_grad_enabled() and self.mode is not _enclosing.mode

    def _call_in_mode(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, _enclosing.mode = _enclosing.mode, self.mode
        try:
            return forward(*args, **kwargs)
        finally:
            _enclosing.mode = outer


class _CachedForward:
    """This replaces one module's `forward`, so that the module keeps its class and its name.

    It is a class because a closure would not survive pickle and deepcopy. Users' pickles hold its
    attributes and `_Rule`'s by name, so do not rename them.
    """

    def __init__(self, module: nn.Module, instance_forward: Callable[..., Any] | None) -> None:
        self._module = module
        self._replaced = instance_forward
        self.rule: _Rule | None = None
        self.segments: dict[range, _Rule] = {}

    def clone(self) -> _CachedForward:
        clone = _CachedForward(self._module, self._replaced)
        clone.rule, clone.segments = self.rule, dict(self.segments)
        return clone

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """This is the original `forward`. `inspect.signature` looks for it under this name."""
        forward = type(self._module).forward
        if isinstance(forward, FunctionType):  # Older torch.compile cannot trace `__get__`.
            return self._replaced or MethodType(forward, self._module)
        return self._replaced or forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward_by_segments if self.segments else self.__wrapped__
        if self.rule and self.rule.has_effect():
            return self.rule.run(forward, args, kwargs)
        return forward(*args, **kwargs)

    def _forward_by_segments(self, input: Any) -> Any:
        layers = list(torch_compat.child_modules(self._module).values())
        starting = {span.start: span for span in self.segments}
        position = 0
        while position < len(layers):
            span = starting.get(position, range(position, position + 1))
            chain = partial(_chain, layers[span.start : span.stop])
            rule = self.segments.get(span)
            input = rule.run(chain, (input,), {}) if rule and rule.has_effect() else chain(input)
            position = span.stop
        return input


def _chain(layers: list[Any], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _identity(tensor: Tensor) -> Tensor:
    return tensor
