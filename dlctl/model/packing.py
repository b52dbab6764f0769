"""A plain value as one run of bytes: a JSON header's length, the header, then the tensors."""

from __future__ import annotations

import json
import math
from typing import Any

import torch
from torch import Tensor

from dlctl.model.serialization import from_json_tree, to_json_tree

_ALIGNMENT = 16
_LENGTH_BYTES = 8


def pack(value: Any) -> Tensor:
    """A copy, on the CPU, that later changes to the value do not reach."""
    tensors: list[Tensor] = []
    form = to_json_tree(value, tensors)
    kinds = [[str(each.dtype).removeprefix("torch."), list(each.shape)] for each in tensors]
    header = json.dumps([form, kinds], separators=(",", ":")).encode()
    head = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    size = _aligned(len(head)) + sum(_aligned(each.nbytes) for each in tensors)
    parcel = torch.empty(size, dtype=torch.uint8)
    raw, start = parcel.numpy().data, _aligned(len(head))
    raw[:start] = head.ljust(start, b"\0")
    for tensor in tensors:
        end = start + tensor.nbytes
        parcel[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        start = _aligned(end)
        raw[end:start] = bytes(start - end)  # equal values must give equal bytes
    return parcel


def unpack(parcel: Tensor) -> Any:
    """The value, whose tensors are views of the parcel."""
    raw = parcel.numpy().data
    end = _LENGTH_BYTES + int.from_bytes(raw[:_LENGTH_BYTES], "little")
    form, kinds = json.loads(bytes(raw[_LENGTH_BYTES:end]))
    tensors = []
    for name, shape in kinds:
        start, dtype = _aligned(end), getattr(torch, name)
        end = start + math.prod(shape) * dtype.itemsize
        tensors.append(parcel[start:end].view(dtype).view(shape))
    return from_json_tree(form, tensors)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
