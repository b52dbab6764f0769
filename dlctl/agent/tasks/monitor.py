"""Monitors one task for its agent: the task's output, its events, its heartbeat and its exit."""

from __future__ import annotations

import codecs
import contextlib
import json
import logging
import os
import selectors
import signal
import socket
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ...protocol.stack_dumps import request_dump, stack_file
from ..probe import hardware
from ..redaction import Redactor
from ..spool import Spool

if TYPE_CHECKING:
    from ...protocol.commands import TaskCommand
    from ...protocol.task_events import (
        ExitEvent,
        Heartbeat,
        HeartbeatMessage,
        TaskEvent,
        TaskMessage,
    )

logger = logging.getLogger(__name__)

_MAX_LINE_BYTES = 1 << 16
_READ_BYTES = 1 << 14  # small, because the launcher does nothing else while it shows one piece
_FINAL_OUTPUT_BYTES = 1 << 20  # more than the pipes between a script and the agent can hold
_ROOM_POLL_SECONDS = 0.005
_LONG_THROTTLE_SECONDS = 1
_FREE_TEXT_KEYS = ("text", "error")
"""The keys, in events of any type, whose values may hold a secret."""


class TaskMonitor:
    """Copies one task's output and events into the spool, in a thread of its own.

    While the spool has no room, the output stays in its pipe, so the task blocks when it prints.
    Events and heartbeats are always read.
    """

    def __init__(
        self,
        name: str,
        generation: int,
        output: int,
        connection: socket.socket,
        spool: Spool,
        redactor: Redactor,
    ) -> None:
        self.name, self.generation = name, generation
        self.key = f"{name} of generation {generation}"
        self.pid: int | None = None
        self.is_saving = False
        self.stopped_since: float | None = None
        """When a signal such as SIGSTOP stopped the process, if it is stopped."""
        self.finished = threading.Event()
        """Set once the task's exit is in the spool."""
        self._output, self._connection = output, connection
        self._spool, self._redactor = spool, redactor
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._partial_lines = {output: b"", connection.fileno(): b""}
        self._unthrottled_bytes = 0
        """How much more output is read without flow control, because the script has ended."""
        self._last_long_throttle = float("-inf")
        self._heartbeat: HeartbeatMessage = {"type": "pulse"}
        self._heartbeat_time = time.monotonic()
        self._oom_kills_at_start = hardware.oom_kill_count()
        self._script_exit_code: int | None = None
        self._started_pid: int | None = None
        """The process that runs the user's code. For a script, that is the wrapper's child."""
        self._dump_lock = threading.Lock()
        self._exit_reader, self._exit_writer = os.pipe()
        """`report_exit` closes this pipe, to wake the thread."""
        threading.Thread(target=self._run, daemon=True).start()

    def heartbeat(self) -> Heartbeat:
        """Return the task's latest heartbeat, with its age and the time spent stopped."""
        now, latest = time.monotonic(), self._heartbeat
        heartbeat = cast("Heartbeat", latest.copy())
        heartbeat["task"], heartbeat["generation"] = self.name, self.generation
        heartbeat["mute"] = now - self._heartbeat_time
        since = self.stopped_since
        heartbeat["frozen"] = now - since if since else latest.get("frozen", 0)
        if "still" in heartbeat:  # waiting for the launcher to take output is not a hang
            heartbeat["still"] = min(heartbeat["still"], now - self._last_long_throttle)
        return heartbeat

    def send(self, command: TaskCommand) -> None:
        logger.debug("sending %s to %s", command, self.key)
        with contextlib.suppress(OSError):
            self._connection.send(f"{command}\n".encode(), socket.MSG_DONTWAIT)

    def dump_stack(self) -> str:
        """Return the stacks of the task's threads, or nothing if the task has no handler for it."""
        pid = self._started_pid or self.pid
        with self._dump_lock:
            return request_dump(stack_file(Path(), self.name), pid) if pid else ""

    def warn(self, text: str) -> None:
        """Record a warning of the agent's own about this task."""
        self._spool_event({"time": time.time(), "type": "warning", "text": text})

    def report_exit(self, code: int, reason: str | None) -> None:
        """Note that the process has ended. The exit is spooled after its remaining output."""
        logger.info("%s ended: %s", self.key, reason or f"exit code {code}")
        self._exit: ExitEvent = {
            "time": time.time(),
            "type": "exit",
            "code": code,
            "reason": reason,
            "out_of_memory": False,
        }
        os.close(self._exit_writer)

    def _run(self) -> None:
        sources = list(self._partial_lines)
        self._read_until_exit(sources)
        # The limit keeps a child process that goes on printing from delaying the exit event.
        for _ in range(_FINAL_OUTPUT_BYTES // _READ_BYTES):
            if not self._read_ready(sources, _readable(sources, 0)):
                break
        self._spool_output(self._partial_lines[self._output], is_last=True)
        self._spool_exit()
        self.finished.set()
        self._connection.close()
        for descriptor in (self._output, self._exit_reader):
            os.close(descriptor)

    def _read_until_exit(self, sources: list[int]) -> None:
        last_had_room = time.monotonic()
        while True:
            if self._unthrottled_bytes > 0 or self._spool.has_room:
                ready = _readable([*sources, self._exit_reader], None)
                last_had_room = time.monotonic()
            else:
                others = [each for each in sources if each != self._output]
                ready = _readable([*others, self._exit_reader], _ROOM_POLL_SECONDS)
                is_long = time.monotonic() - last_had_room > _LONG_THROTTLE_SECONDS
                if is_long and _readable([self._output], 0):
                    self._last_long_throttle = time.monotonic()
            if self._exit_reader in ready:
                return
            self._read_ready(sources, ready)

    def _read_ready(self, sources: list[int], ready: set[int]) -> bool:
        """Read the ready sources, and drop any that has closed. Returns whether any was ready."""
        sources[:] = [each for each in sources if each not in ready or self._read(each)]
        return bool(ready)

    def _read(self, descriptor: int) -> bool:
        """Read once from the output pipe or the socket. Returns false if it has closed."""
        try:
            data = os.read(descriptor, _READ_BYTES if descriptor == self._output else 1 << 16)
        except OSError:
            return False
        lines, newline, rest = (self._partial_lines[descriptor] + data).rpartition(b"\n")
        if descriptor == self._output:
            self._unthrottled_bytes -= len(data)
            self._spool_output(lines + newline)
            if len(rest) > _MAX_LINE_BYTES:
                self._spool_output(rest)
                rest = b""
        else:
            for line in lines.splitlines():
                with contextlib.suppress(ValueError):
                    self._handle_message(json.loads(line))
        self._partial_lines[descriptor] = rest
        return bool(data)

    def _handle_message(self, message: TaskMessage) -> None:
        if message["type"] == "pulse":
            self._heartbeat, self._heartbeat_time = message, time.monotonic()
        elif message["type"] == "script_ended":
            self._unthrottled_bytes = _FINAL_OUTPUT_BYTES
        elif message["type"] == "outcome":
            self._script_exit_code = message["code"]
        else:
            self.is_saving |= message["type"] == "saving"
            if message["type"] == "started":
                self._started_pid = message.get("pid")
            self._spool_event(message)

    def _spool_output(self, data: bytes, is_last: bool = False) -> None:
        if text := self._decoder.decode(data, is_last):
            self._spool_event({"type": "output", "text": text})

    def _spool_exit(self) -> None:
        event = self._exit
        if self._script_exit_code is not None:
            event["code"], event["is_script"] = self._script_exit_code, True
        if event["code"] == -signal.SIGKILL:
            event["out_of_memory"] = hardware.oom_kill_count() > self._oom_kills_at_start
        self._spool_event(event)

    def _spool_event(self, event: TaskEvent) -> None:
        """Label an event with its task, redact its free text, and append it to the spool."""
        event["task"], event["generation"] = self.name, self.generation
        fields = cast("dict[str, object]", event)
        for key in fields.keys() & _FREE_TEXT_KEYS:
            fields[key] = self._redactor(fields[key])
        self._spool.append(event)


def _readable(descriptors: list[int], timeout: float | None) -> set[int]:
    with selectors.DefaultSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return {key.fd for key, _ in selector.select(timeout)}
