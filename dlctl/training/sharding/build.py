"""Builds a worker's shard of the model, with at most one whole copy in a host's RAM."""

from __future__ import annotations

import gc

import torch
import torch.distributed as dist

from dlctl.model.engine import build_model
from dlctl.model.frozen_weights import Checksums, frozen_checksums
from dlctl.model.rows import copy_saved
from dlctl.model.seeding import seed_everything
from dlctl.spec.run.config import RunConfig
from dlctl.spec.run.sharding import Replicas
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.sharding.groups import ShardGroups
from dlctl.training.sharding.sharded_model import ShardedModel


def replicas_of(runtime: TaskRuntime) -> Replicas | None:
    """Return the workers that hold each copy of the model, or None if the run is not sharded."""
    return runtime.config.sharding.replicas([peer.host for peer in runtime.peers])


def build_sharded_model(
    runtime: TaskRuntime, replicas: Replicas, left_out: Checksums
) -> tuple[ShardedModel, Checksums]:
    """Build the model, and keep this worker's rows. This is a collective.

    A host's workers take turns. Building on the meta device would be quicker, but would give other
    random weights than an unsharded run has, and many factories fail there.
    """
    config = runtime.config
    groups = ShardGroups(replicas, runtime.device, not config.strategy.traits.syncs_in_rounds)
    on_host = [rank for rank, peer in enumerate(runtime.peers) if peer.host == runtime.host]
    turn, token = on_host.index(runtime.rank), torch.zeros(1)
    if config.pretrained:
        import dlctl.hf.model  # noqa: F401  # This takes seconds, and needs no turn.
    if turn:
        dist.recv(token, on_host[turn - 1])
    sharded, checksums = _build_shard(config, groups, runtime.device, left_out)
    gc.collect()  # A cycle may still hold the weights that the factory has loaded.
    if turn + 1 < len(on_host):
        dist.send(token, on_host[turn + 1])
    if not sharded.layers:
        runtime.reporter.warn(
            "sharding found no layers to gather one at a time; name them in sharding.layers"
        )
    return sharded, checksums


def _build_shard(
    config: RunConfig, groups: ShardGroups, device: torch.device, left_out: Checksums
) -> tuple[ShardedModel, Checksums]:
    """Build and shard the model. Of a pretrained model, only this worker's rows are read."""
    weights: dict[str, torch.Tensor] = {}
    if config.pretrained:
        from dlctl.hf.model import build_unfilled

        seed_everything(config.training.seed)
        model, weights = build_unfilled(config)
    else:
        model = build_model(config)
    checksums = frozen_checksums(model, config, left_out)
    sharded = ShardedModel(model, config, groups, device)
    for name in list(weights):
        copy_saved(sharded.parameters[name], weights.pop(name))
    return sharded, checksums
