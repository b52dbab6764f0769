"""Between torch's tensors, in whatever a model nests them, and raw ones by name."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dlctl.serving.tensors import RawTensor, RawTensors


def to_raw(tensor: torch.Tensor) -> RawTensor:
    """A copy, as a model may use its result's memory again."""
    try:
        data = tensor.numpy(force=True).tobytes()
    except TypeError:  # it is sparse, or numpy lacks its type
        flat = tensor.detach().to_dense().contiguous().view(-1)
        data = flat.view(torch.uint8).numpy(force=True).tobytes()
    return RawTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def from_raw(raw: RawTensor) -> torch.Tensor:
    dtype = getattr(torch, raw.dtype)
    if not raw.data:
        return torch.empty(raw.shape, dtype=dtype)
    own = raw.data if isinstance(raw.data, bytearray) else bytearray(raw.data)
    return torch.frombuffer(own, dtype=dtype).view(raw.shape)


def flatten(value: Any, found: dict[str, torch.Tensor], name: str = "") -> Any:
    """Puts its tensors into `found`, and returns its form. All else is left out, as None."""
    if isinstance(value, list) and _starts_with_number(value):
        with contextlib.suppress(TypeError, ValueError):
            value = torch.tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if isinstance(value, torch.Tensor):
        found[name or "output_0"] = value
        return name or "output_0"
    if not isinstance(value, Mapping | type) and dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        stem = f"{name}." if name else ""
        forms = {str(key): flatten(item, found, f"{stem}{key}") for key, item in value.items()}
        return {key: form for key, form in forms.items() if form} or None
    if not isinstance(value, list | tuple):
        return None
    stem = f"{name}." if name else "output_"
    items: list[Any] = []
    for item in value:
        items.append(flatten(item, found, f"{stem}{sum(map(bool, items))}"))
    return items if any(items) else None


def _starts_with_number(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _starts_with_number(value[0])
    return isinstance(value, int | float)


def rebuild(form: Any, tensors: RawTensors) -> Any:
    if isinstance(form, dict):
        return {key: rebuild(inner, tensors) for key, inner in form.items()}
    if isinstance(form, list):
        return tuple(rebuild(inner, tensors) for inner in form)
    return form and from_raw(tensors[form])
