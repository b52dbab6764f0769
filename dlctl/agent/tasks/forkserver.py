"""The warm parent: it imports torch once, and forks each task from there.

It must run no tensor op, or its children hang, and must never touch CUDA. It ends all that it
started when the agent closes its socket, or dies.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from pathlib import Path

from ...protocol.frames import JsonObject, encode_frame, read_frame
from ...protocol.paths import CODE
from ...protocol.task_context import TaskContext
from ..probe.nvidia_smi import narrow_visible
from . import process_tree
from .fast_exit import exit_quickly

SWEEP_SECONDS = 3


def main(descriptor: int, modules: list[str]) -> None:
    agent = socket.socket(fileno=descriptor)
    agent.set_inheritable(False)
    process_tree.adopt_orphans()
    gc.disable()  # importing makes many objects and little garbage
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:
        sys.exit(traceback.format_exc())
    gc.freeze()  # or each child's collector would copy every page that it looks at
    gc.enable()
    _become_task(*ForkServer(agent).serve())


class ForkServer:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._tasks: dict[int, str] = {}
        self._signalled, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> tuple[JsonObject, list[int]]:
        """Returns only in a forked child, with its request and descriptors."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._agent.sendall(encode_frame({"ready": True}))
            while True:
                ready = select.select([self._agent, self._signalled], [], [])[0]
                if self._signalled in ready:
                    self._signalled.recv(4096)
                    self._reap()
                if self._agent in ready:
                    _, descriptors, _, _ = socket.recv_fds(self._agent, 1, 3)
                    request, _ = read_frame(self._agent.recv)
                    if "kill" in request:
                        self._kill_tasks(request["kill"])
                    elif self._fork(request["key"], descriptors):
                        return request, descriptors
        self._kill_tasks(list(self._tasks.values()))
        process_tree.end_descendants(SWEEP_SECONDS)
        os._exit(0)

    def _fork(self, key: str, descriptors: list[int]) -> bool:
        try:
            pid = os.fork()
        except OSError as error:
            answer: JsonObject = {
                "ended": key,
                "code": 1,
                "reason": f"cannot fork: {error.strerror}",
            }
        else:
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for connection in (self._agent, self._signalled, self._wakeup):
                    connection.close()
                return True
            self._tasks[pid] = key
            answer = {"forked": key, "pid": pid}
        for descriptor in descriptors:
            os.close(descriptor)
        self._agent.sendall(encode_frame(answer))
        return False

    def _kill_tasks(self, keys: list[str]) -> None:
        for pid in (pid for pid, key in self._tasks.items() if key in keys):
            os.kill(pid, signal.SIGKILL)  # it may not lead its own group yet
            process_tree.kill_group(pid)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = ended
                if (stopped := os.WIFSTOPPED(status)) or os.WIFCONTINUED(status):
                    if key := self._tasks.get(pid):
                        self._agent.sendall(encode_frame({"signalled": key, "stopped": stopped}))
                elif key := self._tasks.pop(pid, None):
                    process_tree.kill_group(pid)
                    code = os.waitstatus_to_exitcode(status)
                    self._agent.sendall(encode_frame({"ended": key, "code": code}))


def _become_task(request: JsonObject, descriptors: list[int]) -> None:
    os.setsid()
    process_tree.die_with_parent()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    output, link, *reserved = descriptors
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.update(request["variables"])
    if (gpus := request.get("gpus")) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = narrow_visible(os.environ, gpus)
    listener = socket.socket(fileno=reserved[0]) if reserved else None
    module, _, function = request["entry"].partition(":")
    entry = getattr(importlib.import_module(module), function)
    sys.argv[1:] = []  # user code that parses arguments should find none
    folder = Path.cwd()
    entry(TaskContext(socket.socket(fileno=link), listener, folder, request["order"]))
    exit_quickly(folder / CODE)
