"""This module describes a host's cores, memory and GPUs, and picks the GPUs for its tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings

CPU_HINT = "or use CPUs: --set 'cluster.defaults.devices=[cpu]'"
TRAIN_ON_CPU_HINT = "or train on CPUs with --set training.device=cpu"


@dataclass(frozen=True)
class Resources:
    """These are a host's cores, memory and GPUs. None means unknown, as before it is probed.

    Run folders store these, so a new field needs a default.
    """

    machine: str
    """This identifies the physical machine. Hosts on one machine share its cores and memory."""
    cores: int | None = None
    memory_bytes: int | None = None
    gpus: Mapping[str, int | None] | None = None
    """This maps each GPU that the host's torch can use (`cuda:0`) to its free bytes."""
    claimed: Sequence[str] = ()
    """Another dlctl run holds these GPUs."""
    busy: Sequence[str] = ()
    """Some program has allocated memory on these GPUs."""
    uuids: Mapping[str, str] = field(default_factory=dict)
    unusable: Mapping[str, str] = field(default_factory=dict)
    """This maps each GPU that the host's torch cannot use to the reason."""
    gpu_error: Sequence[str] = ()
    """If the host has GPUs and none can be used, this holds the cause and then the remedies."""
    reserved: Sequence[str] = ()
    """If the queue has given the run these GPUs, it uses no others."""

    def with_settings(self, settings: HostSettings) -> Resources:
        """Return a copy in which the spec's `memory` and `device_memory` replace probed values."""
        gpus = self.gpus
        if gpus is not None and settings.device_memory:
            gpus = dict.fromkeys(gpus, settings.device_memory)
        return replace(self, memory_bytes=settings.memory or self.memory_bytes, gpus=gpus)

    def gpus_by_preference(self) -> list[str]:
        """Return free GPUs first, then busy ones by most free memory, then claimed ones."""
        gpus = self.gpus or {}
        if self.reserved:
            return [gpu for gpu in self.reserved if gpu in gpus]

        def order(gpu: str) -> tuple[bool, bool, int]:
            is_busy = gpu in self.busy
            return gpu in self.claimed, is_busy, -(gpus[gpu] or 0) if is_busy else 0

        return sorted(gpus, key=order)

    def gpu_id(self, gpu: str) -> tuple[str, str]:
        """Return an id that is unique across hosts. Two containers may each have a cuda:0."""
        return self.machine, self.uuids.get(gpu, gpu)

    def check_gpus(self, host: str, listed: Sequence[str] | None, cpu_hint: str = CPU_HINT) -> None:
        """Raise if the host's GPUs cannot be used, unless its `devices` setting lists no GPU."""
        gpus = [device for device in listed or () if device != "cpu"]
        if self.gpu_error and (gpus or not listed):
            problem, *hints = self.gpu_error
            raise HostError(f"{host}: {problem}", *hints, cpu_hint, host=host)
        if self.gpus is not None and (absent := [gpu for gpu in gpus if gpu not in self.gpus]):
            reason = f": {self.unusable[absent[0]]}" if absent[0] in self.unusable else ""
            raise HostError(
                f"{host} has no {absent[0]} that its torch can use{reason}",
                f"it has {', '.join(self.gpus) or 'no usable GPU'}; correct its devices setting",
                host=host,
            )


def gpus_for(settings: HostSettings, resources: Resources) -> list[str]:
    """Return the GPUs that a host's tasks may take, in order of preference."""
    listed = settings.devices
    return [name for name in listed if name != "cpu"] if listed else resources.gpus_by_preference()


def gpu_indexes(gpus: Sequence[str]) -> list[int]:
    return [int(gpu.partition(":")[2]) for gpu in gpus]
