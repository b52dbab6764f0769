"""Starts a supervisor as a background process that outlives the terminal."""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import time
from pathlib import Path

import dlctl
from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.records.event_log import read_state
from dlctl.records.folder import RunFolder

logger = logging.getLogger(__name__)

# This avoids `python -m`, which would let the user's files shadow the standard library. The login
# options come through stdin, because they may hold passphrases.
_START = (
    "import os, sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[2]]; "
    "login = sys.stdin.read(); os.fork() and os._exit(0); "
    "from dlctl.launch.detached.takeover import main; main(sys.argv[1], login)"
)
_START_SECONDS = 20


def spawn_supervisor(folder: RunFolder, connector: Connector) -> None:
    """Start a background supervisor, and return once the run has one or has ended."""
    logger.info("starting a background supervisor for %s", folder.path)
    folder.logs.mkdir(exist_ok=True)
    package_parent = Path(dlctl.__file__).parents[1]
    with folder.supervisor_log.open("ab") as log:
        command = [sys.executable, "-c", _START, str(folder.path), str(package_parent)]
        login = json.dumps(connector.login_options()).encode()
        subprocess.run(command, input=login, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + _START_SECONDS
    size = folder.events.stat().st_size
    while not folder.is_supervised:
        earlier_size, size = size, folder.events.stat().st_size
        if size != earlier_size and read_state(folder).has_ended:
            return
        if time.monotonic() > deadline:
            if read_state(folder).has_ended:
                return
            hint = f"see {folder.supervisor_log}, then try `dlctl attach`"
            raise DlctlError("the run's supervisor did not start", hint)
        time.sleep(0.05)
