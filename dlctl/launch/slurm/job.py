"""The program of a job that dlctl has submitted. Each time that it starts, it resumes the run."""

from __future__ import annotations

import json
import os
import shlex
import signal
import sys
from pathlib import Path

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError, StoppedError
from dlctl.launch.launcher import Launcher, LaunchOptions
from dlctl.launch.outcome import record_failure_to_start
from dlctl.launch.resume import load_staged
from dlctl.launch.slurm.allocation import Allocation
from dlctl.launch.slurm.follow import RESUME_HERE
from dlctl.launch.slurm.login_node import JobPaths
from dlctl.records.event_log import read_state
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
    folder = RunFolder(Path(path))
    before = read_state(folder)
    if before.status == "succeeded":  # it was requeued just as it finished
        return
    try:
        allocation = Allocation(os.environ["SLURM_JOB_ID"])
        file, previous = load_staged(folder)
        flags = json.loads(options)
        Launcher(file, previous, run_dir=None, allocation=allocation, **flags).train(Connector())
    except DlctlError as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(f"dlctl: {error}", file=sys.stderr, flush=True)
        # A resume records nothing until its tasks start.
        if read_state(folder).launches == before.launches:
            error.hints.append(f"to try again: {RESUME_HERE}")
            record_failure_to_start(folder, error, before.last_end)
        sys.exit(0 if isinstance(error, StoppedError) else error.exit_code)
