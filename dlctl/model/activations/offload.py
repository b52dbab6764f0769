"""This module implements activation offload (cache mode `host`) with saved-tensor hooks."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dlctl import torch_compat

MIN_OFFLOAD_BYTES = 1024


class Offloader:
    """This copies bytes between a device and host RAM."""

    def supports(self, device: torch.device) -> bool:
        return device.type != "cpu"

    def to_host(self, data: Tensor) -> Any:
        offloaded = torch.empty(data.shape, dtype=data.dtype, pin_memory=data.is_cuda)
        return offloaded.copy_(data, non_blocking=data.is_cuda)

    def to_device(self, offloaded: Any, device: torch.device) -> Tensor:
        return offloaded.to(device, non_blocking=device.type == "cuda")


_offloaders = [Offloader()]


def can_offload(device: torch.device) -> bool:
    return _offloaders[-1].supports(device)


@contextlib.contextmanager
def using_offloader(offloader: Offloader) -> Iterator[None]:
    """Use another offloader in this block. Memory traces and tests do so to offload from a CPU."""
    _offloaders.append(offloader)
    try:
        yield
    finally:
        _offloaders.remove(offloader)


class _OffloadedStorage:
    """This is one storage's copy in host RAM, shared by all its views that autograd saved."""

    def __init__(self, tensor: Tensor) -> None:
        self.version = torch_compat.version_counter(tensor)
        self._offloader, self._device = _offloaders[-1], tensor.device
        as_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self._data = self._offloader.to_host(as_bytes.set_(tensor.untyped_storage()))
        self._on_device: weakref.ref[torch.UntypedStorage] | None = None

    def view(self, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Tensor:
        """Return a saved tensor on its device. Views that are alive together share one copy."""
        storage = self._on_device() if self._on_device else None
        if storage is None:
            storage = self._offloader.to_device(self._data, self._device).untyped_storage()
            self._on_device = weakref.ref(storage)
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(storage, offset, shape, strides)


# A layer's output is often saved by the next layer too, so all layers share this table.
_offloaded: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_OffloadedStorage]]
_offloaded = weakref.WeakKeyDictionary()


def offload_hooks(module: nn.Module) -> saved_tensors_hooks:
    """Return hooks that offload the activations saved inside them, but no parameter or buffer."""
    buffers = {id(buffer) for buffer in module.buffers()}

    def pack(tensor: Tensor) -> Any:
        base = torch_compat.view_base(tensor)
        if isinstance(base, nn.Parameter) or id(base) in buffers or not _is_offloadable(tensor):
            return tensor.detach()
        storage = tensor.untyped_storage()
        offloaded = _offloaded[storage]() if storage in _offloaded else None
        if offloaded is None or offloaded.version != torch_compat.version_counter(tensor):
            offloaded = _OffloadedStorage(tensor)
            _offloaded[storage] = weakref.ref(offloaded)
        return offloaded, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].view(*packed[1:])

    return saved_tensors_hooks(pack, unpack)


def _is_offloadable(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return (
        is_dense
        and not (tensor.is_conj() or tensor.is_neg())
        and can_offload(tensor.device)
        and tensor.untyped_storage().nbytes() >= MIN_OFFLOAD_BYTES
    )
