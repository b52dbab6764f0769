"""Builds the uv or pip command that installs packages with the host's own index settings."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# `{}` stands for XDG_CONFIG_HOME.
_PIP_FILES = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "{}/pip/pip.conf")
_UV_FILES = ("/etc/uv/uv.toml", "/etc/xdg/uv/uv.toml", "{}/uv/uv.toml")
_SETTINGS = ("INDEX", "EXTRA_INDEX", "DEFAULT_INDEX", "FIND_LINKS", "NO_INDEX", "CONFIG_FILE")


def install_command(
    venv: Path,
    requirements: Path,
    constraints: Sequence[str],
    pip: Path | None,
    variables: Mapping[str, str],
    *,
    keeps_torch: bool,
    replaces_torch: bool = False,
) -> list[str]:
    """Return the command that installs a requirements file, to be run in that file's folder.

    `pip` is the folder of a shipped pip, for a Python that has none.
    """
    python, constraints_file = str(venv / "bin/python"), venv / "constraints.txt"
    constraints_file.write_text("".join(f"{line}\n" for line in constraints))
    folders = [variables.get("PATH", ""), *(Path.home() / f"{n}/bin" for n in (".local", ".cargo"))]
    uv = shutil.which("uv", path=os.pathsep.join(map(str, folders)))
    if uv and _prefers_uv(venv, variables, keeps_torch):
        # uv would read a path with a space in it as two paths.
        relative = os.path.relpath(constraints_file, requirements.parent)
        return [uv, "pip", "install", "--python", python, "-r", requirements.name, "-c", relative]
    run_pip = [str(pip / "pip/__pip-runner__.py")] if pip else ["-m", "pip"]
    flags = ["--no-input", "--disable-pip-version-check", "--no-warn-script-location", "--no-user"]
    if replaces_torch:
        # A new torch looks for its CUDA libraries beside itself, and needs its own torchvision.
        flags.append("--ignore-installed")
    files = ["-r", requirements.name, "-c", str(constraints_file)]
    return [python, *run_pip, "install", *flags, *files]


@contextlib.contextmanager
def declared_installed(site_packages: Path, versions: Mapping[str, str]) -> Iterator[None]:
    """Within this block, an installer finds these packages installed, with no dependencies.

    uv does not see the host's packages below a virtual environment, and pip would reject a
    vendor's 2.8.0a0 where a package asks for 2.8.0. Both would then install another torch.
    """
    records = [site_packages / f"{name}-{version}.dist-info" for name, version in versions.items()]
    for record, (name, version) in zip(records, versions.items(), strict=True):
        record.mkdir()
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        (record / "RECORD").touch()
    try:
        yield
    finally:
        for record in records:
            shutil.rmtree(record, ignore_errors=True)


def _prefers_uv(venv: Path, variables: Mapping[str, str], keeps_torch: bool) -> bool:
    """Return whether to install with uv, and not with pip.

    If only one installer has index settings, use it, because uv reads none of pip's.
    Otherwise use uv, unless the host's torch is kept: uv does not see the packages below a venv.
    """
    if variables.get("PIP_CONFIG_FILE") == os.devnull:  # pip then reads none of its files
        others = {name: value for name, value in variables.items() if name != "PIP_CONFIG_FILE"}
        has_pip_settings = _has_settings("PIP_", (), others)
    else:
        has_pip_settings = _has_settings("PIP_", _PIP_FILES, variables)
    has_pip_settings |= (venv / "pip.conf").exists()
    has_uv_settings = _has_settings("UV_", _UV_FILES, variables)
    return has_uv_settings if has_uv_settings != has_pip_settings else not keeps_torch


def _has_settings(prefix: str, files: tuple[str, ...], variables: Mapping[str, str]) -> bool:
    config_home = variables.get("XDG_CONFIG_HOME") or "~/.config"
    prefixes = tuple(prefix + name for name in _SETTINGS)
    return any(name.startswith(prefixes) for name in variables) or any(
        os.path.isfile(os.path.expanduser(file.format(config_home))) for file in files
    )
