"""Collects the Prometheus metrics that `GET /metrics` shows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from dlctl.serving.batcher import Batcher, BatchReport
from dlctl.serving.http.request_counts import SECONDS_BUCKETS, RequestCounts, RequestTotals
from dlctl.serving.http.statistics import Statistics
from dlctl.serving.replica_manager import ReplicaManager


class Metrics(Collector):
    """The server's Prometheus metrics, together with its Triton statistics."""

    def __init__(self, manager: ReplicaManager[Any]) -> None:
        self.counts = RequestCounts()
        self.other_counts: list[RequestCounts] = []
        """The counts of the other HTTP processes."""
        self._manager, self._registry = manager, CollectorRegistry()
        self._created_at = time.time()
        self.statistics = Statistics()
        self.gauges: dict[str, tuple[str, Callable[[], float]]] = {}
        """Any further gauges, each with its description and a function that reads it."""
        if isinstance(manager.batcher, Batcher):
            self._batch_rows = Histogram(
                "dlctl_batch_rows",
                "Rows in a batch.",
                buckets=[1 << n for n in range(11)],
                registry=self._registry,
            )
            manager.batcher.on_batch = self._add_batch
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def totals(self) -> RequestTotals:
        return RequestTotals([self.counts, *self.other_counts])

    def collect(self) -> Iterator[Metric]:
        manager, totals = self._manager, self.totals()
        yield self._request_seconds(totals)
        yield _labelled_counter("requests", "Inference requests.", "code", totals.statuses)
        results = {"updated": manager.updates_applied, "refused": manager.updates_refused}
        yield _labelled_counter("updates", "Attempts to change the weights.", "result", results)
        yield CounterMetricFamily(
            "dlctl_replicas_lost", "Replicas that were lost.", manager.replicas_lost
        )
        gauges = {
            "queue_requests": ("Requests in the queue.", manager.batcher.queue_length),
            "replicas_ready": ("Replicas that take work.", len(manager.batcher.replicas)),
            "replicas_wanted": ("Replicas that should be running.", len(manager.slots)),
            "model_version": ("The version that is served.", manager.version.number),
            **{name: (text, read()) for name, (text, read) in self.gauges.items()},
        }
        for name, (description, value) in gauges.items():
            yield GaugeMetricFamily(f"dlctl_{name}", description, value)

    def _add_batch(self, batch: BatchReport) -> None:
        self._batch_rows.observe(batch.rows)
        self.statistics.add_batch(batch)

    def _request_seconds(self, totals: RequestTotals) -> Metric:
        bounds = [*(str(float(each)) for each in SECONDS_BUCKETS), "+Inf"]
        family = HistogramMetricFamily(
            "dlctl_request_seconds",
            "Duration of successful requests.",
            list(zip(bounds, totals.cumulative_buckets, strict=True)),
            totals.successes.seconds,
        )
        family.add_sample("dlctl_request_seconds_created", {}, self._created_at)
        return family


def _labelled_counter(name: str, description: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"dlctl_{name}", description, labels=[label])
    for value, count in counts.items():
        family.add_metric([str(value)], count)
    return family
