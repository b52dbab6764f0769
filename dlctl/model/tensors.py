"""The tensors that make up a model's state, by name."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dlctl import torch_compat


class ModelTensors:
    """Each parameter and saved buffer once, tied or not."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
        self._holders: dict[str, tuple[nn.Module, str]] = {}
        for name, buffer in model.named_buffers():
            path, _, own_name = name.rpartition(".")
            holder = model.get_submodule(path)
            if torch_compat.is_persistent(holder, own_name) and not buffer.is_sparse:
                self._holders[name] = holder, own_name

    def buffers(self) -> dict[str, Tensor]:
        """As they are now: a layer may put a new tensor in a buffer's place."""
        return {name: getattr(holder, own) for name, (holder, own) in self._holders.items()}

    def all(self) -> dict[str, Tensor]:
        return {**self.parameters, **self.buffers()}

    def buffer_copies(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self.buffers().items()}

    def changed_buffers(self, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: now for n, now in self.buffers().items() if not torch.equal(now, before[n])}

    @torch.no_grad()
    def load(self, values: Mapping[str, Tensor]) -> None:
        own = self.all()
        for name, value in values.items():
            if nn.parameter.is_lazy(own[name]):
                own[name].materialize(value.shape)  # type: ignore[attr-defined]
            if own[name].shape != value.shape:  # a buffer that grows, as an observer's does
                own[name].resize_(value.shape)
            own[name].copy_(value)


class FlatCopy:
    """This is a copy of many tensors, made by one operation for each device and not one each."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._forms: dict[torch.device, dict[str, tuple[torch.dtype, torch.Size]]] = {}
        # The widest go first, which keeps each aligned.
        for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):
            each = tensors[name]
            self._forms.setdefault(each.device, {})[name] = each.dtype, each.shape
        self._bytes = {
            device: torch.cat([as_bytes(tensors[name]) for name in forms])
            for device, forms in self._forms.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        """Return views of the copy, which takes no work on the device."""
        views = {}
        for device, forms in self._forms.items():
            parts = self._bytes[device].split([d.itemsize * s.numel() for d, s in forms.values()])
            for (name, (dtype, shape)), part in zip(forms.items(), parts, strict=True):
                views[name] = part.view(dtype).view(shape)
        return views


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes in one row: a view if it is contiguous, and otherwise a copy."""
    flat = tensor.detach().reshape(-1)
    # A view of one element or none may have any stride, and `view` wants 1.
    return (flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)).view(
        torch.uint8
    )


def to_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU without running a kernel, which `.cpu()` does if it has gaps."""
    if tensor.is_cpu or not tensor.numel():
        return tensor.detach().cpu()
    size, stride = tensor.shape, tensor.stride()
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return tensor.detach().as_strided([span], [1]).cpu().as_strided(size, stride)


def state_mismatches(expected: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    """In words, how the given tensors do not fit. A lazy layer takes any shape."""
    found = [f"{name} is missing" for name in expected if name not in given]
    for name, tensor in given.items():
        if name not in expected:
            found.append(f"{name} is not in the model")
        elif not nn.parameter.is_lazy(own := expected[name]) and own.shape != tensor.shape:
            found.append(f"{name} is {list(tensor.shape)}, and the model's is {list(own.shape)}")
    return found
