"""Reads the environment that the user's login gives, which a command over SSH does not get."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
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
    """Without the folders of PYTHONPATH, which a run may set to something else."""
    error: str | None = None
    """Why some or all of the login's settings may be missing."""


def current() -> Login:
    """This process's own environment."""
    return _login(dict(os.environ), sys.path)


def read() -> Login:
    """Asks a login shell. If none answers, this process's environment comes with the reason."""
    shell = os.environ.get("SHELL") or "sh"
    problem = None
    with tempfile.NamedTemporaryFile("r") as dump:
        command = shlex.join([sys.executable, "-c", _DUMP, dump.name])
        # Interactive first, as most ~/.bashrc files return early otherwise. csh refuses that.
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
    """The command also goes to stdin, for start-up files that `exec` another shell."""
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
        variables.setdefault("DLCTL_DATA_DIR", str(data_folder()))  # it stays with dlctl's cache
    python_path = set(map(os.path.normpath, variables.get("PYTHONPATH", "").split(":")))
    return Login(variables, [folder for folder in path if folder and folder not in python_path])
