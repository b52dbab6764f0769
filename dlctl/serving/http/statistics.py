"""Collects what the stats routes show, in the format of Triton's statistics extension."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass

from dlctl.protocol.frames import JsonObject
from dlctl.serving.batcher import BatchReport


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


class Statistics:
    """The counts and durations of all requests and batches since the server started."""

    def __init__(self) -> None:
        self.failures = Duration()
        self._successes, self._decoding, self._encoding = Duration(), Duration(), Duration()
        self._queue, self._model = Duration(), Duration()
        self._batches: defaultdict[int, Duration] = defaultdict(Duration)
        self._rows, self._last_time = 0, 0.0

    def add_success(self, rows: int, seconds: float, decoding: float, encoding: float) -> None:
        """Count a request that took `seconds`, including the seconds of decoding and encoding."""
        self._rows += rows
        self._successes.add(seconds)
        self._decoding.add(decoding)
        self._encoding.add(encoding)

    def add_batch(self, batch: BatchReport) -> None:
        self._last_time = time.time()
        self._batches[batch.rows].add(batch.seconds)
        self._queue.add(batch.queue_seconds, batch.requests)
        self._model.add(batch.seconds * batch.jobs, batch.requests)

    def to_json(self, name: str, version: int) -> JsonObject:
        durations = {
            "success": self._successes,
            "fail": self.failures,
            "queue": self._queue,
            "compute_input": self._decoding,
            "compute_infer": self._model,
            "compute_output": self._encoding,
        }
        batches = [
            {
                "batch_size": rows,
                # A replica's copies to and from the device are part of compute_infer.
                "compute_input": Duration(each.count).to_json(),
                "compute_infer": each.to_json(),
                "compute_output": Duration(each.count).to_json(),
            }
            for rows, each in sorted(self._batches.items())
        ]
        stats = {
            "name": name,
            "version": str(version),
            "last_inference": int(self._last_time * 1000),
            "inference_count": self._rows,
            "execution_count": sum(each.count for each in self._batches.values()),
            "inference_stats": {key: each.to_json() for key, each in durations.items()},
            "batch_stats": batches,
        }
        return {"model_stats": [stats]}
