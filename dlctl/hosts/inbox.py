"""The queue between the hosts' connections and the thread that handles what they say."""

from __future__ import annotations

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable

from dlctl.errors import HostError
from dlctl.protocol.frames import JsonObject


class Inbox:
    """A queue of spooled records, heartbeats and errors. `put` never blocks.

    It stays small, as an agent sends more records only once its earlier ones have been taken.
    Heartbeats overtake records, and only each host's latest heartbeat is kept.
    """

    def __init__(self) -> None:
        self._news: deque[JsonObject | HostError] = deque()
        self._heartbeats: dict[str, JsonObject] = {}
        self._records_put: Counter[str] = Counter()
        self._records_taken: Counter[str] = Counter()
        self._callbacks: dict[str, deque[tuple[int, Callable[[], None]]]] = {}
        self._changed = threading.Condition()

    def put(self, news: JsonObject | HostError) -> None:
        with self._changed:
            if isinstance(news, HostError):
                self._heartbeats.pop(news.host or "", None)
                self._news.append(news)
            elif news["type"] == "pulses":
                self._heartbeats[news["host"]] = news
            else:
                self._news.append(news)
                if "spool" in news:
                    self._records_put[news["host"]] += 1
            self._changed.notify()

    def get(self, timeout: float | None = None) -> JsonObject | HostError:
        """Raises queue.Empty if nothing comes in time."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self.empty(), timeout):
                raise queue.Empty
            if self._heartbeats:
                return self._heartbeats.pop(next(iter(self._heartbeats)))
            news = self._news.popleft()
            if isinstance(news, dict) and "spool" in news:
                self._records_taken[news["host"]] += 1
                self._call_back(news["host"])
            return news

    def empty(self) -> bool:
        return not (self._news or self._heartbeats)

    def when_taken(self, host: str, callback: Callable[[], None]) -> None:
        """Calls `callback`, which must not block, once the host's records so far are taken."""
        with self._changed:
            self._callbacks.setdefault(host, deque()).append((self._records_put[host], callback))
            self._call_back(host)

    def _call_back(self, host: str) -> None:
        waiting = self._callbacks.get(host)
        while waiting and waiting[0][0] <= self._records_taken[host]:
            waiting.popleft()[1]()
