"""The launcher's client for one agent. It sends calls, receives events, and reconnects."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from typing import Any

from dlctl.concurrency import run_in_thread
from dlctl.errors import HostError
from dlctl.hosts.bootstrap import AgentGoneError
from dlctl.protocol.events import HeartbeatBatch
from dlctl.protocol.frames import encode_frame, read_frame
from dlctl.protocol.rpc import Call, ReadClock, Reply
from dlctl.protocol.session import (
    AgentFrame,
    Hello,
    Lease,
    LogLine,
    Response,
    SpoolFrame,
    SpoolOffsets,
    SupervisorFrame,
)
from dlctl.protocol.task_events import TaskEvent
from dlctl.transport.stream import Stream

logger = logging.getLogger(__name__)
agent_logger = logging.getLogger("dlctl.agent")
"""Logs the lines that agents have logged on their hosts."""

SILENCE_SECONDS = 20
CALL_SECONDS = 600
_HEARTBEAT_SECONDS = 0.25

AgentMessage = TaskEvent | HeartbeatBatch | HostError
"""What an agent streams, or the error that says why it never will again."""


class CallFailed(HostError):
    """The agent answered a call with an error, or did not answer in time."""

    def __init__(self, host: str, action: str, reason: str, errno: str | None) -> None:
        hint = "free some space there" if errno in ("ENOSPC", "EDQUOT") else ""
        super().__init__(f"{host}: cannot {action}: {reason}", hint, host=host)
        self.reason = reason
        self.errno = errno


class LinkDownError(HostError):
    """The connection is down for now. The agent may or may not have carried out the call."""


class ReplacedError(HostError):
    """The agent has a newer supervisor."""


class ReplacedByHostError(ReplacedError):
    """That supervisor is on one of the hosts, so the launcher may take the run back."""


class SpoolReader:
    """Parses the spool that an agent streams into events, each marked with its offset."""

    def __init__(self, offsets: SpoolOffsets) -> None:
        self.offsets = dict(offsets)
        """How many bytes of each spool have been parsed."""
        self._partial_line = b""

    def parse_records(self, frame: SpoolFrame, data: bytes) -> list[TaskEvent]:
        spool_id, events = frame["birth"], []
        if frame["offset"] == self.offsets.setdefault(spool_id, 0):
            self._partial_line = b""  # a new channel sends that line again
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self.offsets[spool_id] += len(line) + 1
            events.append(json.loads(line) | {"spool": [spool_id, self.offsets[spool_id]]})
        return events


class AgentClient:
    """The connection to one agent. When it closes or falls silent, calls fail until it is back.

    `stream` is the first channel, and `dial` opens each later one. `on_message` gets the tasks'
    events and heartbeats, and finally an error if the agent is gone or has a newer supervisor.

    `when_handled` provides flow control. It gets a function to call once the events so far have
    been handled. Until that call the agent sends little more, and tasks block when they print.
    """

    def __init__(
        self,
        host: str,
        stream: Stream,
        dial: Callable[[], Stream],
        lease: Lease,
        offsets: SpoolOffsets,
        on_message: Callable[[AgentMessage], None],
        when_handled: Callable[[Callable[[], None]], None] = lambda acknowledge: acknowledge(),
    ) -> None:
        self.host = host
        self.has_backlog = False
        """Whether the agent has events that it has not sent yet."""
        self.silence_seconds: float = SILENCE_SECONDS
        """How long the agent may be silent before calls fail."""
        self._dial, self._lease = dial, lease
        self._on_message, self._when_handled = on_message, when_handled
        self._spool = SpoolReader(offsets)
        self._call_ids = itertools.count()
        self._pending: dict[int, tuple[str, Future[Any]]] = {}
        """For each call that awaits its reply, its description and its future."""
        self._fatal_error: HostError | None = None
        self._closing = threading.Event()
        self._channel_lock = threading.Lock()
        self._open_channel(stream)
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def call(self, call: Call[Reply]) -> Reply:
        """Make a call, and return its reply. protocol/rpc.py declares the calls."""
        return self.result(self.call_async(call), _describe(call))

    def call_async(self, call: Call[Reply]) -> Future[Reply]:
        """Make a call without waiting for its reply."""
        call_id, reply = next(self._call_ids), Future[Reply]()
        arguments, blob = call.to_wire()
        with self._channel_lock:
            if error := self.error:
                reply.set_exception(error)
            else:
                self._pending[call_id] = (_describe(call), reply)
                self._channel.send(
                    {"call": call.method, "id": call_id, "arguments": arguments}, blob
                )
        return reply

    def result(self, reply: Future[Reply], action: str) -> Reply:
        """Wait for the reply to `call_async`. On a timeout, the error says "cannot ACTION"."""
        if not wait([reply], CALL_SECONDS).done:
            raise CallFailed(self.host, action, f"no reply in {CALL_SECONDS} s", None)
        return reply.result()

    @property
    def error(self) -> HostError | None:
        """The error that a call would fail with now, or None while the connection is up."""
        if self._fatal_error:
            return self._fatal_error
        if self._channel.ended.is_set():
            problem = f"lost the connection to {self.host}"
        elif self._channel.missed_heartbeats * _HEARTBEAT_SECONDS > self.silence_seconds:
            problem = f"{self.host} has been silent for {self.silence_seconds:g} s"
        else:
            return None
        hint = "check that the host is up, and the network between here and there"
        return LinkDownError(problem, hint, host=self.host)

    def detach(self) -> None:
        """Tell the agent to keep the run going without a supervisor."""
        logger.debug("%s: detaching from the agent", self.host)
        self._lease["detached"] = True
        self._channel.send({"detach": True})
        self.call(ReadClock())  # any reply proves that the frame before it has arrived

    def resign(self) -> Future[float]:
        """Tell the agent that the channel will close, but not because the launcher has exited."""
        self._channel.send({"resign": True})
        return self.call_async(ReadClock())

    def shut_down(self, keep: bool = False) -> None:
        """Tell the agent to kill its tasks and exit. With `keep`, checkpoints and outputs stay."""
        logger.debug("%s: shutting the agent down (keep files: %s)", self.host, keep)
        self._closing.set()
        self._channel.send({"goodbye": True, "keep": keep})

    def close(self, deadline: float = 0) -> None:
        """Close the connection. After `shut_down`, first wait until `deadline` for the exit.

        An agent that was not shut down waits for a new connection.
        """
        if self._closing.is_set() and not self.error:
            self._channel.ended.wait(max(0, deadline - time.monotonic()))
        with self._channel_lock:
            self._closing.set()
            self._channel.close()
            self._fail_pending_calls()

    def _open_channel(self, stream: Stream) -> None:
        self._channel = _Channel(stream, self._on_frame)
        hello: Hello = {**self._lease, "offsets": self._spool.offsets}
        self._channel.send(hello)

    def _on_frame(self, frame: AgentFrame, blob: bytes) -> None:
        if "replaced" in frame:
            self._give_up(self._replaced_by(frame.get("host")))
            return
        for line in frame.get("logs", ()):
            self._log_agent_line(line)
        if "reply" in frame:
            self._on_response(frame, blob)
        else:
            self._on_spool_frame(frame, blob)

    def _replaced_by(self, host: str | None) -> ReplacedError:
        problem = f"another supervisor has taken the run over on {self.host}"
        kind = ReplacedByHostError if host else ReplacedError
        return kind(problem, "watch it from there", host=self.host)

    def _log_agent_line(self, line: LogLine) -> None:
        delay = f" ({line['age']:.0f} s ago)" if line["age"] >= 1 else ""
        agent_logger.log(line["level"], "%s: %s%s", self.host, line["text"], delay)

    def _on_response(self, response: Response, blob: bytes) -> None:
        action, reply = self._pending.pop(response["reply"], ("", Future()))
        with contextlib.suppress(InvalidStateError):
            if "error" in response:
                failure = CallFailed(self.host, action, response["error"], response.get("errno"))
                reply.set_exception(failure)
            else:
                reply.set_result(blob if response.get("is_blob") else response["result"])

    def _on_spool_frame(self, frame: SpoolFrame, data: bytes) -> None:
        for event in self._spool.parse_records(frame, data):
            event["host"] = self.host
            self._on_message(event)
        received = frame["offset"] + len(data)
        self.has_backlog = received < frame.get("end", 0)
        if data:
            self._when_handled(functools.partial(self._channel.send, {"handled": received}))
        if "pulses" in frame:
            self._on_message({"type": "pulses", "host": self.host, "pulses": frame["pulses"]})

    def _fail_pending_calls(self) -> None:
        error, pending, self._pending = self.error, self._pending, {}
        for _, reply in list(pending.values()):
            with contextlib.suppress(InvalidStateError):
                reply.set_exception(error or LinkDownError(f"lost the connection to {self.host}"))

    def _give_up(self, error: HostError) -> None:
        logger.info("%s", error.message)
        self._fatal_error = error
        if not self._closing.is_set():
            self._on_message(error)

    def _keep_alive(self) -> None:
        """Send heartbeats, notice when the agent's heartbeats stop, and reconnect."""
        # Heartbeats are counted and not timed, so that a suspended launcher blames no host.
        reconnecting: Future[None] | None = None
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            self._channel.send({"beat": True})
            self._channel.missed_heartbeats += 1
            # The agent may have exited since the wait, because `shut_down` told it to.
            if not (error := self.error) or self._closing.is_set():
                continue
            with self._channel_lock:
                self._fail_pending_calls()
            if self._fatal_error:
                self._channel.close()
                return
            if not self._channel.is_reported_down:
                self._channel.is_reported_down = True
                logger.info("%s; reconnecting", error.message)
            if reconnecting is None or reconnecting.done():
                reconnecting = run_in_thread(self._reconnect)

    def _reconnect(self) -> None:
        """Try once to open a new channel.

        A silent channel stays open meanwhile, because the agent stops the run if it closes.
        """
        try:
            stream = self._dial()
        except AgentGoneError as error:
            vote = error.vote  # the hosts may have finished the run, and ended their agents
            own, term = self._lease["supervisor"], self._lease["term"]
            if vote and vote["supervisor"] != own and vote["term"] >= term:
                self._give_up(self._replaced_by(vote["host"]))
            else:
                self._give_up(error)
            return
        except HostError:
            time.sleep(_HEARTBEAT_SECONDS)
            return
        with self._channel_lock:
            if self._closing.is_set() or not self.error:
                stream.close()
                return
            self._channel.close()
            self._fail_pending_calls()
            self._open_channel(stream)
        logger.info("%s: reconnected to the agent", self.host)


