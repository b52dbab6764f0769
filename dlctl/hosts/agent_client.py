"""The launcher's hold on one agent: calls out, replies and records in, over any channel."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from typing import Any

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.hosts.channel import Channel
from dlctl.protocol.frames import JsonObject
from dlctl.transport.stream import Stream

SILENCE_SECONDS = 20
CALL_SECONDS = 600
_BEAT_SECONDS = 0.25


class CallFailed(HostError):
    """The agent answered a call with an error."""

    def __init__(self, host: str, call: str, reason: str, errno: str | None) -> None:
        hint = "free some space there" if errno in ("ENOSPC", "EDQUOT") else ""
        super().__init__(f"{host}: cannot {call.replace('_', ' ')}: {reason}", hint, host=host)
        self.reason = reason
        self.errno = errno


class LinkDownError(HostError):
    """No reply can come for now. The call may or may not have been carried out."""


class ReplacedError(HostError):
    """The agent has a newer supervisor."""


class SpoolReader:
    """Turns an agent's frames into records, each marked with its place in the spool."""

    def __init__(self, offsets: dict[str, int]) -> None:
        self.offsets = dict(offsets)
        """How much has been handed over, by the birth mark of the agent."""
        self._unfinished = b""

    def parse_records(self, frame: JsonObject, data: bytes) -> list[JsonObject]:
        birth, records = frame["birth"], []
        if frame["offset"] == self.offsets.setdefault(birth, 0):
            self._unfinished = b""  # a new channel sends that line again
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            self.offsets[birth] += len(line) + 1
            records.append(json.loads(line) | {"spool": [birth, self.offsets[birth]]})
        return records


class AgentClient:
    """When its channel closes or falls silent, calls fail until it has dialled a new one.

    `on_news` gets each spooled record, each heartbeat's `pulses`, and at last an error if the agent
    is gone or has another supervisor. `terms` are what the agent is greeted with.

    `when_handled` is given a function to call once the records so far have been dealt with. Until
    then the agent sends little more, and its tasks wait in their writes.
    """

    def __init__(
        self,
        host: str,
        stream: Stream,
        dial: Callable[[], Stream],
        terms: JsonObject,
        offsets: dict[str, int],
        on_news: Callable[[JsonObject | HostError], None],
        when_handled: Callable[[Callable[[], None]], None] = lambda acknowledge: acknowledge(),
    ) -> None:
        self.host = host
        self.has_backlog = False
        """Whether the agent has records that it has not sent yet."""
        self._when_handled = when_handled
        self.silence_seconds: float = SILENCE_SECONDS
        self._dial, self._terms, self._on_news = dial, terms, on_news
        self._spool = SpoolReader(offsets)
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[str, Future[Any]]] = {}
        self._lost: HostError | None = None
        self._leaving = threading.Event()
        self._changing = threading.Lock()
        self._take_up(stream)
        threading.Thread(target=self._keep_up, daemon=True).start()

    def call_async(self, call: str, blob: bytes = b"", **arguments: Any) -> Future[Any]:
        """Make a call (see agent/calls.py) without waiting for its reply."""
        number, reply = next(self._numbers), Future[Any]()
        with self._changing:
            if trouble := self.error:
                reply.set_exception(trouble)
            else:
                self._waiting[number] = (call, reply)
                self._channel.send({"call": call, "id": number, "arguments": arguments}, blob)
        return reply

    def call(self, call: str, blob: bytes = b"", **arguments: Any) -> Any:
        return self.result(self.call_async(call, blob, **arguments), call)

    def result(self, reply: Future[Any], call: str) -> Any:
        if not wait([reply], CALL_SECONDS).done:
            raise CallFailed(self.host, call, f"no reply in {CALL_SECONDS} s", None)
        return reply.result()

    @property
    def error(self) -> HostError | None:
        """Why a call would fail now."""
        if self._lost:
            return self._lost
        if self._channel.ended.is_set():
            problem = f"lost the connection to {self.host}"
        elif self._channel.unheard_beats * _BEAT_SECONDS > self.silence_seconds:
            problem = f"{self.host} has been silent for {self.silence_seconds:g} s"
        else:
            return None
        hint = "check that the host is up, and the network between here and there"
        return LinkDownError(problem, hint, host=self.host)

    def detach(self) -> None:
        """From now on the agent goes on without a supervisor."""
        self._terms["detached"] = True
        self._channel.send({"detach": True})
        self.call("clock")  # its reply shows that the word has come

    def shut_down(self, keep: bool = False) -> None:
        """Have the agent end its processes and exit. With `keep`, it leaves what they made."""
        self._leaving.set()
        self._channel.send({"goodbye": True, "keep": keep})

    def close(self, deadline: float = 0) -> None:
        """After a goodbye, wait for the agent to be gone. Without one, it waits for a channel."""
        if self._leaving.is_set() and not self.error:
            self._channel.ended.wait(max(0, deadline - time.monotonic()))
        with self._changing:
            self._leaving.set()
            self._channel.close()
            self._fail_waiting()

    def _take_up(self, stream: Stream) -> None:
        self._channel = Channel(stream, self._on_frame)
        self._channel.send(self._terms | {"offsets": self._spool.offsets})

    def _on_frame(self, message: JsonObject, blob: bytes) -> None:
        if "reply" in message:
            self._settle(message, blob)
        elif "replaced" in message:
            problem = f"another supervisor has taken the run over on {self.host}"
            self._lose(ReplacedError(problem, "watch it from there", host=self.host))
        else:
            for record in self._spool.parse_records(message, blob):
                self._on_news(record | {"host": self.host})
            received = message["offset"] + len(blob)
            self.has_backlog = received < message.get("end", 0)
            if blob:
                self._when_handled(functools.partial(self._channel.send, {"handled": received}))
            if "pulses" in message:
                self._on_news({"type": "pulses", "host": self.host, "pulses": message["pulses"]})

    def _settle(self, message: JsonObject, blob: bytes) -> None:
        call, reply = self._waiting.pop(message["reply"], ("", Future()))
        with contextlib.suppress(InvalidStateError):
            if "error" in message:
                failure = CallFailed(self.host, call, message["error"], message.get("errno"))
                reply.set_exception(failure)
            else:
                reply.set_result(blob if message.get("is_blob") else message["result"])

    def _fail_waiting(self) -> None:
        trouble, waiting, self._waiting = self.error, self._waiting, {}
        for _, reply in list(waiting.values()):
            with contextlib.suppress(InvalidStateError):
                reply.set_exception(trouble or LinkDownError(f"lost the connection to {self.host}"))

    def _lose(self, error: HostError) -> None:
        self._lost = error
        if not self._leaving.is_set():
            self._on_news(error)

    def _keep_up(self) -> None:
        # Beats are counted, not timed, so that a launcher that was suspended blames no host.
        dialling: Future[None] | None = None
        while not self._leaving.wait(_BEAT_SECONDS):
            self._channel.send({"beat": True})
            self._channel.unheard_beats += 1
            if not self.error:
                continue
            with self._changing:
                self._fail_waiting()
            if self._lost:
                return self._channel.close()
            if dialling is None or dialling.done():
                dialling = run_in_thread(self._dial_again)
        return None

    def _dial_again(self) -> None:
        """A silent channel stays open meanwhile: its end would tell the agent to stop the run."""
        try:
            stream = self._dial()
        except AgentGoneError as error:
            return self._lose(error)
        except HostError:
            return time.sleep(_BEAT_SECONDS)
        with self._changing:
            if self._leaving.is_set() or not self.error:
                return stream.close()
            self._channel.close()
            self._fail_waiting()
            return self._take_up(stream)
