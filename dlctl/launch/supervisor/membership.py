"""Which hosts can be counted on."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dlctl.spec.placement.roles import Role

_EXCUSE_SECONDS = 15
"""How long other hosts get to be heard again, once the launcher's own outage has ended."""


class TaskSlot(NamedTuple):
    host: str
    role: Role
    is_awaited: bool = True
    """The run is done only when it has finished."""


class Membership:
    def __init__(
        self, seats: Mapping[str, TaskSlot], fewest_workers: int, host_timeout: float
    ) -> None:
        self.seats = seats
        self.gone: set[str] = set()
        """Up, but with no agent or with one that is not equipped yet."""
        self.apart: list[tuple[str, str]] = []
        self._fewest, self._timeout = fewest_workers, host_timeout
        self._roles: dict[str, Counter[Role]] = defaultdict(Counter)
        for seat in seats.values():
            self._roles[seat.host][seat.role] += 1
        self.hosts = tuple(self._roles)
        self._heard = dict.fromkeys(self.hosts, -math.inf)
        self._last_heard = self._excused_until = -math.inf

    def hear(self, host: str, now: float) -> None:
        if self.is_cut_off(now):
            self._excused_until = now + _EXCUSE_SECONDS
        self._heard[host] = self._last_heard = now

    def is_heard(self, host: str, now: float) -> bool:
        return host not in self.gone and now - self._heard[host] < self._timeout

    def is_cut_off(self, now: float) -> bool:
        """Silence from all hosts at once says nothing of them."""
        return now - self._last_heard > self._timeout / 2

    def silent(self, hosts: Collection[str], now: float) -> list[str]:
        """Those whose silence is their own."""
        if self.is_cut_off(now):
            return []
        is_excused = now < self._excused_until
        return [] if is_excused else [host for host in hosts if not self.is_heard(host, now)]

    def may_yet_be_heard(self, hosts: Collection[str], now: float) -> bool:
        unheard = any(host not in self.gone and not self.is_heard(host, now) for host in hosts)
        is_offline = self.is_cut_off(now) and not self.gone.issuperset(hosts)
        return is_offline or (unheard and now < self._excused_until)

    def end_excuses(self) -> None:
        self._excused_until = -math.inf

    def heard(self, now: float) -> tuple[str, ...]:
        return tuple(host for host in self.hosts if self.is_heard(host, now))

    def enough(self, now: float) -> tuple[str, ...] | None:
        """The hosts for a generation, if they suffice."""
        hosts = self._reaching_each_other(self.heard(now))
        has, had = self._count(hosts), self._count(self.hosts)
        if self._fewest == had["worker"]:
            return hosts if hosts == self.hosts else None
        return hosts if has["worker"] >= self._fewest and (has["ps"] or not had["ps"]) else None

    def _count(self, hosts: Collection[str]) -> Counter[Role]:
        count: Counter[Role] = Counter()
        for host in hosts:
            count.update(self._roles[host])
        return count

    def _reaching_each_other(self, hosts: tuple[str, ...]) -> tuple[str, ...]:
        """Leaves out the host that is apart from most, and of two, the one that is missed less."""
        left = set(hosts)
        while pairs := {frozenset(pair) for pair in self.apart if left.issuperset(pair)}:
            breaks = Counter(host for pair in pairs for host in pair)
            roles = self._roles
            left.remove(
                max(
                    reversed(hosts),
                    key=lambda host: (breaks[host], -roles[host]["ps"], -roles[host]["worker"]),
                )
            )
        return tuple(host for host in hosts if host in left)
