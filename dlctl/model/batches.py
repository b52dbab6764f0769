"""This module moves, pins and describes batches, however their tensors are nested."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dlctl.model.trees import iter_leaves, map_leaves
from dlctl.spec.run.example import DTYPES, Example, TensorSpec


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested mappings, lists, tuples and deques."""
    return (leaf for leaf in iter_leaves(value) if isinstance(leaf, Tensor))


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Return the same structure, in the same types, with each tensor changed."""
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch's tensors, and its objects that have `.to()`, however deep they are nested."""
    if device.type == "cpu":
        return batch
    return map_leaves(batch, partial(_leaf_to_device, device), partial(_has_method, "to"))


def pin_batch(batch: Any) -> Any:
    """Copy a batch into page-locked memory, so that its copy to a GPU does not block."""
    return map_leaves(batch, _pin_leaf, partial(_has_method, "pin_memory"))


def example_spec_of(batch: Any) -> Example | None:
    """Return the shapes and dtypes of one example, or None unless the batch is flat tensors."""
    if isinstance(batch, Mapping):
        by_name = {str(name): _tensor_spec(item) for name, item in batch.items()}
        known = {name: spec for name, spec in by_name.items() if spec}
        return known if known and len(known) == len(by_name) else None
    specs = [_tensor_spec(item) for item in (batch if isinstance(batch, tuple | list) else [batch])]
    return [spec for spec in specs if spec] if specs and all(specs) else None


def _leaf_to_device(device: torch.device, leaf: Any) -> Any:
    if isinstance(leaf, Tensor | PackedSequence):
        return cast(Tensor, leaf).to(device, non_blocking=True)
    if _has_method("to", leaf):
        return leaf.to(device)
    return _map_dataclass(leaf, partial(to_device, device=device))


def _pin_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        is_dense_cpu = leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
        # Pinning keeps the strides, and cannot fill an expanded tensor.
        return leaf.pin_memory() if is_dense_cpu and 0 not in leaf.stride() else leaf
    if _has_method("pin_memory", leaf):
        return leaf.pin_memory()
    return _map_dataclass(leaf, pin_batch)


def _has_method(name: str, value: Any) -> bool:
    # A mapping is always walked: BatchEncoding.to, for one, would change the batch in place.
    return callable(getattr(value, name, None)) and not isinstance(value, Mapping)


def _map_dataclass(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of a dataclass with each field changed. Any other value is returned as is."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    changed = copy.copy(value)
    for field in dataclasses.fields(value):
        if hasattr(value, field.name):  # object.__setattr__ also works on a frozen dataclass.
            object.__setattr__(changed, field.name, change(getattr(value, field.name)))
    return changed


def _tensor_spec(value: Any) -> TensorSpec | None:
    if not isinstance(value, Tensor) or value.ndim == 0 or value.is_nested:
        return None
    dtype = str(value.dtype).removeprefix("torch.")
    return TensorSpec(shape=list(value.shape[1:]), dtype=dtype) if dtype in DTYPES else None
