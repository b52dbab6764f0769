"""What a host has to offer to a run, and which of its GPUs tasks should take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlctl.errors import HostError
from dlctl.spec.cluster.config import HostSettings

CPU_HINT = "or use CPUs: --set 'cluster.defaults.devices=[cpu]'"
TRAIN_ON_CPU_HINT = "or train on CPUs with --set training.device=cpu"


@dataclass(frozen=True)
class Resources:
    """What a host has to offer. None is unknown, as for a host that was not contacted.

    Run folders store these, so a new field needs a default.
    """

    machine: str
    """The same for hosts that are one machine, and so share its cores and memory."""
    cores: int | None = None
    memory_bytes: int | None = None
    gpus: Mapping[str, int | None] | None = None
    """The free bytes of each GPU that its torch can use, by device name (`cuda:0`)."""
    claimed: Sequence[str] = ()
    """The GPUs that another dlctl run holds."""
    busy: Sequence[str] = ()
    """The GPUs on which some program has allocated memory."""
    uuids: Mapping[str, str] = field(default_factory=dict)
    unusable: Mapping[str, str] = field(default_factory=dict)
    """For each GPU that its torch cannot use, the reason."""
    gpu_error: Sequence[str] = ()
    """If the host has GPUs and none can be used: the cause, and then the remedies."""

    def with_settings(self, settings: HostSettings) -> Resources:
        """With what the spec says in place of what was probed."""
        gpus = self.gpus
        if gpus is not None and settings.device_memory:
            gpus = dict.fromkeys(gpus, settings.device_memory)
        return replace(self, memory_bytes=settings.memory or self.memory_bytes, gpus=gpus)

    def gpus_by_preference(self) -> list[str]:
        """The GPUs in the order to take them: free, then the least filled, then claimed."""
        gpus = self.gpus or {}

        def order(gpu: str) -> tuple[bool, bool, int]:
            is_busy = gpu in self.busy
            return gpu in self.claimed, is_busy, -(gpus[gpu] or 0) if is_busy else 0

        return sorted(gpus, key=order)

    def gpu_id(self, gpu: str) -> tuple[str, str]:
        """Tells GPUs apart across hosts: two containers on one machine may each have a cuda:0."""
        return self.machine, self.uuids.get(gpu, gpu)

    def check_gpus(self, host: str, listed: Sequence[str] | None, cpu_hint: str = CPU_HINT) -> None:
        """Raises if the host's GPUs cannot be used, unless its `devices` setting asks for none."""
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
    """The GPUs that a host's tasks may take, in the order to take them."""
    listed = settings.devices
    return [name for name in listed if name != "cpu"] if listed else resources.gpus_by_preference()


def gpu_indexes(gpus: Sequence[str]) -> list[int]:
    return [int(gpu.partition(":")[2]) for gpu in gpus]
