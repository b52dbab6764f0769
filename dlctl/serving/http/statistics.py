"""Collects what the stats routes show, in the format of Triton's statistics extension."""

from __future__ import annotations

import time
from collections import defaultdict

from dlctl.protocol.frames import JsonObject
from dlctl.serving.batcher import BatchReport
from dlctl.serving.http.request_counts import Duration, RequestTotals


class Statistics:
    """The counts and durations of all batches since the server started."""

    def __init__(self) -> None:
        self._queue, self._model = Duration(), Duration()
        self._batches: defaultdict[int, Duration] = defaultdict(Duration)
        self._last_time = 0.0

    def add_batch(self, batch: BatchReport) -> None:
        self._last_time = time.time()
        self._batches[batch.rows].add(batch.seconds)
        self._queue.add(batch.queue_seconds, batch.requests)
        self._model.add(batch.seconds * batch.jobs, batch.requests)

    def to_json(self, name: str, version: int, requests: RequestTotals) -> JsonObject:
        durations = {
            "success": requests.successes,
            "fail": requests.failures,
            "queue": self._queue,
            "compute_input": requests.decoding,
            "compute_infer": self._model,
            "compute_output": requests.encoding,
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
            "inference_count": requests.rows,
            "execution_count": sum(each.count for each in self._batches.values()),
            "inference_stats": {key: each.to_json() for key, each in durations.items()},
            "batch_stats": batches,
        }
        return {"model_stats": [stats]}
