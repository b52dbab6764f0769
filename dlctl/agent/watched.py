"""One task as its agent sees it: its output, its events, its pulse and its end."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable

from . import probe
from .frames import Message

_LONGEST_LINE = 1 << 16


class WatchedTask:
    def __init__(
        self, label: Message, output: int, link: socket.socket, spool: Callable[[Message], None]
    ) -> None:
        self.label = label
        """Its task and generation, which go on all that is spooled for it."""
        self.pid: int | None = None
        self.is_saving = False
        self.stopped_since: float | None = None
        self.over = threading.Event()
        self._output, self._link = output, link
        self._spool = spool
        self._pulse: Message = {}
        self._pulsed = time.monotonic()
        self._memory_kills = probe.memory_kills()
        self._unfinished = {output: b"", link.fileno(): b""}
        self._ended, self._announce_end = os.pipe()
        self._exit: Message = {}
        self._outcome: Message = {}
        """How the script ended that it minded."""
        threading.Thread(target=self._watch, daemon=True).start()

    def pulse(self) -> Message:
        """What it last said of itself, how long ago that was, and how long it has been frozen."""
        now = time.monotonic()
        frozen = now - self.stopped_since if self.stopped_since else self._pulse.get("frozen", 0)
        return self._pulse | self.label | {"mute": now - self._pulsed, "frozen": frozen}

    def tell(self, word: str) -> None:
        with contextlib.suppress(OSError):
            self._link.send(f"{word}\n".encode(), socket.MSG_DONTWAIT)

    def end(self, code: int, reason: str | None) -> None:
        self._exit = {"time": time.time(), "type": "exit", "code": code, "reason": reason}
        os.close(self._announce_end)

    def _watch(self) -> None:
        sources = list(self._unfinished)
        with selectors.DefaultSelector() as selector:
            for descriptor in (*sources, self._ended):
                selector.register(descriptor, selectors.EVENT_READ)
            # Its last words come before its exit, but a child that prints on does not delay that.
            reads_after_end = 64
            while reads_after_end:
                ready = {key.fd for key, _ in selector.select()}
                if self._ended in ready:
                    reads_after_end = reads_after_end - 1 if len(ready) > 1 else 0
                for descriptor in sources:
                    if descriptor in ready and not self._read(descriptor):
                        selector.unregister(descriptor)
        self._spool_output(self._unfinished[self._output])
        ending = self._exit | self._outcome
        ending["out_of_memory"] = ending["code"] == -9 and probe.memory_kills() > self._memory_kills
        self._spool(ending | self.label)
        self.over.set()
        self._link.close()
        for descriptor in (self._output, self._ended):
            os.close(descriptor)

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, 1 << 16)
        except OSError:
            return False
        lines, newline, rest = (self._unfinished[descriptor] + data).rpartition(b"\n")
        if descriptor == self._output:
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

    def _take(self, event: Message) -> None:
        if event["type"] == "pulse":
            self._pulse, self._pulsed = event, time.monotonic()
            return
        if event["type"] == "outcome":
            self._outcome = {"code": event["code"], "is_script": True}
            return
        self.is_saving |= event["type"] == "saving"
        self._spool(event | self.label)

    def _spool_output(self, text: bytes) -> None:
        if text:
            self._spool({"type": "output", "text": text.decode(errors="replace"), **self.label})
