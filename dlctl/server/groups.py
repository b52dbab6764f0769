"""Gloo groups made from a store, so that any tasks can form one and a process can hold many.

torch's own `new_group` makes groups only within the one default group, and binds them by the
host's name. This does what it does inside, and so uses names that torch keeps private.
"""

from __future__ import annotations

import itertools
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from dlctl.server.scheduling import threads_that_do_not_preempt

_numbers = itertools.count()
_registry = threading.Lock()


@threads_that_do_not_preempt()
def make_gloo(
    store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
) -> dist.ProcessGroupGloo:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def make_group(
    store: dist.Store, rank: int, global_ranks: list[int], address: str, timeout: timedelta
) -> dist.ProcessGroup:
    backend = make_gloo(store, rank, len(global_ranks), address, timeout)
    group = dist.ProcessGroup(store, rank, len(global_ranks))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
    name = c10d.GroupName(f"dlctl-{next(_numbers)}")
    group._set_group_name(name)
    with _registry:
        c10d._register_pg_in_world(
            group, "gloo", store, name, "cpu:gloo,cuda:gloo", add_to_default_tag=True
        )
        c10d._world.pg_group_ranks[group] = {each: n for n, each in enumerate(global_ranks)}
        # DDP and dist.get_rank(group) want a default group, whichever group they are given.
        if not dist.is_initialized():
            c10d._update_default_pg(group)
    return group


def end_group(group: dist.ProcessGroup) -> None:
    with _registry:
        if group is dist.group.WORLD:
            c10d._update_default_pg(None)  # or torch would end other servers' groups with it
        if group in c10d._world.pg_map:
            dist.destroy_process_group(group)
