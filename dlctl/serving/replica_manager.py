"""Keeps a replica running in every slot, and switches all replicas to new weights at once."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from dlctl.errors import DlctlError, HostError, SpecError, UnavailableError
from dlctl.protocol.serving import ModelSignature
from dlctl.serving.batcher import Batcher
from dlctl.serving.replicas.base import ModelVersion, Replica, ReplicaLauncher, ReplicaLost
from dlctl.serving.settings import InferenceSettings
from dlctl.serving.tensors import ModelOutput, RawTensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.units import format_duration

_log = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 2.0
_POLL_SECONDS = 0.1
_UNLOADED = UnavailableError(
    "the model is unloaded", "load it with POST /v2/repository/models/NAME/load"
)


class _SmokeTest(NamedTuple):
    """A request that has worked before, and that every new replica must answer first."""

    inputs: RawTensors
    expects_finite_outputs: bool


class Dispatcher(Protocol):
    """Queues requests, and gives them to replicas. `Batcher` documents each member."""

    rejection: DlctlError | None

    @property
    def replicas(self) -> Sequence[Replica]: ...
    @property
    def queue_length(self) -> int: ...
    def add(self, replica: Replica) -> None: ...
    def retire(self, replica: Replica) -> None: ...
    def fail_queued(self, problem: str, *hints: str) -> None: ...
    def fail(self, error: DlctlError) -> None: ...
    async def drain(self, seconds: float) -> None: ...
    async def close(self, seconds: float) -> None: ...


Queue = TypeVar("Queue", bound=Dispatcher)


class ReplicaManager(Generic[Queue]):
    """Starts the replicas behind a batcher, replaces lost ones, and rolls out new weights.

    A slot is the host and device on which one replica runs. `report` receives a line for the user
    when a replica is lost or is back. Call the manager only from the event loop that made it.
    """

    version: ModelVersion
    signature: ModelSignature | None
    """The model's inputs and outputs, if they are known."""

    def __init__(
        self,
        batcher: Queue,
        launcher: ReplicaLauncher,
        slots: Sequence[PlacedTask],
        settings: InferenceSettings,
        report: Callable[[str], None],
    ) -> None:
        self.batcher, self.slots, self.settings = batcher, slots, settings
        self.is_unloaded = False
        self.updates_applied = self.updates_refused = self.replicas_lost = 0
        self.failed: asyncio.Future[DlctlError] = asyncio.get_running_loop().create_future()
        """Resolves to the reason if serving cannot continue."""
        self._launcher, self._report = launcher, report
        self._smoke_test: _SmokeTest | None = None
        self._replicas: dict[PlacedTask, Replica] = {}
        self._slot_monitors: list[asyncio.Task[None]] = []
        self._outage_monitor: asyncio.Task[None] | None = None
        self._update_lock = asyncio.Lock()
        launcher.on_failure = self._fail

    async def start(self, weights: Weights) -> None:
        """Start a replica in every slot, or raise if any of them cannot start."""
        await self._roll_out(ModelVersion(1, weights), needs_all_slots=True)
        self._outage_monitor = asyncio.create_task(self._fail_requests_during_outages())

    def set_smoke_test(self, inputs: RawTensors, output: ModelOutput) -> None:
        """Keep a request for new replicas to answer before they serve. Later calls are ignored."""
        if self._smoke_test is None:
            copied = {name: raw._replace(data=bytes(raw.data)) for name, raw in inputs.items()}
            self._smoke_test = _SmokeTest(copied, output.is_finite())

    async def update(self, weights: Weights) -> int:
        """Serve new weights, and return their version number. On an error, the old ones stay."""
        async with self._update_lock:
            old = self.version
            try:
                await self._roll_out(ModelVersion(old.number + 1, weights), needs_all_slots=False)
            except DlctlError:
                self.updates_refused += 1
                raise
            self._launcher.release_version(old)
            self.updates_applied += 1
            if self.batcher.rejection is _UNLOADED:
                self.batcher.rejection = None
            self.is_unloaded = False
            return self.version.number

    async def unload(self) -> None:
        """Answer the accepted requests, and close all replicas. `update` starts new ones."""
        async with self._update_lock:
            self.is_unloaded = True
            self.batcher.rejection = self.batcher.rejection or _UNLOADED
            await self.batcher.drain(self.settings.timeout)
            self._cancel_slot_monitors()
            for replica in self._replicas.values():
                replica.close()
            self._replicas = {}
            self._launcher.release_version(self.version)

    async def close(self, seconds: float) -> None:
        """Give the accepted requests up to `seconds` to finish, and close all replicas."""
        await self.batcher.close(seconds)
        self._cancel_all_monitors()
        for replica in self._replicas.values():
            replica.close()

    def _fail(self, error: DlctlError) -> None:
        if not self.failed.done():
            self.failed.set_result(error)
            self._cancel_all_monitors()
            self.batcher.fail(error)

    def _cancel_slot_monitors(self) -> None:
        for task in self._slot_monitors:
            task.cancel()

    def _cancel_all_monitors(self) -> None:
        self._cancel_slot_monitors()
        if self._outage_monitor:
            self._outage_monitor.cancel()

    async def _roll_out(self, version: ModelVersion, needs_all_slots: bool) -> None:
        """Start replicas of `version` beside the current ones, and then switch to them."""
        starts = [asyncio.create_task(self._start_replica(slot, version)) for slot in self.slots]
        try:
            await asyncio.wait(starts)
            errors = [error for task in starts if (error := task.exception())]
            if self.failed.done():
                raise self.failed.result()
            # A host that is unreachable now gets the new version when it is back.
            fatal = [e for e in errors if needs_all_slots or not isinstance(e, HostError)]
            if fatal or len(errors) == len(starts):
                raise (fatal or errors)[0]
        except BaseException:
            for task in starts:
                if not task.cancel() and not task.cancelled() and not task.exception():
                    task.result().close()
            self._launcher.release_version(version)
            raise
        self._switch(version, [task.result() for task in starts if not task.exception()])

    def _switch(self, version: ModelVersion, replicas: list[Replica]) -> None:
        _log.info("serving version %d on %d replicas", version.number, len(replicas))
        self._cancel_slot_monitors()
        for replica in self._replicas.values():
            self.batcher.retire(replica)
        self.version, self.signature = version, replicas[0].signature
        if isinstance(self.batcher, Batcher):
            self.batcher.may_split = not self.signature or self.signature["has_rows"]
        self._replicas = {replica.slot: replica for replica in replicas}
        for replica in replicas:
            self.batcher.add(replica)
        self._slot_monitors = [asyncio.create_task(self._monitor_slot(s)) for s in self.slots]

    async def _start_replica(self, slot: PlacedTask, version: ModelVersion) -> Replica:
        label, source, started_at = _describe(slot), version.weights.source, time.monotonic()
        _log.info("starting %s (%s): version %d, %s", label, slot.device, version.number, source)
        replica = await self._launcher.start(slot, version)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(replica.close)
            if self._smoke_test:
                await _run_smoke_test(replica, self._smoke_test, source)
            on_failure.pop_all()
        _log.info("%s is ready after %.2f s", label, time.monotonic() - started_at)
        return replica

    async def _monitor_slot(self, slot: PlacedTask) -> None:
        """Start a new replica in this slot whenever the slot has none."""
        while True:
            if replica := self._replicas.get(slot):
                reason = await asyncio.shield(replica.ended)
                self._report(f"{_describe(slot)} {reason}; starting another")
                self.replicas_lost += 1
            self._replicas[slot] = await self._start_replica_with_retries(slot)
            self.batcher.add(self._replicas[slot])
            self._report(f"{_describe(slot)} is serving again")

    async def _start_replica_with_retries(self, slot: PlacedTask) -> Replica:
        backoff, last_problem = _MIN_BACKOFF_SECONDS, None
        while True:
            try:
                return await self._start_replica(slot, self.version)
            except Exception as error:  # for example, this process is out of file descriptors
                problem = str(error).partition("\n")[0]
                if problem != last_problem:
                    self._report(f"{_describe(slot)} cannot start yet: {problem}")
                last_problem = problem
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    async def _fail_requests_during_outages(self) -> None:
        """Fail the queued requests while there has been no replica for longer than the timeout."""
        loop = asyncio.get_running_loop()
        last_seen = loop.time()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self.batcher.replicas:
                last_seen = loop.time()
            elif (seconds := loop.time() - last_seen) > self.settings.timeout:
                problem = f"there has been no replica for {format_duration(seconds)}"
                self.batcher.fail_queued(problem, "try again later")


def _describe(slot: PlacedTask) -> str:
    return f"{slot.name} on {slot.host}"


async def _run_smoke_test(replica: Replica, test: _SmokeTest, source: str) -> None:
    try:
        output = await replica.run(test.inputs)
    except ReplicaLost as loss:
        raise HostError(f"with {source}, a new replica {loss}", "try again") from None
    except DlctlError as error:
        raise SpecError(f"with {source}, a request fails that did not before", str(error)) from None
    if test.expects_finite_outputs and not output.is_finite():
        hint = "take weights from an earlier step"
        raise SpecError(f"with {source}, the model's outputs are no longer finite", hint)
