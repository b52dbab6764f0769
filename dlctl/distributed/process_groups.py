"""Gloo groups made from a store, so that any tasks can form one and a process can hold many.

torch's own `new_group` makes groups only within the one default group, and binds them by the
host's name.
"""

from __future__ import annotations

import itertools
import threading
from datetime import timedelta

import torch.distributed as dist

from dlctl import torch_compat
from dlctl.distributed.scheduling import non_preempting_threads

_numbers = itertools.count()
_registry = threading.Lock()


@non_preempting_threads()
def make_gloo_backend(
    store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
) -> dist.ProcessGroupGloo:
    return torch_compat.gloo_backend(store, rank, size, address, timeout)


def make_group(
    store: dist.Store, rank: int, global_ranks: list[int], address: str, timeout: timedelta
) -> dist.ProcessGroup:
    backend = make_gloo_backend(store, rank, len(global_ranks), address, timeout)
    with _registry:
        name = f"dlctl-{next(_numbers)}"
        group = torch_compat.register_gloo_group(backend, store, name, global_ranks)
        # DDP and dist.get_rank(group) want a default group, whichever group they are given.
        if not dist.is_initialized():
            torch_compat.set_default_group(group)
    return group


def destroy_group(group: dist.ProcessGroup) -> None:
    with _registry:
        if group is dist.group.WORLD:
            torch_compat.set_default_group(None)  # or torch would end other servers' groups with it
        if torch_compat.is_registered(group):
            dist.destroy_process_group(group)
