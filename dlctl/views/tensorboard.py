"""This module writes a run's metrics to a TensorBoard event file as the run goes.

No ready-made writer suits the launcher: torch's and tensorboardX's import torch, and the
`tensorboard` package installs gRPC, Pillow and a web server. So protobuf encodes the events and
google-crc32c checksums them. Both are imported on first use, to keep the launcher's start fast.
"""

from __future__ import annotations

import functools
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlctl.protocol.events import Event, MetricsEvent, ProgressEvent
from dlctl.records.state import RunState

# These are the fields of TensorFlow's event.proto and summary.proto that a scalar needs.
_SCHEMA = """
name: "event.proto"
message_type {
  name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "file_version" number: 3 type: TYPE_STRING }
  field { name: "summary" number: 5 type: TYPE_MESSAGE type_name: ".Summary" }
}
message_type {
  name: "Summary"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Value" }
}
message_type {
  name: "Value"
  field { name: "tag" number: 1 type: TYPE_BYTES }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
}
"""
_CRC_MASK_DELTA = 0xA282EAD8


class TensorBoardWriter:
    """This event listener appends the scalars of each event to a new file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.dlctl"

    def __call__(self, event: Event, state: RunState) -> None:
        if event["type"] != "progress" and event["type"] != "metrics":
            return
        values = [
            {"tag": tag.encode(errors="replace"), "simple_value": value}
            for tag, value in _scalars(event, state)
            if value is not None
        ]
        if not values:
            return
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            if not file.tell():
                file.write(_record(wall_time=event["time"], file_version="brain.Event:2"))
            file.write(
                _record(wall_time=event["time"], step=event["step"], summary={"value": values})
            )


def _scalars(
    event: ProgressEvent | MetricsEvent, state: RunState
) -> Iterator[tuple[str, float | None]]:
    if event["type"] == "progress":
        yield "loss", event["loss"]
        yield "learning_rate", event["learning_rate"]
        yield "examples_per_second", state.examples_per_second
    else:
        suffix = "" if state.reports_run_metrics(event["task"]) else f"/{event['task']}"
        for name, value in event["values"].items():
            is_epoch_loss = name == "loss" and event["source"] == "epoch"
            yield ("epoch_loss" if is_epoch_loss else name) + suffix, value


def _record(**fields: Any) -> bytes:
    """Encode one TensorFlow Event as a TFRecord: its length and its data, each with a checksum."""
    data = _event_class()(**fields).SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc32c(length) + data + _masked_crc32c(data)


def _masked_crc32c(data: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) & 0xFFFFFFFF)


@functools.cache
def _event_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Event"]
