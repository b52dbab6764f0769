"""Many tensors summed over the workers as few flat ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from dlctl.training.strategies.averaging.reduce import Tree

Key = TypeVar("Key")


def can_be_averaged(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def sum_over_workers(
    tree: Tree,
    like: Mapping[Key, Tensor],
    fill: Callable[[Key, Tensor], object],
    device: torch.device,
    compressed: bool = False,
) -> Iterator[tuple[Key, Tensor]]:
    """Each key's sum. `fill` writes this worker's term. All workers must give the same keys."""
    by_dtype = defaultdict(list)
    for key, tensor in like.items():
        by_dtype[torch.promote_types(tensor.dtype, torch.float32)].append(key)
    for dtype, keys in by_dtype.items():
        sizes = [like[key].numel() for key in keys]
        flat = torch.empty(sum(sizes), dtype=dtype, device=device)
        parts = {k: p.view(like[k].shape) for k, p in zip(keys, flat.split(sizes), strict=True)}
        for key, part in parts.items():
            fill(key, part)
        real = torch.view_as_real(flat) if flat.is_complex() else flat
        sent = real.bfloat16() if compressed else real
        tree.sum(sent)
        real.copy_(sent)
        del sent
        yield from parts.items()
