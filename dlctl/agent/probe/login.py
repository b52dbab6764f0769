"""Reads the environment of the user's login shell, which a command over SSH does not get."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple

from ...protocol.paths import data_folder
from ..tasks import process_tree

_TIMEOUT_SECONDS = 15
_SHELL_STATE = ("_", "OLDPWD", "PWD", "SHLVL")
_DUMP = "import json, os, sys; json.dump([dict(os.environ), sys.path], open(sys.argv[1], 'w'))"


class Login(NamedTuple):
    """The variables of the user's shell, and the sys.path that Python has under them."""

    variables: dict[str, str]
    path: list[str]
    """It leaves out the folders of PYTHONPATH, because a run may set that differently."""
    error: str | None = None
    """Why some or all of the login's settings may be missing."""


def current() -> Login:
    """Return the environment of this process."""
    return _login(dict(os.environ), sys.path)


def read() -> Login:
    """Read a login shell's environment. If that fails, return this process's, with the reason."""
    import tempfile  # slow to import, and an agent on the launcher's machine never gets here

    shell = os.environ.get("SHELL") or "sh"
    problem = None
    with tempfile.NamedTemporaryFile("r") as dump:
        command = shlex.join([sys.executable, "-c", _DUMP, dump.name])
        # Try an interactive shell first, because most ~/.bashrc files return early otherwise.
        # The second form is for csh, which refuses the first.
        for options in (["-l", "-i", "-c", command], ["-l"]):
            try:
                _run([shell, *options], command)
            except subprocess.TimeoutExpired:
                started = shlex.join([shell, *options[:2]])
                problem = f"`{started}` did not finish within {_TIMEOUT_SECONDS:g} s"
            except OSError as error:
                problem = f"{shell} cannot be started: {error.strerror}"
            with contextlib.suppress(ValueError):
                dump.seek(0)
                return _login(*json.load(dump))._replace(error=problem)
    return current()._replace(
        error=problem or f"`{shell} -l` ended before it could run {sys.executable}"
    )


def _run(shell: list[str], command: str) -> None:
    """Run a shell. The command also goes to stdin, in case a start-up file runs `exec`."""
    with subprocess.Popen(
        shell,
        cwd=os.path.expanduser("~"),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            process.communicate(os.fsencode(f"{command}\n"), _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process_tree.kill_group(process.pid)
            raise


def _login(variables: dict[str, str], path: list[str]) -> Login:
    variables = {name: value for name, value in variables.items() if name not in _SHELL_STATE}
    if variables.get("XDG_CACHE_HOME") != os.environ.get("XDG_CACHE_HOME"):
        # Keep the data folder inside the cache folder that the agent uses.
        variables.setdefault("DLCTL_DATA_DIR", str(data_folder()))
    python_path = set(map(os.path.normpath, variables.get("PYTHONPATH", "").split(":")))
    return Login(variables, [folder for folder in path if folder and folder not in python_path])
