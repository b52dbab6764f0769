"""The messages by which supervision passes between the launcher and the hosts.

A few *standby* hosts hold the run's *journal*: the events from which a new supervisor continues.
It is a series of segments, each a file of JSON lines that one supervisor wrote. The first is the
launcher's. The later ones are those of hosts, and hold all that the launcher has yet to record.
"""

from __future__ import annotations

from typing import TypedDict

from .paths import JOURNAL
from .rpc import Call


class JournalHead(TypedDict):
    """Says which bytes make up a copy of the journal, and who may elect the next supervisor."""

    segments: list[tuple[int, int]]
    """The epoch of each segment's supervisor, and the segment's size."""
    standbys: list[list[str]]
    """The standby hosts. While a generation is starting, the old ones and the new ones."""
    peers: dict[str, tuple[str, int]]
    """The address and port of every host's agent."""


class Vote(TypedDict):
    """The newest supervisor that an agent has accepted. It refuses all older ones."""

    term: int
    supervisor: str
    host: str | None
    """The supervisor's host, or None for the launcher."""


class JournalStatus(TypedDict):
    """An agent's answer to a `session.JournalRequest`."""

    vote: Vote | None
    head: JournalHead | None
    port: int | None
    """Where the agent listens for its peers. It is None unless the host is provisioned."""
    is_supervised: bool
    """Whether the agent has heard from its supervisor just now."""


class StandBy(Call[int], method="stand_by"):
    """Opens the agent to its peers, and lets it start a supervisor. Returns the agent's port."""

    host: str
    address: str
    run_file: str
    """The run's settings, as YAML."""
    library: str
    """The digest of the cached tree that holds dlctl's code."""
    seconds: float
    """For how long the supervisor must have been silent."""


class ReadJournalStatus(Call[JournalStatus], method="journal_status"):
    """Returns what a `JournalRequest` would."""


class WriteJournalHead(Call[None], method="write_journal_head"):
    """Makes the uploaded segments count, unless the agent has voted for a newer supervisor."""

    head: JournalHead
    sync: bool
    """Whether the journal must be on the disk before the reply."""


def segment_path(term: int) -> str:
    """Return where a segment is, within an agent's folder."""
    return f"{JOURNAL}/{term}.jsonl"
