"""Sums a tensor over the workers, in levels so that less of it crosses between hosts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from dlctl.training.runtime.task import PEER_TIMEOUT


def reduction_levels(hosts: Sequence[str], depth: int) -> list[list[list[int]]]:
    """For each level from the bottom, its groups of ranks. A group's first goes on to the next."""
    levels, ranks = [], list(range(len(hosts)))
    for left in range(depth, 1, -1):
        if left == depth:
            by_host = defaultdict(list)
            for rank in ranks:
                by_host[hosts[rank]].append(rank)
            groups = list(by_host.values())
        else:
            width = max(2, math.ceil(len(ranks) ** (1 / left)))
            groups = [ranks[start : start + width] for start in range(0, len(ranks), width)]
        if len(groups) == 1:
            break
        if len(groups) < len(ranks):
            levels.append(groups)
        ranks = [group[0] for group in groups]
    return [*levels, [ranks]]


class Tree:
    """Making one is a collective."""

    def __init__(self, hosts: Sequence[str], depth: int) -> None:
        *lower, [top] = reduction_levels(hosts, depth)
        made = [_group(ranks) for level in lower for ranks in level if len(ranks) > 1]
        self._lower = [group for group in made if group]
        self._top = _group(top) if lower else dist.group.WORLD

    def sum(self, tensor: Tensor) -> None:
        """In place. All workers get the same bits."""
        for group in self._lower:
            dist.reduce(tensor, group=group, group_dst=0)
        if self._top:
            dist.all_reduce(tensor, group=self._top)
        for group in reversed(self._lower):
            dist.broadcast(tensor, group=group, group_src=0)


def _group(ranks: list[int]) -> dist.ProcessGroup | None:
    group = dist.new_group(ranks, PEER_TIMEOUT)
    return group if dist.get_rank() in ranks else None
