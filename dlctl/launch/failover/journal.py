"""A supervisor's own segment of the journal, and the threads that copy it to the standby hosts."""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import upload
from dlctl.launch.failover import quorum
from dlctl.protocol import failover
from dlctl.protocol.events import Event, GenerationEvent
from dlctl.protocol.failover import JournalHead, segment_path
from dlctl.protocol.files import CHUNK_BYTES, read_chunk
from dlctl.records.event_history import is_routine
from dlctl.records.event_writer import EventWriter
from dlctl.records.result import strict_json

ROUTINE_PREFIX = b" "
"""A routine event's line begins with this, so that a reader in a hurry can skip it."""
_PAUSE_SECONDS = 0.2
_OFFSETS_SECONDS, _CONFIRM_SECONDS = 30, 10


class Journal:
    """Adds the writer's events to the journal that `head` describes, whose files are in `folder`.

    Copying goes on in the background. Only `commit` waits for it.
    """

    def __init__(self, fleet: Fleet, writer: EventWriter, folder: Path, head: JournalHead) -> None:
        self.standbys, self._peers = quorum.joined(head["standbys"]), dict(head["peers"])
        self._fleet, self._writer, self._folder = fleet, writer, folder
        self._earlier_segments, self._term = list(head["segments"]), fleet.lease["term"]
        (folder / segment_path(self._term)).parent.mkdir(parents=True, exist_ok=True)
        self._file = (folder / segment_path(self._term)).open("wb")
        self._size = self._commits = 0
        self._committed: dict[str, int] = {}
        """For each standby host, the number of the last commit that is on its disk."""
        self._errors: dict[str, HostError] = {}
        self._urgent: dict[str, threading.Event] = {}
        """For each host that has a thread, the event that ends the thread's pause."""
        self._is_closed = False
        self._changed = threading.Condition()
        self._offsets_due = time.monotonic() + _OFFSETS_SECONDS
        if not writer.host:
            self._append(writer.history.all)
        writer.on_record = self._on_record
        self._start_threads()

    def has_quorum(self, hosts: Collection[str]) -> bool:
        return quorum.has_quorum(self.standbys, hosts, is_launcher=not self._writer.host)

    def add_peer(self, host: str, address: str, port: int) -> None:
        with self._changed:
            self._peers[host] = address, port
            self._changed.notify_all()

    def commit_generation(self, event: GenerationEvent) -> None:
        """Name the generation's standby hosts in the event, and commit it. Record it after this."""
        hosts = list(dict.fromkeys(task["host"] for task in event["tasks"]))
        event["standbys"] = quorum.choose_standbys(hosts)
        with self._changed:
            self._append(self._writer.history.latest if not self._writer.host else [])
            self.standbys = quorum.joined(self.standbys, [event["standbys"]])
            self._append([{**event, "time": self._writer.now()}])
        self._start_threads()
        self.commit()

    def commit(self) -> None:
        """Wait until a quorum has the journal on disk, or raise HostError."""
        with self._changed:
            self._commits += 1
            self._errors.clear()
            self._wake_copy_threads()
            self._changed.notify_all()
            while not self.has_quorum(
                [h for h, n in self._committed.items() if n == self._commits]
            ):
                if not self.has_quorum(self._urgent.keys() - self._errors.keys()):
                    raise next(iter(self._errors.values()))
                self._changed.wait()

    def confirm(self) -> bool:
        """Return whether a quorum still follows this supervisor, or raise ReplacedError.

        After the launcher has slept, its links are down for a moment before it learns which.
        """
        deadline = time.monotonic() + _CONFIRM_SECONDS * (not self._writer.state.is_offline)
        while True:
            with contextlib.suppress(HostError):
                self.commit()
                return True
            self._fleet.raise_if_replaced()
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE_SECONDS)

    def on_tick(self) -> None:
        """Now and then, say how far the launcher has read, so that a host need not read it all."""
        if not self._writer.host and time.monotonic() > self._offsets_due:
            self._offsets_due = time.monotonic() + _OFFSETS_SECONDS
            self._append(self._writer.history.latest)

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._writer.on_record = True, None
            self._file.close()
            self._changed.notify_all()

    def _on_record(self, events: list[Event]) -> None:
        with self._changed:
            for event in events:
                if event["type"] == "running":
                    self.standbys = [self._writer.state.standbys[-1]]
            self._append(event for event in events if event["type"] != "generation")

    def _append(self, events: Iterable[Event]) -> None:
        with self._changed:
            for event in events:
                line = json.dumps(strict_json(event)).encode() + b"\n"
                self._size += self._file.write(ROUTINE_PREFIX * is_routine(event) + line)
                if not is_routine(event):
                    self._wake_copy_threads()
            self._file.flush()
            self._changed.notify_all()

    def _start_threads(self) -> None:
        for name in {name for hosts in self.standbys for name in hosts} - self._urgent.keys():
            urgent = self._urgent[name] = threading.Event()
            run_in_thread(self._copy_to, self._fleet.hosts[name], urgent)

    def _wake_copy_threads(self) -> None:
        for urgent in self._urgent.values():
            urgent.set()

    def _copy_to(self, host: Host, urgent: threading.Event) -> None:
        copied: JournalHead | None = None
        while due := self._wait_until_due(host.name, copied):
            head, commit = due
            try:
                self._send(host, copied, head, sync=commit > self._committed.get(host.name, -1))
                copied, error = head, None
            except HostError as failure:
                copied, error = None, failure
            except OSError as failure:
                copied, error = None, HostError(f"cannot read the run's journal: {failure}")
            with self._changed:
                if not error:
                    self._committed[host.name] = commit
                    self._errors.pop(host.name, None)
                elif commit == self._commits:
                    self._errors[host.name] = error
                self._changed.notify_all()
            # Routine events are sent in batches, but no other waits.
            urgent.wait(_PAUSE_SECONDS)
            urgent.clear()

    def _wait_until_due(
        self, host: str, copied: JournalHead | None
    ) -> tuple[JournalHead, int] | None:
        """Return the head to send and the number of the last commit, or None once closed."""
        with self._changed:
            while not self._is_closed:
                head: JournalHead = {
                    "segments": [*self._earlier_segments, (self._term, self._size)],
                    "standbys": self.standbys,
                    "peers": dict(self._peers),
                }
                is_behind = head != copied or self._committed.get(host, -math.inf) < self._commits
                if is_behind and any(host in hosts for hosts in self.standbys):
                    return head, self._commits
                self._changed.wait()
        return None

    def _send(self, host: Host, copied: JournalHead | None, head: JournalHead, sync: bool) -> None:
        """Upload what the host lacks. A segment has one writer, so its copies never differ."""
        if not host.is_connected:
            raise HostError(f"{host.name} cannot be reached", host=host.name)
        copied = copied or host.client.call(failover.ReadJournalStatus())["head"]
        sizes = dict(copied["segments"]) if copied else {}
        for term, size in head["segments"]:
            path, start = segment_path(term), sizes.get(term, 0)
            if start < size or term not in sizes:
                chunks = (
                    read_chunk(self._folder / path, offset, min(CHUNK_BYTES, size - offset))
                    for offset in range(start, size, CHUNK_BYTES)
                )
                upload(host.client, path, chunks, start)
        host.client.call(failover.WriteJournalHead(head=head, sync=sync))
