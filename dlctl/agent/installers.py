"""Chooses between uv and pip, so that the host's own index settings hold."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_LOGIN_SECONDS = 20
_MARK = "dlctl-variables:"
_PIP_FILES = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "{}/pip/pip.conf")
_UV_FILES = ("/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml", "{}/uv/uv.toml")
_SETTINGS = ("INDEX", "EXTRA_INDEX", "DEFAULT_INDEX", "FIND_LINKS", "NO_INDEX", "CONFIG_FILE")


def login_variables() -> dict[str, str]:
    """Index and proxy settings often stand in ~/.profile, which a command over SSH skips."""
    show = f'import json, os; print("{_MARK}", json.dumps(dict(os.environ)))'
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        said = subprocess.run(
            [os.environ.get("SHELL") or "sh", "-l"],
            input=shlex.join([sys.executable, "-c", show]) + "\n",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LOGIN_SECONDS,
        ).stdout
        return json.loads(said.rpartition(_MARK)[2].partition("\n")[0])
    return dict(os.environ)


def command(
    environment: Path, listed: Path, torch: str | None, pip: Path | None, variables: dict[str, str]
) -> list[str]:
    """`torch` is the version that is there and must stay. `pip` is a shipped one."""
    python, rules = str(environment / "bin/python"), environment / "torch.txt"
    folders = [variables.get("PATH", ""), *(Path.home() / f"{n}/bin" for n in (".local", ".cargo"))]
    uv = shutil.which("uv", path=os.pathsep.join(map(str, folders)))
    has_pip_settings = _has_settings("PIP_", _PIP_FILES, variables)
    has_pip_settings |= (environment / "pip.conf").exists()
    has_uv_settings = _has_settings("UV_", _UV_FILES, variables)
    # uv reads none of pip's settings, and does not see the packages that lie below.
    if uv and (has_uv_settings if has_uv_settings != has_pip_settings else not torch):
        rules.write_text('torch; sys_platform == "never"\n' if torch else "")
        # A path with a space would be read as two.
        kept = ["--override", os.path.relpath(rules, listed.parent)] if torch else []
        return [uv, "pip", "install", "--python", python, "-r", listed.name, *kept]
    rules.write_text(f"torch=={torch}\n" if torch else "")
    start = [str(pip / "pip/__pip-runner__.py")] if pip else ["-m", "pip"]
    quiet = ["--no-input", "--disable-pip-version-check", "--no-warn-script-location", "--no-user"]
    return [python, *start, "install", *quiet, "-r", listed.name, "-c", str(rules)]


def _has_settings(prefix: str, files: tuple[str, ...], variables: Mapping[str, str]) -> bool:
    own = variables.get("XDG_CONFIG_HOME") or "~/.config"
    starts = tuple(prefix + name for name in _SETTINGS)
    return any(name.startswith(starts) for name in variables) or any(
        os.path.isfile(os.path.expanduser(file.format(own))) for file in files
    )
