"""Where a server listens, and where its peers are."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig, ServerDef


def task_address(cluster: ClusterConfig, task: TaskName) -> Address:
    address = Address.parse(cluster.jobs[task.job][task.index])
    return Address(cluster.settings_for(address).address or address.host, address.port)


def listen_host(server_def: ServerDef) -> str:
    """The task's own address, never all of the machine's."""
    cluster = server_def.cluster
    host = task_address(cluster, server_def.task).host
    # Debian resolves a host's own name to 127.0.1.1, where no peer would find it.
    if _is_name(host) and host != "localhost" and _is_loopback(_source_towards(host)):
        for peer in dict.fromkeys(task_address(cluster, task).host for task in cluster.tasks()):
            if (source := _source_towards(peer)) and not _is_loopback(source):
                return source
    return host


def _source_towards(host: str) -> str | None:
    """The address that packets to that host would come from. None are sent."""
    with contextlib.suppress(OSError):
        family, kind, _, _, where = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(where)
            return route.getsockname()[0]
    return None


def _is_loopback(address: str | None) -> bool:
    return address is not None and ipaddress.ip_address(address).is_loopback


def _is_name(host: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return True
