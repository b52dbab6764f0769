"""`dlctl.ParameterServerTrainer`: the parameter server for a training loop that the user writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from dlctl.distributed.p2p import P2PChannel
from dlctl.distributed.server import Server
from dlctl.errors import DlctlError, SpecError, TrainingError
from dlctl.model.batches import tensors_in, to_device
from dlctl.model.packing import pack, unpack
from dlctl.model.step_function import StepFunction
from dlctl.model.step_stats import NOT_FINITE_HINT, StepStats, check_loss_is_finite
from dlctl.model.tensors import state_mismatches
from dlctl.spec.cluster.address import TaskName
from dlctl.spec.parse.document import Document
from dlctl.spec.parse.validation import validate
from dlctl.spec.placement.roles import check_parameter_server, worker_jobs
from dlctl.spec.run.strategy import PARAMETER_SERVER, StrategySettings
from dlctl.training.strategies.parameter_server.client import ParameterServerClient
from dlctl.training.strategies.parameter_server.server import ParameterServer
from dlctl.training.strategies.parameter_server.shard import Shard


class ParameterServerTrainer:
    """Trains a model on a parameter server, from your own loop.

    Every worker and ps task of the cluster creates one, with the same model and settings. Workers
    then call `feed`, and ps tasks call `run`.

    `optimizer` is an optimizer over the model's parameters, or a function that builds one from
    them. Only the ps tasks use it. You may give `step(model, batch)` in place of `loss`. A task
    waits up to `timeout` seconds for another task.
    """

    def __init__(
        self,
        server: Server,
        model: nn.Module,
        loss: Callable[..., Tensor] | None = None,
        optimizer: torch.optim.Optimizer | Callable[..., torch.optim.Optimizer] | None = None,
        mode: str = "async",
        *,
        step: Callable[..., Any] | None = None,
        max_staleness: int | None = None,
        backup_workers: int = 0,
        compression: str = "none",
        timeout: float = 1800,
    ) -> None:
        given = {
            "kind": PARAMETER_SERVER,
            "mode": mode,
            "max_staleness": max_staleness,
            "backup_workers": backup_workers,
            "compression": compression,
        }
        self._settings = validate(StrategySettings, Document("ParameterServerTrainer", given))
        cluster = server.server_def.cluster
        check_parameter_server(cluster, self._settings)
        self._server, self._model, self._timeout = server, model, timeout
        self._name, self._optimizer = server.server_def.task, optimizer
        self._ps_tasks = list(cluster.tasks("ps"))
        self._workers = list(cluster.tasks(*worker_jobs(cluster)))
        self._client: ParameterServerClient | None = None
        self._has_begun = False
        if self._name in self._ps_tasks:
            return
        if self._name not in self._workers:
            hint = "make a trainer on the chief, worker and ps tasks only"
            raise SpecError(f"{self._name} has no part in a parameter server", hint)
        self._device = next(model.parameters(), torch.empty(0)).device
        loss = loss() if isinstance(loss, type) else loss
        self._step_function = StepFunction(
            None, self._device, loss=loss or nn.CrossEntropyLoss(), custom=step
        )
        self._client = ParameterServerClient(
            model,
            self._name,
            self._ps_tasks,
            self._open_channel,
            supplies_weights=self._name == self._workers[0],
            compressed=self._settings.compression == "bf16",
        )

    @property
    def model(self) -> nn.Module:
        """The model, with the newest weights. On a ps task it has them once `run` returns."""
        if self._client:
            self._client.request("pull")
        return self._model

    def feed(self, batch: Any) -> float:
        """Train on one batch, a tuple `(*inputs, target)` or a mapping. Return its loss.

        The loss is NaN if `step` returns None, which skips the batch.
        """
        client = self._as_worker("feed")
        if not self._has_begun:
            self._has_begun = client.request("begin").may_step
        self._model.zero_grad()
        result = self._step_function(self._model, to_device(batch, self._device))
        if result is None:
            return math.nan
        examples = next((len(each) for each in tensors_in(batch) if each.ndim), 1)
        weight = examples if result.weight is None else float(result.weight)
        loss, stats = float(result.loss.detach()), StepStats(examples, weight, 0, result.summed)
        if weight:
            stats.weighted_loss = loss * (1 if result.summed else weight)
            check_loss_is_finite(stats, stats)
            result.loss.backward()
        if not client.gradients_are_finite():
            raise TrainingError("the gradient is not finite", NOT_FINITE_HINT)
        client.push(stats)
        return loss

    def update_model(self, model: nn.Module | Mapping[str, Tensor]) -> None:
        """Replace the weights on the ps tasks by those of this model or state_dict."""
        client = self._as_worker("update_model")
        values = model.state_dict() if isinstance(model, nn.Module) else model
        if mismatches := state_mismatches(self._model.state_dict(), values):
            raise SpecError(
                f"update_model was given a different model: {mismatches[0]}", *mismatches[1:5]
            )
        client.replace(values)

    def close(self) -> None:
        """Say that this worker has no more batches. The other workers continue without it."""
        client, self._client = self._client, None
        if client:
            client.request("leave")

    def run(self) -> None:
        """Serve this ps task's share of the parameters until every worker has closed."""
        if self._name not in self._ps_tasks:
            raise DlctlError(f"run() is for ps tasks, not {self._name}", "call feed(batch) there")
        shard = Shard(self._model, self._build_optimizer())
        server = ParameterServer(
            shard, self._name, self._ps_tasks, self._workers, self._open_channel, self._settings
        )
        server.run()
        # The first ps task gathers all shards, and then sends the full model to the others.
        for gathering in (True, False):
            for peer in server.peers:
                if gathering == (self._name == self._ps_tasks[0]):
                    shard.replace(unpack(peer.receive()), peer.peer)
                    peer.send(pack(None))
                else:
                    peer.send(pack(shard.changed_since(0)))
                    peer.receive()

    def __enter__(self) -> ParameterServerTrainer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _as_worker(self, method: str) -> ParameterServerClient:
        if self._name in self._ps_tasks:
            raise DlctlError(f"{method}() is for workers, not {self._name}", "call run() there")
        if self._client is None:
            raise DlctlError(f"the trainer of {self._name} is closed", "call close() last")
        return self._client

    def _build_optimizer(self) -> torch.optim.Optimizer:
        if isinstance(self._optimizer, torch.optim.Optimizer):
            optimized = (each for group in self._optimizer.param_groups for each in group["params"])
            if set(self._model.parameters()).isdisjoint(optimized):
                hint = "make it from model.parameters(), or give a function that makes one"
                raise SpecError("the optimizer has none of this model's parameters", hint)
            return self._optimizer
        trainable = [each for each in self._model.parameters() if each.requires_grad]
        return (self._optimizer or torch.optim.AdamW)(trainable)

    def _open_channel(self, first: TaskName, second: TaskName, purpose: str) -> P2PChannel:
        limit = timedelta(seconds=self._timeout)
        return self._server.line(first, second, purpose, timeout=self._timeout, patience=limit)
