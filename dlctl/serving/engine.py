"""Keeps a replica in every seat, and changes them all at once for an update."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

from dlctl.agent.frames import Message
from dlctl.errors import DlctlError, HostError, SpecError
from dlctl.serving.batcher import Batcher
from dlctl.serving.replicas.base import Replica, ReplicaLost, Station, Version
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import Tensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement import PlacedTask
from dlctl.spec.units import format_duration

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0


class Engine:
    """It lives in one event loop. `say` takes a line of news."""

    version: Version
    signature: Message | None
    """The model's inputs and outputs, where they are known."""

    def __init__(
        self,
        station: Station,
        seats: Sequence[PlacedTask],
        settings: InferenceSettings,
        say: Callable[[str], None],
    ) -> None:
        self.batcher, self.seats = Batcher(settings), seats
        self.sample: Tensors | None = None
        """A request that a new replica has to answer before it gets others."""
        self.counts: Counter[str] = Counter()
        self._station, self._timeout, self._say = station, settings.timeout, say
        self._seated: dict[PlacedTask, Replica] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()

    async def start(self, weights: Weights) -> None:
        await self._change_to(Version(1, weights), needs_all=True)
        self._keepers.append(asyncio.create_task(self._refuse_while_empty()))

    async def update(self, weights: Weights) -> int:
        """Returns the new version's number. If it raises, the old one is still served."""
        async with self._updating:
            old = self.version
            try:
                await self._change_to(Version(old.number + 1, weights), needs_all=False)
            except DlctlError:
                self.counts["refused"] += 1
                raise
            self._station.forget(old)
            self.counts["updated"] += 1
            return self.version.number

    async def close(self, seconds: float) -> None:
        await self.batcher.close(seconds)
        for task in self._keepers:
            task.cancel()
        for replica in self._seated.values():
            replica.close()

    async def _change_to(self, version: Version, needs_all: bool) -> None:
        starting = [asyncio.create_task(self._new_replica(seat, version)) for seat in self.seats]
        try:
            await asyncio.wait(starting)
            errors = [error for task in starting if (error := task.exception())]
            # A host that is away gets the new version when it returns.
            grave = [error for error in errors if needs_all or not isinstance(error, HostError)]
            if grave or len(errors) == len(starting):
                raise (grave or errors)[0]
        except BaseException:
            for task in starting:
                if not task.cancel() and not task.cancelled() and not task.exception():
                    task.result().close()
            self._station.forget(version)
            raise
        self._switch(version, [task.result() for task in starting if not task.exception()])

    def _switch(self, version: Version, replicas: list[Replica]) -> None:
        for task in self._keepers[: len(self.seats)]:
            task.cancel()
        for replica in self._seated.values():
            self.batcher.retire(replica)
        self.version, self.signature = version, replicas[0].signature
        self.batcher.merges &= not self.signature or self.signature["has_rows"]
        self._seated = {replica.seat: replica for replica in replicas}
        for replica in replicas:
            self.batcher.add(replica)
        self._keepers[: len(self.seats)] = [asyncio.create_task(self._keep(s)) for s in self.seats]

    async def _new_replica(self, seat: PlacedTask, version: Version) -> Replica:
        replica = await self._station.start(seat, version)
        with contextlib.ExitStack() as unless_warm:
            unless_warm.callback(replica.close)
            try:
                if self.sample:
                    await replica.run(self.sample)
            except (DlctlError, ReplicaLost) as error:
                problem = f"with {version.weights.origin}, a request fails that did not before"
                raise SpecError(problem, str(error)) from None
            unless_warm.pop_all()
        return replica

    async def _keep(self, seat: PlacedTask) -> None:
        who = f"{seat.name} on {seat.host}"
        while True:
            if replica := self._seated.get(seat):
                self._say(f"{who} {await asyncio.shield(replica.ended)}; starting another")
                self.counts["lost"] += 1
            self._seated[seat] = await self._replacement(seat, who)
            self.batcher.add(self._seated[seat])
            self._say(f"{who} is serving again")

    async def _replacement(self, seat: PlacedTask, who: str) -> Replica:
        pause, said = _FIRST_PAUSE_SECONDS, None
        while True:
            try:
                return await self._new_replica(seat, self.version)
            except DlctlError as error:
                if said != (said := error.message):
                    self._say(f"{who} cannot start yet: {said}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _refuse_while_empty(self) -> None:
        loop = asyncio.get_running_loop()
        last_seen = loop.time()
        while True:
            await asyncio.sleep(_FIRST_PAUSE_SECONDS)
            if self.batcher.replicas:
                last_seen = loop.time()
            elif (seconds := loop.time() - last_seen) > self._timeout:
                problem = f"there has been no replica for {format_duration(seconds)}"
                self.batcher.refuse_waiting(problem, "try again later")
