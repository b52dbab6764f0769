"""Keeps a replica in every seat, and changes them all at once for an update."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

from dlctl.errors import DlctlError, HostError, SpecError, UnavailableError
from dlctl.protocol.frames import JsonObject
from dlctl.serving.batcher import Batcher
from dlctl.serving.replicas.base import ModelVersion, Replica, ReplicaLauncher, ReplicaLost
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import ModelOutput, RawTensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.units import format_duration

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_UNLOADED = UnavailableError(
    "the model is unloaded", "load it with POST /v2/repository/models/NAME/load"
)


class ReplicaManager:
    """It lives in one event loop. `say` takes a line of news."""

    version: ModelVersion
    signature: JsonObject | None
    """The model's inputs and outputs, where they are known."""

    def __init__(
        self,
        station: ReplicaLauncher,
        seats: Sequence[PlacedTask],
        settings: InferenceSettings,
        say: Callable[[str], None],
    ) -> None:
        self.batcher, self.slots, self.settings = Batcher(settings), seats, settings
        self._sample: tuple[RawTensors, bool] | None = None
        self.is_unloaded = False
        self.counts: Counter[str] = Counter()
        self._station, self._timeout, self._say = station, settings.timeout, say
        self._seated: dict[PlacedTask, Replica] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()
        self.failed: asyncio.Future[DlctlError] = asyncio.get_running_loop().create_future()
        """Gets the reason if serving cannot go on."""
        station.on_failure = self._fail

    async def start(self, weights: Weights) -> None:
        await self._change_to(ModelVersion(1, weights), needs_all=True)
        self._keepers.append(asyncio.create_task(self._refuse_while_empty()))

    def set_smoke_test(self, inputs: RawTensors, answer: ModelOutput) -> None:
        """The first that is given. Each new replica has to answer it before it gets others."""
        if self._sample is None:
            own = {name: each._replace(data=bytes(each.data)) for name, each in inputs.items()}
            self._sample = own, answer.is_finite()

    async def update(self, weights: Weights) -> int:
        """Returns the new version's number. If it raises, the old one is still served."""
        async with self._updating:
            old = self.version
            try:
                await self._change_to(ModelVersion(old.number + 1, weights), needs_all=False)
            except DlctlError:
                self.counts["refused"] += 1
                raise
            self._station.release_version(old)
            self.counts["updated"] += 1
            if self.batcher.refusal is _UNLOADED:
                self.batcher.refusal = None
            self.is_unloaded = False
            return self.version.number

    async def unload(self) -> None:
        """Answer the requests under way, and end all replicas. `update` starts them again."""
        async with self._updating:
            self.is_unloaded = True
            self.batcher.refusal = self.batcher.refusal or _UNLOADED
            await self.batcher.drain(self._timeout)
            for task in self._keepers[: len(self.slots)]:
                task.cancel()
            for replica in self._seated.values():
                replica.close()
            self._seated = {}
            self._station.release_version(self.version)

    async def close(self, seconds: float) -> None:
        await self.batcher.close(seconds)
        for task in self._keepers:
            task.cancel()
        for replica in self._seated.values():
            replica.close()

    def _fail(self, error: DlctlError) -> None:
        if not self.failed.done():
            self.failed.set_result(error)
            for task in self._keepers:
                task.cancel()
            self.batcher.fail(error)

    async def _change_to(self, version: ModelVersion, needs_all: bool) -> None:
        starting = [asyncio.create_task(self._new_replica(seat, version)) for seat in self.slots]
        try:
            await asyncio.wait(starting)
            errors = [error for task in starting if (error := task.exception())]
            if self.failed.done():
                raise self.failed.result()
            # A host that is away gets the new version when it returns.
            grave = [error for error in errors if needs_all or not isinstance(error, HostError)]
            if grave or len(errors) == len(starting):
                raise (grave or errors)[0]
        except BaseException:
            for task in starting:
                if not task.cancel() and not task.cancelled() and not task.exception():
                    task.result().close()
            self._station.release_version(version)
            raise
        self._switch(version, [task.result() for task in starting if not task.exception()])

    def _switch(self, version: ModelVersion, replicas: list[Replica]) -> None:
        for task in self._keepers[: len(self.slots)]:
            task.cancel()
        for replica in self._seated.values():
            self.batcher.retire(replica)
        self.version, self.signature = version, replicas[0].signature
        self.batcher.may_split = not self.signature or self.signature["has_rows"]
        self._seated = {replica.slot: replica for replica in replicas}
        for replica in replicas:
            self.batcher.add(replica)
        self._keepers[: len(self.slots)] = [asyncio.create_task(self._keep(s)) for s in self.slots]

    async def _new_replica(self, seat: PlacedTask, version: ModelVersion) -> Replica:
        replica = await self._station.start(seat, version)
        with contextlib.ExitStack() as unless_warm:
            unless_warm.callback(replica.close)
            if self._sample:
                await _try_out(replica, *self._sample, version.weights.source)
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
            except Exception as error:  # this process may be out of descriptors, for one
                if said != (said := str(error).partition("\n")[0]):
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
                self.batcher.fail_queued(problem, "try again later")


async def _try_out(replica: Replica, inputs: RawTensors, was_finite: bool, origin: str) -> None:
    try:
        answer = await replica.run(inputs)
    except ReplicaLost as loss:
        raise HostError(f"with {origin}, a new replica {loss}", "try again") from None
    except DlctlError as error:
        raise SpecError(f"with {origin}, a request fails that did not before", str(error)) from None
    if was_finite and not answer.is_finite():
        hint = "take weights from an earlier step"
        raise SpecError(f"with {origin}, the model's outputs are no longer finite", hint)
