"""A warm parent: a process that outlives a run with torch imported, and forks for the next one.

Like the fork server, it runs no tensor op and never touches CUDA. It reads no request itself, so
a run's secrets are only ever in the child that was forked for that run. warm_client.py starts it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pkgutil
import select
import shutil
import signal
import site
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.frames import encode_frame, read_frame
from ...protocol.paths import WARM_EXPIRY

if TYPE_CHECKING:
    from ...protocol.forkserver_messages import WarmReport, WarmRequest

_POLL_SECONDS = 0.5


def main(listener: int, lock: int, modules: list[str]) -> None:
    """Import `modules`, and fork for each connection. The current folder is the parent's own."""
    parent = WarmParent(socket.socket(fileno=listener), lock)
    gc.disable()  # importing makes many objects and little garbage
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:
        return parent.retire()  # The run then starts as usual, and reports the error.
    gc.freeze()  # otherwise each child's collector would copy every page that it looks at
    gc.enable()
    return _run_child(parent.serve())


def expiry_of(folder: Path) -> float:
    """Return when a warm parent ends. It is 0 once `dlctl clean` has removed the file."""
    try:
        return (folder / WARM_EXPIRY).stat().st_mtime
    except OSError:
        return 0


class WarmParent:
    """Forks until its time is up or a library changes. It exits when its last child has."""

    def __init__(self, listener: socket.socket, lock: int) -> None:
        self._listener, self._lock, self._folder = listener, lock, Path.cwd()
        self._is_retired, self._started_at = False, time.time_ns()
        self._clients: dict[int, socket.socket] = {}

    def serve(self) -> socket.socket:
        """Only a forked child returns, with the connection that has its request."""
        wakeup_reader, wakeup_writer = socket.socketpair()
        wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        # A folder on the path changes when a package is installed into it.
        paths = [
            *sys.path,
            site.getusersitepackages(),
            *(file for each in modules if (file := each.get("__file__"))),
        ]
        paths = [path for path in paths if not str(path).startswith(str(self._folder))]
        imported = _modification_times(paths)
        if any(self._started_at <= (changed or 0) <= time.time_ns() for changed in imported):
            self.retire()  # What was imported may be older than that change.
        while self._clients or not self._is_retired:
            sockets = [wakeup_reader] if self._is_retired else [wakeup_reader, self._listener]
            ready = select.select(sockets, [], [], _POLL_SECONDS)[0]
            if wakeup_reader in ready:
                wakeup_reader.recv(4096)
            self._reap()
            is_over = expiry_of(self._folder) < time.time()
            if is_over or (self._listener in ready and _modification_times(paths) != imported):
                self.retire()
            elif self._listener in ready:
                client = self._listener.accept()[0]
                if not (pid := os.fork()):
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for each in (*sockets, wakeup_writer, *self._clients.values()):
                        each.close()
                    os.close(self._lock)
                    return client
                self._clients[pid] = client
                _report(client, {"pid": pid})
        os._exit(0)

    def retire(self) -> None:
        """Take no more requests. A client that is waiting sees its connection close."""
        if not self._is_retired:
            self._is_retired = True
            shutil.rmtree(self._folder, ignore_errors=True)
            self._listener.close()
            os.close(self._lock)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if client := self._clients.pop(ended[0], None):
                    _report(client, {"code": os.waitstatus_to_exitcode(ended[1])})
                    client.close()


def _modification_times(paths: list[str]) -> list[int | None]:
    def time_of(path: str) -> int | None:
        try:
            return os.stat(path).st_ctime_ns  # An installer can keep a file's mtime, but not this.
        except (OSError, TypeError):
            return None

    return list(map(time_of, paths))


def _report(client: socket.socket, report: WarmReport) -> None:
    with contextlib.suppress(OSError):
        client.sendall(encode_frame(report))


def _run_child(client: socket.socket) -> None:
    """Become the process that the client would otherwise have started."""
    os.setsid()
    with client:
        _, descriptors, _, _ = socket.recv_fds(client, 1, 3)
        if not descriptors:
            os._exit(0)
        request: WarmRequest = read_frame(client.recv)[0]
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["folder"])
    os.environ.update(request["variables"])
    sys.argv[1:] = request["arguments"]
    pkgutil.resolve_name(request["entry"])()
