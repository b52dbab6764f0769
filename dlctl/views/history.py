"""All that happened in a run, sorted for the views that look back on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder
from dlctl.records.state import Event

Point = tuple[float, float]


class Span(NamedTuple):
    kind: str
    start: float
    """Seconds since the run began, on the launcher's clock."""
    length: float


class Interval(NamedTuple):
    """The time between two of a task's reports, and its seconds of each kind."""

    start: float
    end: float
    seconds: dict[str, float]


class Fault(NamedTuple):
    time: float
    text: str


class RunHistory:
    def __init__(self, folder: RunFolder) -> None:
        self.hosts: dict[str, str] = {}
        """Of each task."""
        self.curves: dict[str, list[Point]] = defaultdict(list)
        """Each figure, by step."""
        self.memory: dict[str, list[Point]] = defaultdict(list)
        self.spans: dict[str, list[Span]] = defaultdict(list)
        self.stretches: dict[str, list[Interval]] = defaultdict(list)
        self.faults: list[Fault] = []
        self._clocks: dict[str, float] = {}
        self._reported: dict[str, tuple[float, dict[str, float]]] = {}
        reader = EventReader(folder)
        self.state = reader.state
        for event in reader:
            self._take(event, event["time"] - self.state.started_at)

    def _take(self, event: Event, now: float) -> None:
        task = event.get("task", "")
        match event["type"]:
            case "clock":
                self._clocks[event["host"]] = event["offset"] - self.state.started_at
            case "generation":
                self.hosts |= {each["task"]: each["host"] for each in event["tasks"]}
                self._reported.clear()
            case "plan":
                for curve in self.curves.values():
                    curve[:] = [point for point in curve if point[0] <= event["start"]["step"]]
            case "progress" | "metrics" if event["generation"] == self.state.generation:
                for name, value in self._figures(event):
                    curve = self.curves[name]
                    while curve and curve[-1][0] == event["step"]:
                        curve.pop()
                    curve += [] if value is None or abs(value) > 1e300 else [(event["step"], value)]
            case "spans" if event["host"] in self._clocks:
                offset = self._clocks[event["host"]]
                self.spans[task] += [Span(k, start + offset, n) for k, start, n in event["spans"]]
            case "status" if event["host"] in self._clocks:
                now = event["clock"] + self._clocks[event["host"]]
                self.memory[task].append((now, event["peak_bytes"]))
                since, before = self._reported.get(task, (now, {}))
                gained = {k: total - before.get(k, 0) for k, total in event["seconds"].items()}
                if (busy := sum(gained.values())) > 0:
                    self.stretches[task].append(Interval(min(since, now - busy), now, gained))
                self._reported[task] = now, event["seconds"]
            case "fault":
                self.faults.append(Fault(now, event["error"]["message"]))

    def _figures(self, event: Event) -> Iterator[tuple[str, float | None]]:
        if event["type"] == "progress":
            yield "loss", event["loss"]
            yield "examples/s", self.state.examples_per_second
            yield "learning rate", event["learning_rate"]
        elif self.state.reports_run_metrics(event["task"]):
            yield from (each for each in event["values"].items() if each[0] != "loss")
