"""Chooses between uv and pip, so that the host's own index settings hold."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

_PIP_FILES = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "{}/pip/pip.conf")
_UV_FILES = ("/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml", "{}/uv/uv.toml")
_SETTINGS = ("INDEX", "EXTRA_INDEX", "DEFAULT_INDEX", "FIND_LINKS", "NO_INDEX", "CONFIG_FILE")


def command(
    environment: Path,
    listed: Path,
    constraints: Sequence[str],
    pip: Path | None,
    variables: Mapping[str, str],
    *,
    has_torch: bool,
    replaces_torch: bool = False,
) -> list[str]:
    """The command that installs the requirements file `listed`. `pip` is a shipped one."""
    python, rules = str(environment / "bin/python"), environment / "constraints.txt"
    rules.write_text("".join(f"{line}\n" for line in constraints))
    folders = [variables.get("PATH", ""), *(Path.home() / f"{n}/bin" for n in (".local", ".cargo"))]
    uv = shutil.which("uv", path=os.pathsep.join(map(str, folders)))
    if variables.get("PIP_CONFIG_FILE") == os.devnull:  # pip then reads none of its files
        others = {name: value for name, value in variables.items() if name != "PIP_CONFIG_FILE"}
        has_pip_settings = _has_settings("PIP_", (), others)
    else:
        has_pip_settings = _has_settings("PIP_", _PIP_FILES, variables)
    has_pip_settings |= (environment / "pip.conf").exists()
    has_uv_settings = _has_settings("UV_", _UV_FILES, variables)
    # uv reads none of pip's settings, and does not see the packages that lie below.
    if uv and (has_uv_settings if has_uv_settings != has_pip_settings else not has_torch):
        # uv would read a path with a space as two.
        relative = os.path.relpath(rules, listed.parent)
        return [uv, "pip", "install", "--python", python, "-r", listed.name, "-c", relative]
    start = [str(pip / "pip/__pip-runner__.py")] if pip else ["-m", "pip"]
    quiet = ["--no-input", "--disable-pip-version-check", "--no-warn-script-location", "--no-user"]
    # A new torch looks for its CUDA libraries beside itself, and needs its own torchvision.
    anew = ["--ignore-installed"] if replaces_torch else []
    return [python, *start, "install", *quiet, *anew, "-r", listed.name, "-c", str(rules)]


def _has_settings(prefix: str, files: tuple[str, ...], variables: Mapping[str, str]) -> bool:
    own = variables.get("XDG_CONFIG_HOME") or "~/.config"
    starts = tuple(prefix + name for name in _SETTINGS)
    return any(name.startswith(starts) for name in variables) or any(
        os.path.isfile(os.path.expanduser(file.format(own))) for file in files
    )
