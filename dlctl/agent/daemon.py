"""The agent's life: it serves one supervisor at a time, and minds the run while it has none."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ..protocol.checkpoint_layout import keep_newest
from ..protocol.files import remove_tree
from ..protocol.frames import JsonObject, encode_frame, read_frame
from ..protocol.paths import CHECKPOINTS, PERSISTENT_DIRS
from ..protocol.task_context import DETACHED_TIMEOUT_SECONDS
from .cleanup import clear
from .rpc_handlers import RpcHandlers
from .spool import Spool
from .storage.script_workdir import preserve_workdir
from .tasks.manager import TaskManager

BEAT_SECONDS = 0.25
RECONNECT_SECONDS = 5
"""How long an attached run waits after its channel closed with no goodbye."""
_ALONE_SECONDS = _LAST_CALLS_SECONDS = 3


class Agent:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._folder = Path.cwd()
        self._birth = os.urandom(3).hex()
        """Tells this agent's spool from that of an earlier one with its name."""
        self._spool = Spool(self._folder / "spool.jsonl")
        self._tasks = TaskManager(self._spool)
        self._calls = RpcHandlers(self._folder, self._tasks)
        self._channel: _Channel | None = None
        self._terms: JsonObject = {"term": -1, "detached": False, "patience": RECONNECT_SECONDS}
        self._heard = time.monotonic()
        self._closed = False
        self._answering: list[threading.Thread] = []
        self._farewell: JsonObject = {"keep": True}
        self._ending = threading.Event()

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_heard", float("-inf")))
        threading.Thread(target=self._accept, daemon=True).start()
        try:
            while not self._ending.wait(0.1):
                alone = time.monotonic() - self._heard
                if alone > self._patience():
                    self._tasks.halt()
                    break
                if alone > _ALONE_SECONDS and "keep" in self._terms:
                    self._tasks.save_if_stalled(self._terms["patience"])
                    keep_newest(self._folder / CHECKPOINTS, self._terms["keep"])
                    self._ending.wait(BEAT_SECONDS)
            self._calls.close()
        finally:
            self._tidy_up()

    def _patience(self) -> float:
        if self._terms["detached"]:
            return DETACHED_TIMEOUT_SECONDS
        reconnect = self._terms.get("reconnect", RECONNECT_SECONDS)
        return reconnect if self._closed else self._terms["patience"]

    def _tidy_up(self) -> None:
        deadline = time.monotonic() + _LAST_CALLS_SECONDS
        for call in self._answering:  # or one would write on into the folder
            call.join(max(0, deadline - time.monotonic()))
        preserve_workdir(self._folder)
        held = (path for name in PERSISTENT_DIRS for path in (self._folder / name).rglob("*"))
        if self._farewell["keep"] and any(path.is_file() for path in held):
            clear(self._folder, PERSISTENT_DIRS)
        else:
            remove_tree(self._folder)

    def _accept(self) -> None:
        while True:
            channel = _Channel(self._listener.accept()[0])
            threading.Thread(target=self._greet, args=(channel,), daemon=True).start()

    def _greet(self, channel: _Channel) -> None:
        with contextlib.suppress(EOFError, OSError):
            hello, _ = channel.read()
            offset = hello.get("offsets", {}).get(self._birth, 0)
            if "dismiss" in hello:
                self._ending.set()
            elif "peek" in hello:
                self._send_spool_so_far(channel, offset)
                channel.read()  # closing first could lose what is still on its way
            elif self._is_outranked(hello):
                channel.send({"replaced": True})
                channel.read()
            else:
                self._serve_supervisor(channel, hello, offset)
        if channel is self._channel and not self._closed:
            self._closed, self._heard = True, time.monotonic()
        channel.close()

    def _is_outranked(self, hello: JsonObject) -> bool:
        """Of two supervisors with one term, as copies of a run folder give, the first stays."""
        if hello["term"] == self._terms["term"]:
            return hello["supervisor"] != self._terms["supervisor"]
        return hello["term"] < self._terms["term"]

    def _serve_supervisor(self, channel: _Channel, hello: JsonObject, offset: int) -> None:
        earlier, self._channel = self._channel, channel
        self._terms, self._heard, self._closed = hello, time.monotonic(), False
        if earlier:
            earlier.close()
        self._spool.acknowledge(offset)
        threading.Thread(target=self._send_spool, args=(channel, offset), daemon=True).start()
        while channel is self._channel:
            message, blob = channel.read(self._note_life)
            if "handled" in message and channel is self._channel:
                self._spool.acknowledge(message["handled"])
                if hello.get("discards_output"):
                    self._spool.discard_handled()
            if "goodbye" in message:
                self._farewell = message
                self._ending.set()
                threading.Event().wait()  # the channel's end tells that all is gone
            if "detach" in message:
                self._terms["detached"] = True
            if "id" in message:
                call = threading.Thread(
                    target=self._answer, args=(channel, message, blob), daemon=True
                )
                call.start()
                self._answering = [*filter(threading.Thread.is_alive, self._answering), call]

    def _note_life(self) -> None:
        self._spool.note_launcher_alive()
        if self._heard > float("-inf"):
            self._heard = time.monotonic()

    def _send_spool(self, channel: _Channel, offset: int) -> None:
        """With nothing to tell, the frames are the heartbeat."""
        due = 0.0
        with contextlib.suppress(OSError):
            while True:
                data = self._spool.read_when_wanted(offset, BEAT_SECONDS)
                frame: JsonObject = {
                    "birth": self._birth,
                    "offset": offset,
                    "end": self._spool.size,
                }
                if not data or time.monotonic() >= due:
                    frame["pulses"], due = self._tasks.pulses(), time.monotonic() + BEAT_SECONDS
                channel.send(frame, data)
                offset += len(data)

    def _send_spool_so_far(self, channel: _Channel, offset: int) -> None:
        """Answers one who only looks. The last frame has the pulses, and no data."""
        end = self._spool.size
        while offset < end:
            data = self._spool.read(offset)
            channel.send({"birth": self._birth, "offset": offset}, data)
            offset += len(data)
        channel.send({"birth": self._birth, "offset": offset, "pulses": self._tasks.pulses()})

    def _answer(self, channel: _Channel, call: JsonObject, blob: bytes) -> None:
        reply: JsonObject = {"reply": call["id"]}
        data = b""
        try:
            arguments = call["arguments"] | ({"blob": blob} if blob else {})
            result = getattr(self._calls, call["call"])(**arguments)
            if isinstance(result, bytes):
                data = result
            reply |= {"is_blob": True} if isinstance(result, bytes) else {"result": result}
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            reply["error"] = f"{error.strerror or error}{where}"
            reply["errno"] = errno.errorcode.get(error.errno or 0)
        except Exception as error:
            reply["error"] = str(error) or repr(error)
        with contextlib.suppress(OSError):
            channel.send(reply, data)


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def read(self, on_bytes: Callable[[], None] = lambda: None) -> tuple[JsonObject, bytes]:
        def receive(limit: int) -> bytes:
            data = self._connection.recv(limit)
            on_bytes()
            return data

        return read_frame(receive)

    def send(self, message: JsonObject, blob: bytes = b"") -> None:
        with self._sending:
            self._connection.sendall(encode_frame(message, blob))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        with self._sending:
            self._connection.close()
