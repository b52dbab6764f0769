"""The Python that tasks run in: the host's own, or a virtual environment built on top of it."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ...protocol.frames import JsonObject
from ..probe import packages, torch_builds
from ..tasks import process_tree
from . import installers
from .build_cache import BuildCache

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


class PythonEnv:
    """The Python for a run's tasks. Each `extend` adds a virtual environment on top of it."""

    def __init__(self, shelf: BuildCache) -> None:
        self.path = sys.executable
        self.said: deque[str] = deque(maxlen=12)
        """The installer's last lines."""
        self.hidden: list[str] = []
        """The host's packages that tasks cannot import, as they are built for another torch."""
        self._libraries: list[str] = []
        """The site-packages folders of the environments, the newest first."""
        self._has_own_torch = False
        self._shelf = shelf
        self._process: subprocess.Popen[str] | None = None

    def extend(
        self, order: JsonObject, project: Path, pip: Path | None, variables: Mapping[str, str]
    ) -> None:
        """Go on in an environment that has all that this one has, and `order["lines"]` too."""
        subject = [self.path, sys.version, torch_builds.installed_build(), order]
        name = f"python-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:16]}"
        self._has_own_torch |= order["installs_torch"]
        folder = self._shelf.take(
            name, lambda new: self._build(new, order, project, pip, variables)
        )
        self.path = str(folder / "bin/python")
        own = json.loads((folder / "path.json").read_text())
        added = [each for each in own if each.endswith(_LIBRARY_FOLDERS) and each not in sys.path]
        self._libraries[:0] = added
        self.hidden = json.loads((folder / "hidden.json").read_text())

    def task_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """These variables, changed so that PYTHONPATH does not shadow what was installed."""
        return _with_first_on_path(variables, self._libraries)

    def see_packages(self, path: list[str], variables: Mapping[str, str]) -> None:
        """Makes this process find the packages that tasks will. `path` is the host Python's own."""
        python_path = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        sys.path[:] = dict.fromkeys([*self._libraries, *python_path, *path])
        importlib.invalidate_caches()

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            process_tree.kill_group(self._process.pid)

    def _build(
        self,
        folder: Path,
        order: JsonObject,
        project: Path,
        pip: Path | None,
        variables: Mapping[str, str],
    ) -> None:
        python = str(folder / "bin/python")
        # Debian's python3 has no ensurepip, and a venv does not see the venv it was made from.
        self._run([self.path, "-m", "venv", "--without-pip", str(folder)], variables, folder)
        below = [each for each in sys.path if each.endswith(_LIBRARY_FOLDERS)]
        libraries = next(folder.glob("lib/*/site-packages"))
        added = "".join(f"; site.addsitedir({each!a})" for each in dict.fromkeys(below))
        (libraries / "zz-dlctl.pth").write_text(f"import site{added}\n")
        if (settings := Path(sys.prefix, "pip.conf")).is_file():
            shutil.copy(settings, folder)
        variables = _with_first_on_path(variables, [str(libraries), *self._libraries])
        # In the project, which is what relative paths in it start from.
        listed = project / f".{folder.parent.name}.txt"
        project.mkdir(exist_ok=True)
        listed.write_text("\n".join(order["lines"]) + "\n", encoding="utf-8")
        has_torch = torch_builds.installed_build() is not None
        command = installers.command(
            folder,
            listed,
            order["constraints"],
            pip,
            variables,
            has_torch=has_torch and not order["installs_torch"],
            replaces_torch=has_torch and order["installs_torch"],
        )
        try:
            with packages.declared_installed(libraries, order["kept"]):
                self._run(command, variables, project)
        finally:
            listed.unlink()
        show = "import json, sys; json.dump(sys.path, open('path.json', 'w'))"
        self._run([python, "-c", show], variables, folder)
        self._hide_mismatched(folder, libraries)

    def _hide_mismatched(self, folder: Path, libraries: Path) -> None:
        """Hides packages that are built for the host's torch, if tasks get another."""
        path = json.loads((folder / "path.json").read_text())
        hidden = packages.built_for_another_torch(path) if self._has_own_torch else {}
        (folder / "hidden.json").write_text(json.dumps(sorted(hidden)))
        if self._has_own_torch:
            # None in sys.modules makes an import fail. This list replaces the one from below.
            modules = sorted(module for each in hidden.values() for module in each)
            (libraries / "zzz-dlctl-hidden.pth").write_text(
                "import sys; [__import__('sys').modules.pop(name) for name, module in "
                "list(sys.modules.items()) if module is None]; "
                f"sys.modules.update(dict.fromkeys({modules!a}))\n"
            )

    def _run(self, command: list[str], variables: Mapping[str, str], folder: Path) -> None:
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


def _with_first_on_path(variables: Mapping[str, str], folders: list[str]) -> dict[str, str]:
    if not variables.get("PYTHONPATH"):
        return dict(variables)
    return {**variables, "PYTHONPATH": os.pathsep.join([*folders, variables["PYTHONPATH"]])}


def markers() -> dict[str, str]:
    """What a requirement's condition may ask about."""
    return {
        "python_version": "{}.{}".format(*sys.version_info),
        "python_full_version": platform.python_version(),
        "sys_platform": sys.platform,
        "platform_system": os.uname().sysname,
        "platform_machine": os.uname().machine,
    }
