"""Starts a run's supervisor or launcher as a background process that outlives the terminal."""

from __future__ import annotations

import json
import logging
import os
import select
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
    "given = sys.stdin.read(); os.fork() and os._exit(0); "
    "from {module} import main; main(sys.argv[1], given)"
)
_START_SECONDS = 120


def spawn_supervisor(folder: RunFolder, connector: Connector) -> None:
    """Start a background supervisor, and return once the run has one or has ended."""
    logger.info("starting a background supervisor for %s", folder.path)
    spawn_in_background(folder, "dlctl.launch.detached.takeover", connector.login_options())


def start_daemon(module: str, path: Path, given: object, log_path: Path) -> int:
    """Call a module's `main(path, given)` in the background, with `given` as JSON.

    Returns a pipe that has an end of file once the process has exited.
    """
    exited, alive = os.pipe()
    package_parent = Path(dlctl.__file__).parents[1]
    command = [sys.executable, "-c", _START.format(module=module), str(path), str(package_parent)]
    log_path.parent.mkdir(exist_ok=True)
    with log_path.open("ab") as log, open(alive, "wb"):
        data = json.dumps(given).encode()
        subprocess.run(
            command, input=data, stdout=log, stderr=log, start_new_session=True, pass_fds=[alive]
        )
    return exited


def spawn_in_background(folder: RunFolder, module: str, given: object) -> None:
    """Start a process that supervises the run, and return once the run has one or has ended."""
    with open(start_daemon(module, folder.path, given, folder.supervisor_log), "rb") as exited:
        deadline = time.monotonic() + _START_SECONDS
        while not folder.is_supervised:
            has_exited = select.select([exited], [], [], 0.05)[0]
            if has_exited and (folder.is_supervised or read_state(folder).has_ended):
                return
            if has_exited or time.monotonic() > deadline:
                hint = f"see {folder.supervisor_log}, then try `dlctl attach`"
                raise DlctlError("the run's supervisor did not start", hint)
