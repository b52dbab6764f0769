"""This module keeps the few events that a new supervisor needs, out of all that a run records."""

from __future__ import annotations

from dlctl.protocol.checkpoint_layout import TRAIN_STATE
from dlctl.protocol.events import Event


class EventHistory:
    """This holds a run's events in order. Of the routine ones in between, it keeps the latest."""

    def __init__(self) -> None:
        self._kept: list[Event] = []
        self._latest: dict[tuple[object, ...], Event] = {}
        self._last_generation_at = 0

    def add(self, event: Event) -> list[Event]:
        """Take an event, and return those that are now kept for good."""
        if is_routine(event):
            kind = event["type"], event.get("host"), event.get("part") == TRAIN_STATE
            self._latest.pop(kind, None)
            # Of output, only the place in the host's spool matters.
            self._latest[kind] = {**event, "text": ""} if event["type"] == "output" else event
            return []
        new, self._latest = [*self._latest.values(), event], {}
        self._kept += new
        if event["type"] == "generation":
            self._last_generation_at = len(self._kept) - 1
        return new

    @property
    def all(self) -> list[Event]:
        return [*self._kept, *self.latest]

    @property
    def latest(self) -> list[Event]:
        """These are the routine events since the last one of another kind."""
        return list(self._latest.values())

    @property
    def last_generation(self) -> list[Event]:
        """These are the events from the last `generation` on, without the routine ones."""
        return [each for each in self._kept[self._last_generation_at :] if not is_routine(each)]


def is_routine(event: Event) -> bool:
    """Return whether this is output or a periodic report, on which no decision depends."""
    if event["type"] == "status":
        return event["activity"] != "finished"
    return event["type"] in ("progress", "spans", "metrics", "saved", "output")
