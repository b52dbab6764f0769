"""Lists the packages that a Python has installed, from their metadata."""

from __future__ import annotations

import os
import re
import sys

from .torch_builds import base_version

_RECORD = re.compile(r"([A-Za-z0-9_.]+)-([^-]+)(-py[0-9.]+)?\.(dist|egg)-info")
_TORCH_PIN = re.compile(r"torch\s*\(?==\s*(\d+(?:\.\d+)*)(?!.*\bextra\b)")


def installed() -> dict[str, str]:
    """Return each package's version. importlib.metadata would take ten times as long."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for found in filter(None, map(_RECORD.fullmatch, os.listdir(folder))):
            versions.setdefault(_canonical(found[1]), found[2])
    return versions


def built_for_another_torch(path: list[str]) -> dict[str, list[str]]:
    """Return the modules of each package on this path that pins another torch than is there."""
    from importlib import metadata

    visible: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions(path=path):
        visible.setdefault(_canonical(package.metadata["Name"] or ""), package)
    torch = f"{base_version(visible['torch'].version)}." if "torch" in visible else ""
    found = {}
    for name, package in visible.items():
        pins = [pin[1] for pin in map(_TORCH_PIN.match, package.requires or ()) if pin]
        if torch and pins and not any(torch.startswith(f"{pin}.") for pin in pins):
            sources = (file for file in package.files or () if file.suffix in (".py", ".so"))
            modules = {file.parts[0].partition(".")[0] for file in sources}
            found[name] = sorted(modules - {"", "test", "tests"}) or [name.replace("-", "_")]
    return found


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
