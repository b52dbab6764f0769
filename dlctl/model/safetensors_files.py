"""This module does what the safetensors library cannot: locate rows, and write as a stream."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import safe_open
from torch import Tensor

from dlctl.model.tensors import as_bytes, to_host

DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the offset of the data, and each tensor's entry. The library validates the file."""
    with safe_open(path, "pt") as checked, path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header, names = json.loads(file.read(length)), checked.keys()
    return 8 + length, {name: header[name] for name in names}


def file_order(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names with the widest dtypes first, which keeps every tensor aligned."""
    return sorted(tensors, key=lambda name: -tensors[name].itemsize)


def write_tensors(
    file: IO[bytes],
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str],
    pieces: Iterable[Tensor] | None = None,
) -> None:
    """Write tensors one at a time, so that all are never copied at once. They may be tied.

    With `pieces`, the tensors give only their shapes, and the pieces their values in `file_order`.
    """
    names = file_order(tensors)
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.itemsize
        kind = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape)}
        header[name] = kind | {"data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for piece in (tensors[name] for name in names) if pieces is None else pieces:
        if piece.numel():
            file.write(as_bytes(to_host(piece)).numpy().data)
