"""The fork server: a process that imports torch once, and then forks each task.

It must never run a tensor op, or its children hang, and it must never touch CUDA. When the agent
closes its socket or dies, the fork server kills all of its descendants.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ...protocol.frames import encode_frame, read_frame
from ...protocol.paths import CODE
from ...protocol.task_context import TaskContext
from ..probe.nvidia_smi import narrow_visible
from . import process_tree
from .fast_exit import exit_quickly

if TYPE_CHECKING:
    from ...protocol.forkserver_messages import ForkRequest, ForkServerReport, ForkServerRequest

_KILL_DESCENDANTS_SECONDS = 3


def main() -> None:
    """Import the modules that the arguments name, and serve the agent, whose socket is stdin."""
    agent, modules = socket.socket(fileno=os.dup(0)), sys.argv[1:]
    with open(os.devnull) as devnull:
        os.dup2(devnull.fileno(), 0)
    process_tree.adopt_orphans()
    gc.disable()  # importing makes many objects and little garbage
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:
        sys.exit(traceback.format_exc())
    gc.freeze()  # otherwise each child's collector would copy every page that it looks at
    gc.enable()
    _run_task(*ForkServer(agent).serve())


class ForkServer:
    """Forks and kills tasks at the agent's request, and reports when they stop or exit."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._keys_by_pid: dict[int, str] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> tuple[ForkRequest, list[int]]:
        """Serve the agent. Only a forked child returns, with its request and file descriptors."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._report({"ready": True})
            while True:
                ready = select.select([self._agent, self._wakeup_reader], [], [])[0]
                if self._wakeup_reader in ready:
                    self._wakeup_reader.recv(4096)
                    self._reap()
                if self._agent in ready:
                    _, descriptors, _, _ = socket.recv_fds(self._agent, 1, 3)
                    request: ForkServerRequest = read_frame(self._agent.recv)[0]
                    if "kill" in request:
                        self._kill_tasks(request["kill"])
                    elif self._fork(request["key"], descriptors):
                        return request, descriptors
        self._kill_tasks(list(self._keys_by_pid.values()))
        process_tree.kill_descendants(_KILL_DESCENDANTS_SECONDS)
        os._exit(0)

    def _fork(self, key: str, descriptors: list[int]) -> bool:
        """Fork a task. Returns true in the child."""
        report: ForkServerReport
        try:
            pid = os.fork()
        except OSError as error:
            report = {"ended": key, "code": 1, "reason": f"cannot fork: {error.strerror}"}
        else:
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for connection in (self._agent, self._wakeup_reader, self._wakeup_writer):
                    connection.close()
                return True
            self._keys_by_pid[pid] = key
            report = {"forked": key, "pid": pid}
        for descriptor in descriptors:
            os.close(descriptor)
        self._report(report)
        return False

    def _kill_tasks(self, keys: list[str]) -> None:
        for pid in (pid for pid, key in self._keys_by_pid.items() if key in keys):
            os.kill(pid, signal.SIGKILL)  # a new task may not lead its own process group yet
            process_tree.kill_group(pid)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = changed
                if (stopped := os.WIFSTOPPED(status)) or os.WIFCONTINUED(status):
                    if key := self._keys_by_pid.get(pid):
                        self._report({"signalled": key, "stopped": stopped})
                elif key := self._keys_by_pid.pop(pid, None):
                    process_tree.kill_group(pid)
                    self._report({"ended": key, "code": os.waitstatus_to_exitcode(status)})

    def _report(self, report: ForkServerReport) -> None:
        self._agent.sendall(encode_frame(report))


def _run_task(request: ForkRequest, descriptors: list[int]) -> NoReturn:
    """Set up a freshly forked child as a task, and call its entry point."""
    os.setsid()
    process_tree.die_with_parent()
    process_tree.let_children_be_terminated()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    output, connection, *reserved = descriptors
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.environ.update(request["variables"])
    if request["gpus"] is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = narrow_visible(os.environ, request["gpus"])
    listener = socket.socket(fileno=reserved[0]) if reserved else None
    entry = pkgutil.resolve_name(request["entry"])
    sys.argv[1:] = []  # user code that parses arguments should find none
    folder, agent = Path.cwd(), socket.socket(fileno=connection)
    entry(TaskContext(agent, listener, folder, request["spec"], request["secret"]))
    exit_quickly(folder / CODE)
