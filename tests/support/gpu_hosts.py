"""This module fakes nvidia-smi and torch builds, so that a test can describe any GPU host."""

import contextlib
import json
import secrets
import shlex
import sys
import venv
from typing import NamedTuple

from dlctl.backends.connector import Connector
from dlctl.hosts.environment.requirements import LIBRARIES, HostRequirements
from dlctl.hosts.fleet import Fleet
from dlctl.signals import Interrupts
from dlctl.spec.cluster.config import HostSettings


class Card(NamedTuple):
    """This is one GPU that the fake nvidia-smi reports."""

    name: str
    capability: str
    total_mib: int
    used_mib: int = 500
    process: tuple[int, str] | None = None  # the pid and the path of a program that uses it


P100 = Card("Tesla P100", "6.0", 16384)
V100 = Card("Tesla V100", "7.0", 32768)
A100 = Card("NVIDIA A100", "8.0", 81920)
B200 = Card("NVIDIA B200", "10.0", 183359)
NGC = "2.8.0a0+5228986c39.nv25.05"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"

_NVIDIA_SMI = """
import json, sys
rows = json.loads(sys.argv[1])
assert sys.argv[3] == "--format=csv,noheader,nounits"
subject, _, fields = sys.argv[2].partition("=")
fields = fields.split(",")
for field in (field for field in fields if field not in rows[0]):
    print(f'Field "{field}" is not a valid field to query.')
    sys.exit(2)
for row in (row for row in rows if subject == "--query-gpu" or row["pid"]):
    print(*(row[field] for field in fields), sep=", ")
"""


def write_command(folder, name, body):
    """Write a shell script that also adds a line to `folder/calls` each time it runs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\necho >> {shlex.quote(str(folder))}/calls\n{body}\n")
    (folder / name).chmod(0o755)


def write_nvidia_smi(folder, cards, driver="580.65.06", uuids=None):
    """Write an nvidia-smi that answers queries about these GPUs. Return their UUIDs."""
    uuids = uuids or [f"GPU-test-{secrets.token_hex(6)}" for _ in cards]
    rows = [
        {
            "index": index,
            "uuid": uuids[index],
            "gpu_uuid": uuids[index],
            "utilization.gpu": 97 if card.process else 0,
            "pid": card.process and card.process[0],
            "process_name": card.process and card.process[1],
            "used_memory": card.used_mib,
            "name": card.name,
            "memory.total": card.total_mib,
            "memory.free": card.total_mib - card.used_mib,
            "driver_version": driver,
            **({"compute_cap": card.capability} if driver >= "500" else {}),
        }
        for index, card in enumerate(cards)
    ]
    command = shlex.join([sys.executable, "-IS", "-c", _NVIDIA_SMI, json.dumps(rows)])
    write_command(folder, "nvidia-smi", f'exec {command} "$@"')
    return [row["uuid"] for row in rows]


def torch_files(version, cuda=None, hip=None, architectures=""):
    """Return the files of a fake torch that dlctl can probe, by their paths in site-packages."""
    return {
        "torch/__init__.py": "from .version import __version__",
        "torch/version.py": f"__version__ = {version!r}\ncuda: str = {cuda!r}\nhip = {hip!r}\n",
        "torch/lib/libtorch_python.so": f"\0ipc_h{architectures}\0",
    }


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_package(folder, name, version, files=None, needs=()):
    """Write the files of an installed package."""
    files = files or {f"{name}/__init__.py": f"__version__ = {version!r}"}
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    record = f"{name.replace('-', '_').replace('.', '_')}-{version}.dist-info"
    metadata = "\n".join(["Metadata-Version: 2.1", *lines, ""])
    listing = "".join(f"{path},,\n" for path in files)
    write_files(folder, files | {f"{record}/METADATA": metadata, f"{record}/RECORD": listing})


class GpuHost:
    """This is a separate Python with fake GPUs, a fake torch and fakes of dlctl's dependencies."""

    def __init__(self, folder, cards=(), driver="580.65.06", torch=None, nccl=None, **build):
        self.bin, self.python = folder / "bin", folder / "bin/python"
        venv.create(folder, symlinks=True)
        self.libraries = next(folder.glob("lib/*/site-packages"))
        self.uuids = write_nvidia_smi(self.bin, cards, driver) if cards else []
        for name in LIBRARIES.keys() - {"torch"}:
            write_package(self.libraries, name, "99", {f"{name.replace('.', '/')}.py": ""})
        if torch:
            write_package(self.libraries, "torch", torch, torch_files(torch, **build))
        if nccl:
            write_package(self.libraries, f"nvidia-nccl-cu{build['cuda'][:2]}", nccl)

    def settings(self, variables=None, **settings):
        variables = {"PATH": str(self.bin), **(variables or {})}
        return HostSettings(python=str(self.python), variables=variables, **settings)


@contextlib.contextmanager
def probed(settings, outfit=None, name="localhost"):
    """Probe the host with a real agent on this machine."""
    fleet = Fleet({"localhost": settings}, outfit or HostRequirements(), Connector(), Interrupts())
    with contextlib.closing(fleet):
        host = fleet.hosts["localhost"]
        fleet.connect(host)
        host.probe()
        host.name = name
        yield host
