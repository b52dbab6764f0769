"""Starts a supervisor that belongs to no terminal."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path

import dlctl
from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.records.event_log import read_state
from dlctl.records.folder import RunFolder

# Not `-m`, which would put the user's files before the standard library's.
_START = (
    "import os, sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[2]]; "
    "answers = sys.stdin.read(); os.fork() and os._exit(0); "
    "from dlctl.launch.detached.takeover import main; main(sys.argv[1], answers)"
)
_START_SECONDS = 20


def spawn_supervisor(folder: RunFolder, dialer: Connector) -> None:
    """Returns once the run has a supervisor, or has ended."""
    folder.logs.mkdir(exist_ok=True)
    home = Path(dlctl.__file__).parents[1]
    with folder.supervisor_log.open("ab") as log:
        command = [sys.executable, "-c", _START, str(folder.path), str(home)]
        answers = json.dumps(dialer.login_options()).encode()
        subprocess.run(command, input=answers, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + _START_SECONDS
    written = folder.events.stat().st_size
    while not folder.is_supervised:
        if written != (written := folder.events.stat().st_size) and read_state(folder).has_ended:
            return
        if time.monotonic() > deadline:
            if read_state(folder).has_ended:
                return
            hint = f"see {folder.supervisor_log}, then try `dlctl attach`"
            raise DlctlError("the run's supervisor did not start", hint)
        time.sleep(0.05)
