"""The process groups of a sharded run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dlctl.distributed.collectives import broadcast_tensors
from dlctl.distributed.process_groups import split_default_group
from dlctl.spec.run.sharding import Replicas
from dlctl.training.runtime.task import PEER_TIMEOUT


class ShardGroups:
    """This worker's place among the shards and replicas. Creating one is a collective.

    A replica is a set of workers that together hold one whole model. With `replicas_sync`, the
    replicas all-reduce their gradients at each step (hybrid sharding, or HSDP). Without it, each
    replica steps alone, and the strategy averages them.
    """

    def __init__(self, replicas: Replicas, device: torch.device, replicas_sync: bool) -> None:
        rank = dist.get_rank()
        self.replicas = replicas
        [self.replica] = [number for number, ranks in enumerate(replicas) if rank in ranks]
        self.ranks = replicas[self.replica]
        """The workers of this replica."""
        self.shard = self.ranks.index(rank)
        self.holders: list[Sequence[int]] = list(zip(*replicas, strict=True))
        """For each shard, the workers that hold it."""

        self.within_replica = split_default_group(replicas, PEER_TIMEOUT)
        self.between_replicas = None
        if len(replicas) > 1:
            self.between_replicas = split_default_group(self.holders, PEER_TIMEOUT)
        if self.between_replicas and replicas_sync:
            self._step_groups = [self.between_replicas, self.within_replica]
            self.mesh = DeviceMesh.from_group(
                self._step_groups, device.type, replicas, mesh_dim_names=("replicate", "shard")
            )
        else:
            self._step_groups = [self.within_replica]
            self.mesh = DeviceMesh.from_group(self.within_replica, device.type)

    @property
    def step_size(self) -> int:
        """The number of workers that take each step together."""
        return self.mesh.size()

    def sum_over_step(self, tensor: Tensor) -> None:
        """Sum a tensor, in place, over the workers that step together."""
        for group in self._step_groups:
            dist.all_reduce(tensor, group=group)

    def broadcast_over_step(self, tensors: Sequence[Tensor]) -> None:
        """Give the workers that step together the values of the first of them."""
        for group in self._step_groups:
            broadcast_tensors(dist.get_global_rank(group, 0), tensors, group)

    def broadcast_from_first_worker(
        self, whole: Sequence[Tensor], shards: Iterable[Tensor]
    ) -> None:
        """Give all workers rank 0's `whole` tensors, and all replicas the first one's `shards`."""
        broadcast_tensors(self.ranks[0], whole, self.within_replica)
        if self.between_replicas:
            first = self.holders[self.shard][0]
            broadcast_tensors(first, [*whole, *shards], self.between_replicas)
