"""This module collects a run's events into the series that its report and its trace show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dlctl.protocol.events import Event
from dlctl.protocol.task_events import MetricsEvent, ProgressEvent, StatusEvent
from dlctl.records.event_log import EventReader
from dlctl.records.folder import RunFolder

Point = tuple[float, float]


class Span(NamedTuple):
    """This is a period that a task spent on one kind of work, such as compute."""

    kind: str
    start: float
    """Seconds since the run began, on the launcher's clock."""
    length: float


class Interval(NamedTuple):
    """This is the time between two status events of a task, with the seconds of each kind."""

    start: float
    end: float
    seconds: dict[str, float]


class Fault(NamedTuple):
    """This is a failure during the run, with the seconds since the run began."""

    time: float
    text: str


class RunHistory:
    """This reads all of a run's events, and groups them by metric and by task."""

    def __init__(self, folder: RunFolder) -> None:
        self.hosts: dict[str, str] = {}
        """The host of each task."""
        self.curves: dict[str, list[Point]] = defaultdict(list)
        """The values of each metric, by step."""
        self.memory: dict[str, list[Point]] = defaultdict(list)
        """The peak memory of each task, by time."""
        self.spans: dict[str, list[Span]] = defaultdict(list)
        self.intervals: dict[str, list[Interval]] = defaultdict(list)
        self.faults: list[Fault] = []
        self._last_status: dict[str, tuple[float, dict[str, float]]] = {}
        reader = EventReader(folder)
        self.state = reader.state
        for event in reader:
            self._add(event, event["time"] - self.state.started_at)

    def _add(self, event: Event, now: float) -> None:
        match event["type"]:
            case "generation":
                self.hosts |= {each["task"]: each["host"] for each in event["tasks"]}
                self._last_status.clear()
            case "plan":  # Steps after the checkpoint that the run resumes from are done again.
                for curve in self.curves.values():
                    curve[:] = [point for point in curve if point[0] <= event["start"]["step"]]
            case "progress" | "metrics" if event["generation"] == self.state.generation:
                for name, value in self._scalars(event):
                    curve = self.curves[name]
                    while curve and curve[-1][0] >= event["step"]:  # A script has gone back.
                        curve.pop()
                    curve += [] if value is None or abs(value) > 1e300 else [(event["step"], value)]
            case "spans" if event["host"] in self.state.clock_offsets:
                offset = self._offset_of(event["host"])
                self.spans[event["task"]] += [
                    Span(kind, start + offset, length) for kind, start, length in event["spans"]
                ]
            case "status" if event["host"] in self.state.clock_offsets:
                self._add_status(event)
            case "fault":
                self.faults.append(Fault(now, event["error"]["message"]))

    def _offset_of(self, host: str) -> float:
        """Return what turns a time on this host's clock into seconds since the run began."""
        return self.state.clock_offsets[host] - self.state.started_at

    def _add_status(self, event: StatusEvent) -> None:
        task, now = event["task"], event["clock"] + self._offset_of(event["host"])
        self.memory[task].append((now, event["peak_bytes"]))
        since, before = self._last_status.get(task, (now, {}))
        gained = {kind: total - before.get(kind, 0) for kind, total in event["seconds"].items()}
        if (busy := sum(gained.values())) > 0:
            self.intervals[task].append(Interval(min(since, now - busy), now, gained))
        self._last_status[task] = now, event["seconds"]

    def _scalars(self, event: ProgressEvent | MetricsEvent) -> Iterator[tuple[str, float | None]]:
        if event["type"] == "metrics":
            values = self.state.run_metrics_in(event).items()
            yield from (each for each in values if self.state.script or each[0] != "loss")
        elif self.state.script:
            yield "steps/s", self.state.steps_per_second
        else:
            yield "loss", event["loss"]
            yield "examples/s", self.state.examples_per_second
            yield "learning rate", event["learning_rate"]
