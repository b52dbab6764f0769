"""Listens to torch's CPU allocator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_MARK = "dlctl::mark"


class Allocations:
    changes: list[int]
    """Sizes in order: positive when allocated, negative when freed."""
    marked = 0

    def mark(self) -> None:
        """Only what comes after this counts for the peak."""
        with torch.autograd.profiler.record_function(_MARK):
            pass

    @property
    def peak_bytes(self) -> int:
        return max(list(accumulate(self.changes, initial=0))[self.marked :])


@contextlib.contextmanager
def record_allocations() -> Iterator[Allocations]:
    """The result is filled in when the block ends."""
    heard = Allocations()
    # The legacy profiler starts in microseconds, and prints nothing.
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield heard
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    heard.changes = []
    for event in max(threads, key=len):
        if str(event.kind()) == "memory_alloc":
            heard.changes.append(event.cpu_memory_usage())
        elif event.name() == _MARK:
            heard.marked = len(heard.changes)
