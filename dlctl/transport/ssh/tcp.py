"""Opens the connection to an sshd that paramiko runs over, by TCP or through a ProxyCommand."""

from __future__ import annotations

import concurrent.futures
import contextlib
import socket
import time

from dlctl.concurrency import run_in_thread
from dlctl.transport.process import ProcessStream
from dlctl.transport.ssh.destination import Destination


def _seconds_until(deadline: float) -> float:
    return max(1.0, deadline - time.monotonic())


def start_proxy_command(command: str) -> ProcessStream:
    """Start a ProxyCommand, whose stdin and stdout lead to the sshd."""
    return ProcessStream(["/bin/sh", "-c", f"exec {command}"])


def connect_tcp(destination: Destination) -> socket.socket:
    """Connect by TCP, with as many attempts as ConnectionAttempts allows, a second apart."""
    for _ in range(destination.number("ConnectionAttempts", 1) - 1):
        with contextlib.suppress(OSError):
            return _connect_once(destination)
        time.sleep(1)
    return _connect_once(destination)


def _connect_once(destination: Destination) -> socket.socket:
    """Try each of the host's addresses in turn, all within the one ConnectTimeout."""
    deadline = time.monotonic() + destination.connect_seconds
    query = destination.hostname, destination.port, destination.address_family
    # getaddrinfo has no timeout of its own.
    lookup = run_in_thread(socket.getaddrinfo, *query, type=socket.SOCK_STREAM)
    try:
        addresses = lookup.result(_seconds_until(deadline))
    except (concurrent.futures.TimeoutError, UnicodeError):
        raise socket.gaierror from None
    failure: OSError = TimeoutError()
    for position, (family, kind, _, _, address) in enumerate(addresses):
        try:
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(family, kind))
                connection.settimeout(_seconds_until(deadline) / (len(addresses) - position))
                connection.connect(address)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_failure.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure
