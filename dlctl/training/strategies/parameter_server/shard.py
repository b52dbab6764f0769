"""One ps task's tensors, with their optimizer state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.errors import TrainingError
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors, state_mismatches
from dlctl.spec.placement.roles import assign_to_shards

Message = dict[str, Any]


def names_by_shard(tensors: ModelTensors, shards: int) -> list[list[str]]:
    return assign_to_shards({name: tensor.nbytes for name, tensor in tensors.all().items()}, shards)


def rates_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an optimizer's settings that a scheduler may change."""
    numbers = {k: v for k, v in group.items() if type(v) in (int, float) or k == "betas"}
    return numbers | ({"lr": float(group["lr"])} if isinstance(group.get("lr"), Tensor) else {})


class Shard:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.tensors = ModelTensors(model)
        self.optimizer = optimizer
        self.edition = 0
        self._editions: dict[str, int] = {}
        """Of each tensor that this shard holds: when it last changed."""

    def hold(self, names: Iterable[str]) -> None:
        """These tensors are this shard's, and workers have not seen them as they are now."""
        self.edition += 1
        self._editions |= dict.fromkeys(names, self.edition)

    def replace(self, values: Mapping[str, Tensor], sender: object) -> None:
        known = self.tensors.all()
        if wrong := state_mismatches(
            {name: known[name] for name in values if name in known}, values
        ):
            hint = "build the same model in every task"
            raise TrainingError(f"the model of {sender} is another: {wrong[0]}", hint)
        self.tensors.load(values)
        self.hold(values)

    def let_go_of_the_rest(self) -> None:
        """The optimizer's factory needed the whole model, and no more does."""
        for name, tensor in self.tensors.all().items():
            if name not in self._editions and not nn.parameter.is_lazy(tensor):
                self.optimizer.state.pop(tensor, None)
                tensor.data = tensor.new_empty(0)

    def changed_since(self, edition: int) -> dict[str, Tensor]:
        own = self.tensors.all()
        return {name: own[name] for name, latest in self._editions.items() if latest > edition}

    def check_names(self, names: Iterable[str], sender: object) -> None:
        if odd := sorted(self.tensors.all().keys() ^ set(names)):
            hint = "build the same model in every task"
            raise TrainingError(f"only one of {sender} and the ps task has {odd[0]}", hint)

    def combine(self, pushes: Sequence[Message], tallies: Sequence[StepStats]) -> None:
        """Leave the gradient of all these workers' batches, taken as one, in the parameters."""
        total = sum(tally.weight for tally in tallies)
        for push, tally in zip(pushes, tallies, strict=True):
            for name, gradient in push["gradients"].items():
                parameter = self.tensors.parameters[name]
                share = 1 if tally.summed else tally.weight / total
                gradient = gradient.to(parameter.device, parameter.dtype)
                if parameter.grad is not None:
                    parameter.grad.add_(gradient, alpha=share)
                else:
                    parameter.grad = _laid_out_like(parameter, gradient, share)

    def squared_norm(self) -> float:
        dense = [g.coalesce().values() if g.is_sparse else g for g in self._gradients().values()]
        return float(nn.utils.get_total_norm(dense)) ** 2

    @torch.no_grad()
    def update(self, pushes: Sequence[Message], tallies: Sequence[StepStats], scale: float) -> None:
        gradients = self._gradients()
        for gradient in gradients.values() if scale != 1 else ():
            gradient.mul_(scale)
        # The scheduler runs on the workers, where hooks can see and change its rates.
        for number, rates in enumerate(pushes[0]["rates"]):
            names = rates.pop("params", ())
            if number == len(self.optimizer.param_groups):  # a hook has added it
                added = [self.tensors.parameters[name] for name in names]
                self.optimizer.add_param_group({"params": added})
            self.optimizer.param_groups[number].update(rates)
        if gradients:
            self.optimizer.step()
        for name in gradients:
            self.tensors.parameters[name].grad = None
        buffers = _mean_buffers(pushes, tallies)
        self.tensors.load(buffers)
        self.hold(gradients | buffers)

    def _gradients(self) -> dict[str, Tensor]:
        return {n: p.grad for n, p in self.tensors.parameters.items() if p.grad is not None}


def _laid_out_like(parameter: Tensor, gradient: Tensor, share: float) -> Tensor:
    if not gradient.is_sparse and gradient.stride() != parameter.stride():
        gradient = torch.empty_like(parameter).copy_(gradient)  # fused optimizers insist
    return gradient if share == 1 else gradient.mul_(share)


def _mean_buffers(pushes: Sequence[Message], tallies: Sequence[StepStats]) -> dict[str, Tensor]:
    """Over the workers that changed each. A counter is the first such worker's."""
    means: dict[str, Tensor] = {}
    examples: dict[str, float] = {}
    for push, tally in zip(pushes, tallies, strict=True):
        for name, value in push["buffers"].items():
            examples[name] = examples.get(name, 0) + tally.examples
            if name not in means:
                means[name] = value
            elif value.is_floating_point():
                means[name].lerp_(value, tally.examples / examples[name])
    return means
