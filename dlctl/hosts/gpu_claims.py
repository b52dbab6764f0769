"""Claims the GPUs that `dlctl serve` uses, so that other dlctl runs keep off them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dlctl.agent.gpu_locks import GpuLocks
from dlctl.agent.probe import hardware
from dlctl.hosts.host import gpus_in_use
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.tasks import Placement


def gpus_to_claim(placement: Placement) -> dict[str, list[str]]:
    """Return each host's GPUs. One that two host names share is claimed by the first alone."""
    claims: dict[str, list[str]] = {name: [] for name in placement.hosts}
    seen = set()
    for task in placement.tasks:
        gpu = placement.hosts[task.host].gpu_id(task.device)
        if task.device != "cpu" and gpu not in seen:
            seen.add(gpu)
            claims[task.host].append(task.device)
    return claims


class LocalGpus:
    """This machine's GPUs, for a server with no agent. Its claims last as long as this process."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._claims, found = GpuLocks(), hardware.resources(variables)
        claimed = [
            gpu for gpu, uuid in found["uuids"].items() if self._claims.is_held_elsewhere(uuid)
        ]
        self.resources = Resources(**found, claimed=claimed)

    def claim(self, gpus: Iterable[str]) -> None:
        if taken := [gpu for gpu in gpus if not self._claims.acquire(self.resources.uuids[gpu])]:
            raise gpus_in_use(LOCALHOST, taken)
