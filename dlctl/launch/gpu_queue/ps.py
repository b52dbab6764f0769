"""Provides `dlctl.ps`, which finds who is using each host's GPUs, and who is waiting for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlctl.backends.connector import Connector
from dlctl.errors import DlctlError
from dlctl.hosts.agent_client import CallFailed
from dlctl.hosts.host import Host
from dlctl.hosts.provision import connected_fleet
from dlctl.protocol.gpu_usage import GpuUsage, ListedClaim, PostClaim, ReadGpuUsage
from dlctl.protocol.rpc import ListWarmParents
from dlctl.spec.cluster.address import LOCALHOST
from dlctl.spec.cluster.config import ClusterConfig
from dlctl.spec.load.spec_file import PathLike, load_cluster


@dataclass(frozen=True)
class HostUsage:
    """One host, as `dlctl ps --json` has it. If it is down, `error` says why."""

    host: str
    error: str | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)
    """dlctl's runs and servers, on GPUs or not."""
    waiting: list[dict[str, Any]] = field(default_factory=list)
    """The runs that wait for GPUs, in order of arrival."""
    warm: list[dict[str, Any]] = field(default_factory=list)
    """What this user's `--keep-warm` has left, each with its `seconds_left`."""


def ps(
    spec: PathLike | ClusterConfig | None = None,
    *,
    hosts: str | Sequence[str] | None = None,
    accept_new_host_keys: bool = False,
) -> list[HostUsage]:
    """Ask the hosts side by side, as `dlctl ps` does. With neither argument, ask this machine."""
    names = hosts if hosts is None or isinstance(hosts, str) else ",".join(hosts)
    if not isinstance(spec, ClusterConfig):
        spec = cluster_to_list(None if spec is None else Path(spec), names)
    return read_usage(spec, Connector(accept_new_keys=accept_new_host_keys))


def cluster_to_list(spec: Path | None, hosts: str | None) -> ClusterConfig:
    return load_cluster(spec, LOCALHOST if spec is None and hosts is None else hosts)[0]


def read_usage(cluster: ClusterConfig, connector: Connector) -> list[HostUsage]:
    with connected_fleet(cluster, connector, _usage_of) as (fleet, results, errors):
        failed = (name for name in fleet.hosts if name not in results)
        causes: dict[str, DlctlError] = dict(zip(failed, errors, strict=True))
        return [results.get(name) or HostUsage(name, causes[name].message) for name in fleet.hosts]


def _usage_of(host: Host) -> HostUsage:
    host.probe()  # nvidia-smi may be on the login's PATH only
    gpus, error = [], None
    try:
        gpus = host.client.call(ReadGpuUsage(variables=host.variables))
    except CallFailed as failure:
        error = failure.reason
    listing = host.client.call(PostClaim(claim=None, uuids=[gpu["uuid"] for gpu in gpus]))
    devices, now = {gpu["uuid"]: gpu["device"] for gpu in gpus}, listing["now"]
    runs, waiting = {}, {}
    for claim in listing["claims"]:
        entry = {
            "name": claim["name"],
            "user": claim["user"],
            "seconds": max(0, now - claim["since"]),
        }
        held = [devices[uuid] for uuid in claim["holds"] if uuid in devices]
        if claim["needs"]:
            waiting[claim["id"]] = entry | {"needs": claim["needs"]}
        elif held or (claim["kind"] != "queued" and not claim["holds"]):
            kind = "server" if claim["kind"] == "server" else "run"
            runs[claim["id"]] = entry | {"kind": kind, "devices": held}
    rows = [_gpu_row(gpu, listing["claims"], listing["locked"]) for gpu in gpus]
    warm = [{"seconds_left": seconds} for seconds in host.client.call(ListWarmParents())]
    return HostUsage(host.name, error, rows, list(runs.values()), list(waiting.values()), warm)


def _gpu_row(gpu: GpuUsage, claims: list[ListedClaim], locked: list[str]) -> dict[str, Any]:
    holders = [claim for claim in claims if gpu["uuid"] in claim["holds"]]
    holder: dict[str, str | None] | None = None
    if holders:
        last = holders[-1]
        kind = "server" if last["kind"] == "server" else "run"
        holder = {"name": last["name"], "user": last["user"], "kind": kind}
    elif gpu["uuid"] in locked:
        holder = {"name": None, "user": None, "kind": "run"}
    total, free = gpu["total_bytes"], gpu["free_bytes"]
    return {
        **{key: gpu[key] for key in ("device", "uuid", "name", "total_bytes", "utilization")},
        "used_bytes": None if total is None or free is None else total - free,
        "free": not (holder or gpu["is_busy"]),
        "run": holder,
        "processes": gpu["processes"],
    }