class _Channel:
    """One stream to an agent, with a thread that reads frames and a thread that writes them."""

    def __init__(self, stream: Stream, on_frame: Callable[[AgentFrame, bytes], None]) -> None:
        self.missed_heartbeats = 0
        self.is_reported_down = False
        self.ended = threading.Event()
        self._stream, self._on_frame = stream, on_frame
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        for loop in (self._read_frames, self._write_frames):
            threading.Thread(target=loop, daemon=True).start()

    def send(self, frame: Hello | SupervisorFrame, blob: bytes = b"") -> None:
        self._outgoing.put(encode_frame(frame, blob))

    def close(self) -> None:
        """Close the stream. Once this returns, `on_frame` is not called again."""
        self._stream.close()
        self.ended.wait()

    def _receive(self, limit: int) -> bytes:
        data = self._stream.receive(limit)
        if data:
            self.missed_heartbeats = 0
        return data

    def _read_frames(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._on_frame(*read_frame(self._receive))
        finally:
            self._outgoing.put(None)
            self.ended.set()

    def _write_frames(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._outgoing.get():
                self._stream.send(data)


def _describe(call: Call[Any]) -> str:
    """Return "list files" for a `ListFiles` call."""
    return " ".join(re.findall(r"[A-Z][a-z]*", type(call).__name__)).lower()
