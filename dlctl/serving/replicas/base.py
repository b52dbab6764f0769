"""What the batcher and the engine need of a replica, wherever it runs."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from typing import NamedTuple

from dlctl.agent.frames import Message
from dlctl.errors import HostError, error_from_record
from dlctl.serving.tensors import Answer, Tensors
from dlctl.serving.weights import Weights
from dlctl.spec.placement import PlacedTask
from dlctl.spec.units import format_duration

START_SECONDS = 1800  # a factory may download a large model


class Version(NamedTuple):
    number: int
    weights: Weights


class ReplicaLost(Exception):
    """With how, in words that follow the replica's name."""


class Replica(ABC):
    """It works on one batch at a time."""

    def __init__(self, seat: PlacedTask, version: int, timeout: float) -> None:
        self.seat, self.version = seat, version
        self.signature: Message | None = None
        self._loop, self._timeout = asyncio.get_running_loop(), timeout
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._reply: asyncio.Future[tuple[Message, Tensors]] = self._loop.create_future()

    async def wait_until_ready(self) -> None:
        try:
            self.signature = (await self._next_reply(START_SECONDS))[0]["signature"]
        except ReplicaLost as loss:
            who = f"{self.seat.name} on {self.seat.host}"
            hint = "check the memory there, and what it printed"
            raise HostError(f"{who} {loss} while it loaded the model", hint) from None
        except BaseException:
            self.close()
            raise

    async def run(self, inputs: Tensors) -> Answer:
        """Raises the model's error, or ReplicaLost."""
        if self.ended.done():
            raise ReplicaLost(self.ended.result())
        self._reply = self._loop.create_future()
        self._send(inputs)
        message, outputs = await self._next_reply(self._timeout)
        return Answer(outputs, message["form"], self.version)

    def close(self, how: str = "was ended") -> None:
        if not self.ended.done():
            self.ended.set_result(how)
            self.hear({"lost": how}, {})
            self._end()

    def hear(self, message: Message, tensors: Tensors) -> None:
        if not self._reply.done():
            self._reply.set_result((message, tensors))

    async def _next_reply(self, seconds: float) -> tuple[Message, Tensors]:
        alarm = self._loop.call_later(seconds, self._give_up, seconds)
        try:
            message, tensors = await self._reply
        finally:
            alarm.cancel()
        if "lost" in message:
            raise ReplicaLost(message["lost"])
        if "error" in message:
            raise error_from_record(message["error"])
        return message, tensors

    def _give_up(self, seconds: float) -> None:
        self.close(f"gave no answer in {format_duration(seconds)}")

    @abstractmethod
    def _send(self, inputs: Tensors) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...


class Station(ABC):
    """Where replicas come from."""

    @abstractmethod
    async def start(self, seat: PlacedTask, version: Version) -> Replica:
        """One that has loaded and checked the weights."""

    def forget(self, version: Version) -> None:
        version.weights.close()
