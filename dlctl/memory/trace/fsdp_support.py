"""This module has the two patches that let a trace run FSDP2 and its DTensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from dlctl.memory.ops.dispatch import let_subclasses_go_first, paused


@contextlib.contextmanager
def observing_resizes(on_resize: Callable[[Any, int], None]) -> Iterator[None]:
    """Call `on_resize` with the storage and its new size whenever Python code resizes one.

    FSDP2 frees and refills gathered weights in this way, with no operator. An unbacked storage
    cannot be resized, so it only reports its new size from then on.
    """
    resize, size = torch.UntypedStorage.resize_, torch.UntypedStorage.size

    def observed_resize(storage: Any, nbytes: int) -> Any:
        if storage.resizable():
            resize(storage, nbytes)
        else:
            storage._dlctl_size = nbytes
        on_resize(storage, nbytes)
        return storage

    def reported_size(storage: Any) -> int:
        return getattr(storage, "_dlctl_size", size(storage))

    with patch.multiple(torch.UntypedStorage, resize_=observed_resize, size=reported_size):
        yield


@contextlib.contextmanager
def tracing_dtensors() -> Iterator[None]:
    """Intercept what DTensors do to their local parts, but not how they work out shapes."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    let_subclasses_go_first()
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def unseen(*args: Any) -> Any:
        with paused():
            return propagate(*args)

    with patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unseen):
        yield
