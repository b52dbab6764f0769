"""Averages the workers' optimizer state, such as Adam's moments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dlctl.distributed.collectives import all_gather_json
from dlctl.model.rows import is_sharded, local_part
from dlctl.training.sharding.groups import ShardGroups
from dlctl.training.strategies.averaging.reduce import HierarchicalReducer, can_be_averaged

_Key = tuple[int, str]
"""A parameter's index in the optimizer, and the name of an entry in its state."""


@torch.no_grad()
def average_optimizer_state(
    optimizer: torch.optim.Optimizer,
    shares: Sequence[float],
    rank: int,
    reducer: HierarchicalReducer,
) -> None:
    """Give every worker the weighted mean of the workers' state. This is a collective.

    A worker that has no state for a parameter adds nothing to its mean, but receives the mean.
    Step counts are not averaged: they are taken from the worker that trained most.
    """
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    local: dict[_Key, Any] = {
        (index, name): value
        for index, parameter in enumerate(parameters)
        for name, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and not value.is_sparse)
    }
    descriptions = all_gather_json([[*key, _describe(key, value)] for key, value in local.items()])
    total_shares: dict[_Key, float] = {}
    values: dict[_Key, Any] = {}
    for worker in sorted(reducer.ranks, key=lambda worker: -shares[worker]):
        for index, name, description in descriptions[worker]:
            key = index, name
            total_shares[key] = total_shares.get(key, 0) + shares[worker]
            if key not in values:
                values[key] = _from_description(
                    description, local.get(key), parameters[index], reducer.device
                )

    def write_local_term(key: _Key, term: Tensor) -> None:
        if key in local:
            term.copy_(local_part(local[key])).mul_(shares[rank] / total_shares[key])
        else:
            term.zero_()

    averaged = {k: local_part(v) for k, v in values.items() if total_shares[k] and _has_mean(k, v)}
    for key, mean in reducer.sum_many(averaged, write_local_term):
        averaged[key].copy_(mean)
    for (index, name), value in values.items():
        if total_shares[index, name]:
            optimizer.state[parameters[index]][name] = value


def share_state_of_whole_tensors(optimizer: torch.optim.Optimizer, groups: ShardGroups) -> None:
    """Give a replica's workers the same state for tensors that are not sharded. It is a collective.

    After a fault, one of them may have taken its state from another replica. Their copies of such
    a tensor would then drift apart.
    """
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    states = (optimizer.state.get(each, {}) for each in parameters if not is_sharded(each))
    tensors = [s[name] for s in states for name in sorted(s) if isinstance(s[name], Tensor)]
    counts = all_gather_json(len(tensors))
    if len({counts[rank] for rank in groups.ranks}) == 1:
        groups.broadcast_over_step(tensors)


def _has_mean(key: _Key, value: Any) -> bool:
    return isinstance(value, Tensor) and can_be_averaged(value) and key[1] != "step"


def _describe(key: _Key, value: Any) -> Any:
    """Describe an entry as JSON: by its shape if it is averaged, and otherwise by its value."""
    if not isinstance(value, Tensor):
        return value
    common = {"dtype": str(value.dtype).removeprefix("torch."), "on_cpu": value.is_cpu}
    return common | ({"shape": value.shape} if _has_mean(key, value) else {"data": value.tolist()})


def _from_description(description: Any, local: Any, parameter: Tensor, device: torch.device) -> Any:
    """Return the described value, or a tensor that can receive the mean."""
    if not isinstance(description, dict):
        return description
    options = {
        "dtype": getattr(torch, description["dtype"]),
        "device": "cpu" if description["on_cpu"] else device,
    }
    if "data" in description:
        return torch.tensor(description["data"], **options)
    if local is not None:
        return local
    if is_sharded(parameter) and description["shape"] == list(parameter.shape):
        return torch.zeros_like(parameter, dtype=options["dtype"])
    return torch.zeros(description["shape"], **options)
