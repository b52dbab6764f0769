"""Turns uses of a DTensor that silently go wrong, or hang, into errors.

Optimizers and hooks that were written for whole weights often have them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def before_gathering(mesh: object, check: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `check` whenever `full_tensor` needs other workers of the mesh."""
    from torch.distributed.tensor import DTensor

    gather = DTensor.full_tensor

    def full_tensor(tensor: DTensor, **options: Any) -> Tensor:
        if tensor.device_mesh == mesh and not all(p.is_replicate() for p in tensor.placements):
            check()
        return gather(tensor, **options)

    DTensor.full_tensor = full_tensor  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        DTensor.full_tensor = gather  # type: ignore[method-assign]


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
