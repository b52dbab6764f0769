"""This module makes unbacked tensors: CPU tensors whose memory is reserved but never touched.

Unlike meta or fake tensors, they look like ordinary tensors, so user code and libraries take their
usual code paths. Each storage carries a `Taint` that says how far its values can be trusted.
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
    """How unreliable a storage's values are. A result has the worst taint of its inputs."""

    EXACT = 0
    SYNTHETIC = 1
    """The values were computed from random numbers, or from a synthetic batch."""
    GUESSED = 2
    """The values are a few guessed numbers in place of a result of unbacked tensors, like a loss.
    """
    UNBACKED = 3
    """The storage has no values."""


class UntraceableError(BaseException):
    """The step needs values that a trace does not have.

    This is not an Exception, so that user code does not catch it.
    """


def taint_of(tensor: Tensor) -> Taint:
    return getattr(tensor.untyped_storage(), "_dlctl_taint", Taint.EXACT)


def add_taint(tensor: Tensor, taint: Taint) -> None:
    storage = tensor.untyped_storage()
    if taint is Taint.UNBACKED and storage.nbytes() <= TINY_BYTES:
        taint = Taint.GUESSED
    storage._dlctl_taint = max(taint, taint_of(tensor))  # type: ignore[attr-defined]


class _Arena:
    """The address space that all unbacked storages share.

    Each storage starts at a different address, as libraries compare addresses to find tied weights.
    """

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


def unbacked_tensor(meta: TensorMeta, bool_value: bool = False) -> Tensor:
    """Return a tensor that takes no memory.

    A tiny tensor does get memory, with a harmless guess: ones for floats, and otherwise
    `bool_value`.
    """
    if meta.nbytes <= TINY_BYTES:
        tensor = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=_CPU)
        tensor.fill_(bool_value or meta.dtype.is_floating_point)
    else:
        tensor = torch.empty(0, dtype=meta.dtype, device=_CPU)
        tensor.set_(_arena.storage(meta.nbytes), 0, meta.shape, meta.strides)
    add_taint(tensor, Taint.UNBACKED)
    return tensor
