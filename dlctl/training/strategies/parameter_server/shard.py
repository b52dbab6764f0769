"""One ps task's share of the model, with its optimizer state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.errors import TrainingError
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors, state_mismatches
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.placement.roles import assign_to_shards
from dlctl.training.strategies.parameter_server.messages import Hyperparameters, WorkerMessage

_SAME_MODEL_HINT = "build the same model in every task"


def names_by_shard(tensors: ModelTensors, shards: int) -> list[list[str]]:
    """Return the names of the tensors that each ps task holds."""
    return assign_to_shards({name: tensor.nbytes for name, tensor in tensors.all().items()}, shards)


def hyperparameters_of(group: Mapping[str, Any]) -> Hyperparameters:
    """Return the values in a parameter group that a scheduler may change."""
    numbers = {k: v for k, v in group.items() if type(v) in (int, float) or k == "betas"}
    return numbers | ({"lr": float(group["lr"])} if isinstance(group.get("lr"), Tensor) else {})


class Shard:
    """The tensors that one ps task holds. Versions let it send a worker only what has changed."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.tensors = ModelTensors(model)
        self.optimizer = optimizer
        self.version = 0
        self._versions: dict[str, int] = {}
        """For each tensor of this shard, the version in which it last changed."""

    def mark_changed(self, names: Iterable[str]) -> None:
        """Record that these tensors belong to this shard, and have values that workers lack."""
        self.version += 1
        self._versions |= dict.fromkeys(names, self.version)

    def hold_as_built(self, names: Iterable[str]) -> None:
        """Record that these tensors belong to this shard, and that workers have built the same."""
        self._versions = dict.fromkeys(names, 0) | self._versions

    def replace(self, values: Mapping[str, Tensor], sender: TaskName) -> None:
        local = self.tensors.all()
        if mismatches := state_mismatches({n: local[n] for n in values if n in local}, values):
            problem = f"the model of {sender} differs from the ps task's: {mismatches[0]}"
            raise TrainingError(problem, _SAME_MODEL_HINT)
        self.tensors.load(values)
        self.mark_changed(values)

    def free_other_shards(self) -> None:
        """Free the tensors of other shards, which only the optimizer's factory needed."""
        for name, tensor in self.tensors.all().items():
            if name not in self._versions and not nn.parameter.is_lazy(tensor):
                self.optimizer.state.pop(tensor, None)
                tensor.data = tensor.new_empty(0)

    def changed_since(self, version: int) -> dict[str, Tensor]:
        local = self.tensors.all()
        return {name: local[name] for name, latest in self._versions.items() if latest > version}

    def check_names(self, names: Iterable[str], sender: TaskName) -> None:
        if unmatched := sorted(self.tensors.all().keys() ^ set(names)):
            problem = f"only one of {sender} and the ps task has {unmatched[0]}"
            raise TrainingError(problem, _SAME_MODEL_HINT)

    def combine_gradients(
        self, pushes: Sequence[WorkerMessage], all_stats: Sequence[StepStats]
    ) -> None:
        """Leave the gradient of all these workers' batches, taken as one, in the parameters."""
        total_weight = sum(stats.weight for stats in all_stats)
        for push, stats in zip(pushes, all_stats, strict=True):
            for name, gradient in push["gradients"].items():
                parameter = self.tensors.parameters[name]
                share = 1 if stats.summed else stats.weight / total_weight
                gradient = gradient.to(parameter.device, parameter.dtype)
                if parameter.grad is not None:
                    parameter.grad.add_(gradient, alpha=share)
                else:
                    parameter.grad = _first_gradient(parameter, gradient, share)

    def squared_gradient_norm(self) -> float:
        dense = [g.coalesce().values() if g.is_sparse else g for g in self._gradients().values()]
        return float(nn.utils.get_total_norm(dense)) ** 2

    @torch.no_grad()
    def optimizer_step(
        self, pushes: Sequence[WorkerMessage], all_stats: Sequence[StepStats], scale: float
    ) -> None:
        """Scale and apply the combined gradients, and average the workers' buffers."""
        gradients = self._gradients()
        if scale != 1:
            for gradient in gradients.values():
                gradient.mul_(scale)
        # The scheduler runs on the workers, where hooks can see and change its values.
        for index, group in enumerate(pushes[0]["param_groups"]):
            names = group.pop("params", ())
            if index == len(self.optimizer.param_groups):  # A hook has added this group.
                added = [self.tensors.parameters[name] for name in names]
                self.optimizer.add_param_group({"params": added})
            self.optimizer.param_groups[index].update(group)
        if gradients:
            self.optimizer.step()
        for name in gradients:
            self.tensors.parameters[name].grad = None
        buffers = _mean_buffers(pushes, all_stats)
        self.tensors.load(buffers)
        self.mark_changed(gradients | buffers)

    def _gradients(self) -> dict[str, Tensor]:
        return {n: p.grad for n, p in self.tensors.parameters.items() if p.grad is not None}


def _first_gradient(parameter: Tensor, gradient: Tensor, share: float) -> Tensor:
    """Return the scaled gradient with the parameter's strides, which fused optimizers need."""
    if not gradient.is_sparse and gradient.stride() != parameter.stride():
        gradient = torch.empty_like(parameter).copy_(gradient)
    return gradient if share == 1 else gradient.mul_(share)


def _mean_buffers(
    pushes: Sequence[WorkerMessage], all_stats: Sequence[StepStats]
) -> dict[str, Tensor]:
    """Average each buffer over the workers that changed it, and gave it the first one's shape.

    An integer buffer is the first worker's.
    """
    means: dict[str, Tensor] = {}
    examples: dict[str, float] = {}
    for push, stats in zip(pushes, all_stats, strict=True):
        for name, value in push["buffers"].items():
            if name not in means:
                means[name], examples[name] = value, stats.examples
            elif value.is_floating_point() and value.shape == means[name].shape:
                examples[name] += stats.examples
                means[name].lerp_(value, stats.examples / examples[name])
    return means
