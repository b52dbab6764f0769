"""A worker's connection to the ps tasks, which sends gradients and receives weights."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from dlctl.data.sampler import Span
from dlctl.errors import TrainingError
from dlctl.model.packing import pack, unpack
from dlctl.model.step_stats import StepStats
from dlctl.model.tensors import ModelTensors, state_mismatches
from dlctl.spec.cluster.address import TaskName
from dlctl.training.strategies.parameter_server.messages import (
    WORKER_CHANNEL,
    Hyperparameters,
    Instruction,
    OpenChannel,
    Reply,
    Request,
    RequestKind,
    WorkerMessage,
)
from dlctl.training.strategies.parameter_server.shard import names_by_shard

_ShardedKey = Literal["tensors", "gradients", "buffers"]
_SHARDED_KEYS: tuple[_ShardedKey, ...] = get_args(_ShardedKey)


class ParameterServerClient:
    """Sends a worker's requests to all ps tasks. After each, the model has the newest weights."""

    reply: Reply
    """The first ps task's last reply."""

    def __init__(
        self,
        model: nn.Module,
        name: TaskName,
        ps_tasks: Sequence[TaskName],
        open_channel: OpenChannel,
        *,
        supplies_weights: bool,
        compressed: bool,
        built_by_ps_tasks: Collection[str] = (),
    ) -> None:
        self._step = 0
        self._tensors, self._compressed = ModelTensors(model), compressed
        self._shards = names_by_shard(self._tensors, len(ps_tasks))
        self._channels = [open_channel(ps_task, name, WORKER_CHANNEL) for ps_task in ps_tasks]
        self._received_buffers = self._tensors.buffer_copies()
        local = self._tensors.all()
        supplied = {name: each for name, each in local.items() if name not in built_by_ps_tasks}
        self.request(
            "join", {"tensors": supplied if supplies_weights else {}, "names": list(local)}
        )

    def request(
        self,
        kind: RequestKind,
        message: WorkerMessage | None = None,
        *,
        until: float = math.inf,
        empty: bool = False,
        wants_sync_point: bool = False,
    ) -> Instruction:
        """Send a request, wait for all replies, and return the sequencer's answer."""
        request = Request(0, kind, self._step, until, empty, wants_sync_point)
        full: WorkerMessage = {"request": list(request[1:])}
        full.update(message or {})
        # The first ps task starts the update, so the others should have their parts by then.
        for channel, names in reversed(list(zip(self._channels, self._shards, strict=True))):
            channel.send(pack(_for_shard(full, names)))
        replies = [self._load(unpack(each.receive()), kind == "join") for each in self._channels]
        self.reply = replies[0]
        self._step = self.reply["progress"][0]
        if kind == "leave":
            for channel in self._channels:
                channel.send(pack(None))
        return Instruction(*self.reply["instruction"])

    def push(
        self,
        stats: StepStats,
        param_groups: Sequence[Hyperparameters] = (),
        *,
        position: int = 0,
        spans: Sequence[Span] = (),
        wants_sync_point: bool = False,
    ) -> Instruction:
        """Send the gradients that are in the parameters, and release them."""
        gradients = {}
        for name, parameter in self._tensors.parameters.items():
            if (gradient := parameter.grad) is not None:
                compress = self._compressed and gradient.is_floating_point()
                gradients[name] = gradient.bfloat16() if compress else gradient
                parameter.grad = None
        changed = self._tensors.changed_buffers(self._received_buffers)
        buffers = {name: value.detach().clone() for name, value in changed.items()}
        # Undo the step's changes to the buffers, because the ps tasks may drop this push.
        self._tensors.load({name: self._received_buffers[name] for name in changed})
        message: WorkerMessage = {
            "stats": (stats.examples, stats.weight, stats.weighted_loss, stats.summed),
            "param_groups": list(param_groups),
            "has_gradients": bool(gradients),
            "position": position,
            "spans": list(spans),
            "gradients": gradients,
            "buffers": buffers,
        }
        return self.request(
            "push", message, empty=not stats.examples, wants_sync_point=wants_sync_point
        )

    def replace(self, values: Mapping[str, Tensor]) -> None:
        """Overwrite the weights on the ps tasks."""
        self.request("replace", {"tensors": {name: values[name] for name in self._tensors.all()}})

    def gradients_are_finite(self) -> bool:
        gradients = (each.grad for each in self._tensors.parameters.values())
        sums = [each.sum(dtype=_sum_dtype(each)).abs() for each in gradients if each is not None]
        return not sums or math.isfinite(sum(sums))

    def _load(self, reply: Reply, check_shapes: bool) -> Reply:
        """Move the reply's tensors into the model."""
        values, reply["tensors"] = reply["tensors"], {}
        local = self._tensors.all()
        if check_shapes:
            unshaped = self._tensors.unshaped_buffers()
            given = {name: value for name, value in values.items() if name not in unshaped}
            if mismatches := state_mismatches({n: local[n] for n in given if n in local}, given):
                problem = f"the first worker's model differs from this one: {mismatches[0]}"
                raise TrainingError(problem, "build the same model in every task")
        self._tensors.load(values)
        self._received_buffers |= {
            name: local[name].detach().clone() for name in values if name in self._received_buffers
        }
        return reply


def _for_shard(message: WorkerMessage, names: Sequence[str]) -> WorkerMessage:
    """Return the message with only the tensors that have these names."""
    part = message.copy()
    for key in _SHARDED_KEYS:
        if key in message:
            values = message[key]
            part[key] = {name: values[name] for name in names if name in values}
    return part


def _sum_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
