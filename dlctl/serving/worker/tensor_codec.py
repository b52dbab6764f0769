"""Converts between torch tensors, however a model nests them, and raw tensors with names."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dlctl.protocol.serving import OutputStructure
from dlctl.serving.tensors import RawTensor, RawTensors


def to_raw(tensor: torch.Tensor) -> RawTensor:
    """Copy a tensor's bytes. A view would not do, because a model may reuse its output buffer."""
    try:
        data = tensor.numpy(force=True).tobytes()
    except TypeError:  # the tensor is sparse, or numpy lacks its dtype
        flat = tensor.detach().to_dense().contiguous().view(-1)
        data = flat.view(torch.uint8).numpy(force=True).tobytes()
    return RawTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def from_raw(raw: RawTensor) -> torch.Tensor:
    """Make a CPU tensor. The bytes are copied unless they are a bytearray, which is writable."""
    dtype = getattr(torch, raw.dtype)
    if not raw.data:
        return torch.empty(raw.shape, dtype=dtype)
    writable = raw.data if isinstance(raw.data, bytearray) else bytearray(raw.data)
    return torch.frombuffer(writable, dtype=dtype).view(raw.shape)


def flatten_output(value: Any, tensors: dict[str, torch.Tensor], name: str = "") -> OutputStructure:
    """Add the tensors in a model's result to `tensors` by name, and return the result's structure.

    Numeric arrays and lists of numbers become tensors. Any other value becomes None. torch's
    pytree is not used here or for text, because clients see these names and its key paths differ.
    """
    if isinstance(value, list) and _starts_with_number(value):
        with contextlib.suppress(TypeError, ValueError):
            value = torch.tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if isinstance(value, torch.Tensor):
        tensors[name or "output_0"] = value
        return name or "output_0"
    if not isinstance(value, Mapping | type) and dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        prefix = f"{name}." if name else ""
        children = {str(k): flatten_output(v, tensors, f"{prefix}{k}") for k, v in value.items()}
        return {key: child for key, child in children.items() if child} or None
    if not isinstance(value, list | tuple):
        return None
    prefix = f"{name}." if name else "output_"
    items: list[OutputStructure] = []
    for item in value:
        number = sum(map(bool, items))  # only the items that hold a tensor are numbered
        items.append(flatten_output(item, tensors, f"{prefix}{number}"))
    return items if any(items) else None


def unflatten_output(structure: OutputStructure, tensors: RawTensors) -> Any:
    """Rebuild a model's result from dicts, tuples and CPU tensors."""
    if isinstance(structure, dict):
        return {key: unflatten_output(child, tensors) for key, child in structure.items()}
    if isinstance(structure, list):
        return tuple(unflatten_output(child, tensors) for child in structure)
    return structure and from_raw(tensors[structure])


def _starts_with_number(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _starts_with_number(value[0])
    return isinstance(value, int | float)
