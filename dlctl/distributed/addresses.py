"""This module finds the address that a server listens on, and the addresses of its peers."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

from dlctl.spec.cluster.address import Address, TaskName
from dlctl.spec.cluster.config import ClusterConfig, ServerDef


def task_address(cluster: ClusterConfig, task: TaskName) -> Address:
    """Return where peers reach a task. Its host's `address` setting replaces the host's name."""
    address = Address.parse(cluster.jobs[task.job][task.index])
    return Address(cluster.settings_for(address).address or address.host, address.port)


def listen_host(server_def: ServerDef) -> str:
    """Return the one address that a task listens on. It never listens on all interfaces."""
    cluster = server_def.cluster
    host = task_address(cluster, server_def.task).host
    # Debian resolves a host's own name to 127.0.1.1, where no peer would find it.
    if _is_name(host) and host != "localhost" and _is_loopback(_source_address(host)):
        for peer in dict.fromkeys(task_address(cluster, task).host for task in cluster.tasks()):
            if (source := _source_address(peer)) and not _is_loopback(source):
                return source
    return host


def _source_address(host: str) -> str | None:
    """Return the local address that packets to a host would come from, without sending any."""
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
