"""The ways to an sshd that need no other SSH connection: TCP, and a ProxyCommand."""

from __future__ import annotations

import concurrent.futures
import contextlib
import socket
import time

from dlctl.transport.background import in_background
from dlctl.transport.process import ProcessStream


def seconds_until(deadline: float) -> float:
    return max(1.0, deadline - time.monotonic())


def start_proxy(command: str) -> ProcessStream:
    return ProcessStream(["/bin/sh", "-c", f"exec {command}"])


def dial(hostname: str, port: int, deadline: float) -> socket.socket:
    # getaddrinfo has no timeout of its own.
    lookup = in_background(socket.getaddrinfo, hostname, port, type=socket.SOCK_STREAM)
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
