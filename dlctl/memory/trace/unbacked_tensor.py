"""Hollow tensors: plain CPU tensors whose memory is never touched.

To user code and to libraries they are ordinary tensors, so both take their ordinary paths.
"""

from __future__ import annotations

import ctypes
import enum
import mmap
import sys
from typing import Any

import torch
from torch import Tensor

from dlctl.memory.ops.signature import TensorMeta

TINY_BYTES = 256
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_CPU = torch.device("cpu")


class Taint(enum.IntEnum):
    """How far a storage's contents can be trusted. A result is as bad as its worst input."""

    TRUE = 0
    LIKELY = 1
    """Computed from random numbers, or from a batch that was made up."""
    BLIND = 2
    """A few numbers that stand for the outcome of hollow tensors, like a loss."""
    HOLLOW = 3


class Untraceable(BaseException):
    """The step needs values that a trace lacks. User code that catches Exception lets it by."""


def taint_of(tensor: Tensor) -> Taint:
    return getattr(tensor.untyped_storage(), "_dlctl_values", Taint.TRUE)


def add_taint(tensor: Tensor, values: Taint) -> None:
    storage = tensor.untyped_storage()
    if values is Taint.HOLLOW and storage.nbytes() <= TINY_BYTES:
        values = Taint.BLIND
    storage._dlctl_values = max(values, taint_of(tensor))  # type: ignore[attr-defined]


class _Arena:
    """Address space that all hollow storages share. Each starts at an address of its own,
    as libraries compare addresses to find tied weights."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []
        self._next = self._end = 0

    def storage(self, nbytes: int) -> Any:
        if self._next + nbytes > self._end:
            size = nbytes + max(nbytes // 2, 1 << 28)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
            self._maps.append(mmap.mmap(-1, size, flags=flags))
            self._next = ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))
            self._end = self._next + size
        self._next += 64
        return torch._C._construct_storage_from_data_pointer(self._next - 64, _CPU, nbytes)


_arena = _Arena()


def hollow_tensor(layout: TensorMeta, truth: bool = False) -> Tensor:
    """A tiny one has memory, and holds a harmless guess: ones, zeros or `truth`, by its dtype."""
    if layout.nbytes <= TINY_BYTES:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=_CPU)
        tensor.fill_(truth or layout.dtype.is_floating_point)
    else:
        tensor = torch.empty(0, dtype=layout.dtype, device=_CPU)
        tensor.set_(_arena.storage(layout.nbytes), 0, layout.shape, layout.strides)
    add_taint(tensor, Taint.HOLLOW)
    return tensor
