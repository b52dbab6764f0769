"""This module makes gloo groups from a store, so that any set of tasks can form one.

torch's `new_group` makes groups only within the one default group, and listens on whatever the
host's name resolves to.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from dlctl import torch_compat

_group_numbers = itertools.count()
_registry_lock = threading.Lock()


@contextlib.contextmanager
def non_preempting_threads() -> Iterator[None]:
    """Give threads started in this block SCHED_BATCH, so that they never preempt another thread.

    Where cores are few, gloo's socket thread would otherwise preempt the thread that holds a lock,
    and then spin on that lock. That costs each collective a millisecond or two.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):  # macOS and sandboxes do not allow it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@non_preempting_threads()
def make_gloo_backend(
    store: dist.Store, rank: int, size: int, address: str, timeout: timedelta
) -> dist.ProcessGroupGloo:
    """Make a bare gloo backend that listens on `address`. torch does not know of it."""
    return torch_compat.gloo_backend(store, rank, size, address, timeout)


def make_group(
    store: dist.Store, rank: int, global_ranks: list[int], address: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Make a gloo group and register it with torch, as the default group if there is none."""
    backend = make_gloo_backend(store, rank, len(global_ranks), address, timeout)
    with _registry_lock:
        name = f"dlctl-{next(_group_numbers)}"
        group = torch_compat.register_gloo_group(backend, store, name, global_ranks)
        # DDP and dist.get_rank(group) want a default group, whichever group they are given.
        if not dist.is_initialized():
            torch_compat.set_default_group(group)
    return group


@non_preempting_threads()
def split_default_group(parts: Sequence[Sequence[int]], timeout: timedelta) -> dist.ProcessGroup:
    """Make a group of each part's ranks, and return this rank's. This is a collective."""
    groups = [dist.new_group(list(ranks), timeout) for ranks in parts]
    return next(g for g, ranks in zip(groups, parts, strict=True) if dist.get_rank() in ranks)


def destroy_group(group: dist.ProcessGroup) -> None:
    with _registry_lock:
        if group is dist.group.WORLD:
            # Destroying the default group would also destroy the groups of other servers.
            torch_compat.set_default_group(None)
        if torch_compat.is_registered(group):
            dist.destroy_process_group(group)
