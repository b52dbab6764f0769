"""This module runs a short command, such as sbatch, and returns its output."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..protocol.rpc import CommandResult

NOT_FOUND = 127


def run_command(command: list[str], stdin: str, environment: Mapping[str, str]) -> CommandResult:
    try:
        done = subprocess.run(
            command,
            input=stdin,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            start_new_session=True,  # Ctrl-C must not leave it unknown whether a job was submitted
        )
    except OSError as error:
        return {"code": NOT_FOUND, "stdout": "", "stderr": f"{command[0]}: {error.strerror}"}
    return {"code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
