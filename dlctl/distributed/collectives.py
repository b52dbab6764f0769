"""Small collectives over the tasks of one role, without pickle."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from dlctl.model.tensors import as_bytes

_BUNDLE_BYTES = 16 << 20


def all_gather_json(value: Any) -> list[Any]:
    """Every worker's JSON value, by rank."""
    data = json.dumps(value).encode()
    sizes = _counts(len(data))
    own = torch.zeros(max(sizes), dtype=torch.uint8)
    own[: len(data)] = _as_tensor(data)
    padded = [torch.empty_like(own) for _ in sizes]
    dist.all_gather(padded, own)
    return [json.loads(each[:n].numpy().tobytes()) for each, n in zip(padded, sizes, strict=True)]


def gather_bytes(data: bytes) -> list[bytes]:
    """Every worker's bytes at rank 0, and nothing elsewhere."""
    sizes = _counts(len(data))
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
    """For each flag, whether any worker has it set."""
    if dist.get_world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int64)
    dist.all_reduce(votes)
    return votes.bool().tolist()


@torch.no_grad()
def broadcast_tensors(rank: int, tensors: Iterable[torch.Tensor]) -> None:
    """Give these tensors that worker's values. They travel as bytes, as gloo lacks some dtypes."""
    for bundle in _bundles(tensors) if dist.get_world_size() > 1 else ():
        parts = [as_bytes(each) for each in bundle]
        flat = torch.cat(parts)
        dist.broadcast(flat, rank)
        if dist.get_rank() != rank:
            torch.split_with_sizes_copy(flat, [len(part) for part in parts], out=parts)
            for tensor, part in zip(bundle, parts, strict=True):
                if part.data_ptr() != tensor.data_ptr() or not tensor.is_contiguous():
                    tensor.copy_(part.view(tensor.dtype).view(tensor.shape))


def all_reduce_sparse(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a sparse tensor over the workers. NCCL has no sparse all-reduce, so rows are gathered."""
    tensor = tensor.coalesce()
    counts = _counts(len(tensor.values()))

    def gathered(rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(max(1, *counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    indices, values = gathered(tensor.indices().T).T, gathered(tensor.values())
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False).coalesce()


def _bundles(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bundle: list[torch.Tensor] = []
    size = 0
    for tensor in filter(torch.numel, tensors):
        if bundle and (size >= _BUNDLE_BYTES or tensor.device != bundle[0].device):
            yield bundle
            bundle, size = [], 0
        bundle.append(tensor.detach())
        size += tensor.nbytes
    if bundle:
        yield bundle


def _counts(own: int) -> list[int]:
    counts = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    counts[dist.get_rank()] = own
    dist.all_reduce(counts)
    return counts.tolist()


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
