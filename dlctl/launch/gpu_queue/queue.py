"""One run's place in the queue for GPUs, and then its hold on those that it gets.

There is no server. A waiter posts a claim on each of its hosts, which names every GPU that it could
use. It takes a GPU only if no earlier waiter could use it. As it holds none until it has them all,
there is no deadlock, and as all hosts have the same order, no small run overtakes a large one.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from dlctl.concurrency import run_in_thread
from dlctl.errors import DlctlError, HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.host import Host
from dlctl.launch.gpu_queue.pool import GpuPool, Gpus
from dlctl.launch.gpu_queue.request import GpuRequest, on_gpus
from dlctl.protocol.gpu_usage import Claim, ClaimListing, ListedClaim, PostClaim, ReadGpuUsage
from dlctl.protocol.rpc import Call, Reply
from dlctl.signals import Interrupts
from dlctl.spec.placement.tasks import Placement
from dlctl.spec.run.script import AnyConfig
from dlctl.spec.units import format_duration, pluralize

logger = logging.getLogger(__name__)

_POLL_SECONDS, _QUICK_POLL_SECONDS = 0.5, 0.1
_USAGE_SECONDS = 2
"""How often a waiter that only other programs hold up asks nvidia-smi."""
_TURN_SECONDS = 5
"""How long a run without `--wait` lets earlier ones choose from GPUs that are free."""
_GIVE_WAY_SECONDS = 10
"""A waiter that other programs have held up for this long lets later ones pass."""
_ANSWER_SECONDS, _RECONNECT_SECONDS = 3, 10
_ANYWHERE = ""


class GpuQueue:
    """Gets the GPUs that `request` asks for, from a pool that has been probed.

    They stay reserved for `claim_id` until the pool is closed. `since` is the time of arrival.
    """

    def __init__(
        self,
        pool: GpuPool,
        request: GpuRequest,
        name: str,
        claim_id: str | None = None,
        since: float | None = None,
    ) -> None:
        self.pool, self.request, self.name = pool, request, name
        self.claim_id = claim_id or secrets.token_hex(8)
        self.required_bytes = 0
        """How much memory each GPU needs."""
        self.reserved: Gpus | None = None
        self._usable: Gpus = {}
        """The GPUs that the spec names, where it does."""
        self._needed: Counter[str] = Counter()
        if request.gpus:
            self._largest = pool.largest(request.gpus)
            self._needed[_ANYWHERE] = request.gpus
            self.best_placement()  # this refuses settings that so many workers contradict
        else:
            self._read_needs(pool.place_if_idle(pool.config))
        self._busy: set[str] = set()
        self._usage_read_at = self._retried_at = float("-inf")
        self._held_up_since: float | None = None
        self._connecting: dict[str, Future[None]] = {}
        self._ahead: list[ListedClaim] = []
        self._free_count, self._awaits_turn = 0, False
        self.since = since or self._arrival()

    @property
    def config(self) -> AnyConfig:
        """The run's settings on the reserved GPUs or, until then, on the best that it could get."""
        if not self.request.gpus:
            return self.pool.config
        return on_gpus(self.pool.config, self.reserved or self._largest)

    def best_placement(self) -> Placement:
        return self.pool.place_if_idle(self.config, self._largest if self.request.gpus else None)

    def hold_place_during(self, work: Future[int]) -> None:
        """Stay in line while `work` finds `required_bytes`."""
        while not wait([work], _POLL_SECONDS).done:
            self._post([])
        self.required_bytes = work.result()

    def try_to_reserve(self) -> bool:
        """Reserve the GPUs if they are free, and no one who came earlier is waiting for them."""
        deadline = time.monotonic() + _TURN_SECONDS
        while not self._try_once() and self._awaits_turn and time.monotonic() < deadline:
            time.sleep(_QUICK_POLL_SECONDS)
        return self.reserved is not None

    def wait(self, interrupts: Interrupts, on_change: Callable[[str], None]) -> None:
        """Wait until the GPUs are reserved. `on_change` gets what the run is waiting for."""
        deadline = time.monotonic() + self.request.wait_seconds
        last_text, changed_at = "", 0.0
        while self.reserved is None and not self._try_once():
            if (text := f"waiting for {self._describe_state()}") != last_text:
                on_change(last_text := text)
                changed_at = time.monotonic()
            if time.monotonic() > deadline:
                raise self.error()
            is_moving = self._awaits_turn and time.monotonic() - changed_at < _TURN_SECONDS
            time.sleep(_QUICK_POLL_SECONDS if is_moving else _POLL_SECONDS)
            if interrupts.error:
                raise interrupts.error

    def error(self) -> HostError:
        waited = self.request.wait_seconds
        problem = f"waited {format_duration(waited)} for" if waited else "the run needs"
        hint = "wait longer, as with --wait forever" if waited else "to queue, add --wait forever"
        hosts = ",".join(list(self.pool.gpus)[:8])
        down = [each.message for each in self.pool.errors]
        see = f"`dlctl ps --hosts {hosts}` shows who has them"
        return HostError(f"{problem} {self._describe_state()}", *down, hint, see)

    # One attempt

    def _try_once(self) -> bool:
        if not self._needed:
            self.reserved = {}
            return True
        self._reconnect()
        listings = self._post([])
        taken, wanted = self._taken(listings), self._wanted_by_earlier(listings)
        # nvidia-smi is slow, so it runs only when a GPU could be had, and otherwise now and then.
        age = time.monotonic() - self._usage_read_at
        could_take = self._choose(listings, taken | wanted)
        is_worth_asking = (
            self._choose(listings, taken | wanted | self._busy) or age > _USAGE_SECONDS
        )
        if (could_take and is_worth_asking) or age > _GIVE_WAY_SECONDS:
            self._read_usage(taken)
        if self._choose(self.pool.gpus, self._busy):
            self._held_up_since = None
        else:
            self._held_up_since = self._held_up_since or time.monotonic()
        self._free_count = sum(map(len, self._eligible(listings, taken | self._busy).values()))
        self._awaits_turn = bool(self._choose(listings, taken | self._busy))
        if not (chosen := self._choose(listings, taken | wanted | self._busy)):
            return False
        uuids = {self._uuid(host, device) for host in chosen for device in chosen[host]}
        # Each host lists its claims after posting ours, so one of two takers sees the other.
        listings = self._post(uuids)
        if not chosen.keys() <= listings.keys() or uuids & self._taken(listings):
            self._post([])
            return False
        logger.info("reserved the GPUs %s", chosen)
        self.reserved = chosen
        return True

    def _choose(self, hosts: Iterable[str], excluded: set[str]) -> Gpus | None:
        free = self._eligible(hosts, excluded)
        if self.request.gpus:
            return self.pool.choose(free, self.request.gpus)
        chosen = {host: free.get(host, [])[:count] for host, count in self._needed.items()}
        return chosen if all(len(chosen[h]) == n for h, n in self._needed.items()) else None

    def _eligible(self, hosts: Iterable[str], excluded: set[str]) -> Gpus:
        usable = self.pool.at_least(self.required_bytes) | self._usable
        return {
            host: [device for device in usable[host] if self._uuid(host, device) not in excluded]
            for host in hosts
            if self.request.gpus or host in self._needed
        }

    def _taken(self, listings: dict[str, ClaimListing]) -> set[str]:
        locked = {uuid for listing in listings.values() for uuid in listing["locked"]}
        return locked.union(*(claim["holds"] for claim in self._others(listings)))

    def _wanted_by_earlier(self, listings: dict[str, ClaimListing]) -> set[str]:
        ours = {
            self._uuid(h, d) for h, gpus in self._eligible(listings, set()).items() for d in gpus
        }
        self._ahead = [
            claim
            for claim in self._others(listings)
            if (claim["since"], claim["id"]) < (self.since, self.claim_id)
            if ours.intersection(claim["wants"])
        ]
        return {uuid for claim in self._ahead for uuid in claim["wants"]}

    def _others(self, listings: dict[str, ClaimListing]) -> list[ListedClaim]:
        claims = (claim for listing in listings.values() for claim in listing["claims"])
        return [each for each in claims if not (each["is_mine"] and each["id"] == self.claim_id)]

    def _describe_state(self) -> str:
        text = f"{self.pool.describe(self._needed, self.required_bytes)}; {self._free_count} free"
        ahead = list(dict.fromkeys(f"{each['user']}'s {each['name']}" for each in self._ahead))
        if ahead:
            count = len({claim["id"] for claim in self._ahead})
            text += f", {pluralize(count, 'run')} ahead (next: {ahead[0]})"
        return text

    # The hosts

    def _read_needs(self, placement: Placement) -> None:
        """Count the GPUs that the spec's workers need on each host.

        A host's workers need any of its GPUs, unless its `devices` setting names theirs.
        """
        for task in (
            task for task in placement.workers if task.device in self.pool.gpus[task.host]
        ):
            self._needed[task.host] += 1
            if self.pool.fleet.hosts[task.host].settings.devices:
                self._usable.setdefault(task.host, []).append(task.device)

    def _arrival(self) -> float:
        """Take the time from the hosts, as a launcher with a slow clock would jump the queue."""
        listings = self._ask_all(lambda host: PostClaim(claim=None, uuids=[])).values()
        waiting = (c["since"] + 1e-3 for each in listings for c in each["claims"] if c["wants"])
        return max([*(each["now"] for each in listings), *waiting], default=time.time())

    def _post(self, holds: Iterable[str]) -> dict[str, ClaimListing]:
        held, since = set(holds), self._held_up_since
        gives_way = since is not None and time.monotonic() - since > _GIVE_WAY_SECONDS
        eligible = self._eligible(self.pool.gpus, set())

        def call_for(host: Host) -> PostClaim:
            uuids = [self._uuid(host.name, device) for device in eligible.get(host.name, ())]
            claim: Claim = {
                "id": self.claim_id,
                "kind": "queued",
                "name": self.name,
                "holds": [uuid for uuid in uuids if uuid in held],
                "wants": [] if held or gives_way else uuids,
                "since": self.since,
                "needs": "" if held else self.pool.describe(self._needed, self.required_bytes),
            }
            return PostClaim(claim=claim if uuids else None, uuids=uuids)

        return self._ask_all(call_for)

    def _read_usage(self, taken: set[str]) -> None:
        """Find the GPUs that programs other than dlctl are using."""
        usage = self._ask_all(lambda host: ReadGpuUsage(variables=host.variables), timeout=40)
        idle = {gpu["uuid"] for gpus in usage.values() for gpu in gpus if not gpu["is_busy"]}
        known = {gpu.uuid for gpus in self.pool.gpus.values() for gpu in gpus.values()}
        self._busy, self._usage_read_at = known - idle - taken, time.monotonic()

    def _ask_all(
        self, call_for: Callable[[Host], Call[Reply]], timeout: float = _ANSWER_SECONDS
    ) -> dict[str, Reply]:
        """Return the replies of the hosts that answer in time."""
        hosts = [host for host in self.pool.fleet.reachable() if host.name in self.pool.gpus]
        replies = {host.name: host.client.call_async(call_for(host)) for host in hosts}
        wait(replies.values(), timeout)
        answered = {name: reply for name, reply in replies.items() if reply.done()}
        return {name: reply.result() for name, reply in answered.items() if not reply.exception()}

    def _reconnect(self) -> None:
        """Start a new agent where one has exited, as it does while the launcher sleeps."""

        def connect(host: Host) -> None:
            with contextlib.suppress(DlctlError):
                self.pool.connect(host)

        if time.monotonic() - self._retried_at > _RECONNECT_SECONDS:
            for host in (self.pool.fleet.hosts[name] for name in self.pool.gpus):
                earlier = self._connecting.get(host.name)
                if isinstance(host.client.error, AgentGoneError) and (
                    not earlier or earlier.done()
                ):
                    self._connecting[host.name] = run_in_thread(connect, host)
                    self._retried_at = time.monotonic()

    def _uuid(self, host: str, device: str) -> str:
        return self.pool.gpus[host][device].uuid
