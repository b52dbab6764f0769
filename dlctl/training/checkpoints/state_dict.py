"""Saves and restores a model and its optimizer by parameter name, so any task can load any part."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dlctl.errors import SpecError
from dlctl.model.batches import tensors_in
from dlctl.model.rows import SavedRows, copy_saved, merge_rows
from dlctl.model.tensors import ModelTensors, state_mismatches
from dlctl.model.trees import iter_leaves, map_leaves
from dlctl.training.checkpoints.parts import ModelShard, OptimizerState

Parameters = Mapping[str, nn.Parameter]

_MAX_MISMATCHES_SHOWN = 8


def has_nan(parameters: Iterable[Tensor]) -> bool:
    # A sum is the quickest check, but infinities of both signs also sum to NaN.
    return any(p.detach().sum().isnan() and p.isnan().any() for p in parameters)


def device_flags(state: Any, device: torch.device) -> list[bool] | None:
    """Return whether each tensor in a user's state is on the GPU, or None in a run on CPUs."""
    return None if device.type == "cpu" else [not each.is_cpu for each in tensors_in(state)]


def to_devices(
    state: Any,
    flags: Sequence[bool] | None,
    device: torch.device,
    empty_shard: Callable[[torch.Size, torch.dtype], Tensor] | None = None,
) -> Any:
    """Copy a user's state out of the mapped file, and put each tensor where `device_flags` says.

    Without flags, only floating-point tensors go to the device. The others may be the state of a
    random generator, which must stay on the CPU. A tensor that was saved sharded is put into an
    `empty_shard` if the run is still sharded, and is otherwise made whole.
    """
    tensors = (each for each in iter_leaves(state) if isinstance(each, Tensor | SavedRows))
    on_device = iter(flags or [each.dtype.is_floating_point for each in tensors])

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | SavedRows):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        place = device if next(on_device) else torch.device("cpu")
        if isinstance(leaf, Tensor):
            return leaf.to(place, copy=True)  # torch.save needs each to have its own storage.
        if empty_shard:
            return copy_saved(empty_shard(leaf.shape, leaf.dtype), leaf)
        return copy_saved(torch.empty(leaf.shape, dtype=leaf.dtype, device=place), leaf)

    return map_leaves(state, copied)


def extra_states(model: nn.Module) -> dict[str, Any]:
    return {name: layer.get_extra_state() for name, layer in _layers_with_extra_state(model)}


def merge_shards(shards: Iterable[ModelShard]) -> ModelShard:
    """Return the first shard, with the others' rows and weights added to it."""
    first, *others = shards
    for other in others:
        merge_rows(first, other)
        first["model"] = {**other["model"], **first["model"]}
        first["rebuilt"] = other.get("rebuilt", {}) | first.get("rebuilt", {})
    return first


def restore_model(model: nn.Module, shards: Iterable[ModelShard], checkpoint_name: str) -> None:
    """Load the shards' weights, buffers and extra state, or say how the model has changed."""
    device = next(model.parameters(), torch.empty(0)).device
    tensors = ModelTensors(model)
    saved: dict[str, Tensor] = {}
    extras: dict[str, Any] = {}
    rebuilt: set[str] = set()
    for shard in shards:
        saved.update(shard["model"])
        rebuilt.update(shard.get("rebuilt", ()))
        extras |= to_devices(shard["extra_states"], shard.get("extra_states_on_device"), device)
    unchecked = (tensors.unshaped_buffers() & saved.keys()) | (rebuilt - saved.keys())
    for rows in (saved[name] for name in rebuilt & saved.keys()):
        if isinstance(rows, SavedRows):
            rows.may_lack_rows = True
    expected = {name: each for name, each in tensors.all().items() if name not in unchecked}
    found = {name: each for name, each in saved.items() if name not in unchecked}
    if mismatches := state_mismatches(expected, found):
        hidden = len(mismatches) - _MAX_MISMATCHES_SHOWN
        raise SpecError(
            f"the model is not the one that checkpoint {checkpoint_name} was saved from",
            *mismatches[:_MAX_MISMATCHES_SHOWN],
            *([f"and {hidden} more"] if hidden > 0 else []),
            "resume with the model as it was, or start a new run",
        )
    tensors.load(saved)
    for name, layer in _layers_with_extra_state(model):
        if name in extras:
            layer.set_extra_state(extras[name])


