"""This module bounds the metrics that a script reports, however many it writes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .task_events import MetricsEvent

MetricRow = tuple[int, dict[str, float]]
"""A step, and the values that were reported for it."""

MAX_NAMES = 500
MAX_NAME_LENGTH = 200
_MAX_EVENTS = 50


def metrics_events(rows: Sequence[MetricRow]) -> list[MetricsEvent]:
    """Return a bounded number of events. If rows must be merged, each name's last value is kept."""
    events: list[MetricsEvent] = []
    size = math.ceil(len(rows) / _MAX_EVENTS) or 1
    for start in range(0, len(rows), size):
        latest: dict[str, tuple[int, float]] = {}
        for step, values in rows[start : start + size]:
            latest |= {name: (step, value) for name, value in values.items()}
        by_step: dict[int, dict[str, float]] = {}
        for name, (step, value) in latest.items():
            by_step.setdefault(step, {})[name] = value
        events += [
            {"type": "metrics", "source": "script", "step": step, "epoch": 0, "values": values}
            for step, values in by_step.items()
        ]
    return events


class MetricNames:
    """Admits the first MAX_NAMES names of a reasonable length, and no others."""

    def __init__(self) -> None:
        self.has_refused = False
        self._names: set[str] = set()

    def admit(self, name: str) -> bool:
        if len(self._names) < MAX_NAMES and len(name) <= MAX_NAME_LENGTH:
            self._names.add(name)
        self.has_refused |= name not in self._names
        return name in self._names
