"""This module simulates torch's CUDA caching allocator, to predict its reserved memory."""

from __future__ import annotations

import bisect
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MIB = 1 << 20
_ALIGNMENT = 512
_LARGEST_SMALL = _MIB
_PRECISION = 0.005

Request = tuple[Hashable, int | None]
"""A key for a tensor, with the bytes to allocate for the tensor or with None to free it."""


@dataclass(order=True)
class _Block:
    """A part of a segment, linked to its neighbours in that segment."""

    size: int
    address: int
    small: bool = field(compare=False)
    free: bool = field(default=False, compare=False)
    previous: _Block | None = field(default=None, compare=False, repr=False)
    next: _Block | None = field(default=None, compare=False, repr=False)


class OutOfMemory(Exception):
    """A segment does not fit on the GPU, even after the allocator has freed its cache."""


class CachingAllocator:
    """A simulation of torch's allocator on a GPU with `capacity` free bytes.

    When a new segment does not fit, the allocator frees its unused segments and tries again.
    """

    def __init__(self, capacity: float = math.inf) -> None:
        self.reserved_bytes = self.max_reserved_bytes = 0
        self._capacity = capacity
        self._next_address = 0
        self._free: dict[bool, list[_Block]] = {True: [], False: []}

    def allocate(self, size: int) -> _Block:
        size = _round_up(size, _ALIGNMENT)
        small = size <= _LARGEST_SMALL
        pool = self._free[small]
        best = bisect.bisect_left(pool, _Block(size, -1, small))
        block = pool.pop(best) if best < len(pool) else self._new_segment(size, small)
        block.free = False
        left = block.size - size
        if left >= _ALIGNMENT if small else left > _LARGEST_SMALL:
            rest = _Block(left, block.address + size, small, True, block, block.next)
            if block.next:
                block.next.previous = rest
            block.size, block.next = size, rest
            bisect.insort(pool, rest)
        return block

    def release(self, block: _Block) -> None:
        pool = self._free[block.small]
        for other in (block.previous, block.next):
            if other and other.free:
                del pool[bisect.bisect_left(pool, other)]
                first, second = sorted((block, other), key=lambda each: each.address)
                first.size, first.next = first.size + second.size, second.next
                if second.next:
                    second.next.previous = first
                block = first
        block.free = True
        bisect.insort(pool, block)

    def _new_segment(self, size: int, small: bool) -> _Block:
        segment = 20 * _MIB if _LARGEST_SMALL < size < 10 * _MIB else _round_up(size, 2 * _MIB)
        if self.reserved_bytes + segment > self._capacity:
            self._empty_cache()
        if self.reserved_bytes + segment > self._capacity:
            raise OutOfMemory
        self.reserved_bytes += segment
        self.max_reserved_bytes = max(self.max_reserved_bytes, self.reserved_bytes)
        self._next_address += segment
        return _Block(segment, self._next_address - segment, small)

    def _empty_cache(self) -> None:
        """Release the segments that are entirely free. One that holds any tensor must stay."""
        for pool in self._free.values():
            self.reserved_bytes -= sum(p.size for p in pool if not (p.previous or p.next))
            pool[:] = [block for block in pool if block.previous or block.next]


class Reserved(NamedTuple):
    """The bytes that the allocator reserves from the GPU."""

    least: int
    """The bytes on the smallest GPU that was found to run the steps."""
    unlimited: int
    """The bytes on a GPU that is never full, where the cache is never freed."""


def reserved_bytes(requests: Sequence[Request], peak_bytes: int) -> Reserved:
    """Replay the requests on GPUs of several sizes, to find the smallest that runs them.

    The search starts just above the tensors' peak, where most runs fit, and doubles its steps.
    """
    unlimited = replay(requests, math.inf)
    step = precision = max(int(_PRECISION * peak_bytes), 2 * _MIB)
    too_small, enough = peak_bytes, unlimited
    while enough - too_small > precision:
        capacity = min(too_small + step, (too_small + enough) // 2)
        try:
            enough = replay(requests, capacity)
        except OutOfMemory:
            too_small, step = capacity, 2 * step
    return Reserved(enough, unlimited)


def replay(requests: Sequence[Request], capacity: float) -> int:
    """Return the most that the allocator reserves for these requests, or raise OutOfMemory."""
    allocator = CachingAllocator(capacity)
    held: dict[Hashable, _Block] = {}
    for tensor, size in requests:
        if size is None:
            allocator.release(held.pop(tensor))
        else:
            held[tensor] = allocator.allocate(size)
    return allocator.max_reserved_bytes


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
