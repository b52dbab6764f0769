"""This module makes the report's row for each layer, with the cache mode that takes effect."""

from __future__ import annotations

from collections import Counter

from torch import nn

from dlctl.memory.analysis.breakdown import Breakdown
from dlctl.memory.messages import ROOT_LAYER, LayerMemory
from dlctl.memory.trace.step_trace import Trace
from dlctl.model.activations.policy import cached_units, temporary_cache_settings
from dlctl.spec.run.activations import CacheMode, CacheSettings

FROZEN = "frozen: there is nothing to cache"
NEVER_CALLED = "never called by itself, so its mode has no effect"
HOST_IS_DEVICE = "host is the same as device on a CPU"
NO_BACKWARD = "inference caches nothing"


def layer_rows(
    model: nn.Module, cache: CacheSettings, trace: Trace, breakdown: Breakdown, device: str
) -> list[LayerMemory]:
    modes = _effective_modes(model, cache, trace, device)
    by_layer, kept = breakdown.by_layer(), trace.kept_by_layer()
    parameters: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter):
            parameters[name.rpartition(".")[0]] += parameter.numel()
    outputs = {call.name: call.output_bytes for call in trace.calls}
    return [
        LayerMemory(
            name=name or ROOT_LAYER,
            type=_class_name(module),
            parameters=parameters[name],
            cache_mode=modes[name][0].value,
            cache_note=modes[name][1],
            by_type=by_layer[name],
            kept_bytes=kept[name],
            output_bytes=outputs.get(name, 0),
        )
        for name, module in model.named_modules()
    ]


def _class_name(module: nn.Module) -> str:
    name = type(module).__name__
    return name.removeprefix("FSDP") if hasattr(module, "reshard") else name  # FSDP2 renames it.


def _effective_modes(
    model: nn.Module, cache: CacheSettings, trace: Trace, device: str
) -> dict[str, tuple[CacheMode, str | None]]:
    names = {module: name for name, module in model.named_modules()}
    called = {call.name for call in trace.calls}
    with_graph = {call.name for call in trace.calls if call.has_graph}
    frozen = called - with_graph
    training = any(operator.phase != "forward" for operator in trace.operators)
    modes: dict[str, tuple[CacheMode, str | None]] = {}
    with temporary_cache_settings(model, cache):
        units = list(cached_units(model))
    for unit, mode in units:
        note = None if unit.span is None else f"in the segment {unit.name}"
        if mode is not CacheMode.DEVICE:
            if not training:
                mode, note = CacheMode.DEVICE, NO_BACKWARD
            elif mode is CacheMode.HOST and device == "cpu":
                mode, note = CacheMode.DEVICE, HOST_IS_DEVICE
            elif names[unit.module] not in called:
                enclosing = modes.get(names[unit.module], (CacheMode.DEVICE, None))
                mode, note = enclosing[0], NEVER_CALLED
        for _, layer in unit.layers():
            for name in map(names.__getitem__, layer.modules()):
                idle = mode is not CacheMode.DEVICE and name in frozen
                modes[name] = (CacheMode.DEVICE, FROZEN) if idle else (mode, note)
    return {name: modes.get(name, (CacheMode.DEVICE, None)) for name in names.values()}
