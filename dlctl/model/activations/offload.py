"""Cache mode HOST: saved activations wait in host RAM."""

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
    """Copies bytes between a device and host RAM."""

    def supports(self, device: torch.device) -> bool:
        return device.type != "cpu"

    def to_host(self, data: Tensor) -> Any:
        parked = torch.empty(data.shape, dtype=data.dtype, pin_memory=data.is_cuda)
        return parked.copy_(data, non_blocking=data.is_cuda)

    def to_device(self, parked: Any, device: torch.device) -> Tensor:
        return parked.to(device, non_blocking=device.type == "cuda")


_links = [Offloader()]


def can_offload(device: torch.device) -> bool:
    return _links[-1].supports(device)


@contextlib.contextmanager
def using_offloader(link: Offloader) -> Iterator[None]:
    """For a trace or a test, in which a CPU stands in for the device."""
    _links.append(link)
    try:
        yield
    finally:
        _links.remove(link)


class _Parked:
    """One storage in host RAM, however many of its views autograd saved."""

    def __init__(self, tensor: Tensor) -> None:
        self.version = torch_compat.version_counter(tensor)
        self._link, self._device = _links[-1], tensor.device
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self._data = self._link.to_host(whole.set_(tensor.untyped_storage()))
        self._fetched: weakref.ref[torch.UntypedStorage] | None = None

    def view(self, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Tensor:
        storage = self._fetched() if self._fetched else None
        if storage is None:
            storage = self._link.to_device(self._data, self._device).untyped_storage()
            self._fetched = weakref.ref(storage)
        empty = torch.empty(0, dtype=dtype, device=self._device)
        return empty.set_(storage, offset, shape, strides)


# A layer's output is often saved by it and by the next, so all layers share this table.
_parked: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Parked]]
_parked = weakref.WeakKeyDictionary()


def offload_hooks(module: nn.Module) -> saved_tensors_hooks:
    buffers = {id(buffer) for buffer in module.buffers()}

    def pack(tensor: Tensor) -> Any:
        base = torch_compat.view_base(tensor)
        if isinstance(base, nn.Parameter) or id(base) in buffers or not _is_movable(tensor):
            return tensor.detach()
        storage = tensor.untyped_storage()
        parked = _parked[storage]() if storage in _parked else None
        if parked is None or parked.version != torch_compat.version_counter(tensor):
            parked = _Parked(tensor)
            _parked[storage] = weakref.ref(parked)
        return parked, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].view(*packed[1:])

    return saved_tensors_hooks(pack, unpack)


def _is_movable(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return (
        plain
        and not (tensor.is_conj() or tensor.is_neg())
        and can_offload(tensor.device)
        and tensor.untyped_storage().nbytes() >= MIN_OFFLOAD_BYTES
    )
