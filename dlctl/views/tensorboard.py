"""A run's figures as a TensorBoard event file.

The file is written here, as the libraries that write one import torch, which the launcher does not.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Iterator
from pathlib import Path

from dlctl.protocol.events import Event
from dlctl.records.state import RunState

_CASTAGNOLI, _MASK_DELTA = 0x82F63B78, 0xA282EAD8


class TensorBoardWriter:
    """Watches a run's events."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.dlctl"

    def __call__(self, event: Event, state: RunState) -> None:
        if event["type"] != "progress" and event["type"] != "metrics":
            return
        scalars = [(tag, value) for tag, value in _scalars(event, state) if value is not None]
        if not scalars:
            return
        when = b"\x09" + struct.pack("<d", event["time"])
        values = b"".join(
            _field(1, _field(1, tag.encode(errors="replace")) + b"\x15" + _float32(value))
            for tag, value in scalars
        )
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            if not file.tell():
                file.write(_record(when + _field(3, b"brain.Event:2")))
            file.write(_record(when + b"\x10" + _varint(event["step"]) + _field(5, values)))


def _scalars(event: Event, state: RunState) -> Iterator[tuple[str, float | None]]:
    if event["type"] == "progress":
        yield "loss", event["loss"]
        yield "learning_rate", event["learning_rate"]
        yield "examples_per_second", state.examples_per_second
    elif event["type"] == "metrics":
        own = "" if state.reports_run_metrics(event["task"]) else f"/{event['task']}"
        for name, value in event["values"].items():
            is_epochs = name == "loss" and event["source"] == "epoch"
            yield ("epoch_loss" if is_epochs else name) + own, value


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", value * float("inf"))


def _field(number: int, data: bytes) -> bytes:
    """A length-delimited protobuf field."""
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _masked_crc32c(length) + data + _masked_crc32c(data)


def _masked_crc32c(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ _CASTAGNOLI * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF)
