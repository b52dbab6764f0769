"""The agent's side of its tasks: it has them forked, tells them things, and ends them."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from pathlib import Path

from ...protocol.frames import JsonObject, encode_frame, read_frame
from ...protocol.task_context import (
    HALT_ACK_SECONDS,
    SAVE_TIMEOUT_SECONDS,
    STACK_SIGNAL,
    stack_file,
)
from ..redaction import Redactor
from ..spool import Spool
from . import process_tree
from .monitor import TaskMonitor

_START = (
    "import sys; sys.path[0] = sys.argv[1]; from dlctl.agent.tasks.forkserver import main; "
    "main(int(sys.argv[2]), sys.argv[3:])"
)
_END_SECONDS = 4
_STALL_SECONDS = 5


class TaskManager:
    def __init__(self, spool: Spool) -> None:
        self.mask = Redactor()
        self._spool = spool
        self._watched: dict[str, TaskMonitor] = {}
        self._generation = 0
        self._sending = threading.Lock()
        self._settled = threading.Event()
        self._ready = False
        self._saved_at: dict[str, int] = {}
        self._log = Path("warm.log").absolute()
        self._process: subprocess.Popen[bytes] | None = None

    def warm_up(
        self, python: str, library: Path, modules: list[str], variables: dict[str, str]
    ) -> None:
        """Start the process that forks tasks, unless it runs, and wait until it is ready.

        `variables` is its whole environment.
        """
        with self._sending:
            if self._process is None or (self._settled.is_set() and not self._ready):
                self._settled.clear()
                self._start_parent(python, library, modules, variables)
        self._settled.wait()
        if not self._ready and self._process:
            if (code := self._process.wait()) in (-signal.SIGKILL, -signal.SIGTERM):
                raise OSError(errno.EINTR, f"was killed by {signal.Signals(-code).name}")
            said = self._log.read_text(errors="replace").strip().splitlines()
            raise RuntimeError(self.mask(said[-1]) if said else f"exit code {code}")

    def start(self, label: JsonObject, request: JsonObject, listener: socket.socket | None) -> None:
        if label["generation"] < self._generation:
            raise RuntimeError(f"generation {label['generation']} is over")
        self._generation = label["generation"]
        self.end([each for each in self._all() if each.label["generation"] < self._generation])
        key = json.dumps(label)
        output, their_output = os.pipe()
        link, their_link = socket.socketpair()
        self._watched[key] = TaskMonitor(
            label, output, link, self._record, lambda: self._spool.has_room
        )
        theirs = [their_output, their_link.detach(), *([listener.detach()] if listener else [])]
        try:
            self._ask(request | {"key": key}, theirs)
        except OSError:
            if unborn := self._watched.pop(key, None):
                unborn.end(1, "the process that was to fork it was killed")
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def named(self, names: Collection[str] | None, up_to: int | None = None) -> list[TaskMonitor]:
        return [
            task
            for task in self._all()
            if (names is None or task.label["task"] in names)
            and (up_to is None or task.label["generation"] <= up_to)
        ]

    def pulses(self) -> list[JsonObject]:
        return [task.pulse() for task in self._all()]

    def end(self, tasks: list[TaskMonitor]) -> None:
        if tasks and self._ready:
            self._ask({"kill": [json.dumps(task.label) for task in tasks]}, [])
            self._wait_for(tasks, _END_SECONDS)

    def halt(self) -> None:
        """Have them save their last committed step and exit, and wait for that."""
        tasks = self._all()
        for task in tasks:
            task.tell("halt")
        self._wait_for(tasks, HALT_ACK_SECONDS)
        self._wait_for([task for task in tasks if task.is_saving], SAVE_TIMEOUT_SECONDS)

    def save_if_stalled(self, give_up_after: float) -> None:
        """For when no supervisor can judge why they wait. A save that was not needed harms none."""
        for key, task in list(self._watched.items()):
            pulse = task.pulse()
            if pulse.get("role") == "worker" and pulse["waited"] > give_up_after:
                task.tell("halt")
            elif (
                pulse.get("waited", 0) > _STALL_SECONDS and self._saved_at.get(key) != pulse["step"]
            ):
                self._saved_at[key] = pulse["step"]
                task.tell("save")

    def stack_of(self, task: TaskMonitor) -> str:
        """Where each of its threads is, in the words of faulthandler."""
        path = stack_file(Path(), task.label["task"])
        if not task.pid or not path.exists():
            return ""
        os.kill(task.pid, STACK_SIGNAL)
        time.sleep(0.2)
        return path.read_text(errors="replace")

    def close(self) -> None:
        if self._process:
            self._parent.shutdown(socket.SHUT_WR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_END_SECONDS if self._ready else 0)
            self._process.send_signal(signal.SIGKILL)
            self._process.wait()

    def _record(self, record: JsonObject) -> None:
        free_text = {key: self.mask(record[key]) for key in ("text", "error") if key in record}
        self._spool.append(record | free_text)

    def _all(self) -> list[TaskMonitor]:
        return list(self._watched.values())

    def _wait_for(self, tasks: list[TaskMonitor], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for task in tasks:
            task.over.wait(max(0, deadline - time.monotonic()))

    def _start_parent(
        self, python: str, library: Path, modules: list[str], variables: dict[str, str]
    ) -> None:
        self._parent, theirs = socket.socketpair()
        if sys.platform != "linux":
            modules = []  # macOS's system libraries do not survive a fork
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-u", "-c", _START, library, str(theirs.fileno()), *modules],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        threading.Thread(target=self._listen, daemon=True).start()

    def _ask(self, request: JsonObject, descriptors: list[int]) -> None:
        with self._sending:
            socket.send_fds(self._parent, [b"."], descriptors)
            self._parent.sendall(encode_frame(request))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message, _ = read_frame(self._parent.recv)
                if "ready" in message:
                    self._ready = True
                    self._settled.set()
                elif "forked" in message:
                    self._watched[message["forked"]].pid = message["pid"]
                elif "signalled" in message:
                    since = time.monotonic() if message["stopped"] else None
                    self._watched[message["signalled"]].stopped_since = since
                else:
                    self._watched.pop(message["ended"]).end(message["code"], message.get("reason"))
        orphans, self._watched, self._ready = self._all(), {}, False
        self._settled.set()
        for task in orphans:
            if task.pid:
                process_tree.kill_group(task.pid)
            task.end(1, "the process that forked it was killed")
