"""A model and its optimizer as plain values by name, so that any task can take up any part."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.errors import SpecError
from dlctl.model.batches import map_tensors, tensors_in
from dlctl.model.packing import pack, unpack
from dlctl.model.tensors import ModelTensors, state_mismatches

_MOST_NAMED = 8


def has_nan(parameters: Iterable[Tensor]) -> bool:
    # A sum is the quickest way to look, though infinities of both signs give NaN too.
    return any(p.detach().sum().isnan() and p.isnan().any() for p in parameters)


def device_flags(state: Any, device: torch.device) -> list[bool] | None:
    """Say for each tensor in a user's state whether it is on the GPU. A CPU run cannot tell."""
    return None if device.type == "cpu" else [not each.is_cpu for each in tensors_in(state)]


def placed(state: Any, flags: Sequence[bool] | None, device: torch.device) -> Any:
    """Copy a user's state off the mapped file, and put its tensors back where they were.

    Without flags, floating-point tensors go to the device. Others may be a generator's state.
    """
    state = unpack(pack(state))
    on_device = iter(flags or [each.is_floating_point() for each in tensors_in(state)])
    # Each gets its own storage, as torch.save and Generator.set_state need.
    return map_tensors(state, lambda each: each.to(device if next(on_device) else "cpu", copy=True))


def extra_states(model: nn.Module) -> dict[str, Any]:
    return {name: layer.get_extra_state() for name, layer in _with_extra_state(model)}


def restore_model(model: nn.Module, shards: Iterable[Mapping[str, Any]], origin: str) -> None:
    device = next(model.parameters(), torch.empty(0)).device
    tensors = ModelTensors(model)
    saved: dict[str, Tensor] = {}
    extras: dict[str, Any] = {}
    for shard in shards:
        saved |= shard["model"]
        extras |= placed(shard["extra_states"], shard.get("extra_states_on_device"), device)
    # An observer's buffers take their shape from the first batch.
    growing = {
        name for name, each in tensors.buffers().items() if _is_unshaped(each)
    } & saved.keys()
    expected = {name: each for name, each in tensors.all().items() if name not in growing}
    if wrong := state_mismatches(
        expected, {n: each for n, each in saved.items() if n not in growing}
    ):
        more = [f"and {len(wrong) - _MOST_NAMED} more"] if wrong[_MOST_NAMED:] else []
        raise SpecError(
            f"the model is not the one that checkpoint {origin} was saved from",
            *wrong[:_MOST_NAMED],
            *more,
            "resume with the model as it was, or start a new run",
        )
    tensors.load(saved)
    for name, layer in _with_extra_state(model):
        if name in extras:
            layer.set_extra_state(extras[name])


def optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Any]:
    packed, names = optimizer.state_dict(), _names_by_number(optimizer, model)
    return {
        "kind": type(optimizer).__name__,
        "state": {names[n]: state for n, state in packed["state"].items() if n in names},
        "others": {key: packed[key] for key in packed.keys() - {"state", "param_groups"}},
    }


def restore_optimizer(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    saved: Iterable[Mapping[str, Any]],
    only: Collection[str] | None = None,
) -> bool:
    """Returns false if the state is that of another kind of optimizer."""
    packed, parameters = optimizer.state_dict(), dict(model.named_parameters())
    numbers = {name: number for number, name in _names_by_number(optimizer, model).items()}
    for each in saved:
        if each["kind"] != type(optimizer).__name__:
            return False
        packed |= each["others"]
        for name in numbers.keys() & each["state"].keys():
            if only is None or name in only:
                packed["state"][numbers[name]] = _own_copy(each["state"][name], parameters[name])
    optimizer.load_state_dict(packed)
    return True


def groups_of(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[dict[str, Any]]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        {key: value for key, value in group.items() if not callable(value)}
        | {"params": [names[each] for each in group["params"] if each in names]}
        for group in optimizer.param_groups
    ]


def restore_groups(
    optimizer: torch.optim.Optimizer, model: nn.Module, saved: list[dict[str, Any]], rates: bool
) -> None:
    """Groups that a hook added come back. The rates of the others do if `rates` says so."""
    parameters, own = dict(model.named_parameters()), optimizer.param_groups
    for group, then in zip(own, saved, strict=False) if rates else ():
        # Whether to fuse depends on the workers that there are now.
        group.update({k: v for k, v in then.items() if not k.startswith(("param", "fused"))})
    for then in saved[len(own) :]:
        with contextlib.suppress(ValueError):  # changed code has them in a group already
            optimizer.add_param_group(then | {"params": [parameters[n] for n in then["params"]]})


def restore_counters(optimizer: torch.optim.Optimizer, saved: list[dict[str, Any]]) -> None:
    """Restore the state that some optimizers keep in their groups, beside their arguments."""
    arguments = inspect.signature(type(optimizer)).parameters
    if any(each.kind is each.VAR_KEYWORD for each in arguments.values()):
        return  # any key may be an argument
    counters = getattr(optimizer, "defaults", {}).keys() - arguments.keys() - {"lr", "fused"}
    for group, then in zip(optimizer.param_groups, saved, strict=False):
        group.update({key: then[key] for key in counters & then.keys()})


def _names_by_number(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[int, str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    held = (each for group in optimizer.param_groups for each in group["params"])
    return {number: names[each] for number, each in enumerate(held) if each in names}


def _own_copy(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Off the mapped file, and laid out as the parameter is, which fused optimizers need."""

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_sparse or value.shape != parameter.shape or not value.ndim:
            return value.clone()
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    return {key: copied(value) for key, value in state.items()}


def _is_unshaped(buffer: Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and (not buffer.ndim or not buffer.numel())


def _with_extra_state(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    layers = model.named_modules()
    return [(n, m) for n, m in layers if type(m).get_extra_state is not nn.Module.get_extra_state]
