"""This module writes a package index in a folder, so that installing needs no network."""

import sysconfig
import zipfile
from importlib import metadata

from dlctl.hosts.environment.requirements import LIBRARIES


def write_wheel(folder, name, version, files, needs=()):
    stem = f"{name.replace('.', '_')}-{version}"
    facts = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    files = files | {
        f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *facts, ""]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def write_libraries(folder):
    """Write small wheels of dlctl's dependencies, which only link to the installed packages."""
    for name in LIBRARIES:
        real, files = metadata.distribution(name), {f"{name}.pth": sysconfig.get_path("purelib")}
        if name == "torch":  # newer releases find their own gloo by an entry point
            entry_points = real.read_text("entry_points.txt") or ""
            files[f"torch-{real.version}.dist-info/entry_points.txt"] = entry_points
        write_wheel(folder, name, real.version, files)
