"""Reads and writes the records by which installers know a Python's packages."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from .torch_builds import base_version

_RECORD = re.compile(r"([A-Za-z0-9_.]+)-([^-]+)(-py[0-9.]+)?\.(dist|egg)-info")
_TORCH_PIN = re.compile(r"torch\s*\(?==\s*(\d+(?:\.\d+)*)(?!.*\bextra\b)")


def installed() -> dict[str, str]:
    """Each package's version. importlib.metadata would take ten times as long."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for found in filter(None, map(_RECORD.fullmatch, os.listdir(folder))):
            versions.setdefault(_canonical(found[1]), found[2])
    return versions


@contextlib.contextmanager
def declared_installed(libraries: Path, versions: Mapping[str, str]) -> Iterator[None]:
    """Within this block, an installer finds these packages in `libraries`, with no dependencies.

    uv does not see the host's packages below a virtual environment, and pip would reject a
    vendor's 2.8.0a0 where a package asks for 2.8.0. Both would then install another torch.
    """
    records = [libraries / f"{name}-{version}.dist-info" for name, version in versions.items()]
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


def built_for_another_torch(path: list[str]) -> dict[str, list[str]]:
    """The packages on this path that pin another torch than the one on it, with their modules."""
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
