"""The model as it was when the round began, and its move to the workers' mean."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dlctl.distributed.collectives import broadcast_tensors
from dlctl.errors import TrainingError
from dlctl.model.tensors import ModelTensors
from dlctl.spec.run.strategy import StrategySettings
from dlctl.training.strategies.averaging.flat import can_be_averaged, sum_over_workers
from dlctl.training.strategies.averaging.reduce import Tree
from dlctl.training.worker_state import NOT_FINITE_HINT


class Anchor:
    """Changes are averaged and not values, so that bf16 rounds only what is small.

    Tensors that no worker changed, as frozen ones, are neither copied nor sent.
    """

    def __init__(
        self, tensors: ModelTensors, settings: StrategySettings, tree: Tree, device: torch.device
    ) -> None:
        self.values = tensors.buffer_copies()
        self.momentum: dict[str, Tensor] = {}
        self._tensors, self._settings = tensors, settings
        self._tree, self._device = tree, device

    def hold_trainable(self) -> None:
        """Before each step, as a hook may have thawed a parameter."""
        for name, parameter in self._tensors.parameters.items():
            if parameter.requires_grad and name not in self.values:
                self.values[name] = parameter.detach().clone()

    def changed(self) -> list[bool]:
        """For each of the model's tensors, whether this worker may have changed it."""
        names = self._tensors.changed_buffers(self.values).keys()
        parameters = [name in self.values for name in self._tensors.parameters]
        return parameters + [name in names for name in self._tensors.buffers()]

    def check_finite(self) -> None:
        own = self._tensors.all()
        for name, before in self.values.items():
            # A sum is the quickest way to look. A mask may have held infinities all along.
            suspect = can_be_averaged(before) and not own[name].sum().isfinite()
            if (
                suspect
                and before.shape == own[name].shape
                and (before.isfinite() & ~own[name].isfinite()).any()
            ):
                raise TrainingError(f"its steps left {name} not finite", NOT_FINITE_HINT)

    @torch.no_grad()
    def mean_changes(
        self, changed: Sequence[bool], shares: Sequence[float], rank: int
    ) -> dict[str, Tensor]:
        """A collective. `changed` is what any worker changed, and `shares` sum to one.

        Counters have no mean: they are set to those of the worker that trained on most.
        """
        own = {
            name: tensor
            for (name, tensor), flag in zip(self._tensors.all().items(), changed, strict=True)
            if flag
        }

        def own_term(name: str, term: Tensor) -> None:
            if name in self.values and shares[rank]:
                term.copy_(own[name]).sub_(self._base(name, own[name])).mul_(shares[rank])
            else:
                term.zero_()

        floats = {name: tensor for name, tensor in own.items() if can_be_averaged(tensor)}
        compressed = self._settings.compression == "bf16" and len(shares) > 1
        changes = dict(sum_over_workers(self._tree, floats, own_term, self._device, compressed))
        counters = {name: tensor for name, tensor in own.items() if name not in floats}
        broadcast_tensors(shares.index(max(shares)), counters.values())
        return changes

    @torch.no_grad()
    def move(self, changes: dict[str, Tensor]) -> None:
        own, outer = self._tensors.all(), self._settings.outer
        for name, change in changes.items():
            if name not in self.values:  # trainable on other workers only
                self.values[name] = own[name].detach().clone()
            if outer and name in self._tensors.parameters:
                if name not in self.momentum:
                    self.momentum[name] = torch.zeros_like(change)
                velocity = self.momentum[name].mul_(outer.momentum).add_(change)
                change.add_(velocity, alpha=outer.momentum).mul_(outer.lr)
            own[name].copy_(change.add_(self._base(name, own[name])))

    @torch.no_grad()
    def follow(self) -> None:
        """The model as it stands is where the next round begins."""
        own = self._tensors.all()
        for name, value in self.values.items():
            if value.shape == own[name].shape:
                value.copy_(own[name])
            else:
                self.values[name] = own[name].detach().clone()

    def _base(self, name: str, now: Tensor) -> Tensor:
        """An observer's buffers begin empty or infinite, from which no change can be measured."""
        before = self.values[name]
        if name in self._tensors.parameters:
            return before
        return before.nan_to_num(0, 0, 0) if before.shape == now.shape else torch.zeros_like(now)
