"""The Python that tasks run in: the host's own, or a virtual environment built on top of it."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

from . import installers, probe, processes
from .frames import Message
from .shelf import Shelf

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_RECORD = re.compile(r"([A-Za-z0-9_.]+)-([^-]+)(-py[0-9.]+)?\.(dist|egg)-info")


class Interpreter:
    def __init__(self, shelf: Shelf) -> None:
        self.path = sys.executable
        self.said: deque[str] = deque(maxlen=12)
        """The installer's last lines."""
        self._shelf = shelf
        self._process: subprocess.Popen[str] | None = None

    def extend(self, order: Message, project: Path, pip: Path | None) -> None:
        """Go on in an environment that has all that this one has, and `order["lines"]` too."""
        subject = [self.path, sys.version, probe.torch_build(), order["lines"], order["local"]]
        name = f"python-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]}"
        folder = self._shelf.take(name, lambda empty: self._build(empty, order, project, pip))
        self.path = str(folder / "bin/python")
        own = json.loads((folder / "path.json").read_text())
        sys.path[:0] = [each for each in own if each.endswith(_LIBRARY_FOLDERS)]
        importlib.invalidate_caches()

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            processes.kill_group(self._process.pid)

    def _build(self, folder: Path, order: Message, project: Path, pip: Path | None) -> None:
        variables = installers.login_variables() | order["variables"]
        python = str(folder / "bin/python")
        # Debian's python3 has no ensurepip, and a venv does not see the venv it was made from.
        self._run([self.path, "-m", "venv", "--without-pip", str(folder)], variables, folder)
        below = [each for each in sys.path if each.endswith(_LIBRARY_FOLDERS)]
        libraries = next(folder.glob("lib/*/site-packages"))
        added = "".join(f"; site.addsitedir({each!a})" for each in dict.fromkeys(below))
        (libraries / "zz-dlctl.pth").write_text(f"import site{added}\n")
        if (settings := Path(sys.prefix, "pip.conf")).is_file():
            shutil.copy(settings, folder)
        # In the project, which is what relative paths in it start from.
        listed = project / f".{folder.parent.name}.txt"
        project.mkdir(exist_ok=True)
        listed.write_text("\n".join(order["lines"]) + "\n", encoding="utf-8")
        try:
            kept = probe.torch_build().get("version") if order["keeps_torch"] else None
            command = installers.command(folder, listed, kept, pip, variables)
            self._run(command, variables, project)
        finally:
            listed.unlink()
        show = "import json, sys; json.dump(sys.path, open('path.json', 'w'))"
        self._run([python, "-c", show], variables, folder)

    def _run(self, command: list[str], variables: dict[str, str], folder: Path) -> None:
        with subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as self._process:
            self.said.extend(filter(None, map(str.strip, self._process.stdout or ())))
        if self._process.returncode:
            raise RuntimeError("\n".join(self.said) or f"exit code {self._process.returncode}")


def installed() -> dict[str, str]:
    """Each package's version. importlib.metadata would take ten times as long."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for found in filter(None, map(_RECORD.fullmatch, os.listdir(folder))):
            versions.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    return versions


def markers() -> dict[str, str]:
    """What a requirement's condition may ask about."""
    return {
        "python_version": "{}.{}".format(*sys.version_info),
        "python_full_version": platform.python_version(),
        "sys_platform": sys.platform,
        "platform_system": os.uname().sysname,
        "platform_machine": os.uname().machine,
    }
