"""This module fakes a process group, so that a model with collectives is traced as one worker."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from dlctl import torch_compat

_BACKEND = "dlctl_trace"


@contextlib.contextmanager
def fake_process_group(workers: int, device: str = "cpu") -> Iterator[None]:
    """Make this process rank 0 of `workers` imaginary workers, until the block ends."""
    FakeProcessGroup.copies_like_gloo = device == "cpu"
    if dist.is_initialized():
        yield
        return
    _register_backend()
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=0, world_size=workers)
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextlib.contextmanager
def faking_every_group(device: str) -> Iterator[None]:
    """Give a script a fake group for each one that it makes, whichever backend it names."""
    FakeProcessGroup.copies_like_gloo = device == "cpu"
    _register_backend()
    c10d: Any = dist.distributed_c10d
    make_group, signature = (
        c10d._new_process_group_helper,
        inspect.signature(c10d._new_process_group_helper),
    )

    def make_fake_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments |= {"backend": dist.Backend(_BACKEND), "device_id": None}
        return make_group(*call.args, **call.kwargs)

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        yield dist.HashStore(), 0, world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])

    initialize = dist.init_process_group

    def without_device(*args: Any, device_id: Any = None, **kwargs: Any) -> None:
        initialize(*args, **kwargs)

    with (
        patch.multiple(c10d, _new_process_group_helper=make_fake_group, rendezvous=rendezvous),
        patch.object(dist, "init_process_group", without_device),
    ):
        yield


@functools.cache
def _register_backend() -> None:
    for alias, name in torch_compat.COLLECTIVE_ALIASES.items():
        setattr(FakeProcessGroup, alias, getattr(FakeProcessGroup, name))
    dist.Backend.register_backend(
        _BACKEND, lambda store, rank, size, timeout: FakeProcessGroup(rank, size), devices=["cpu"]
    )


class FakeProcessGroup(dist.ProcessGroup):
    """A group that answers each collective as if every peer held the same tensors as this process.

    It uses ordinary operators, so the trace sees what is written and can track the taint.
    """

    collectives = 0
    """How many collectives all groups have answered."""
    copies_like_gloo = True
    """Whether to make gloo's temporary copies in FSDP2's two collectives. NCCL makes none."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = ""

    def getBackendName(self) -> str:
        return _BACKEND

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    @torch.no_grad()
    def allreduce(self, tensors: Any, options: Any = None, *more: Any) -> Any:
        if options is None or options.reduceOp == dist.ReduceOp.SUM:
            for tensor in tensors:
                if tensor.dtype != torch.bool:
                    tensor.mul_(self.size())
        return _done(tensors)

    def allgather(self, outputs: Any, inputs: Any, *options: Any) -> Any:
        for gathered, local in zip(outputs, inputs, strict=True):
            for output in gathered:
                _copy(output, local)
        return _done(outputs)

    def all_gather_single(self, output: Any, local: Any, *options: Any) -> Any:
        gathered = torch.empty_like(output) if self.copies_like_gloo else output.detach()
        for part in gathered.view(self.size(), local.numel()).unbind():
            _copy(part, local)
        if self.copies_like_gloo:
            _copy(output, gathered)
        return _done([output])

    def reduce_scatter(self, outputs: Any, inputs: Any, *options: Any) -> Any:
        for output, parts in zip(outputs, inputs, strict=True):
            _copy(output, parts[self.rank()])
        return self.allreduce(outputs, *options)

    def reduce_scatter_single(self, output: Any, combined: Any, *options: Any) -> Any:
        combined = combined.clone() if self.copies_like_gloo else combined
        return self.reduce_scatter([output], [combined.chunk(self.size())], *options)

    def alltoall(self, outputs: Any, inputs: Any, *options: Any) -> Any:
        for output in outputs:
            _copy(output, inputs[self.rank()])
        return _done(outputs)

    def all_to_all_single(self, output: Any, local: Any, *options: Any) -> Any:
        _copy(output, local)
        return _done([output])

    def scatter(self, outputs: Any, inputs: Any, *options: Any) -> Any:
        for output, parts in zip(outputs, inputs, strict=False):
            _copy(output, parts[self.rank()])
        return _done(outputs)

    def gather(self, outputs: Any, inputs: Any, *options: Any) -> Any:
        return self.allgather(outputs, inputs if outputs else [])

    def broadcast(self, *arguments: Any, **options: Any) -> Any:
        return _done([])

    reduce = allreduce_coalesced = allreduce  # type: ignore[assignment]
    barrier = send = recv = broadcast


def _copy(output: Tensor, source: Tensor) -> None:
    """Copy the values, unless the peer's part has another size than this process's."""
    if output.numel() == source.numel():
        output.detach().copy_(source.detach().reshape(output.shape))


def _done(result: Any) -> Any:
    FakeProcessGroup.collectives += 1
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
