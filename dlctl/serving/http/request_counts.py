"""Counts the requests that an HTTP process has answered, in memory that others can read."""

from __future__ import annotations

import bisect
import itertools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

from dlctl.protocol.frames import JsonObject

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
# The memory is an array of floats. It has a count for each status, the sums, and then the buckets.
_STATUSES = 600
_ROWS, _SECONDS, _DECODING, _ENCODING, _FAILED_SECONDS, _BUCKETS = range(_STATUSES, _STATUSES + 6)
MEMORY_BYTES = 8 * (_BUCKETS + len(SECONDS_BUCKETS) + 1)


@dataclass(slots=True)
class Duration:
    """How often something happened, and how long it took in all."""

    count: int = 0
    seconds: float = 0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds

    def to_json(self) -> JsonObject:
        return {"count": self.count, "ns": round(self.seconds * 1e9)}


class RequestCounts:
    """One process's counts of inference requests. Only that process writes to them."""

    def __init__(self, shared: mmap.mmap | None = None) -> None:
        self.values = memoryview(shared or bytearray(MEMORY_BYTES)).cast("d")

    def add_status(self, status: int, seconds: float) -> None:
        self.values[status] += 1
        if status != 200:
            self.values[_FAILED_SECONDS] += seconds

    def add_success(
        self, seconds: float, rows: int = 0, decoding: float = 0, encoding: float = 0
    ) -> None:
        """Count a request that took `seconds`, including the seconds of decoding and encoding."""
        values = self.values
        values[_BUCKETS + bisect.bisect_left(SECONDS_BUCKETS, seconds)] += 1
        values[_ROWS] += rows
        values[_SECONDS] += seconds
        values[_DECODING] += decoding
        values[_ENCODING] += encoding


class RequestTotals:
    """The sum of all processes' counts at one moment."""

    def __init__(self, counts: Sequence[RequestCounts]) -> None:
        sums = list(map(sum, zip(*(each.values for each in counts), strict=True)))
        self.statuses = {200: 0} | {code: int(n) for code, n in enumerate(sums[:_STATUSES]) if n}
        self.cumulative_buckets = list(itertools.accumulate(sums[_BUCKETS:]))
        self.rows, successes = int(sums[_ROWS]), int(self.cumulative_buckets[-1])
        self.successes = Duration(successes, sums[_SECONDS])
        self.decoding = Duration(successes, sums[_DECODING])
        self.encoding = Duration(successes, sums[_ENCODING])
        failures = sum(self.statuses.values()) - self.statuses[200]
        self.failures = Duration(failures, sums[_FAILED_SECONDS])
