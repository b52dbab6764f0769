"""What the batcher and the engine need of a replica, wherever it runs."""

from __future__ import annotations

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from dlctl.errors import DlctlError, HostError
from dlctl.protocol.frames import JsonObject
from dlctl.serving.errors import error_in, reports_broken_context
from dlctl.serving.tensors import ModelOutput, RawTensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement.tasks import PlacedTask
from dlctl.spec.units import format_duration

START_SECONDS = 3600  # the weights may be large, and the link slow
Reply = asyncio.Future[tuple[JsonObject, RawTensors]]


class ModelVersion(NamedTuple):
    number: int
    weights: Weights


class ReplicaLost(Exception):
    """With how, in words that follow the replica's name."""

    def __init__(self, how: str, had_begun: bool) -> None:
        super().__init__(how)
        self.had_begun = had_begun
        """It was working on this batch, which may be the cause."""


class Replica(ABC):
    """It works on one batch at a time, in the order that they were sent."""

    def __init__(self, seat: PlacedTask, version: int, timeout: float) -> None:
        self.slot, self.version = seat, version
        self.signature: JsonObject | None = None
        self.last_batch_seconds = math.inf
        """How long its last batch took."""
        self._loop, self._timeout = asyncio.get_running_loop(), timeout
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._replies: deque[Reply] = deque()
        self._first = self._expect(START_SECONDS)

    async def wait_until_ready(self) -> None:
        try:
            self.signature = _opened((await self._first)[0])["signature"]
        except ReplicaLost as loss:
            who = f"{self.slot.name} on {self.slot.host}"
            hint = "check the memory there, and what it printed"
            raise HostError(f"{who} {loss} while it loaded the model", hint) from None
        except BaseException:
            self.close()
            raise

    async def run(self, inputs: RawTensors) -> ModelOutput:
        """Raises the model's error, or ReplicaLost."""
        if self.ended.done():
            raise ReplicaLost(self.ended.result(), had_begun=False)
        reply = self._expect(self._timeout)
        self._send(inputs)
        message, outputs = await reply
        return ModelOutput(outputs, _opened(message)["form"], self.version)

    def close(self, how: str = "was ended", *, may_blame_batch: bool = True) -> None:
        if not self.ended.done():
            self.ended.set_result(how)
            for place in range(len(self._replies)):
                self.on_reply({"lost": how, "had_begun": may_blame_batch and not place}, {})
            self._end()

    def on_reply(self, message: JsonObject, tensors: RawTensors) -> None:
        if not self._replies:
            return
        self._alarm.cancel()
        self.last_batch_seconds = time.perf_counter() - self._began
        if not (reply := self._replies.popleft()).done():
            reply.set_result((message, tensors))
        if self._replies:
            self._time(self._timeout)
        if reports_broken_context(message):
            self.close("has a broken CUDA context after a bad request", may_blame_batch=False)

    def _expect(self, seconds: float) -> Reply:
        if not self._replies:
            self._time(seconds)
        self._replies.append(self._loop.create_future())
        return self._replies[-1]

    def _time(self, seconds: float) -> None:
        self._began = time.perf_counter()
        self._alarm = self._loop.call_later(seconds, self._give_up, seconds)

    def _give_up(self, seconds: float) -> None:
        self.close(f"gave no answer in {format_duration(seconds)}")

    @abstractmethod
    def _send(self, inputs: RawTensors) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...


def _opened(message: JsonObject) -> JsonObject:
    if "lost" in message:
        raise ReplicaLost(message["lost"], message["had_begun"])
    if "error" in message:
        raise error_in(message)
    return message


class ReplicaLauncher(ABC):
    """Where replicas come from."""

    on_failure: Callable[[DlctlError], None]
    """The engine sets this. It is called if no replica from here can ever work again."""

    @abstractmethod
    async def start(self, seat: PlacedTask, version: ModelVersion) -> Replica:
        """One that has loaded and checked the weights."""

    def release_version(self, version: ModelVersion) -> None:
        version.weights.close()
