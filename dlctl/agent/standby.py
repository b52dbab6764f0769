"""Lets other hosts reach this agent, and starts a supervisor here when the run has none."""

from __future__ import annotations

import contextlib
import json
import logging
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..protocol.keyed_socket import KeyedListener, KeyedSocket
from . import network
from .journal_files import JournalFiles

if TYPE_CHECKING:
    from ..protocol.failover import JournalStatus
    from ..protocol.session import HostSupervisorSpec, Lease

logger = logging.getLogger(__name__)

_RUN_SUPERVISOR = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from dlctl.launch.failover.host_supervisor import main; main()"
)
_TURN_SECONDS = 0.75
"""Each standby host waits this much longer than the one before it, so that votes do not split."""
_MAX_PAUSE_SECONDS = 60


class SupervisorSetup(NamedTuple):
    """What this host needs in order to start a supervisor. `StandBy` explains most fields."""

    host: str
    run_file: str
    library: Path
    seconds: float
    key: str
    python: Callable[[], tuple[str, dict[str, str]]]
    """Returns the interpreter and its environment. Both may change, as an install finishes."""


class Standby:
    """An agent's part in failover.

    `serve` handles a peer's channel. `silence` returns how long the agent has had no supervisor.
    """

    def __init__(
        self, folder: Path, serve: Callable[[KeyedSocket], None], silence: Callable[[], float]
    ) -> None:
        self.journal = JournalFiles(folder)
        self._log = folder / "supervisor.log"
        self._serve, self._silence = serve, silence
        self._setup: SupervisorSetup | None = None
        self._listener: KeyedListener | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._next_start, self._pause = 0.0, 1.0

    def open(self, address: str, setup: SupervisorSetup) -> int:
        """Carry out `StandBy`."""
        if self._listener:
            self._listener.close()
        self._listener = KeyedListener(network.listen(address, 0), setup.key, self._serve)
        self._setup = setup
        return self._listener.port

    def status(self) -> JournalStatus:
        # The standby hosts' clocks did not all start at the same moment.
        limit = 0.8 * self._setup.seconds if self._setup else 0
        return {
            "vote": self.journal.vote,
            "head": self.journal.head,
            "port": self._listener.port if self._listener else None,
            "is_supervised": self._silence() < limit,
        }

    def on_new_supervisor(self, lease: Lease) -> None:
        """Record the vote, and end this host's supervisor unless it is the new one."""
        host = lease.get("host")
        if lease.get("has_standbys"):
            self.journal.record_vote(
                {"term": lease["term"], "supervisor": lease["supervisor"], "host": host}
            )
        if self._setup and host != self._setup.host:
            self.end_supervisor()

    def on_tick(self, lease: Lease) -> None:
        """Start a supervisor if it is this host's turn. The supervisor then asks for votes."""
        setup, head = self._setup, self.journal.head
        if self._process and (code := self._process.poll()) is not None:
            self._note_exit(code)
        if not (setup and head) or self._process or time.monotonic() < self._next_start:
            return
        standbys = list(dict.fromkeys(host for hosts in head["standbys"] for host in hosts))
        if setup.host not in standbys:
            return
        if self._silence() > setup.seconds + _TURN_SECONDS * standbys.index(setup.host):
            try:
                self._start_supervisor(setup, lease)
            except OSError as error:
                logger.info("cannot start a supervisor: %s", error)
                self._note_exit(1)

    def end_supervisor(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()
                process.wait()
                with contextlib.suppress(OSError):
                    assert process.stdin
                    process.stdin.close()

    def _start_supervisor(self, setup: SupervisorSetup, lease: Lease) -> None:
        logger.info("the run has no supervisor, so one is started here")
        python, variables = setup.python()
        spec: HostSupervisorSpec = {
            "host": setup.host,
            "run_file": setup.run_file,
            "key": setup.key,
            "lease": lease,
        }
        with self._lock, self._log.open("wb") as log:
            # The supervisor exits when its stdin closes, so it never outlives this agent.
            self._process = process = subprocess.Popen(
                [python, "-c", _RUN_SUPERVISOR, setup.library],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        assert process.stdin
        with contextlib.suppress(ValueError):  # another supervisor has just ended this one
            process.stdin.write(json.dumps(spec).encode() + b"\n")
            process.stdin.flush()

    def _note_exit(self, code: int) -> None:
        """Handle the supervisor's exit. One that keeps failing is started less and less often."""
        self.end_supervisor()
        self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS) if code > 0 else 1
        self._next_start = time.monotonic() + self._pause
        with contextlib.suppress(OSError):
            output = self._log.read_text(errors="replace")[-2000:]
            logger.info("this host's supervisor exited with code %d: %s", code, output)
