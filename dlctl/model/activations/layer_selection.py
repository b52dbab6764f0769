"""This module finds the layers that a `cache` or `sharding` setting applies to."""

from __future__ import annotations

import difflib
import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from dlctl import torch_compat
from dlctl.errors import KeyPath, SettingError
from dlctl.spec.run.activations import CacheMode, CacheSettings


@dataclass(frozen=True)
class CacheUnit:
    """This is what one cache mode applies to: a layer, or a segment of a Sequential's children."""

    name: str
    module: nn.Module
    span: range | None = None
    """For a segment, the positions of its layers in `module`."""

    def layers(self) -> list[tuple[str, nn.Module]]:
        if self.span is None:
            return [(self.name, self.module)]
        return children(self.name.rpartition(".")[0], self.module)[self.span.start : self.span.stop]


def children(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the children with their full names. A layer that is listed twice appears twice."""
    named = torch_compat.child_modules(module).items()
    return [(f"{name}.{key}" if name else key, child) for key, child in named if child is not None]


def is_sequential(module: nn.Module) -> bool:
    """Return whether a module only calls its children in order, as nn.Sequential does."""
    return _class_forward(module) is nn.Sequential.forward


def is_container(module: nn.Module) -> bool:
    """Return whether a module has no `forward` and is never called, like a ModuleList."""
    return _class_forward(module) is nn.Module.forward


def _class_forward(module: nn.Module) -> object:
    # Reading `forward` in the usual way raises an error on a TorchScript class.
    return inspect.getattr_static(type(module), "forward")


def default_units(model: nn.Module) -> list[CacheUnit]:
    """Return the outermost repeated blocks, or else the root's children, or else the root."""
    layers = list(_repeated_blocks("", model)) or children("", model) or [("", model)]
    return [unit for name, layer in layers for unit in _callable_units(name, layer)]


def choose_modes(model: nn.Module, settings: CacheSettings) -> list[tuple[CacheUnit, CacheMode]]:
    """Return each unit with its mode, least specific first, so that later ones override."""
    chosen = [
        (unit, CacheMode(settings.layers[pattern]))
        for pattern in sorted(settings.layers, key=_specificity)
        for unit in matching_units(model, pattern)
    ]
    if settings.default in ("device", "auto"):
        return chosen
    named = {inner for unit, _ in chosen for _, layer in unit.layers() for inner in layer.modules()}
    rest = [unit for unit in default_units(model) if unit.module not in named]
    return [(unit, CacheMode(settings.default)) for unit in rest] + chosen


def matching_units(model: nn.Module, pattern: str, key: KeyPath = ()) -> list[CacheUnit]:
    """Return the units that a pattern matches, or raise an error about `key` if there are none.

    `*` matches one part of a dotted name, and `2-5` matches that range of adjacent layers.
    A range of a Sequential's children at the end of a pattern is treated as one segment.
    """
    *leading, last = pattern.split(".")
    parents = [("", model)]
    for part in leading:
        parents = [found for parent in parents for found in _matching_children(*parent, part)]
    units: list[CacheUnit] = []
    for name, parent in parents:
        span = _span(parent, last)
        if len(span) > 1 and is_sequential(parent):
            units.append(CacheUnit(f"{name}.{last}" if name else last, parent, span))
        else:
            units += [
                unit
                for each in _matching_children(name, parent, last)
                for unit in _callable_units(*each)
            ]
    if not units:
        problem = f"{pattern} matches no layer" if key else "matches no layer"
        hint = _no_match_hint(model, pattern)
        raise SettingError(key or ("cache", "layers", pattern), problem, hint)
    return units


def _matching_children(name: str, parent: nn.Module, part: str) -> list[tuple[str, nn.Module]]:
    layers = children(name, parent)
    if span := _span(parent, part):
        return layers[span.start : span.stop]
    keyed = [(full.rpartition(".")[2], full, child) for full, child in layers]
    return [(full, child) for key, full, child in keyed if key == part or fnmatchcase(key, part)]


def _span(parent: nn.Module, part: str) -> range:
    """Return the positions of the children that a part like `2-5` names. Other parts give none."""
    keys = [key for key, _ in children("", parent)]
    for cut, character in enumerate("" if part in keys else part):
        if character == "-" and part[:cut] in keys and part[cut + 1 :] in keys:
            return range(keys.index(part[:cut]), keys.index(part[cut + 1 :]) + 1)
    return range(0)


def _callable_units(name: str, module: nn.Module) -> list[CacheUnit]:
    if not is_container(module):
        return [CacheUnit(name, module)]
    return [unit for child in children(name, module) for unit in _callable_units(*child)]


def _repeated_blocks(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    layers = children(name, module)
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    kinds = Counter(type(layer) for _, layer in layers)
    for full, layer in layers:
        # The two Linear layers of a small head are alike, but they are not the model's blocks.
        if (
            listed
            and kinds[type(layer)] > 1
            and (torch_compat.child_modules(layer) or len(kinds) == 1)
        ):
            yield full, layer
        else:
            yield from _repeated_blocks(full, layer)


def _specificity(pattern: str) -> tuple[int, ...]:
    parts = pattern.split(".")
    literal = [not set(part) & set("*?[") for part in parts]
    return (len(parts), sum(literal), -pattern.count("-"), len(pattern.replace("*", "")))


def _no_match_hint(model: nn.Module, pattern: str) -> str:
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    if not names:
        return "the model has no layers, so it can only be treated as a whole"
    starred = {".".join("*" if p.isdigit() else p for p in name.split(".")): 0 for name in names}
    known = list(starred) if "*" in pattern else names
    deeper = [name for name in known if fnmatchcase(name, f"*.{pattern}")]
    close = sorted(deeper, key=len)[:3] or difflib.get_close_matches(pattern, known, n=3)
    if close:
        return f"did you mean {' or '.join(close)}?"
    return f"the model has {', '.join(sorted(starred, key=lambda name: name.count('.'))[:8])}"
