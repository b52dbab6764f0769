"""One task as its agent sees it: its output, its events, its pulse and its end."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable

from ...protocol.frames import JsonObject
from ..probe import hardware

_LONGEST_LINE = 1 << 16
_READ_BYTES = 1 << 14  # small, as the launcher does nothing else while it shows one piece
_LAST_OUTPUT_BYTES = 1 << 20  # more than the pipes between a script and the agent hold
_ROOM_POLL_SECONDS = 0.005
_LONG_HOLD_SECONDS = 1


class TaskMonitor:
    """Spools a task's output and events. Without `has_room`, its output waits in the pipe."""

    def __init__(
        self,
        label: JsonObject,
        output: int,
        link: socket.socket,
        spool: Callable[[JsonObject], None],
        has_room: Callable[[], bool],
    ) -> None:
        self.label = label
        """Its task and generation, which go on all that is spooled for it."""
        self.pid: int | None = None
        self.is_saving = False
        self.stopped_since: float | None = None
        self.over = threading.Event()
        self._output, self._link = output, link
        self._spool, self._has_room = spool, has_room
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._last_output_bytes = 0
        """How much is still read without room, because the task or its script has ended."""
        self._last_long_hold = float("-inf")
        self._pulse: JsonObject = {}
        self._pulsed = time.monotonic()
        self._memory_kills = hardware.oom_kill_count()
        self._unfinished = {output: b"", link.fileno(): b""}
        self._ended, self._announce_end = os.pipe()
        self._exit: JsonObject = {}
        self._outcome: JsonObject = {}
        """How the script ended that it minded."""
        threading.Thread(target=self._watch, daemon=True).start()

    def pulse(self) -> JsonObject:
        """What it last said of itself, how long ago that was, and how long it has been frozen."""
        now = time.monotonic()
        frozen = now - self.stopped_since if self.stopped_since else self._pulse.get("frozen", 0)
        pulse = self._pulse | self.label | {"mute": now - self._pulsed, "frozen": frozen}
        if "still" in pulse:  # waiting for the launcher to take its output is no hang
            pulse["still"] = min(pulse["still"], now - self._last_long_hold)
        return pulse

    def tell(self, word: str) -> None:
        with contextlib.suppress(OSError):
            self._link.send(f"{word}\n".encode(), socket.MSG_DONTWAIT)

    def end(self, code: int, reason: str | None) -> None:
        self._exit = {"time": time.time(), "type": "exit", "code": code, "reason": reason}
        os.close(self._announce_end)

    def _watch(self) -> None:
        sources = list(self._unfinished)
        self._read_until_end(sources)
        # Its last words come before its exit, but a child that prints on does not delay that.
        for _ in range(_LAST_OUTPUT_BYTES // _READ_BYTES):
            if not self._read_ready(sources, _readable(sources, 0)):
                break
        self._spool_output(self._unfinished[self._output], is_last=True)
        ending = self._exit | self._outcome
        ending["out_of_memory"] = (
            ending["code"] == -9 and hardware.oom_kill_count() > self._memory_kills
        )
        self._spool(ending | self.label)
        self.over.set()
        self._link.close()
        for descriptor in (self._output, self._ended):
            os.close(descriptor)

    def _read_until_end(self, sources: list[int]) -> None:
        had_room = time.monotonic()
        while True:
            if self._last_output_bytes > 0 or self._has_room():
                ready = _readable([*sources, self._ended], None)
                had_room = time.monotonic()
            else:
                others = [each for each in sources if each != self._output]
                ready = _readable([*others, self._ended], _ROOM_POLL_SECONDS)
                is_long = time.monotonic() - had_room > _LONG_HOLD_SECONDS
                if is_long and _readable([self._output], 0):
                    self._last_long_hold = time.monotonic()
            if self._ended in ready:
                return
            self._read_ready(sources, ready)

    def _read_ready(self, sources: list[int], ready: set[int]) -> bool:
        """Returns whether any was ready. Those that have closed are removed from `sources`."""
        sources[:] = [each for each in sources if each not in ready or self._read(each)]
        return bool(ready)

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _READ_BYTES if descriptor == self._output else 1 << 16)
        except OSError:
            return False
        lines, newline, rest = (self._unfinished[descriptor] + data).rpartition(b"\n")
        if descriptor == self._output:
            self._last_output_bytes -= len(data)
            self._spool_output(lines + newline)
            if len(rest) > _LONGEST_LINE:
                self._spool_output(rest)
                rest = b""
        else:
            for line in lines.splitlines():
                with contextlib.suppress(ValueError):
                    self._take(json.loads(line))
        self._unfinished[descriptor] = rest
        return bool(data)

    def _take(self, event: JsonObject) -> None:
        if event["type"] == "pulse":
            self._pulse, self._pulsed = event, time.monotonic()
            return
        if event["type"] == "script_ended":
            self._last_output_bytes = _LAST_OUTPUT_BYTES
            return
        if event["type"] == "outcome":
            self._outcome = {"code": event["code"], "is_script": True}
            return
        self.is_saving |= event["type"] == "saving"
        self._spool(event | self.label)

    def _spool_output(self, data: bytes, is_last: bool = False) -> None:
        if text := self._decoder.decode(data, is_last):
            self._spool({"type": "output", "text": text, **self.label})


def _readable(descriptors: list[int], seconds: float | None) -> set[int]:
    with selectors.DefaultSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return {key.fd for key, _ in selector.select(seconds)}
