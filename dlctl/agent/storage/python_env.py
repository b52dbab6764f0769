"""The Python that tasks run in: the host's own, or virtual environments built on top of it."""

from __future__ import annotations

import hashlib
import importlib
import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from ...protocol.rpc import InstallSpec
from ..probe import packages, torch_builds
from ..tasks import process_tree
from .build_cache import BuildCache

logger = logging.getLogger(__name__)

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class PythonEnv:
    """The Python for a run's tasks. Each `install` adds a virtual environment as a new layer."""

    def __init__(self, cache: BuildCache) -> None:
        self.path = sys.executable
        """The interpreter of the top layer."""
        self.installer_output: deque[str] = deque(maxlen=12)
        """The last lines that the installer has printed."""
        self.hidden_packages: list[str] = []
        """The host's packages that tasks cannot import, as they are built for another torch."""
        self._site_packages: list[str] = []
        """The site-packages folders of the layers, from the top down."""
        self._has_installed_torch = False
        self._cache = cache
        self._installer: subprocess.Popen[str] | None = None

    def install(
        self, spec: InstallSpec, project: Path, pip: Path | None, variables: Mapping[str, str]
    ) -> None:
        """Add a layer that has the packages of `spec`, and sees those of the layers below."""
        cache_key = json.dumps([self.path, sys.version, torch_builds.installed_build(), spec])
        name = f"python-{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}"
        self._has_installed_torch |= spec["installs_torch"]
        folder = self._cache.get_or_build(
            name, lambda empty: self._build(empty, spec, project, pip, variables)
        )
        self.path = str(folder / "bin/python")
        logger.info("tasks will run in %s", self.path)
        new_path = json.loads((folder / "path.json").read_text())
        self._site_packages[:0] = [
            each for each in new_path if each.endswith(_PACKAGE_FOLDERS) and each not in sys.path
        ]
        self.hidden_packages = json.loads((folder / "hidden.json").read_text())

    def copy(self) -> PythonEnv:
        """Return the same Python, on which layers can be added that this one does not get."""
        other = PythonEnv(self._cache)
        other.path, other._site_packages = self.path, list(self._site_packages)
        return other

    def task_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return these variables, changed so that PYTHONPATH cannot shadow what was installed."""
        return _prepend_to_pythonpath(variables, self._site_packages)

    def update_sys_path(self, host_path: list[str], variables: Mapping[str, str]) -> None:
        """Make this process find the packages that tasks will. `host_path` is the login's path."""
        python_path = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        sys.path[:] = dict.fromkeys([*self._site_packages, *python_path, *host_path])
        importlib.invalidate_caches()

    def close(self) -> None:
        """Kill the installer, if one is running."""
        if self._installer and self._installer.poll() is None:
            process_tree.kill_group(self._installer.pid)

    def _build(
        self,
        folder: Path,
        spec: InstallSpec,
        project: Path,
        pip: Path | None,
        variables: Mapping[str, str],
    ) -> None:
        from . import installers  # most agents install nothing, and need not compile this

        site_packages = self._create_venv(folder, variables)
        variables = _prepend_to_pythonpath(variables, [str(site_packages), *self._site_packages])
        # The file goes in the project, because the relative paths in it start from there.
        requirements = project / f".{folder.parent.name}.txt"
        project.mkdir(exist_ok=True)
        requirements.write_text("\n".join(spec["lines"]) + "\n", encoding="utf-8")
        has_torch = torch_builds.installed_build() is not None
        command = installers.install_command(
            folder,
            requirements,
            spec["constraints"],
            pip,
            variables,
            keeps_torch=has_torch and not spec["installs_torch"],
            replaces_torch=has_torch and spec["installs_torch"],
        )
        try:
            with installers.declared_installed(site_packages, spec["kept"]):
                self._run(command, variables, project)
        finally:
            requirements.unlink()
        dump_path = "import json, sys; json.dump(sys.path, open('path.json', 'w'))"
        self._run([str(folder / "bin/python"), "-c", dump_path], variables, folder)
        self._hide_mismatched_packages(folder, site_packages)

    def _create_venv(self, folder: Path, variables: Mapping[str, str]) -> Path:
        """Create a virtual environment that sees the layers below. Returns its site-packages."""
        # Debian's python3 has no ensurepip.
        self._run([self.path, "-m", "venv", "--without-pip", str(folder)], variables, folder)
        # --system-site-packages would not see a venv that this one was made from.
        below = dict.fromkeys(each for each in sys.path if each.endswith(_PACKAGE_FOLDERS))
        site_packages = next(folder.glob("lib/*/site-packages"))
        added = "".join(f"; site.addsitedir({each!a})" for each in below)
        (site_packages / "zz-dlctl.pth").write_text(f"import site{added}\n")
        if (pip_settings := Path(sys.prefix, "pip.conf")).is_file():
            shutil.copy(pip_settings, folder)
        return site_packages

    def _hide_mismatched_packages(self, folder: Path, site_packages: Path) -> None:
        """If tasks get another torch than the host's, hide the packages built for the host's."""
        path = json.loads((folder / "path.json").read_text())
        hidden = packages.built_for_another_torch(path) if self._has_installed_torch else {}
        (folder / "hidden.json").write_text(json.dumps(sorted(hidden)))
        if self._has_installed_torch:
            # None in sys.modules makes an import fail. This list replaces that of a lower layer.
            modules = sorted(module for each in hidden.values() for module in each)
            (site_packages / "zzz-dlctl-hidden.pth").write_text(
                "import sys; [__import__('sys').modules.pop(name) for name, module in "
                "list(sys.modules.items()) if module is None]; "
                f"sys.modules.update(dict.fromkeys({modules!a}))\n"
            )

    def _run(self, command: list[str], variables: Mapping[str, str], cwd: Path) -> None:
        logger.info("running %s", shlex.join(command))
        output = self.installer_output
        with subprocess.Popen(
            command,
            cwd=cwd,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as self._installer:
            output.extend(filter(None, map(str.strip, self._installer.stdout or ())))
        if self._installer.returncode:
            raise RuntimeError("\n".join(output) or f"exit code {self._installer.returncode}")


def _prepend_to_pythonpath(variables: Mapping[str, str], folders: list[str]) -> dict[str, str]:
    """Put these folders first on PYTHONPATH. Without one nothing shadows them, so none is set."""
    if not variables.get("PYTHONPATH"):
        return dict(variables)
    return {**variables, "PYTHONPATH": os.pathsep.join([*folders, variables["PYTHONPATH"]])}


def markers() -> dict[str, str]:
    """Return this host's values for the environment markers in requirements."""
    return {
        "python_version": "{}.{}".format(*sys.version_info),
        "python_full_version": sys.version.split()[0],
        "sys_platform": sys.platform,
        "platform_system": os.uname().sysname,
        "platform_machine": os.uname().machine,
    }
