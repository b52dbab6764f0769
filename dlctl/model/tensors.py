"""This module reads, copies and compares the named tensors that make up a model's state."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dlctl import torch_compat
from dlctl.model.rows import SavedRows, copy_saved


class ModelTensors:
    """This gives a model's parameters and persistent buffers by name. A tied one appears once."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
        self._buffer_owners: dict[str, tuple[nn.Module, str]] = {}
        for name, buffer in model.named_buffers():
            path, _, key = name.rpartition(".")
            owner = model.get_submodule(path)
            if torch_compat.is_persistent(owner, key) and not buffer.is_sparse:
                self._buffer_owners[name] = owner, key

    def buffers(self) -> dict[str, Tensor]:
        """Look up the buffers afresh, because a layer may have replaced one with a new tensor."""
        return {name: getattr(owner, key) for name, (owner, key) in self._buffer_owners.items()}

    def all(self) -> dict[str, Tensor]:
        return {**self.parameters, **self.buffers()}

    def buffer_copies(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self.buffers().items()}

    def unshaped_buffers(self) -> set[str]:
        """Name the empty and scalar buffers. A quantization observer shapes those from its data."""
        buffers = {n: each for n, each in self.buffers().items() if not nn.parameter.is_lazy(each)}
        return {name for name, each in buffers.items() if not each.ndim or not each.numel()}

    def changed_buffers(self, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: now for n, now in self.buffers().items() if not torch.equal(now, before[n])}

    @torch.no_grad()
    def load(self, values: Mapping[str, Tensor | SavedRows]) -> None:
        """Copy these values into the model's tensors of the same names."""
        current = self.all()
        for name, value in values.items():
            if nn.parameter.is_lazy(current[name]):
                current[name].materialize(value.shape)  # type: ignore[attr-defined]
            if current[name].shape != value.shape:  # A quantization observer's buffer grows.
                current[name].resize_(value.shape)
            copy_saved(current[name], value)


class FlatCopy:
    """This is a copy of many tensors that takes one operation per device, not one per tensor."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._layouts: dict[torch.device, dict[str, tuple[torch.dtype, torch.Size]]] = {}
        # The widest dtypes go first, which keeps every tensor aligned.
        for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):
            each = tensors[name]
            self._layouts.setdefault(each.device, {})[name] = each.dtype, each.shape
        self._bytes = {
            device: torch.cat([as_bytes(tensors[name]) for name in layouts])
            for device, layouts in self._layouts.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        """Return views of the copy, which takes no work on the device."""
        views = {}
        for device, layouts in self._layouts.items():
            parts = self._bytes[device].split([d.itemsize * s.numel() for d, s in layouts.values()])
            for (name, (dtype, shape)), part in zip(layouts.items(), parts, strict=True):
                views[name] = part.view(dtype).view(shape)
        return views


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes as a flat tensor: a view if it is contiguous, or else a copy."""
    flat = tensor.detach().reshape(-1)
    if flat.stride(0) != 1:  # One element or none may have any stride, but `view` needs 1.
        flat = flat.new_empty(len(flat)).copy_(flat)
    return flat.view(torch.uint8)


def to_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU without running a kernel, as `.cpu()` does if it has gaps."""
    if tensor.is_cpu or not tensor.numel():
        return tensor.detach().cpu()
    size, stride = tensor.shape, tensor.stride()
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return tensor.detach().as_strided([span], [1]).cpu().as_strided(size, stride)


def state_mismatches(
    expected: Mapping[str, Tensor], given: Mapping[str, Tensor | SavedRows]
) -> list[str]:
    """Describe each missing, unexpected or misshapen tensor. A lazy layer accepts any shape."""
    found = [f"{name} is missing" for name in expected if name not in given]
    for name, tensor in given.items():
        if name not in expected:
            found.append(f"{name} is not in the model")
        elif not nn.parameter.is_lazy(wanted := expected[name]) and wanted.shape != tensor.shape:
            found.append(f"{name} is {list(tensor.shape)}, and the model's is {list(wanted.shape)}")
    return found
