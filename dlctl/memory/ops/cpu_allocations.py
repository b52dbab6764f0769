"""This module records the allocations and frees of torch's CPU allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_MARK = "dlctl::mark"


class AllocationLog:
    """The allocations and frees that happened inside a `record_allocations` block."""

    changes: list[int]
    """The sizes in order. A size is positive for an allocation, and negative for a free."""
    marked = 0

    def mark(self) -> None:
        """Make `peak_bytes` ignore any peak before this point."""
        with torch.autograd.profiler.record_function(_MARK):
            pass

    @property
    def peak_bytes(self) -> int:
        return max(list(accumulate(self.changes, initial=0))[self.marked :])


@contextlib.contextmanager
def record_allocations() -> Iterator[AllocationLog]:
    """Record this block's allocations. The log is filled in when the block ends."""
    allocations = AllocationLog()
    # The legacy profiler starts in microseconds, and prints nothing.
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield allocations
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    allocations.changes = []
    for event in max(threads, key=len):
        if str(event.kind()) == "memory_alloc":
            allocations.changes.append(event.cpu_memory_usage())
        elif event.name() == _MARK:
            allocations.marked = len(allocations.changes)
