"""What /metrics shows, in Prometheus's form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dlctl.serving.batcher import BatchReport
from dlctl.serving.http.statistics import Statistics
from dlctl.serving.replica_manager import ReplicaManager

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, engine: ReplicaManager) -> None:
        self.statuses: Counter[int] = Counter({200: 0})
        self._engine, self._registry = engine, CollectorRegistry()
        self.seconds = self._histogram("request_seconds", "Of answered requests.", _SECONDS)
        self.statistics = Statistics()
        self._rows = self._histogram(
            "batch_rows", "Rows in a batch.", tuple(1 << n for n in range(11))
        )
        engine.batcher.on_batch = self._add_batch
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, counts = self._engine, self._engine.counts
        yield _by_label("requests", "Inference requests.", "code", self.statuses)
        results = {result: counts[result] for result in ("updated", "refused")}
        yield _by_label("updates", "Attempts to change the weights.", "result", results)
        yield CounterMetricFamily("dlctl_replicas_lost", "Replicas that were lost.", counts["lost"])
        gauges = {
            "queue_requests": ("Requests that wait.", engine.batcher.queue_length),
            "replicas_ready": ("Replicas that take work.", len(engine.batcher.replicas)),
            "replicas_wanted": ("Replicas that there should be.", len(engine.slots)),
            "model_version": ("The version that is served.", engine.version.number),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"dlctl_{name}", meaning, value)

    def _add_batch(self, batch: BatchReport) -> None:
        self._rows.observe(batch.rows)
        self.statistics.add_batch(batch)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"dlctl_{name}", meaning, buckets=buckets, registry=self._registry)


def _by_label(name: str, meaning: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"dlctl_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([str(value)], count)
    return family
