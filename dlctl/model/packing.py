"""This module packs a nested value into one byte tensor, without pickle.

The bytes are the length of a JSON header, the header, and then the data of each tensor, aligned.
Exported data sets store this format.
"""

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
    """Copy a value into a new uint8 tensor on the CPU. Equal values give equal bytes."""
    tensors: list[Tensor] = []
    tree = to_json_tree(value, tensors)
    layouts = [[str(each.dtype).removeprefix("torch."), list(each.shape)] for each in tensors]
    header = json.dumps([tree, layouts], separators=(",", ":")).encode()
    head = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    size = _aligned(len(head)) + sum(_aligned(each.nbytes) for each in tensors)
    packed = torch.empty(size, dtype=torch.uint8)
    raw, start = packed.numpy().data, _aligned(len(head))
    raw[:start] = head.ljust(start, b"\0")
    for tensor in tensors:
        end = start + tensor.nbytes
        packed[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        start = _aligned(end)
        raw[end:start] = bytes(start - end)  # Zero the padding.
    return packed


def unpack(packed: Tensor) -> Any:
    """Return the value that was packed. Its tensors are views of `packed`."""
    raw = packed.numpy().data
    end = _LENGTH_BYTES + int.from_bytes(raw[:_LENGTH_BYTES], "little")
    tree, layouts = json.loads(bytes(raw[_LENGTH_BYTES:end]))
    tensors = []
    for name, shape in layouts:
        start, dtype = _aligned(end), getattr(torch, name)
        end = start + math.prod(shape) * dtype.itemsize
        tensors.append(packed[start:end].view(dtype).view(shape))
    return from_json_tree(tree, tensors)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
