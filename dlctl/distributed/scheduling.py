"""Keeps gloo's threads from getting in each other's way where cores are few."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def non_preempting_threads() -> Iterator[None]:
    """Threads started inside take a free core as others do, but push no thread off its own.

    gloo's socket thread would otherwise push off the one that holds the lock it then spins on,
    which costs each collective a millisecond or two.
    """
    with contextlib.ExitStack() as restoring:
        with contextlib.suppress(AttributeError, OSError):  # macOS, or a sandbox
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restoring.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
