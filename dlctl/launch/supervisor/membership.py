"""Tracks which hosts are alive, from their heartbeats, and picks the hosts of a generation."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from dlctl.spec.placement.roles import Role

GRACE_SECONDS = 15
"""How long the other hosts get to reconnect, once the launcher itself is back online."""


class TaskSlot(NamedTuple):
    """The host and role of one task, which are the same in every generation."""

    host: str
    role: Role
    must_finish: bool = True
    """Whether the run succeeds only once this task has finished."""


class Membership:
    """Knows when each host last sent a heartbeat, and which hosts cannot reach each other.

    If all hosts fall silent at once, the launcher is taken to be offline, and no host is blamed.
    """

    def __init__(
        self,
        slots: Mapping[str, TaskSlot],
        min_workers: int,
        host_timeout: float,
        grace_seconds: float,
        is_quorum: Callable[[Collection[str]], bool],
    ) -> None:
        self._grace_seconds, self._is_quorum = grace_seconds, is_quorum
        self.slots = slots
        self.unprovisioned: set[str] = set()
        """Hosts that are up, but have lost their agent and have no new one that is ready."""
        self.partitions: list[tuple[str, str]] = []
        """Pairs of hosts that cannot reach each other."""
        self._min_workers, self._timeout = min_workers, host_timeout
        self._roles: dict[str, Counter[Role]] = defaultdict(Counter)
        for slot in slots.values():
            self._roles[slot.host][slot.role] += 1
        self.hosts = tuple(self._roles)
        self._last_seen = dict.fromkeys(self.hosts, -math.inf)
        self._any_last_seen = self._grace_ends = -math.inf

    def note_heartbeat(self, host: str, now: float) -> None:
        if self.is_launcher_offline(now):
            self._grace_ends = now + self._grace_seconds
        self._last_seen[host] = self._any_last_seen = now

    def end_grace_period(self) -> None:
        self._grace_ends = -math.inf

    def is_alive(self, host: str, now: float) -> bool:
        return host not in self.unprovisioned and now - self._last_seen[host] < self._timeout

    def is_launcher_offline(self, now: float) -> bool:
        return now - self._any_last_seen > self._timeout / 2

    def alive_hosts(self, now: float) -> tuple[str, ...]:
        return tuple(host for host in self.hosts if self.is_alive(host, now))

    def silent_hosts(self, hosts: Collection[str], now: float) -> list[str]:
        """Return those of `hosts` that missed heartbeats while the launcher was online."""
        if self.is_launcher_offline(now):
            return []
        silent = [host for host in hosts if not self.is_alive(host, now)]
        if now < self._grace_ends:  # only for those that have not answered since the outage
            return [
                h for h in silent if self._last_seen[h] + self._grace_seconds >= self._grace_ends
            ]
        return silent

    def may_reconnect(self, hosts: Collection[str], now: float) -> bool:
        """Return whether one of `hosts` may be silent only because of the launcher's outage."""
        with_agent = [host for host in hosts if host not in self.unprovisioned]
        if with_agent and self.is_launcher_offline(now):
            return True
        return now < self._grace_ends and not all(self.is_alive(host, now) for host in with_agent)

    def has_quorum(self, now: float) -> bool:
        """Return whether so many hosts answer that the others cannot have their own supervisor."""
        return self._is_quorum(self.alive_hosts(now))

    def choose_hosts(self, now: float) -> tuple[str, ...] | None:
        """Return the hosts for a new generation, or None if too few are alive and connected."""
        if not self.has_quorum(now):
            return None
        hosts = self._connected_group(self.alive_hosts(now))
        return hosts if self.is_enough(hosts) else None

    def is_enough(self, hosts: Collection[str]) -> bool:
        """Return whether these hosts have all the tasks that a generation needs."""
        available, total = self._count_roles(hosts), self._count_roles(self.hosts)
        if self._min_workers == total["worker"]:
            return len(hosts) == len(self.hosts)
        has_ps_if_needed = available["ps"] or not total["ps"]
        return available["worker"] >= self._min_workers and bool(has_ps_if_needed)

    def _count_roles(self, hosts: Collection[str]) -> Counter[Role]:
        count: Counter[Role] = Counter()
        for host in hosts:
            count.update(self._roles[host])
        return count

    def _connected_group(self, hosts: tuple[str, ...]) -> tuple[str, ...]:
        """Drop hosts until the rest can all reach each other.

        The host with the most broken links goes first. In a tie, it is the host with the fewest
        parameter servers, and then with the fewest workers.
        """
        kept, roles = set(hosts), self._roles
        while pairs := {frozenset(pair) for pair in self.partitions if kept.issuperset(pair)}:
            broken = Counter(host for pair in pairs for host in pair)
            kept.remove(
                max(
                    reversed(hosts),
                    key=lambda host: (broken[host], -roles[host]["ps"], -roles[host]["worker"]),
                )
            )
        return tuple(host for host in hosts if host in kept)
