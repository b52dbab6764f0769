"""This module moves the rows of sharded tensors in and out of checkpoints.

FSDP2 splits each weight by rows, and gives each worker a DTensor that holds its own rows. A
checkpoint records which rows each piece has, so it loads on any number of workers. The functions
here treat an ordinary tensor as one that has all its rows.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlctl import torch_compat
from dlctl.errors import TrainingError


@dataclass
class SavedRows:
    """The rows of one sharded tensor that have been read from a checkpoint."""

    shape: torch.Size
    """The shape of the whole tensor."""
    pieces: list[tuple[int, Tensor]]
    """Each piece, with the number of its first row."""
    may_lack_rows: bool = False
    """True for a frozen weight, of which only the workers whose rows had changed saved any."""

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0][1].dtype


def is_sharded(value: Any) -> bool:
    """Return whether this is a DTensor. Its class is slow to import, and most runs have none."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_split_by_rows(tensor: Any) -> bool:
    """Return whether a DTensor is laid out as FSDP2 lays out a weight."""
    *between_replicas, within_replica = tensor.placements
    return within_replica.is_shard(0) and all(each.is_replicate() for each in between_replicas)


def local_part(tensor: Tensor) -> Tensor:
    """Return the rows that this worker holds. They share the tensor's memory."""
    return torch_compat.local_tensor(tensor) if is_sharded(tensor) else tensor


def shard_rows(rows: int, shard: int, shards: int) -> range:
    """Return the rows of one shard. As in `torch.chunk`, the last may be short or empty."""
    size = math.ceil(rows / shards)
    return range(min(shard * size, rows), min((shard + 1) * size, rows))


def local_rows(tensor: Any) -> range:
    if not is_sharded(tensor):
        return range(tensor.shape[0])
    mesh = tensor.device_mesh
    return shard_rows(tensor.shape[0], mesh.get_coordinate()[-1], mesh.shape[-1])


def has_rows_for(target: Tensor, saved: SavedRows) -> bool:
    wanted = local_rows(target)
    return sum(len(_overlap(wanted, *piece)) for piece in saved.pieces) == len(wanted)


@torch.no_grad()
def copy_saved(target: Tensor, saved: Tensor | SavedRows) -> Tensor:
    """Fill this worker's rows of `target`, and return it. Either side may be sharded or whole."""
    if isinstance(saved, Tensor):
        if not is_sharded(target):
            return target.copy_(saved)
        saved = SavedRows(saved.shape, [(0, saved)])
    wanted, local = local_rows(target), local_part(target)
    if not (saved.may_lack_rows or has_rows_for(target, saved)):
        problem = f"the checkpoint lacks some rows of a tensor of shape {list(saved.shape)}"
        raise TrainingError(problem, "all workers must save the same sharded tensors")
    for first, piece in saved.pieces:
        if rows := _overlap(wanted, first, piece):
            source = piece.narrow(0, rows.start - first, len(rows))
            local.narrow(0, rows.start - wanted.start, len(rows)).copy_(source)
    return target


def merge_rows(value: Any, other: Any) -> None:
    """Add the rows in `other` to those in `value`. Both are nested values from different shards."""
    if isinstance(value, SavedRows):
        value.pieces += other.pieces
    elif isinstance(value, Mapping):
        for key in value.keys() & other.keys():
            merge_rows(value[key], other[key])
    elif isinstance(value, list | tuple | deque):
        for pair in zip(value, other, strict=False):
            merge_rows(*pair)


def _overlap(wanted: range, first: int, piece: Tensor) -> range:
    return range(max(wanted.start, first), min(wanted.stop, first + len(piece)))
