"""Finds the address by which each host's peers can reach it.

Names are no help: one may be an alias that only the launcher knows, and on Debian a host's own
resolves to 127.0.1.1. So the likeliest interface is tried from every peer, then the next.
"""

from __future__ import annotations

import ipaddress
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dlctl.agent.network import with_subnet
from dlctl.errors import DlctlError, HostError, combine_errors
from dlctl.hosts.agent_client import CallFailed
from dlctl.hosts.host import Host
from dlctl.protocol.frames import JsonObject

REACH_SECONDS = 3
_MEASURE_SECONDS = 0.7
_MOST_CANDIDATES = 3
_LOOPBACK = "127.0.0.1"
_Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


class _Complaint(NamedTuple):
    peers: list[str]
    text: str


def find_addresses(hosts: Sequence[Host]) -> dict[str, str]:
    ranked = rank_addresses({host.name: host.facts["network"] for host in hosts})
    for host in hosts:
        if host.settings.address:
            ranked[host.name] = [host.settings.address]
    found: dict[str, str] = {}
    failures: dict[str, list[_Complaint]] = {host.name: [] for host in hosts}
    for turn in range(_MOST_CANDIDATES):
        trying = [h for h in hosts if h.name not in found and turn < len(ranked[h.name])]
        beacons = {h: _open_beacon(h, ranked[h.name][turn]) for h in trying}
        complaints = _complaints(hosts, beacons) if beacons else {}
        for host, (address, _, _) in beacons.items():
            host.client.call("close_beacon")
            if host in complaints:
                failures[host.name].append(complaints[host])
            else:
                found[host.name] = address
    if lost := [host.name for host in hosts if host.name not in found]:
        raise combine_errors([_unreachable(name, failures[name]) for name in lost])
    return found


def unreachable_pairs(addresses: Mapping[Host, str]) -> list[tuple[str, str]]:
    """Each host that cannot reach another at its address, with that other one."""
    beacons = {host: _open_beacon(host, address) for host, address in addresses.items()}
    apart = [(peer.name, host.name) for peer, host, _ in _failures(list(addresses), beacons)]
    for host in beacons:
        host.client.call_async("close_beacon")
    return apart


def measure_link_speeds(addresses: Mapping[Host, str]) -> dict[tuple[str, str], float]:
    """Bytes a second from each host to the next. No host takes part in two tests at once."""
    hosts = list(addresses)
    ring = list(zip(hosts, [*hosts[1:], hosts[0]], strict=True)) if hosts[1:] else []
    beacons = {host: _open_beacon(host, address) for host, address in addresses.items()}
    speeds = {}
    for turn in (ring[:-1:2], ring[1:-1:2], ring[-1:]):
        asked = [
            one.client.call_async("measure_link", beacon=beacons[other], seconds=_MEASURE_SECONDS)
            for one, other in turn
        ]
        for (one, other), reply in zip(turn, asked, strict=True):
            speeds[one.name, other.name] = one.client.result(reply, "measure_link")
    for host in beacons:
        host.client.call_async("close_beacon")
    return {(one.name, other.name): speeds[one.name, other.name] for one, other in ring}


def rank_addresses(networks: Mapping[str, JsonObject]) -> dict[str, list[str]]:
    """Each host's addresses, likeliest first, from what the agents' probes describe."""
    # Hosts with one network stack are one machine under several names.
    stacks = {network["stack"]: _routable(network) for network in networks.values()}
    if len(stacks) == 1:
        return {host: [_loopback_of(network)] for host, network in networks.items()}
    holders = Counter(each.ip for routable in stacks.values() for each in routable)
    neighbours = Counter(
        subnet for routable in stacks.values() for subnet in {each.network for each in routable}
    )

    def ranked(network: JsonObject) -> list[str]:
        speeds = _routable(network)

        def demerit(each: _Interface) -> tuple[int, ...]:
            return (
                each.version,
                neighbours[each.network] < len(stacks),
                not each.is_private,
                -speeds[each] if neighbours[each.network] == len(stacks) else 0,
                str(each.ip) != network["ssh_address"],
                -neighbours[each.network],
            )

        # An address that several hosts have, as Docker's bridge, leads each to itself.
        return [str(each.ip) for each in sorted(speeds, key=demerit) if holders[each.ip] == 1]

    return {host: ranked(network) for host, network in networks.items()}


def _routable(network: JsonObject) -> dict[_Interface, int]:
    speeds = {with_subnet(each): each["speed"] for each in network["interfaces"]}
    return {e: speed for e, speed in speeds.items() if not e.is_loopback and not e.is_link_local}


def _loopback_of(network: JsonObject) -> str:
    reached = network["ssh_address"] or ""
    return reached if reached.startswith("127.") else _LOOPBACK


def _open_beacon(host: Host, address: str) -> tuple[str, int, str]:
    token = secrets.token_hex(8)
    try:
        bound, port = host.client.call("open_beacon", address=address, token=token)
    except CallFailed as error:
        own = ", ".join(str(each.ip) for each in _routable(host.facts["network"])) or "none"
        raise HostError(
            f"{host.name}: cannot listen on {address}: {error.reason.lower()}",
            f"set its address to one of its own ({own}), or leave that out",
            host=host.name,
        ) from None
    return bound, port, token


def _complaints(
    hosts: Sequence[Host], beacons: Mapping[Host, tuple[str, int, str]]
) -> dict[Host, _Complaint]:
    """For each beacon that some peer cannot reach, who that is and why."""
    complaints: dict[Host, _Complaint] = {}
    for peer, host, reason in _failures(hosts, beacons):
        text = f"{beacons[host][0]} from {peer.name}: {reason}"
        complaints.setdefault(host, _Complaint([], text)).peers.append(peer.name)
    return complaints


def _failures(
    hosts: Sequence[Host], beacons: Mapping[Host, tuple[str, int, str]]
) -> Iterator[tuple[Host, Host, str]]:
    targets = list(beacons.values())
    asked = [h.client.call_async("reach", beacons=targets, seconds=REACH_SECONDS) for h in hosts]
    for peer, reply in zip(hosts, asked, strict=True):
        for host, reason in zip(beacons, peer.client.result(reply, "reach"), strict=True):
            if reason:
                yield peer, host, reason


def _unreachable(host: str, attempts: list[_Complaint]) -> DlctlError:
    peers = min((each.peers for each in attempts), key=len, default=["the other hosts"])
    who = ", ".join(peers[:5]) + (f" and {len(peers) - 5} more" if peers[5:] else "")
    bare = "it has no address but loopback, and ones that other hosts have too"
    return HostError(
        f"{host}: {who} cannot reach it; a firewall may stand between them",
        *([each.text for each in attempts] or [bare]),
        "let the hosts reach each other on any TCP port, or set its `address` in the cluster spec",
        host=host,
    )
