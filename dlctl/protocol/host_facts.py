"""What an agent reports about its host, in reply to `ProbeHost`. The keys are frozen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict


class GpuFacts(TypedDict):
    """One GPU. A field is None where nvidia-smi does not report it."""

    uuid: str
    free_bytes: int | None
    total_bytes: int | None
    capability: str | None
    name: str | None


class NvidiaFacts(TypedDict):
    """The host's NVIDIA driver and GPUs: the JSON form of a `GpuReport`."""

    gpus: dict[str, GpuFacts]
    driver: str | None
    compat_driver: str | None
    error: Sequence[str]


class TorchBuildFacts(TypedDict):
    """The installed build of torch: the JSON form of a `TorchBuild`."""

    version: str
    cuda: str | None
    rocm: str | None
    architectures: Sequence[str]
    nccl: str | None


class ResourceFacts(TypedDict):
    """The host's cores, memory and usable GPUs: the fields of `spec.Resources`."""

    machine: str
    cores: int
    memory_bytes: int
    gpus: dict[str, int | None]
    uuids: dict[str, str]
    busy: list[str]
    unusable: dict[str, str]
    gpu_error: list[str]


class HostResourceFacts(ResourceFacts):
    """The host's resources, and which of its GPUs other runs have locked."""

    claimed: list[str]


class InterfaceFacts(TypedDict):
    """One address of a network interface that is up."""

    name: str
    address: str
    prefix: int
    """The length of the subnet's prefix, in bits."""
    speed: int
    """The link speed in Mbit/s, or 0 if it is unknown."""


class NetworkFacts(TypedDict):
    """The host's network interfaces."""

    stack: str
    """An ID that is equal for hosts that share a machine and a network namespace."""
    ssh_address: str | None
    """The host's own address in the launcher's SSH connection."""
    interfaces: list[InterfaceFacts]


class HostFacts(TypedDict):
    """The host's Python, packages, hardware and network, as the run's tasks would find them."""

    python: str
    """The path of the interpreter that tasks run in."""
    python_version: str
    missing: list[str]
    """Those of the requested libraries that cannot be imported."""
    packages: dict[str, str]
    """The version of each installed package, by its canonical name."""
    hidden_packages: list[str]
    """The packages that tasks cannot import, because they are built for another torch."""
    markers: dict[str, str]
    """The values for the environment markers in requirements."""
    disk_bytes: int
    """The free space in the agent's folder."""
    torch: str | None
    torch_build: TorchBuildFacts | None
    nvidia: NvidiaFacts
    resources: HostResourceFacts
    login_error: str | None
    """Why some or all of the login shell's variables may be missing."""
    network: NetworkFacts
    folder: str
    """The absolute path of the agent's folder."""
