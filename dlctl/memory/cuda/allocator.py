"""Replays a trace through the rules of torch's CUDA caching allocator."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dlctl.memory.trace.step_trace import UPDATE, Trace

_MIB = 1 << 20
_GRAIN = 512
_LARGEST_SMALL = _MIB
_PRECISION = 0.005

Request = tuple[Hashable, int | None]
"""A tensor with the bytes to allocate for it, or with None to free it."""


@dataclass(order=True)
class _Piece:
    size: int
    address: int
    small: bool = field(compare=False)
    free: bool = field(default=False, compare=False)
    before: _Piece | None = field(default=None, compare=False, repr=False)
    after: _Piece | None = field(default=None, compare=False, repr=False)


class OutOfMemory(Exception):
    """A segment does not fit on the GPU, even after the allocator has freed its cache."""


class CachingAllocator:
    """torch's allocator on a GPU that has `capacity` bytes for it.

    When a new segment does not fit, it frees its unused segments and tries again.
    """

    def __init__(self, capacity: float = math.inf) -> None:
        self.reserved_bytes = self.max_reserved_bytes = 0
        self._capacity = capacity
        self._next_address = 0
        self._free: dict[bool, list[_Piece]] = {True: [], False: []}

    def allocate(self, size: int) -> _Piece:
        size = _round_up(size, _GRAIN)
        small = size <= _LARGEST_SMALL
        pool = self._free[small]
        best = bisect.bisect_left(pool, _Piece(size, -1, small))
        piece = pool.pop(best) if best < len(pool) else self._new_segment(size, small)
        piece.free = False
        left = piece.size - size
        if left >= _GRAIN if small else left > _LARGEST_SMALL:
            rest = _Piece(left, piece.address + size, small, True, piece, piece.after)
            if piece.after:
                piece.after.before = rest
            piece.size, piece.after = size, rest
            bisect.insort(pool, rest)
        return piece

    def release(self, piece: _Piece) -> None:
        pool = self._free[piece.small]
        for other in (piece.before, piece.after):
            if other and other.free:
                del pool[bisect.bisect_left(pool, other)]
                first, second = sorted((piece, other), key=lambda each: each.address)
                first.size, first.after = first.size + second.size, second.after
                if second.after:
                    second.after.before = first
                piece = first
        piece.free = True
        bisect.insort(pool, piece)

    def _new_segment(self, size: int, small: bool) -> _Piece:
        segment = 20 * _MIB if _LARGEST_SMALL < size < 10 * _MIB else _round_up(size, 2 * _MIB)
        if self.reserved_bytes + segment > self._capacity:
            self._empty_cache()
        if self.reserved_bytes + segment > self._capacity:
            raise OutOfMemory
        self.reserved_bytes += segment
        self.max_reserved_bytes = max(self.max_reserved_bytes, self.reserved_bytes)
        self._next_address += segment
        return _Piece(segment, self._next_address - segment, small)

    def _empty_cache(self) -> None:
        """Give back the segments that are wholly free. One that holds any tensor must stay."""
        for pool in self._free.values():
            self.reserved_bytes -= sum(p.size for p in pool if not (p.before or p.after))
            pool[:] = [piece for piece in pool if piece.before or piece.after]


class Reserved(NamedTuple):
    """The bytes that the allocator takes from the GPU."""

    least: int
    """On the smallest GPU that was found to run the steps."""
    with_room: int
    """On a GPU that is never full, where the cache is never freed."""


def reserved_bytes(requests: Sequence[Request], peak_bytes: int) -> Reserved:
    """Replay the requests on GPUs of several sizes, to find the smallest that runs them.

    The search starts just above the tensors' peak, where most runs fit, and doubles its steps.
    """
    with_room = replay(requests, math.inf)
    step = precision = max(int(_PRECISION * peak_bytes), 2 * _MIB)
    too_small, enough = peak_bytes, with_room
    while enough - too_small > precision:
        capacity = min(too_small + step, (too_small + enough) // 2)
        try:
            enough = replay(requests, capacity)
        except OutOfMemory:
            too_small, step = capacity, 2 * step
    return Reserved(enough, with_room)


def replay(requests: Sequence[Request], capacity: float) -> int:
    """Return the most that the allocator reserves for these requests, or raise OutOfMemory."""
    allocator = CachingAllocator(capacity)
    held: dict[Hashable, _Piece] = {}
    for owner, size in requests:
        if size is None:
            allocator.release(held.pop(owner))
        else:
            held[owner] = allocator.allocate(size)
    return allocator.max_reserved_bytes


def requests_of(trace: Trace) -> list[Request]:
    """List two steps' requests. The optimizer's state arrives in the first step's update."""
    requests: list[Request] = []
    births: dict[int, list[Request]] = defaultdict(list)
    deaths: dict[int, list[Request]] = defaultdict(list)
    state: list[Request] = []
    for block in trace.device_blocks:
        if block.born >= 0:
            births[block.born].append((block, block.size))
            deaths[max(block.died - 1, block.born)].append((block, None))
        else:
            (state if block.role == "updater_state" else requests).append((block, block.size))
    has_update = any(operator.phase == UPDATE for operator in trace.operators)
    for index, operator in [*enumerate(trace.operators)] * 2:
        if operator.phase == UPDATE or not has_update:
            requests += state
            state = []
        requests += births.get(index, ())
        if operator.scratch:
            requests += [("scratch", operator.scratch), ("scratch", None)]
        requests += deaths.get(index, ())
    return requests


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain
