"""Reads a run's events back."""

from __future__ import annotations

import json
from collections.abc import Iterator

from dlctl.records.folder import RunFolder
from dlctl.records.state import Event, RunState


class EventReader:
    """Each pass gives the events that are new since the last."""

    def __init__(self, folder: RunFolder) -> None:
        self.state = RunState(folder.path)
        self.offset = 0
        """The end of the last whole line."""
        self._path = folder.events

    def __iter__(self) -> Iterator[Event]:
        with self._path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):  # still being written, or torn by a crash
                    return
                self.offset += len(line)
                try:
                    event = json.loads(line)
                    self.state.apply(event)
                except (ValueError, LookupError, TypeError, AttributeError):
                    continue
                yield event


def read_state(folder: RunFolder) -> RunState:
    reader = EventReader(folder)
    for _ in reader:
        pass
    return reader.state
