"""Batches of any form: moving, counting and describing them."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, cast

import torch
from torch.nn.utils.rnn import PackedSequence

from dlctl.spec.run.example import DTYPES, Example, TensorSpec


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Return the same structure, in the same types, with each tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    return _map_items(value, lambda item: map_tensors(item, change))


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list | deque):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch's tensors, and its objects that have `.to()`, however deep they are nested."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor | PackedSequence):
        return cast(torch.Tensor, batch).to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)) and not isinstance(batch, Mapping):
        return batch.to(device)
    return _map_fields(batch, lambda item: to_device(item, device))


def pin_batch(batch: Any) -> Any:
    """Copy a batch into page-locked memory, so that its copy to a GPU does not block."""
    if isinstance(batch, torch.Tensor):
        is_plain = batch.is_cpu and batch.layout == torch.strided and not batch.is_nested
        # Pinning keeps the strides, and cannot fill an expanded tensor.
        return batch.pin_memory() if is_plain and 0 not in batch.stride() else batch
    if callable(getattr(batch, "pin_memory", None)) and not isinstance(batch, Mapping):
        return batch.pin_memory()
    return _map_fields(batch, pin_batch)


def _map_items(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a container with each item changed. Any other value stays as it is."""
    if isinstance(value, Mapping):
        changed = {key: change(item) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return changed
        same_type = copy.copy(value)
        for key, item in changed.items():
            same_type[key] = item
        return same_type
    if isinstance(value, tuple | list):
        items = [change(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, deque):
        return deque(map(change, value), value.maxlen)
    return value


def _map_fields(value: Any, change: Callable[[Any], Any]) -> Any:
    """Do as `_map_items` does, and take a dataclass for a container too."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Mapping):
        return _map_items(value, change)
    changed = copy.copy(value)
    for field in dataclasses.fields(value):
        if hasattr(value, field.name):  # object.__setattr__ works on a frozen one too
            object.__setattr__(changed, field.name, change(getattr(value, field.name)))
    return changed


def example_spec_of(batch: Any) -> Example | None:
    """The shapes of one example; None unless the batch is tensors in one tuple or mapping."""
    if isinstance(batch, Mapping):
        by_name = {str(name): _spec_of(item) for name, item in batch.items()}
        known = {name: spec for name, spec in by_name.items() if spec}
        return known if known and len(known) == len(by_name) else None
    specs = [_spec_of(item) for item in (batch if isinstance(batch, tuple | list) else [batch])]
    return [spec for spec in specs if spec] if specs and all(specs) else None


def _spec_of(value: Any) -> TensorSpec | None:
    if not isinstance(value, torch.Tensor) or value.ndim == 0 or value.is_nested:
        return None
    dtype = str(value.dtype).removeprefix("torch.")
    return TensorSpec(shape=list(value.shape[1:]), dtype=dtype) if dtype in DTYPES else None
