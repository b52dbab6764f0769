"""Builds a worker's shard of the model, with at most one whole copy in a host's RAM."""

from __future__ import annotations

import gc

import torch
import torch.distributed as dist

from dlctl.model.engine import build_model
from dlctl.spec.run.sharding import Replicas
from dlctl.training.runtime.task import TaskRuntime
from dlctl.training.sharding.groups import ShardGroups
from dlctl.training.sharding.sharded_model import ShardedModel


def replicas_of(runtime: TaskRuntime) -> Replicas | None:
    """Return the workers that hold each copy of the model, or None if the run is not sharded."""
    return runtime.config.sharding.replicas([peer.host for peer in runtime.peers])


def build_sharded_model(runtime: TaskRuntime, replicas: Replicas) -> ShardedModel:
    """Call the model's factory, and keep this worker's rows. This is a collective.

    A host's workers take turns. Building on the meta device would be quicker, but would give other
    random weights than an unsharded run has, and many factories fail there.
    """
    config = runtime.config
    groups = ShardGroups(replicas, runtime.device, not config.strategy.traits.syncs_in_rounds)
    on_host = [rank for rank, peer in enumerate(runtime.peers) if peer.host == runtime.host]
    turn, token = on_host.index(runtime.rank), torch.zeros(1)
    if turn:
        dist.recv(token, on_host[turn - 1])
    sharded = ShardedModel(build_model(config), config, groups, runtime.device)
    gc.collect()  # A cycle may still hold the weights that the factory has loaded.
    if turn + 1 < len(on_host):
        dist.send(token, on_host[turn + 1])
    if not sharded.layers:
        runtime.reporter.warn(
            "sharding found no layers to gather one at a time; name them in sharding.layers"
        )
    return sharded
