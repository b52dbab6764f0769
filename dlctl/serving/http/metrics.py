"""Collects the Prometheus metrics that `GET /metrics` shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dlctl.serving.batcher import Batcher, BatchReport
from dlctl.serving.http.statistics import Statistics
from dlctl.serving.replica_manager import ReplicaManager

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """The server's Prometheus metrics, together with its Triton statistics."""

    def __init__(self, manager: ReplicaManager[Any]) -> None:
        self.statuses: Counter[int] = Counter({200: 0})
        self._manager, self._registry = manager, CollectorRegistry()
        self.request_seconds = self._histogram(
            "request_seconds", "Duration of successful requests.", _SECONDS_BUCKETS
        )
        self.statistics = Statistics()
        self.gauges: dict[str, tuple[str, Callable[[], float]]] = {}
        """Any further gauges, each with its description and a function that reads it."""
        if isinstance(manager.batcher, Batcher):
            self._batch_rows = self._histogram(
                "batch_rows", "Rows in a batch.", tuple(1 << n for n in range(11))
            )
            manager.batcher.on_batch = self._add_batch
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        manager = self._manager
        yield _labelled_counter("requests", "Inference requests.", "code", self.statuses)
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

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"dlctl_{name}", description, buckets=buckets, registry=self._registry)


def _labelled_counter(name: str, description: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"dlctl_{name}", description, labels=[label])
    for value, count in counts.items():
        family.add_metric([str(value)], count)
    return family
