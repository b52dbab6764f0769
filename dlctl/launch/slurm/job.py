"""The program of a job that dlctl has submitted. Each time that it starts, it resumes the run."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import sys
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, StoppedError
from dlctl.launch.launcher import Launcher, LaunchOptions
from dlctl.launch.resume import load_resumed
from dlctl.launch.slurm.allocation import Allocation
from dlctl.launch.slurm.login_node import JobPaths
from dlctl.protocol.events import EndStatus
from dlctl.records.event_log import read_state
from dlctl.records.event_writer import EventWriter
from dlctl.records.folder import RunFolder

# This avoids `python -m`, which would let the run folder's files shadow the standard library.
_START = (
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; "
    "from dlctl.launch.slurm.job import main; main(*sys.argv[2:])"
)


def job_script(paths: JobPaths, options: LaunchOptions) -> str:
    command = [paths.python, "-c", _START, paths.library, paths.folder, json.dumps(options)]
    return f"#!/bin/sh\nexec {shlex.join(command)}\n"


def main(path: str, options: str) -> None:
    folder, allocation, error = RunFolder(Path(path)), None, None
    if read_state(folder).status == "succeeded":  # it was requeued just as it finished
        return
    launches = len(read_state(folder).launches)
    try:
        allocation = Allocation(os.environ["SLURM_JOB_ID"])
        file, previous = load_resumed(folder.path, False, flags=[])
        launcher = Launcher(
            file, previous, run_dir=None, allocation=allocation, **json.loads(options)
        )
        launcher.train(Connector())
    except DlctlError as failure:
        error = failure
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if error:
        print(f"dlctl: {error}", file=sys.stderr, flush=True)
        if (
            len(read_state(folder).launches) == launches
        ):  # a resume that never began records nothing
            status: EndStatus = "stopped" if isinstance(error, StoppedError) else "failed"
            with contextlib.closing(EventWriter(folder)) as writer:
                writer.write({"type": "end", "status": status, "error": error.to_record()})
    sys.exit(error.exit_code if error and not isinstance(error, StoppedError) else 0)
