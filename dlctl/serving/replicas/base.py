"""The interfaces of a replica and of its launcher, which do not depend on where a replica runs."""

from __future__ import annotations

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dlctl.errors import DlctlError, HostError
from dlctl.protocol.serving import ModelSignature, OutputReply, ReadyReply, Reply
from dlctl.serving.errors import error_from_reply
from dlctl.serving.tensors import ModelOutput, RawTensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.units import format_duration

_START_TIMEOUT_SECONDS = 3600  # the weights may be large, and the link slow


class ModelVersion(NamedTuple):
    """A set of weights, numbered from 1 in the order in which they were served."""

    number: int
    weights: Weights


class ReplicaLost(Exception):
    """A replica ended before it replied. The text follows its name, as in "is frozen"."""

    def __init__(self, reason: str, was_running: bool) -> None:
        super().__init__(reason)
        self.was_running = was_running
        """Whether the replica was running this batch, which may therefore be the cause."""


# A loss is a future's result, because asyncio logs an exception that no one retrieves.
_Outcome = tuple[Reply, RawTensors] | ReplicaLost


class Replica(ABC):
    """The server's handle to one copy of the model, which runs batches one at a time, in order.

    A replica that does not reply to a batch within `timeout` seconds is closed.
    """

    def __init__(self, slot: PlacedTask, version: int, timeout: float) -> None:
        self.slot, self.version = slot, version
        self.signature: ModelSignature | None = None
        self.last_batch_seconds = math.inf
        self._loop, self._timeout = asyncio.get_running_loop(), timeout
        self.ended: asyncio.Future[str] = self._loop.create_future()
        """Resolves to the reason when the replica is closed or lost."""
        self._pending: deque[asyncio.Future[_Outcome]] = deque()
        self._ready = self._expect_reply(_START_TIMEOUT_SECONDS)

    async def wait_until_ready(self) -> None:
        """Wait until the replica has loaded the model, or raise the error that prevented it."""
        try:
            reply, _ = _unwrap(await self._ready)
        except ReplicaLost as loss:
            name = f"{self.slot.name} on {self.slot.host}"
            hint = "check the memory there, and what it printed"
            raise HostError(f"{name} {loss} while it loaded the model", hint) from None
        except BaseException:
            self.close()
            raise
        assert reply["type"] == "ready"
        self.signature = reply["signature"]

    async def run(self, inputs: RawTensors) -> ModelOutput:
        """Run one batch. Raises the model's error, or ReplicaLost."""
        if self.ended.done():
            raise ReplicaLost(self.ended.result(), was_running=False)
        outcome = self._expect_reply(self._timeout)
        self._send(inputs)
        reply, outputs = _unwrap(await outcome)
        assert reply["type"] == "output"
        return ModelOutput(outputs, reply["structure"], self.version)

    def close(self, reason: str = "was ended", *, may_blame_batch: bool = True) -> None:
        """Stop the replica. Every batch that it has not answered raises ReplicaLost."""
        if not self.ended.done():
            self.ended.set_result(reason)
            for position in range(len(self._pending)):
                was_running = may_blame_batch and position == 0
                self._resolve_oldest(ReplicaLost(reason, was_running))
            self._stop()

    def on_reply(self, reply: Reply, tensors: RawTensors) -> None:
        """Take the replica's next reply. Subclasses call this in the event loop."""
        if not self._pending:
            return
        self._resolve_oldest((reply, tensors))
        if reply["type"] == "error" and reply["cause"] == "broken_cuda_context":
            self.close("has a broken CUDA context after a bad request", may_blame_batch=False)

    def _resolve_oldest(self, outcome: _Outcome) -> None:
        self._timer.cancel()
        self.last_batch_seconds = time.perf_counter() - self._started_at
        if not (future := self._pending.popleft()).done():
            future.set_result(outcome)
        if self._pending:
            self._start_timer(self._timeout)

    def _expect_reply(self, seconds: float) -> asyncio.Future[_Outcome]:
        if not self._pending:
            self._start_timer(seconds)
        self._pending.append(self._loop.create_future())
        return self._pending[-1]

    def _start_timer(self, seconds: float) -> None:
        self._started_at = time.perf_counter()
        self._timer = self._loop.call_later(seconds, self._on_timeout, seconds)

    def _on_timeout(self, seconds: float) -> None:
        self.close(f"gave no answer in {format_duration(seconds)}")

    @abstractmethod
    def _send(self, inputs: RawTensors) -> None:
        """Send a batch to the replica, without blocking."""

    @abstractmethod
    def _stop(self) -> None:
        """Stop the replica's process or thread, without blocking."""


def _unwrap(outcome: _Outcome) -> tuple[ReadyReply | OutputReply, RawTensors]:
    if isinstance(outcome, ReplicaLost):
        raise outcome
    reply, tensors = outcome
    if reply["type"] == "error":
        raise error_from_reply(reply)
    return reply, tensors


class ReplicaLauncher(ABC):
    """Starts replicas, and holds what the replicas of one model version share."""

    on_failure: Callable[[DlctlError], None]
    """The launcher calls this if no replica can ever work again. The ReplicaManager sets it."""

    @abstractmethod
    async def start(self, slot: PlacedTask, version: ModelVersion) -> Replica:
        """Start a replica, and return it once it has loaded and checked the weights."""

    def release_version(self, version: ModelVersion) -> None:
        """Free the resources of a version of which no more replicas will be started."""
        version.weights.close()
