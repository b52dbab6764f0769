"""Averages the workers' optimizer state, such as Adam's moments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dlctl.distributed.collectives import all_gather_json
from dlctl.training.strategies.averaging.flat import can_be_averaged, sum_over_workers
from dlctl.training.strategies.averaging.reduce import Tree

_Key = tuple[int, str]


@torch.no_grad()
def average_state(
    optimizer: torch.optim.Optimizer,
    shares: Sequence[float],
    rank: int,
    tree: Tree,
    device: torch.device,
) -> None:
    """A collective. A worker that never used a parameter has no say in its state, and gets it.

    Counts of steps are not averaged: they come from the worker that trained on most.
    """
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    own: dict[_Key, Any] = {
        (number, name): value
        for number, parameter in enumerate(parameters)
        for name, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and not value.is_sparse)
    }
    holders: dict[_Key, float] = {}
    described = all_gather_json([[*key, _describe(key, value)] for key, value in own.items()])
    values: dict[_Key, Any] = {}
    for worker in sorted(range(len(shares)), key=lambda worker: -shares[worker]):
        for number, name, form in described[worker]:
            key = number, name
            holders[key] = holders.get(key, 0) + shares[worker]
            if key not in values:
                values[key] = _like(form, own.get(key), device)

    def own_term(key: _Key, term: Tensor) -> None:
        term.copy_(own[key]).mul_(shares[rank] / holders[key]) if key in own else term.zero_()

    averaged = {key: each for key, each in values.items() if holders[key] and _is_mean(key, each)}
    for key, mean in sum_over_workers(tree, averaged, own_term, device):
        values[key].copy_(mean)
    for (number, name), value in values.items():
        if holders[number, name]:
            optimizer.state[parameters[number]][name] = value


def _is_mean(key: _Key, value: Any) -> bool:
    return isinstance(value, Tensor) and can_be_averaged(value) and key[1] != "step"


def _describe(key: _Key, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    form = {"dtype": str(value.dtype).removeprefix("torch."), "on_cpu": value.is_cpu}
    return form | ({"shape": value.shape} if _is_mean(key, value) else {"data": value.tolist()})


def _like(form: Any, own: Any, device: torch.device) -> Any:
    if not isinstance(form, dict):
        return form
    where = {"dtype": getattr(torch, form["dtype"]), "device": "cpu" if form["on_cpu"] else device}
    if "data" in form:
        return torch.tensor(form["data"], **where)
    return torch.zeros(form["shape"], **where) if own is None else own
