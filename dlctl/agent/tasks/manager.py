"""Starts, signals and kills the tasks of an agent, through the fork server."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.frames import encode_frame, read_frame
from ...protocol.paths import warm_folder
from ...protocol.task_context import CALL_PREFIX, HALT_ACK_SECONDS, SAVE_TIMEOUT_SECONDS
from ..redaction import Redactor
from ..spool import Spool
from . import process_tree
from .monitor import TaskMonitor

if TYPE_CHECKING:
    from ...protocol.forkserver_messages import ForkRequest, ForkServerReport, ForkServerRequest
    from ...protocol.rpc import WarmSettings
    from ...protocol.task_events import Heartbeat
    from ...protocol.task_specs import TaskSpec
    from .warm_client import ForkedProcess

logger = logging.getLogger(__name__)

_FORK_SERVER = "dlctl.agent.tasks.forkserver"
_PATH_CODE = "sys.path[0] = sys.argv[1]"
_RUN_FORK_SERVER = (
    f"import sys; {_PATH_CODE}; del sys.argv[1]; from {_FORK_SERVER} import main; main()"
)
_KILL_SECONDS = 4
_STALL_SECONDS = 5


class TaskManager:
    """Owns the fork server, and a `TaskMonitor` for each running task."""

    def __init__(self, spool: Spool, redactor: Redactor) -> None:
        self._spool = spool
        self._redactor = redactor
        self._monitors: dict[str, TaskMonitor] = {}
        self._generation = 0
        self._stall_saves: dict[str, int] = {}
        """The step at which each stalled task was last told to save."""
        self._fork_server: subprocess.Popen[bytes] | ForkedProcess | None = None
        self._keep_warm: Callable[[], None] = lambda: None
        self._fork_server_log = Path("warm.log").absolute()
        self._send_lock = threading.Lock()
        self._ready_or_dead = threading.Event()
        self._is_ready = False

    def start_fork_server(
        self,
        python: str,
        library: Path,
        modules: list[str],
        environment: dict[str, str],
        warm: WarmSettings | None = None,
    ) -> None:
        """Start the fork server unless it is running, and wait until it has imported `modules`."""
        with self._send_lock:
            if self._fork_server is None or (self._ready_or_dead.is_set() and not self._is_ready):
                self._ready_or_dead.clear()
                self._spawn_fork_server(python, library, modules, environment, warm)
        self._ready_or_dead.wait()
        if not self._is_ready and self._fork_server:
            if (code := self._fork_server.wait()) in (-signal.SIGKILL, -signal.SIGTERM):
                raise OSError(errno.EINTR, f"was killed by {signal.Signals(-code).name}")
            lines = self._fork_server_log.read_text(errors="replace").strip().splitlines()
            raise RuntimeError(self._redactor(lines[-1]) if lines else f"exit code {code}")

    def start(
        self,
        name: str,
        generation: int,
        entry: str,
        spec: TaskSpec,
        variables: Mapping[str, str],
        gpus: Sequence[int] | None,
        listener: socket.socket | None,
        secret: str,
    ) -> None:
        """Carry out `rpc.StartTask`. The task gets `listener` and `secret`."""
        if generation < self._generation:
            raise RuntimeError(f"generation {generation} is over")
        self._generation = generation
        self.kill(self.select(up_to=generation - 1))
        output, task_output = os.pipe()
        connection, task_connection = socket.socketpair()
        task = TaskMonitor(name, generation, output, connection, self._spool, self._redactor)
        self._monitors[task.key] = task
        descriptors = [task_output, task_connection.detach()]
        if listener:
            descriptors.append(listener.detach())
        request: ForkRequest = {
            "key": task.key,
            "entry": entry,
            "spec": spec,
            "variables": variables,
            "gpus": gpus,
            "secret": secret,
        }
        try:
            self._send(request, descriptors)
        except OSError:
            if self._monitors.pop(task.key, None):
                task.report_exit(1, "the process that was to fork it was killed")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def select(
        self, names: Collection[str] | None = None, up_to: int | None = None
    ) -> list[TaskMonitor]:
        """Return the running tasks with these names, of generation `up_to` and earlier.

        A remote call belongs to no generation. A rejoining host may be downloading weights in one.
        """
        return [
            task
            for task in list(self._monitors.values())
            if (names is None or task.name in names)
            and (
                up_to is None
                or (task.generation <= up_to and not task.name.startswith(CALL_PREFIX))
            )
        ]

    def heartbeats(self) -> list[Heartbeat]:
        return [task.heartbeat() for task in self.select()]

    def dump_stacks(self) -> dict[str, str]:
        """Return the stacks of all tasks, by name. They are taken at the same moment."""
        from concurrent.futures import ThreadPoolExecutor  # not needed until the agent has started

        tasks = self.select()
        with ThreadPoolExecutor(len(tasks) or 1) as pool:
            dumps = pool.map(TaskMonitor.dump_stack, tasks)
            return {task.name: dump for task, dump in zip(tasks, dumps, strict=True)}

    def kill(self, tasks: list[TaskMonitor]) -> None:
        if tasks and self._is_ready:
            keys = [task.key for task in tasks]
            logger.info("killing %s", ", ".join(keys))
            self._send({"kill": keys}, [])
            _wait_for_exit(tasks, _KILL_SECONDS)

    def halt(self) -> None:
        """Tell all tasks to save their last committed step and exit, and wait until they have."""
        tasks = self.select()
        for task in tasks:
            task.send("halt")
        _wait_for_exit(tasks, HALT_ACK_SECONDS)
        _wait_for_exit([task for task in tasks if task.is_saving], SAVE_TIMEOUT_SECONDS)

    def save_if_stalled(self, halt_after: float) -> None:
        """Tell tasks that are waiting for their peers to save, and halt workers that wait too long.

        This is for when no supervisor can find out why they wait. A needless save does no harm.
        """
        for task in self.select():
            heartbeat = task.heartbeat()
            waited = heartbeat.get("waited", 0)
            if heartbeat.get("role") == "worker" and waited > halt_after:
                task.send("halt")
            elif waited > _STALL_SECONDS and self._stall_saves.get(task.key) != heartbeat["step"]:
                self._stall_saves[task.key] = heartbeat["step"]
                task.send("save")

    def close(self) -> None:
        """End the fork server, which first kills all tasks and their descendants."""
        self._keep_warm()  # Its time counts from the end of the run.
        if self._fork_server:
            self._socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._fork_server.wait(_KILL_SECONDS if self._is_ready else 0)
            self._fork_server.send_signal(signal.SIGKILL)
            self._fork_server.wait()

    def _spawn_fork_server(
        self,
        python: str,
        library: Path,
        modules: list[str],
        environment: dict[str, str],
        warm: WarmSettings | None,
    ) -> None:
        self._socket, server_end = socket.socketpair()
        if sys.platform != "linux":
            modules = []  # macOS's system libraries do not survive a fork
        logger.info("starting the fork server in %s, to import %s", python, modules)
        with server_end, self._fork_server_log.open("wb") as log:
            forked = None
            if warm and (warm["keep_seconds"] or any(warm_folder().glob("*"))):
                from .warm_client import WarmClient  # most agents need not load this

                imported, seconds = [_FORK_SERVER, *warm["modules"]], warm["keep_seconds"]
                client = WarmClient(
                    python, _PATH_CODE, library, imported, environment, warm["secret_names"]
                )
                if seconds:
                    self._keep_warm = lambda: client.keep(seconds)
                streams = [server_end.fileno(), log.fileno(), log.fileno()]
                forked = client.fork(f"{_FORK_SERVER}:main", modules, streams, seconds)
                logger.info("a warm parent has forked it" if forked else "no warm parent suits")
            self._fork_server = forked or subprocess.Popen(
                [python, "-u", "-c", _RUN_FORK_SERVER, library, *modules],
                env=environment,
                stdin=server_end.fileno(),
                stdout=log,
                stderr=log,
            )
        threading.Thread(target=self._read_reports, daemon=True).start()

    def _send(self, request: ForkServerRequest, descriptors: list[int]) -> None:
        with self._send_lock:
            socket.send_fds(self._socket, [b"."], descriptors)
            self._socket.sendall(encode_frame(request))

    def _read_reports(self) -> None:
        """Follow the fork server's reports. When it dies, kill the tasks that it leaves."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._handle_report(read_frame(self._socket.recv)[0])
        logger.info("the fork server has ended")
        orphans, self._monitors, self._is_ready = self.select(), {}, False
        self._ready_or_dead.set()
        for task in orphans:
            if task.pid:
                process_tree.kill_group(task.pid)
            task.report_exit(1, "the process that forked it was killed")

    def _handle_report(self, report: ForkServerReport) -> None:
        if "ready" in report:
            logger.debug("the fork server is ready")
            self._is_ready = True
            self._ready_or_dead.set()
        elif "forked" in report:
            logger.info("forked %s as process %d", report["forked"], report["pid"])
            self._monitors[report["forked"]].pid = report["pid"]
        elif "signalled" in report:
            since = time.monotonic() if report["stopped"] else None
            self._monitors[report["signalled"]].stopped_since = since
        else:
            self._monitors.pop(report["ended"]).report_exit(report["code"], report.get("reason"))


def _wait_for_exit(tasks: list[TaskMonitor], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for task in tasks:
        task.finished.wait(max(0, deadline - time.monotonic()))
