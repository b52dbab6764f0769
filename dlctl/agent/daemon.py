"""The agent's main loop. It serves one supervisor at a time, and guards the run between them."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import signal
import socket
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.checkpoint_layout import keep_newest
from ..protocol.files import remove_tree
from ..protocol.paths import CHECKPOINTS, PERSISTENT_DIRS
from ..protocol.rpc import Call
from ..protocol.task_context import DETACHED_TIMEOUT_SECONDS
from .channel import Channel
from .cleanup import clear_folder
from .log_buffer import LogBuffer
from .redaction import Redactor
from .rpc_handlers import RpcHandlers
from .spool import Spool
from .standby import Standby
from .storage.script_workdir import preserve_workdir
from .tasks.manager import TaskManager

if TYPE_CHECKING:
    from ..protocol.session import (
        Hello,
        JournalRequest,
        Lease,
        OpeningFrame,
        Peek,
        Request,
        Response,
        SpoolFrame,
        SupervisorFrame,
    )

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
RECONNECT_SECONDS = 5
"""How long an attached run waits for a new channel after its channel has closed."""
_HELLO_SECONDS = 60
"""How long a new agent waits for its launcher, which may be busy starting many others."""
_UNSUPERVISED_SECONDS = 3
"""The silence after which the agent itself saves stalled tasks and prunes checkpoints."""
_LAST_CALLS_SECONDS = 3
_VOTE_SECONDS = 20
"""How long a supervisor has, from getting this agent's vote, to begin to supervise."""


