"""A worker's side of the parameter server: gradients out, weights in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.errors import TrainingError
from dlctl.model.packing import pack, unpack
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors, state_mismatches
from dlctl.spec.cluster.address import TaskName
from dlctl.training.progress import Span
from dlctl.training.strategies.parameter_server.sequencer import Kind, Order, Request
from dlctl.training.strategies.parameter_server.server import PARAMETERS, Connect
from dlctl.training.strategies.parameter_server.shard import Message, names_by_shard


class Client:
    """After each call the model has the newest weights, and `reply` what the first ps said."""

    def __init__(
        self,
        model: nn.Module,
        name: TaskName,
        holders: Sequence[TaskName],
        connect: Connect,
        *,
        gives_weights: bool,
        compressed: bool,
    ) -> None:
        self.reply: Message = {"sums": [0]}
        self._tensors, self._compressed = ModelTensors(model), compressed
        self._shards = names_by_shard(self._tensors, len(holders))
        self._lines = [connect(holder, name, PARAMETERS) for holder in holders]
        self._buffers = self._tensors.buffer_copies()
        own = self._tensors.all()
        self.ask("join", {"tensors": own if gives_weights else {}}, {"names": list(own)})

    @property
    def step(self) -> int:
        return self.reply["sums"][0]

    def ask(
        self,
        kind: Kind,
        tensors: Mapping[str, Mapping[str, Tensor]] | None = None,
        facts: Message | None = None,
        **options: Any,
    ) -> Order:
        """Each ps task gets its own part of `tensors`, and all of `facts`."""
        common = {"request": list(Request(0, kind, self.step, **options)[1:]), **(facts or {})}
        # The first ps task orders the update, so the others should have their parts by then.
        for line, names in reversed(list(zip(self._lines, self._shards, strict=True))):
            parts = {
                key: {name: values[name] for name in names if name in values}
                for key, values in (tensors or {}).items()
            }
            line.send(pack(common | parts))
        replies = [self._take(unpack(line.receive()), kind == "join") for line in self._lines]
        self.reply = replies[0]
        if kind == "leave":
            for line in self._lines:
                line.send(pack(None))
        return Order(*self.reply["order"])

    def push(
        self,
        tally: StepStats,
        rates: Sequence[Message] = (),
        *,
        position: int = 0,
        spans: Sequence[Span] = (),
        pause: bool = False,
    ) -> Order:
        """Send the gradients that are in the parameters, and release them."""
        gradients = {}
        for name, parameter in self._tensors.parameters.items():
            if (gradient := parameter.grad) is not None:
                compress = self._compressed and gradient.is_floating_point()
                gradients[name], parameter.grad = (
                    gradient.bfloat16() if compress else gradient,
                    None,
                )
        changed = self._tensors.changed_buffers(self._buffers)
        buffers = {name: value.detach().clone() for name, value in changed.items()}
        self._tensors.load({name: self._buffers[name] for name in changed})  # it may be dropped
        facts = {
            "tally": [tally.examples, tally.weight, tally.weighted_loss, tally.summed],
            "rates": list(rates),
            "has_gradients": bool(gradients),
            "position": position,
            "spans": list(spans),
        }
        tensors = {"gradients": gradients, "buffers": buffers}
        return self.ask("push", tensors, facts, empty=not tally.examples, pause=pause)

    def replace(self, values: Mapping[str, Tensor]) -> None:
        own = self._tensors.all()
        self.ask("replace", {"tensors": {name: values[name] for name in own}})

    def gradients_are_finite(self) -> bool:
        gradients = (each.grad for each in self._tensors.parameters.values())
        sums = [each.sum(dtype=_wide(each)).abs() for each in gradients if each is not None]
        return not sums or math.isfinite(sum(sums))

    def _take(self, reply: Message, check: bool) -> Message:
        values, own = reply.pop("tensors"), self._tensors.all()
        if check and (wrong := state_mismatches({n: own[n] for n in values if n in own}, values)):
            hint = "build the same model in every task"
            raise TrainingError(f"the first worker's model is another: {wrong[0]}", hint)
        self._tensors.load(values)
        self._buffers |= {n: own[n].detach().clone() for n in values if n in self._buffers}
        return reply


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
