"""Sums tensors over the workers in levels, so that less data crosses between hosts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dlctl.training.runtime.task import PEER_TIMEOUT

Key = TypeVar("Key")


def can_be_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def reduction_levels(hosts: Sequence[str], depth: int) -> list[list[list[int]]]:
    """Return the groups of ranks at each level of the tree, from the bottom up.

    `hosts` has the host of each rank. The first rank of each group takes part in the next level.
    """
    levels, ranks = [], list(range(len(hosts)))
    for levels_left in range(depth, 1, -1):
        if levels_left == depth:
            by_host = defaultdict(list)
            for rank in ranks:
                by_host[hosts[rank]].append(rank)
            groups = list(by_host.values())
        else:
            width = max(2, math.ceil(len(ranks) ** (1 / levels_left)))
            groups = [ranks[start : start + width] for start in range(0, len(ranks), width)]
        if len(groups) == 1:
            break
        if len(groups) < len(ranks):
            levels.append(groups)
        ranks = [group[0] for group in groups]
    return [*levels, [ranks]]


class HierarchicalReducer:
    """An all-reduce that sums within each host first. Creating one is a collective.

    `hosts` has the host of each rank. Under sharding, `holders` lists the ranks that hold each
    shard, and a sum is over those alone.
    """

    def __init__(
        self,
        hosts: Sequence[str],
        depth: int,
        device: torch.device,
        holders: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.device = device
        for members in holders or [range(len(hosts))]:
            *lower, [top] = [
                [[members[position] for position in group] for group in level]
                for level in reduction_levels([hosts[rank] for rank in members], depth)
            ]
            groups = [new_group(ranks) for level in lower for ranks in level if len(ranks) > 1]
            top_group = dist.group.WORLD if len(top) == len(hosts) else new_group(top)
            if dist.get_rank() in members:
                self.ranks = list(members)
                """The workers that each sum is over."""
                self._lower_groups = [group for group in groups if group]
                self._top_group = top_group

    def sum_many(
        self,
        templates: Mapping[Key, Tensor],
        write_local_term: Callable[[Key, Tensor], object],
        compressed: bool = False,
    ) -> Iterator[tuple[Key, Tensor]]:
        """Yield each key with its sum over the workers, using one flat buffer for each dtype.

        `templates` gives the shapes and dtypes, and must have the same keys on all workers.
        `write_local_term` fills in this worker's term of a sum.
        """
        by_dtype = defaultdict(list)
        for key, tensor in templates.items():
            by_dtype[torch.promote_types(tensor.dtype, torch.float32)].append(key)
        for dtype, keys in by_dtype.items():
            sizes = [templates[key].numel() for key in keys]
            flat = torch.empty(sum(sizes), dtype=dtype, device=self.device)
            parts = {
                key: part.view(templates[key].shape)
                for key, part in zip(keys, flat.split(sizes), strict=True)
            }
            for key, part in parts.items():
                write_local_term(key, part)
            real = torch.view_as_real(flat) if flat.is_complex() else flat
            sent = real.bfloat16() if compressed else real
            self._sum_in_place(sent)
            real.copy_(sent)
            del sent
            yield from parts.items()

    def _sum_in_place(self, tensor: Tensor) -> None:
        """Reduce up the tree and broadcast down it, so that all workers get the same bits."""
        for group in self._lower_groups:
            dist.reduce(tensor, group=group, group_dst=0)
        if self._top_group:
            dist.all_reduce(tensor, group=self._top_group)
        for group in reversed(self._lower_groups):
            dist.broadcast(tensor, group=group, group_src=0)


def new_group(ranks: list[int]) -> dist.ProcessGroup | None:
    """Create a process group, and return it only if this worker is a member."""
    group = dist.new_group(ranks, PEER_TIMEOUT)
    return group if dist.get_rank() in ranks else None
