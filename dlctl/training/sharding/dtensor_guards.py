"""Turns two uses of a DTensor that silently go wrong into errors.

Optimizers and hooks that were written for whole weights often have both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dlctl.errors import TrainingError


class ShardedTensorError(TrainingError):
    """User code has treated a sharded tensor as a whole one."""


@functools.cache
def guard_dtensors() -> None:
    """Change the DTensor class, for the rest of this process."""
    from torch.distributed.tensor import DTensor

    data: Any = Tensor.data
    DTensor.data = property(data.__get__, _refuse_assignment)  # type: ignore[assignment]
    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, _refusing_partial_values(getattr(DTensor, name)))


def _refuse_assignment(tensor: Tensor, value: Tensor) -> None:
    raise ShardedTensorError(
        "assigning to .data has no effect on a sharded tensor",
        "change it in place, as with .data.copy_(value)",
    )


def _refusing_partial_values(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(tensor: Any) -> Any:
        if any(each.is_partial() for each in tensor.placements):
            raise ShardedTensorError(
                "a norm or sum of a sharded tensor was read, but covers only this worker's rows",
                "call .full_tensor() on it first, on all workers",
            )
        return read(tensor)

    return checked
