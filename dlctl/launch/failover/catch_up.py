"""Reads the events that supervisors on the hosts have recorded, and that the run folder lacks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from dlctl.launch.failover.election import Election, Statuses
from dlctl.launch.failover.quorum import last_term, newest_journal
from dlctl.protocol.events import Event
from dlctl.protocol.session import SpoolOffsets
from dlctl.records.state import RunState


def missed_events(
    election: Election, statuses: Statuses, state: RunState, offsets: dict[str, SpoolOffsets]
) -> Iterator[Event]:
    """Yield the new events of the newest journal. Apply each to `state` before taking the next.

    `offsets` says how far each host's spool has been recorded, and is kept up to date.
    """
    if not (newest := newest_journal(statuses)) or last_term(newest[1]) <= state.launcher_epoch:
        return
    host, head = newest
    for term, size in head["segments"][1:]:
        position = state.journal_offsets.get(term, 0)
        for line in _lines(election.read_segment(host, term, position, size)):
            position += len(line) + 1
            if (event := parse_line(line)) and _is_new(event, state, offsets):
                event["journal"] = term, position
                yield event


def parse_line(line: bytes) -> Event | None:
    """Return a line's event, or None if a power cut has damaged it."""
    try:
        event: Any = json.loads(line)
    except ValueError:
        return None
    return event if isinstance(event, dict) and "type" in event else None  # type: ignore[return-value]


def _is_new(event: Any, state: RunState, offsets: dict[str, SpoolOffsets]) -> bool:
    """Return whether the run folder lacks this event.

    Two supervisors may have read the same task event, and have found the same fault in it.
    """
    if "spool" in event:
        spools, (spool_id, offset) = offsets.setdefault(event["host"], {}), event["spool"]
        if offset <= spools.get(spool_id, 0):
            return False
        spools[spool_id] = offset
    elif event["type"] == "fault":
        return event["error"]["message"] not in state.faults[state.earlier_faults :]
    elif event["type"] == "regrouping":
        return event["why"] != state.restart_reason
    return True


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
