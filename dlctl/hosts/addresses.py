"""Finds the address at which each host's peers can reach it, and tests the links between hosts.

Host names are no help: a name may be an alias that only the launcher knows, and on Debian a host's
own name resolves to 127.0.1.1. So a host opens a beacon (a test listener) on its likeliest address,
and every peer tries to connect. If one cannot, the next address is tried.
"""

from __future__ import annotations

import ipaddress
import logging
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dlctl.agent.network import with_subnet
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.agent_client import CallFailed
from dlctl.hosts.host import Host
from dlctl.protocol import rpc
from dlctl.protocol.host_facts import NetworkFacts
from dlctl.protocol.rpc import BeaconAddress
from dlctl.spec.cluster.address import Address

logger = logging.getLogger(__name__)

REACH_SECONDS = 3
_MEASURE_SECONDS = 0.7
_MAX_CANDIDATES = 3
_LOOPBACK = "127.0.0.1"
_Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


class _FailedAddress(NamedTuple):
    """An address that was tried: the peers that could not reach it, and the first one's reason."""

    peers: list[str]
    reason: str


def find_addresses(hosts: Sequence[Host]) -> dict[str, str]:
    """Return an address for each host that all the others can reach, or raise HostError."""
    candidates = rank_addresses({host.name: host.facts["network"] for host in hosts})
    for host in hosts:
        if host.settings.address:
            candidates[host.name] = [host.settings.address]
    found: dict[str, str] = {}
    failures: dict[str, list[_FailedAddress]] = {host.name: [] for host in hosts}
    for attempt in range(_MAX_CANDIDATES):
        beacons = {
            host: _open_beacon(host, candidates[host.name][attempt])
            for host in hosts
            if host.name not in found and attempt < len(candidates[host.name])
        }
        failed = _failed_addresses(hosts, beacons) if beacons else {}
        for host, (address, _, _) in beacons.items():
            host.client.call(rpc.CloseBeacon())
            if host in failed:
                logger.debug("%s: not reachable at %s", host.name, failed[host].reason)
                failures[host.name].append(failed[host])
            else:
                logger.debug("%s: its peers reach it at %s", host.name, address)
                found[host.name] = address
    if unreachable := [host.name for host in hosts if host.name not in found]:
        raise combine_errors([_unreachable_error(name, failures[name]) for name in unreachable])
    return found


def reserve_ports(host: Host, address: str, ports: Mapping[str, int | None]) -> dict[str, Address]:
    """Reserve a port on the host for each of these tasks, and return the tasks' addresses.

    The ports that the spec names are reserved first, so that none is given out as a free port.
    """
    return {
        task: Address(address, host.reserve_port(task, address, ports[task]))
        for task in sorted(ports, key=lambda task: ports[task] is None)
    }


def unreachable_pairs(addresses: Mapping[Host, str]) -> list[tuple[str, str]]:
    """Return (source, target) for each host that cannot reach another at its address."""
    beacons = {host: _open_beacon(host, address) for host, address in addresses.items()}
    failures = _failed_connections(list(addresses), beacons)
    pairs = [(source.name, target.name) for source, target, _ in failures]
    for host in beacons:
        host.client.call_async(rpc.CloseBeacon())
    return pairs


def measure_link_speeds(addresses: Mapping[Host, str]) -> dict[tuple[str, str], float]:
    """Return the speed from each host to the next in a ring, in bytes a second."""
    hosts = list(addresses)
    ring = list(zip(hosts, [*hosts[1:], hosts[0]], strict=True)) if hosts[1:] else []
    beacons = {host: _open_beacon(host, address) for host, address in addresses.items()}
    speeds = {}
    # With these three rounds, no host takes part in two measurements at once.
    for links in (ring[:-1:2], ring[1:-1:2], ring[-1:]):
        replies = [
            source.client.call_async(
                rpc.MeasureLink(beacon=beacons[target], seconds=_MEASURE_SECONDS)
            )
            for source, target in links
        ]
        for (source, target), reply in zip(links, replies, strict=True):
            speeds[source, target] = source.client.result(reply, "measure link")
    for host in beacons:
        host.client.call_async(rpc.CloseBeacon())
    return {(source.name, target.name): speeds[source, target] for source, target in ring}


