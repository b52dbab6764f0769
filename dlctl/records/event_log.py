"""This module reads events.jsonl, the record of everything that happened in a run."""

from __future__ import annotations

import json
from collections.abc import Iterator

from dlctl.protocol.events import Event
from dlctl.records.folder import RunFolder
from dlctl.records.state import RunState


class EventReader:
    """This iterates over a run's events, and keeps `state` up to date as it goes.

    Each iteration yields the events that were added since the last. Damaged lines are skipped.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.state = RunState(folder.path)
        self.offset = 0
        """The file offset just after the last complete line."""
        self._path = folder.events

    def __iter__(self) -> Iterator[Event]:
        with self._path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):  # It is still being written, or a crash cut it short.
                    return
                self.offset += len(line)
                try:
                    event: Event = json.loads(line)
                    self.state.apply(event)
                except (ValueError, LookupError, TypeError, AttributeError):
                    continue
                yield event


def read_state(folder: RunFolder) -> RunState:
    """Return the run's state after all the events that have been recorded."""
    reader = EventReader(folder)
    for _ in reader:
        pass
    return reader.state
