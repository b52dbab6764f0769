"""Lists this host's network interfaces, opens listening sockets, and tests links to peers."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol.keyed_socket import KeyedListener, KeyedSocket, WrongKeyError
from .probe.hardware import machine_id

if TYPE_CHECKING:
    from ipaddress import IPv4Interface, IPv6Interface

    from ..protocol.host_facts import InterfaceFacts, NetworkFacts

REFUSALS = ("connection refused", "connection reset by peer")
"""The answers of `why_unreachable` which show that the host is up, but the port is closed."""
_SILENCE_SECONDS = 30
_BLOCK_BYTES = 1 << 18
_UP_AND_RUNNING = 0x1 | 0x40
_ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class _InterfaceAddress(ctypes.Structure):
    """The first fields of `struct ifaddrs`, from getifaddrs(3)."""

    _fields_ = [
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    ]


def describe() -> NetworkFacts:
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/net")
    ssh = os.environ.get("SSH_CONNECTION", "").split()
    return {
        "stack": f"{machine_id()} {namespace}",
        "ssh_address": ssh[2] if len(ssh) == 4 else None,
        "interfaces": list(interfaces()),
    }


def interfaces() -> Iterator[InterfaceFacts]:
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    try:
        pointer = first.value
        while pointer:
            entry = _InterfaceAddress.from_address(pointer)
            pointer = entry.next
            if entry.address and entry.netmask and ~entry.flags & _UP_AND_RUNNING == 0:
                yield from _read_interface(entry)
    finally:
        libc.freeifaddrs(first)


def _read_interface(entry: _InterfaceAddress) -> Iterator[InterfaceFacts]:
    head = ctypes.string_at(entry.address, 2)
    # macOS puts a length byte before the family.
    family = head[1] if sys.platform == "darwin" else int.from_bytes(head, sys.byteorder)
    if part := _ADDRESS_BYTES.get(family):
        address, mask = (
            ctypes.string_at(at, part.stop)[part] for at in (entry.address, entry.netmask)
        )
        name, speed = entry.name.decode(), 0
        with contextlib.suppress(OSError, ValueError):
            speed = max(0, int(Path("/sys/class/net", name, "speed").read_text()))
        yield {
            "name": name,
            "address": socket.inet_ntop(family, address),
            "prefix": int.from_bytes(mask, "big").bit_count(),
            "speed": speed,
        }


def interface_of(address: str, among: list[InterfaceFacts]) -> str | None:
    """Return the interface with this address, or else with its subnet: `lo` has all of 127/8."""
    from ipaddress import ip_address  # the agent itself never needs this module

    wanted = ip_address(address.partition("%")[0])
    matches = [each for each in among if wanted in with_subnet(each).network]
    matches.sort(key=lambda each: with_subnet(each).ip != wanted)
    return matches[0]["name"] if matches else None


def with_subnet(interface: InterfaceFacts) -> IPv4Interface | IPv6Interface:
    from ipaddress import ip_interface

    return ip_interface(f"{interface['address']}/{interface['prefix']}")


def listen(address: str, port: int) -> socket.socket:
    """Return a listening socket whose port is free again as soon as the socket is closed."""
    found = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)
    family, _, _, _, where = min(found, key=lambda each: each[0] != socket.AF_INET)
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Accepted connections inherit this, and close without leaving the port in TIME_WAIT.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        listener.bind(where)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def open_beacon(listener: socket.socket, key: str) -> KeyedListener:
    """Start a beacon: a listener that peers connect to in order to test their link to this host.

    Its key proves that the address leads here and not to another host. It discards whatever a
    holder of the key sends, so that the link's speed can be measured.
    """
    return KeyedListener(listener, key, _discard)


def _discard(connection: KeyedSocket) -> None:
    connection.link.settimeout(_SILENCE_SECONDS)
    if connection.link.recv(1):
        sink = bytearray(_BLOCK_BYTES)
        while connection.link.recv_into(sink):
            pass


def measure_bytes_per_second(beacon: tuple[str, int], key: str, seconds: float) -> float:
    with KeyedSocket.connect(beacon, key, _SILENCE_SECONDS).link as link:
        block, sent, began = bytes(_BLOCK_BYTES), 0, time.monotonic()
        while time.monotonic() < began + seconds:
            sent += link.send(block)
        link.shutdown(socket.SHUT_WR)
        link.recv(1)  # the beacon closes once it has received everything
        return sent / (time.monotonic() - began)


def why_unreachable(beacon: tuple[str, int], key: str, seconds: float) -> str | None:
    """Return why a beacon cannot be reached from here, or None if it can."""
    try:
        KeyedSocket.connect(beacon, key, seconds).close()
    except WrongKeyError:
        return "another host answers"
    except TimeoutError:
        return f"no answer in {seconds:g} s"
    except OSError as error:
        return str(error.strerror or error).lower()
    return None
