"""This module writes a run's metrics to a TensorBoard event file as the run goes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from dlctl.protocol.events import Event
from dlctl.protocol.task_events import MetricsEvent, ProgressEvent
from dlctl.records.state import RunState
from dlctl.views.tfevents import encode_record


class TensorBoardWriter:
    """This event listener appends the scalars of each event to a new file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.dlctl"

    def __call__(self, event: Event, state: RunState) -> None:
        if event["type"] != "progress" and event["type"] != "metrics":
            return
        values = [
            {"tag": tag.encode(errors="replace"), "simple_value": value}
            for tag, value in scalars_of(event, state)
            if value is not None
        ]
        if not values:
            return
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            if not file.tell():
                file.write(encode_record(wall_time=event["time"], file_version="brain.Event:2"))
            file.write(
                encode_record(
                    wall_time=event["time"], step=event["step"], summary={"value": values}
                )
            )


def scalars_of(
    event: ProgressEvent | MetricsEvent, state: RunState
) -> Iterator[tuple[str, float | None]]:
    """Yield an event's values, under the names that TensorBoard and the trackers show."""
    if event["type"] == "progress":
        yield "loss", event["loss"]
        yield "learning_rate", event["learning_rate"]
        yield "examples_per_second", state.examples_per_second
    else:
        suffix = "" if state.run_metrics_in(event) else f"/{event['task']}"
        for name, value in event["values"].items():
            is_epoch_loss = name == "loss" and event["source"] == "epoch"
            yield ("epoch_loss" if is_epoch_loss else name) + suffix, value
