"""This module lets a trace run FSDP2 and its DTensors, and notice what they would get wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from dlctl.memory.ops.dispatch import let_subclasses_go_first, paused
from dlctl.memory.trace.shape_executor import written_tensors
from dlctl.memory.trace.user_errors import current_line
from dlctl.training.sharding.layers import weight_changed_error

_PRODUCTS = ("mm", "addmm", "bmm", "convolution")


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


def checking_gathered_weights(execute: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an executor, so that it refuses to change a gathered weight or to mix up its dtype."""

    def checked(signature: Any, op: Any, args: Any, kwargs: Any, inputs: list[Any]) -> Any:
        name = op.overloadpacket.__name__
        for tensor in written_tensors(op, args, kwargs) if signature else ():
            storage: Any = tensor.untyped_storage()
            if name == "split_with_sizes_copy":  # This is how an all-gather fills the weights.
                storage._dlctl_is_gathered = True
            elif hasattr(storage, "_dlctl_is_gathered"):
                line = current_line()
                raise weight_changed_error(f"a weight, in {line}" if line else "a weight")
        # A real kernel checks this, but the rule that infers its shape does not.
        if name in _PRODUCTS and len({each.dtype for each in inputs}) > 1:
            raise RuntimeError(f"the inputs of {name} must have the same dtype")
        return execute(signature, op, args, kwargs, inputs)

    return checked