def optimizer_state(optimizer: torch.optim.Optimizer, parameters: Parameters) -> OptimizerState:
    packed, names = optimizer.state_dict(), _names_by_index(optimizer, parameters)
    return {
        "kind": type(optimizer).__name__,
        "state": {names[n]: state for n, state in packed["state"].items() if n in names},
        "others": {key: packed[key] for key in packed.keys() - {"state", "param_groups"}},
    }


def restore_optimizer(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    saved: Iterable[OptimizerState],
    only: Collection[str] | None = None,
) -> bool:
    """Load the state of all parameters, or `only` some. Return False if the class has changed."""
    packed, parameters = optimizer.state_dict(), dict(model.named_parameters())
    indexes = {name: index for index, name in _names_by_index(optimizer, parameters).items()}
    for each in saved:
        if each["kind"] != type(optimizer).__name__:
            return False
        packed |= each["others"]
        for name in indexes.keys() & each["state"].keys():
            if only is None or name in only:
                packed["state"][indexes[name]] = _copy_state(each["state"][name], parameters[name])
    optimizer.load_state_dict(packed)
    return True


def named_param_groups(
    optimizer: torch.optim.Optimizer, parameters: Parameters
) -> list[dict[str, Any]]:
    """Return the optimizer's groups with names in place of parameters, and without functions."""
    names = {parameter: name for name, parameter in parameters.items()}
    return [
        {key: value for key, value in group.items() if not callable(value)}
        | {"params": [names[each] for each in group["params"] if each in names]}
        for group in optimizer.param_groups
    ]


def restore_param_groups(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    saved: list[dict[str, Any]],
    *,
    with_hyperparameters: bool,
) -> None:
    """Add back the groups that a hook added. Optionally restore the other groups' values too."""
    parameters, groups = dict(model.named_parameters()), optimizer.param_groups
    if with_hyperparameters:
        for group, old in zip(groups, saved, strict=False):
            # `fused` is left alone, because it depends on the workers that the run has now.
            group.update({k: v for k, v in old.items() if not k.startswith(("param", "fused"))})
    for old in saved[len(groups) :]:
        with contextlib.suppress(ValueError):  # Changed code may have them in a group already.
            optimizer.add_param_group(old | {"params": [parameters[n] for n in old["params"]]})


def restore_group_counters(optimizer: torch.optim.Optimizer, saved: list[dict[str, Any]]) -> None:
    """Restore the state that some optimizers keep in their groups, besides their arguments."""
    arguments = inspect.signature(type(optimizer)).parameters
    if any(each.kind is each.VAR_KEYWORD for each in arguments.values()):
        return  # Any key could be an argument.
    counters = getattr(optimizer, "defaults", {}).keys() - arguments.keys() - {"lr", "fused"}
    for group, old in zip(optimizer.param_groups, saved, strict=False):
        group.update({key: old[key] for key in counters & old.keys()})


def _names_by_index(optimizer: torch.optim.Optimizer, parameters: Parameters) -> dict[int, str]:
    names = {parameter: name for name, parameter in parameters.items()}
    in_order = (each for group in optimizer.param_groups for each in group["params"])
    return {index: names[each] for index, each in enumerate(in_order) if each in names}


def _copy_state(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Copy state out of the mapped file, with the parameter's strides as fused optimizers need."""

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor | SavedRows):
            return value
        if isinstance(value, Tensor) and (
            value.is_sparse or value.shape != parameter.shape or not value.ndim
        ):
            return value.clone()
        return copy_saved(torch.empty_like(parameter, dtype=value.dtype), value)

    return {key: copied(value) for key, value in state.items()}


def _layers_with_extra_state(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    layers = model.named_modules()
    return [(n, m) for n, m in layers if type(m).get_extra_state is not nn.Module.get_extra_state]
