"""Sums a small model's gradients over CPU workers, with one all-reduce and without DDP.

DDP hides its all-reduce behind the backward pass only if the gradients fill several buckets. With
one bucket it hides nothing, and its search for unused parameters, its second collective and its
copies are a large part of a quick step.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

BUCKET_MEBIBYTES = 25


def fits_one_buffer(parameters: Sequence[nn.Parameter]) -> bool:
    is_plain = all(p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in parameters)
    return is_plain and sum(each.nbytes for each in parameters) <= BUCKET_MEBIBYTES << 20


@torch.no_grad()
def all_reduce_gradients(parameters: Sequence[nn.Parameter], sums: Tensor) -> list[float]:
    """Replace the gradients with their means over the workers, and return the totals of `sums`.

    A parameter that no worker has used keeps no gradient, so that the optimizer skips it.
    """
    sizes, workers = [each.numel() for each in parameters], dist.get_world_size()
    flat = torch.empty(sum(sizes) + len(sizes) + len(sums), dtype=torch.float32)
    *parts, counts = flat.split([*sizes, len(sizes) + len(sums)])
    for parameter, part in zip(parameters, parts, strict=True):
        if parameter.grad is None:
            part.zero_()
        else:
            torch.mul(parameter.grad.to_dense(), 1 / workers, out=part.view_as(parameter))
    torch.cat([torch.tensor([each.grad is not None for each in parameters]), sums], out=counts)
    dist.all_reduce(flat)
    totals = counts.tolist()
    for parameter, part, users in zip(parameters, parts, totals, strict=False):
        parameter.grad = part.view_as(parameter) if users else None
    return totals[len(sizes) :]