class Agent:
    """The daemon that serves one run on one host. Its current directory is its folder.

    If the supervisor stays away for longer than the lease allows, the agent has its tasks save a
    checkpoint, and exits.
    """

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._folder = Path.cwd()
        redactor = Redactor()
        self._logs = LogBuffer(redactor)
        self._spool_id = os.urandom(3).hex()
        self._spool = Spool(self._folder / "spool.jsonl")
        self._tasks = TaskManager(self._spool, redactor)
        self._standby = Standby(
            self._folder,
            lambda peer: self._serve_channel(Channel(peer)),
            self._unsupervised_seconds,
        )
        self._handlers = RpcHandlers(self._folder, self._tasks, redactor, self._standby)
        self._channel: Channel | None = None
        """The channel to the current supervisor."""
        self._lease: Lease = {
            "supervisor": "",
            "term": -1,
            "detached": False,
            "patience": _HELLO_SECONDS,
        }
        if vote := self._standby.journal.vote:  # of an earlier agent, as before a reboot
            self._lease["supervisor"], self._lease["term"] = vote["supervisor"], vote["term"]
        self._lease_lock = threading.Lock()
        self._is_only_elected = False
        """True from a vote until that supervisor's `Hello`."""
        self._stops_with_channel = True
        """Whether a closed channel means that the launcher has exited."""
        self._last_seen = time.monotonic()
        """When the supervisor last sent something, or minus infinity after SIGTERM."""
        self._is_disconnected = False
        self._call_threads: list[threading.Thread] = []
        self._keeps_files = self._keeps_journal = True
        self._exiting = threading.Event()

    def serve(self) -> None:
        """Run until the agent is shut down or its lease expires, and then clean up."""
        package_logger = logging.getLogger("dlctl")
        package_logger.addHandler(self._logs)
        package_logger.setLevel(logging.DEBUG)
        logger.info("agent started as process %d in %s", os.getpid(), self._folder)
        if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # it is ignored in a Slurm step
            signal.signal(signal.SIGTERM, self._expire_lease)
        threading.Thread(target=self._accept_channels, daemon=True).start()
        try:
            while not self._exiting.wait(0.1):
                silence = time.monotonic() - self._last_seen
                if silence > self._lease_timeout():
                    logger.info("the lease has expired, so the tasks are being halted")
                    self._tasks.halt()
                    break
                self._standby.on_tick(self._lease)
                if silence > _UNSUPERVISED_SECONDS and "keep" in self._lease:
                    self._tasks.save_if_stalled(self._lease["patience"])
                    keep_newest(self._folder / CHECKPOINTS, self._lease["keep"])
                    self._exiting.wait(HEARTBEAT_SECONDS)
            self._standby.end_supervisor()
            self._handlers.close()
        finally:
            self._clean_up()

    def _expire_lease(self, *_: object) -> None:
        self._last_seen = float("-inf")

    def _lease_timeout(self) -> float:
        if self._lease["detached"]:
            return DETACHED_TIMEOUT_SECONDS
        if self._is_disconnected and self._stops_with_channel:
            return self._lease.get("reconnect", RECONNECT_SECONDS)
        return self._lease["patience"]

    def _unsupervised_seconds(self) -> float:
        """Return for how long the run has been in need of a new supervisor."""
        silence = time.monotonic() - self._last_seen
        if not self._is_disconnected:
            return silence - _VOTE_SECONDS * self._is_only_elected
        return 0 if self._stops_with_channel and not self._lease["detached"] else silence

    def _clean_up(self) -> None:
        deadline = time.monotonic() + _LAST_CALLS_SECONDS
        for thread in self._call_threads:  # a running call could still write into the folder
            thread.join(max(0, deadline - time.monotonic()))
        preserve_workdir(self._folder)
        if not self._keeps_journal:
            self._standby.journal.remove()
        persistent = (path for name in PERSISTENT_DIRS for path in (self._folder / name).rglob("*"))
        if self._keeps_files and any(path.is_file() for path in persistent):
            clear_folder(self._folder, keep=PERSISTENT_DIRS)
        else:
            remove_tree(self._folder)

    def _accept_channels(self) -> None:
        while True:
            channel = Channel(self._listener.accept()[0])
            threading.Thread(target=self._serve_channel, args=(channel,), daemon=True).start()

    def _serve_channel(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError, OSError):
            opening: OpeningFrame = channel.read()[0]
            if "dismiss" in opening:
                self._exiting.set()
            elif "peek" in opening:
                self._answer_peek(channel, opening)
                channel.read()  # closing first could lose the frames that are still on their way
            elif "journal" in opening:
                while True:
                    self._answer_journal_request(channel, opening)
                    opening = channel.read()[0]
            elif self._accept_supervisor(channel, opening, is_only_elected=False):
                self._serve_supervisor(channel, opening)
            else:
                vote = self._standby.journal.vote
                channel.send({"replaced": True, "host": vote["host"] if vote else None})
                channel.read()
        if self._channel in (channel, None) and not self._is_disconnected:
            logger.info("the channel to the supervisor has closed")
            self._is_disconnected, self._last_seen = True, time.monotonic()
        channel.close()

    def _is_stale(self, hello: Lease) -> bool:
        """Return whether this supervisor is older than the agent's own.

        Copies of a run folder can give two supervisors the same epoch. The first one wins.
        """
        if hello["term"] == self._lease["term"]:
            return hello["supervisor"] != self._lease["supervisor"]
        return hello["term"] < self._lease["term"]

    def _accept_supervisor(self, channel: Channel, lease: Lease, is_only_elected: bool) -> bool:
        """Leave the present supervisor for this one, unless this one is older."""
        with self._lease_lock:
            if self._is_stale(lease):
                logger.info("refused a supervisor with epoch %d", lease["term"])
                return False
            previous, self._channel = self._channel, channel
            self._lease, self._last_seen, self._is_disconnected = lease, time.monotonic(), False
            self._is_only_elected = is_only_elected
            self._stops_with_channel = not (is_only_elected or "host" in lease)
            self._handlers.on_new_supervisor(lease)
            self._standby.on_new_supervisor(lease)
        if previous and previous is not channel:
            previous.close()
        return True

    def _answer_journal_request(self, channel: Channel, request: JournalRequest) -> None:
        if "vote_for" in request:
            self._accept_supervisor(channel, request["vote_for"], is_only_elected=True)
        data = self._standby.journal.read(*request["read"]) if "read" in request else b""
        channel.send_status(self._standby.status(), data)

    def _serve_supervisor(self, channel: Channel, hello: Hello) -> None:
        offset = hello["offsets"].get(self._spool_id, 0)
        logger.info("serving the supervisor with epoch %d, from offset %d", hello["term"], offset)
        channel.logs = self._logs
        self._spool.acknowledge(offset)
        threading.Thread(target=self._stream_spool, args=(channel, offset), daemon=True).start()
        while channel is self._channel:
            frame, blob = channel.read(self._note_supervisor_alive)
            if channel is self._channel:
                self._handle_frame(channel, frame, blob)

    def _handle_frame(self, channel: Channel, frame: SupervisorFrame, blob: bytes) -> None:
        if "handled" in frame:
            self._spool.acknowledge(frame["handled"])
            if self._lease.get("discards_output"):
                self._spool.discard_acknowledged()
        elif "goodbye" in frame:
            self._keeps_files, self._keeps_journal = frame["keep"], "host" in self._lease
            self._exiting.set()
            # The channel stays open until the process exits, which tells the launcher it is done.
            threading.Event().wait()
        elif "detach" in frame:
            self._lease["detached"] = True
        elif "resign" in frame:
            self._stops_with_channel = False
        elif "call" in frame:
            thread = threading.Thread(target=self._answer, args=(channel, frame, blob), daemon=True)
            thread.start()
            self._call_threads = [*filter(threading.Thread.is_alive, self._call_threads), thread]

    def _note_supervisor_alive(self) -> None:
        self._spool.note_launcher_alive()
        if self._last_seen > float("-inf"):
            self._last_seen = time.monotonic()

    def _stream_spool(self, channel: Channel, offset: int) -> None:
        """Send the spool as it grows. While it does not, empty frames are the heartbeat."""
        heartbeats_due = 0.0
        with contextlib.suppress(OSError):
            while True:
                data = self._spool.read_within_window(offset, HEARTBEAT_SECONDS)
                size = self._spool.size
                frame: SpoolFrame = {"birth": self._spool_id, "offset": offset, "end": size}
                if not data or time.monotonic() >= heartbeats_due:
                    frame["pulses"] = self._tasks.heartbeats()
                    heartbeats_due = time.monotonic() + HEARTBEAT_SECONDS
                channel.send(frame, data)
                offset += len(data)

    def _answer_peek(self, channel: Channel, peek: Peek) -> None:
        """Answer a `Peek`. The last frame has the tasks' heartbeats, and no data."""
        offset = peek["offsets"].get(self._spool_id, 0)
        end = offset if peek.get("stacks") else self._spool.size
        while offset < end:
            data = self._spool.read(offset)
            channel.send({"birth": self._spool_id, "offset": offset}, data)
            offset += len(data)
        last: SpoolFrame = {"birth": self._spool_id, "offset": offset}
        if peek.get("stacks"):
            last["stacks"] = self._tasks.dump_stacks()
        last["pulses"] = self._tasks.heartbeats()
        channel.send(last)

    def _answer(self, channel: Channel, request: Request, blob: bytes) -> None:
        response: Response = {"reply": request["id"]}
        data = b""
        try:
            call = Call.from_wire(request["call"], request["arguments"], blob)
            result = self._handlers.handle(call)
            if isinstance(result, bytes):
                response["is_blob"], data = True, result
            else:
                response["result"] = result
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            response["error"] = f"{error.strerror or error}{where}"
            response["errno"] = errno.errorcode.get(error.errno or 0)
        except Exception as error:
            response["error"] = str(error) or repr(error)
        if "error" in response:
            logger.info("the call %s failed: %s", request["call"], response["error"])
        with contextlib.suppress(OSError):
            channel.send(response, data)
