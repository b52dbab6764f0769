"""Starts a supervisor that belongs to no terminal."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path

import dlctl
from dlctl.errors import DlctlError
from dlctl.records.events import state_of
from dlctl.records.folder import RunFolder
from dlctl.transport.dialer import Dialer

# Not `-m`, which would put the user's files before the standard library's.
_START = (
    "import os, sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[2]]; "
    "answers = sys.stdin.read(); os.fork() and os._exit(0); "
    "from dlctl.launch.takeover import main; main(sys.argv[1], answers)"
)
_START_SECONDS = 20


def supervise_in_background(folder: RunFolder, dialer: Dialer) -> None:
    """Returns once the run has a supervisor, or has ended."""
    folder.logs.mkdir(exist_ok=True)
    home = Path(dlctl.__file__).parents[1]
    with folder.supervisor_log.open("ab") as log:
        command = [sys.executable, "-c", _START, str(folder.path), str(home)]
        answers = json.dumps(dialer.answers()).encode()
        subprocess.run(command, input=answers, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + _START_SECONDS
    written = folder.events.stat().st_size
    while not folder.is_supervised:
        if written != (written := folder.events.stat().st_size) and state_of(folder).has_ended:
            return
        if time.monotonic() > deadline:
            if state_of(folder).has_ended:
                return
            hint = f"see {folder.supervisor_log}, then try `dlctl attach`"
            raise DlctlError("the run's supervisor did not start", hint)
        time.sleep(0.05)
