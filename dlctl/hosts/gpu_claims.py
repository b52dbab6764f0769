"""Claims GPUs, so that no two dlctl runs or servers use the same one.

A claim is a file lock on the host. It lasts as long as the agent or process that took it.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence

from dlctl.agent.gpu_locks import GpuLocks
from dlctl.agent.probe import hardware
from dlctl.errors import HostError
from dlctl.hosts.host import Host
from dlctl.protocol import rpc
from dlctl.protocol.gpu_usage import Claimant, ClaimKind
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.placement.resources import Resources
from dlctl.spec.placement.tasks import Placement

logger = logging.getLogger(__name__)


def new_claimant(kind: ClaimKind, name: str, claim_id: str | None = None) -> Claimant:
    return {"id": claim_id or secrets.token_hex(8), "kind": kind, "name": name}


def gpus_to_claim(placement: Placement) -> dict[str, list[str]]:
    """Return each host's GPUs, where tasks may share one, as serving replicas do.

    If two host names are one machine, only the first claims a GPU that both use.
    """
    claims: dict[str, list[str]] = {name: [] for name in placement.hosts}
    seen = set()
    for task in placement.tasks:
        gpu = placement.hosts[task.host].gpu_id(task.device)
        if task.device != "cpu" and gpu not in seen:
            seen.add(gpu)
            claims[task.host].append(task.device)
    return claims


def claim_all_or_none(
    claims: Mapping[Host, Sequence[str]],
    for_each: Callable[[Callable[[Host], None]], object],
    *,
    skips_queue: bool,
) -> None:
    """Claim these GPUs on all hosts. If any cannot be had, release the others and raise.

    `for_each` calls a function for each of the hosts, in parallel.
    """
    try:
        for_each(lambda host: claim_on_host(host, claims[host], skips_queue=skips_queue))
    except HostError:
        for host, devices in claims.items():
            if devices:
                # An agent that does not answer loses its claims when it exits.
                with contextlib.suppress(HostError):
                    host.client.call(rpc.ReleaseGpus(devices=list(devices)))
        raise


def claim_on_host(host: Host, devices: Sequence[str], *, skips_queue: bool) -> None:
    """Have the host's agent claim these GPUs. Claiming a GPU that it holds already is harmless."""
    if devices:  # a host that rejoins may have lost a GPU
        host.resources.check_gpus(host.name, devices)
    if taken := host.client.call(rpc.ClaimGpus(devices=list(devices), skips_queue=skips_queue)):
        raise _gpus_in_use(host.name, taken)
    logger.info("%s: claimed %s", host.name, ", ".join(devices) or "no GPU")


class LocalGpus:
    """This machine's GPUs, for a server that has no agent and so holds the claims itself."""

    def __init__(self, variables: Mapping[str, str], name: str = "") -> None:
        self._locks = GpuLocks(new_claimant("server", name))
        facts = hardware.resources(variables)
        uuids = facts["uuids"]
        claimed = [gpu for gpu in uuids if self._locks.is_held_elsewhere(uuids[gpu])]
        self.resources = Resources(**facts, claimed=claimed)

    def claim(self, devices: Sequence[str]) -> None:
        """Claim all of these GPUs, or none of them."""
        uuids = self.resources.uuids
        if taken := [gpu for gpu in devices if not self._locks.acquire(uuids[gpu])]:
            for gpu in devices:
                self._locks.release(uuids[gpu])
            raise _gpus_in_use(LOCALHOST, taken)


def _gpus_in_use(host: str, devices: list[str]) -> HostError:
    return HostError(
        f"{host}: another dlctl run is using {', '.join(devices)}, or is first in line",
        f"`dlctl ps --hosts {host}` shows whose it is; `dlctl train` queues with --wait forever",
        "or name other GPUs under the host's `devices`",
        host=host,
    )
