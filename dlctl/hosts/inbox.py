"""The queue between the agents' connections and the thread that handles their messages."""

from __future__ import annotations

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable
from typing import cast

from dlctl.errors import HostError
from dlctl.protocol.events import HeartbeatBatch, InboxMessage
from dlctl.protocol.task_events import TaskEvent


class Inbox:
    """A queue of events, heartbeats and errors, whose `put` never blocks.

    The queue stays small, because an agent sends more events only once its earlier ones have been
    taken out. Heartbeats overtake events, and only each host's latest heartbeats are kept.
    """

    def __init__(self) -> None:
        self._messages: deque[InboxMessage | HostError] = deque()
        self._heartbeats: dict[str, HeartbeatBatch] = {}
        self._events_put: Counter[str] = Counter()
        self._events_taken: Counter[str] = Counter()
        self._callbacks: dict[str, deque[tuple[int, Callable[[], None]]]] = {}
        """Each host's `when_taken` callbacks, with the count of events that each waits for."""
        self._changed = threading.Condition()

    def put(self, message: InboxMessage | HostError) -> None:
        with self._changed:
            if isinstance(message, HostError):
                self._heartbeats.pop(message.host or "", None)
                self._messages.append(message)
            elif message["type"] == "pulses":
                self._heartbeats[message["host"]] = message
            else:
                self._messages.append(message)
                if host := _spooled_on(message):
                    self._events_put[host] += 1
            self._changed.notify()

    def get(self, timeout: float | None = None) -> InboxMessage | HostError:
        """Return the next message, or raise queue.Empty if none comes in time."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self.empty(), timeout):
                raise queue.Empty
            if self._heartbeats:
                return self._heartbeats.pop(next(iter(self._heartbeats)))
            message = self._messages.popleft()
            if host := _spooled_on(message):
                self._events_taken[host] += 1
                self._run_callbacks(host)
            return message

    def empty(self) -> bool:
        return not (self._messages or self._heartbeats)

    def when_taken(self, host: str, callback: Callable[[], None]) -> None:
        """Call `callback`, which must not block, once the host's events so far have been taken."""
        with self._changed:
            self._callbacks.setdefault(host, deque()).append((self._events_put[host], callback))
            self._run_callbacks(host)

    def _run_callbacks(self, host: str) -> None:
        waiting = self._callbacks.get(host)
        while waiting and waiting[0][0] <= self._events_taken[host]:
            _, callback = waiting.popleft()
            callback()


def _spooled_on(message: InboxMessage | HostError) -> str | None:
    """Return the host whose agent spooled this event, or None for any other message."""
    if isinstance(message, HostError) or "spool" not in message:
        return None
    return cast(TaskEvent, message)["host"]
