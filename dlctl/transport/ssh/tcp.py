"""The ways to an sshd that need no other SSH connection: TCP, and a ProxyCommand."""

from __future__ import annotations

import concurrent.futures
import contextlib
import socket
import time

from dlctl.concurrency import run_in_thread
from dlctl.transport.process import ProcessStream
from dlctl.transport.ssh.destination import Destination


def seconds_until(deadline: float) -> float:
    return max(1.0, deadline - time.monotonic())


def start_proxy(command: str) -> ProcessStream:
    return ProcessStream(["/bin/sh", "-c", f"exec {command}"])


def dial(destination: Destination) -> socket.socket:
    """Connect by TCP, in as many tries as ConnectionAttempts allows, a second apart."""
    for _ in range(destination.number("ConnectionAttempts", 1) - 1):
        with contextlib.suppress(OSError):
            return _dial_once(destination)
        time.sleep(1)
    return _dial_once(destination)


def _dial_once(destination: Destination) -> socket.socket:
    deadline = time.monotonic() + destination.connect_seconds
    wanted = destination.hostname, destination.port, destination.address_family
    # getaddrinfo has no timeout of its own.
    lookup = run_in_thread(socket.getaddrinfo, *wanted, type=socket.SOCK_STREAM)
    try:
        found = lookup.result(seconds_until(deadline))
    except (concurrent.futures.TimeoutError, UnicodeError):
        raise socket.gaierror from None
    failure: OSError = TimeoutError()
    for position, (family, kind, _, _, where) in enumerate(found):
        try:
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(family, kind))
                connection.settimeout(seconds_until(deadline) / (len(found) - position))
                connection.connect(where)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_failure.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure
