"""This module has small collectives, mostly over the default group. None of them uses pickle."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from dlctl.model.tensors import as_bytes

_BUCKET_BYTES = 16 << 20


def all_gather_json(value: Any) -> list[Any]:
    """Return every rank's JSON value, in rank order."""
    data = json.dumps(value).encode()
    sizes = _all_gather_int(len(data))
    local = torch.zeros(max(sizes), dtype=torch.uint8)
    local[: len(data)] = _as_tensor(data)
    padded = [torch.empty_like(local) for _ in sizes]
    dist.all_gather(padded, local)
    return [json.loads(each[:n].numpy().tobytes()) for each, n in zip(padded, sizes, strict=True)]


def gather_bytes(data: bytes) -> list[bytes]:
    """Return every rank's bytes on rank 0, and an empty list on the other ranks."""
    sizes = _all_gather_int(len(data))
    if dist.get_rank() != 0:
        dist.send(_as_tensor(data), 0)
        return []
    parts = [data]
    for rank, size in enumerate(sizes[1:], 1):
        part = torch.empty(size, dtype=torch.uint8)
        dist.recv(part, rank)
        parts.append(part.numpy().tobytes())
    return parts


def any_rank(*flags: bool) -> list[bool]:
    """Return, for each flag, whether any rank has it set."""
    if dist.get_world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int64)
    dist.all_reduce(votes)
    return votes.bool().tolist()


@torch.no_grad()
def broadcast_tensors(
    rank: int, tensors: Iterable[torch.Tensor], group: dist.ProcessGroup | None = None
) -> None:
    """Overwrite tensors with that rank's values. They go as bytes, as gloo lacks some dtypes."""
    for bucket in _buckets(tensors) if dist.get_world_size(group) > 1 else ():
        parts = [as_bytes(each) for each in bucket]
        flat = torch.cat(parts)
        dist.broadcast(flat, rank, group)
        if dist.get_rank() != rank:
            torch.split_with_sizes_copy(flat, [len(part) for part in parts], out=parts)
            for tensor, part in zip(bucket, parts, strict=True):
                if part.data_ptr() != tensor.data_ptr() or not tensor.is_contiguous():
                    tensor.copy_(part.view(tensor.dtype).view(tensor.shape))


def all_reduce_sparse(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a sparse tensor over the workers. NCCL has no sparse all-reduce, so rows are gathered."""
    tensor = tensor.coalesce()
    counts = _all_gather_int(len(tensor.values()))

    def gathered(rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    indices, values = gathered(tensor.indices().T).T, gathered(tensor.values())
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False).coalesce()


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in filter(torch.numel, tensors):
        if bucket and (size >= _BUCKET_BYTES or tensor.device != bucket[0].device):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor.detach())
        size += tensor.nbytes
    if bucket:
        yield bucket


def _all_gather_int(local: int) -> list[int]:
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    counts[dist.get_rank()] = local
    dist.all_reduce(counts)
    return counts.tolist()


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