def rank_addresses(networks: Mapping[str, NetworkFacts]) -> dict[str, list[str]]:
    """Return each host's addresses, with the one that its peers most likely reach first."""
    # Hosts that have the same network stack are one machine under several names.
    stacks = {network["stack"]: _routable(network) for network in networks.values()}
    if len(stacks) == 1:
        return {host: [_loopback_of(network)] for host, network in networks.items()}
    machines_with_ip = Counter(each.ip for routable in stacks.values() for each in routable)
    machines_in_subnet = Counter(
        subnet for routable in stacks.values() for subnet in {each.network for each in routable}
    )

    def ranked(network: NetworkFacts) -> list[str]:
        speeds = _routable(network)

        def sort_key(interface: _Interface) -> tuple[int, ...]:
            is_shared_by_all = machines_in_subnet[interface.network] == len(stacks)
            return (
                interface.version,
                not is_shared_by_all,
                not interface.is_private,
                -speeds[interface] if is_shared_by_all else 0,
                str(interface.ip) != network["ssh_address"],
                -machines_in_subnet[interface.network],
            )

        # An address that several machines have, such as Docker's bridge, leads each to itself.
        unique = (interface for interface in speeds if machines_with_ip[interface.ip] == 1)
        return [str(interface.ip) for interface in sorted(unique, key=sort_key)]

    return {host: ranked(network) for host, network in networks.items()}


def _routable(network: NetworkFacts) -> dict[_Interface, int]:
    """Return the speed of each interface that another machine might reach."""
    speeds = {with_subnet(each): each["speed"] for each in network["interfaces"]}
    return {
        interface: speed
        for interface, speed in speeds.items()
        if not interface.is_loopback and not interface.is_link_local
    }


def _loopback_of(network: NetworkFacts) -> str:
    ssh_address = network["ssh_address"] or ""
    return ssh_address if ssh_address.startswith("127.") else _LOOPBACK


def _open_beacon(host: Host, address: str) -> BeaconAddress:
    token = secrets.token_hex(8)
    try:
        bound_address, port = host.client.call(rpc.OpenBeacon(address=address, token=token))
    except CallFailed as error:
        choices = ", ".join(str(each.ip) for each in _routable(host.facts["network"])) or "none"
        raise HostError(
            f"{host.name}: cannot listen on {address}: {error.reason.lower()}",
            f"set its address to one of its own ({choices}), or leave that out",
            host=host.name,
        ) from None
    return bound_address, port, token


def _failed_addresses(
    hosts: Sequence[Host], beacons: Mapping[Host, BeaconAddress]
) -> dict[Host, _FailedAddress]:
    failed: dict[Host, _FailedAddress] = {}
    for source, target, reason in _failed_connections(hosts, beacons):
        text = f"{beacons[target][0]} from {source.name}: {reason}"
        failed.setdefault(target, _FailedAddress([], text)).peers.append(source.name)
    return failed


def _failed_connections(
    hosts: Sequence[Host], beacons: Mapping[Host, BeaconAddress]
) -> Iterator[tuple[Host, Host, str]]:
    """Have every host connect to every beacon. Yield (source, target, reason) for each failure."""
    call = rpc.ReachBeacons(beacons=list(beacons.values()), seconds=REACH_SECONDS)
    replies = [host.client.call_async(call) for host in hosts]
    for source, reply in zip(hosts, replies, strict=True):
        reasons = source.client.result(reply, "reach its peers")
        for target, reason in zip(beacons, reasons, strict=True):
            if reason:
                yield source, target, reason


def _unreachable_error(host: str, attempts: list[_FailedAddress]) -> DlctlError:
    peers = min((attempt.peers for attempt in attempts), key=len, default=["the other hosts"])
    names = ", ".join(peers[:5]) + (f" and {len(peers) - 5} more" if peers[5:] else "")
    no_candidates = "it has no address but loopback, and ones that other hosts have too"
    return HostError(
        f"{host}: {names} cannot reach it; a firewall may stand between them",
        *([attempt.reason for attempt in attempts] or [no_candidates]),
        "let the hosts reach each other on any TCP port, or set its `address` in the cluster spec",
        host=host,
    )
