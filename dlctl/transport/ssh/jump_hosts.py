"""Implements ProxyJump for paramiko, with a pool of connections to jump hosts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

import paramiko

from dlctl.transport.ssh.destination import Destination

WINDOW_BYTES = 8 << 20
LogIn = Callable[[Destination, contextlib.ExitStack], paramiko.Transport]
"""Logs in to a host, and adds what closes the connection to the exit stack."""


class ForwardingError(Exception):
    """The jump host is reachable, but it cannot reach the host behind it."""


@dataclass
class _SharedConnection:
    """One connection to a jump host, with the number of tunnels that use it."""

    transport: Future[paramiko.Transport] = field(default_factory=Future)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    tunnels: int = 0


class JumpHostPool:
    """Shares one connection to each jump host, and closes it when its last tunnel closes."""

    def __init__(self, log_in: LogIn) -> None:
        self._log_in = log_in
        self._connections: dict[Destination, _SharedConnection] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def tunnel(self, jump: Destination, target: Destination) -> Iterator[paramiko.Channel]:
        """Open a channel through `jump` to the SSH port of `target`."""
        with self._acquire(jump) as shared:
            transport = shared.transport.result()
            try:
                channel = transport.open_channel(
                    "direct-tcpip",
                    (target.hostname, target.port),
                    ("127.0.0.1", 0),
                    window_size=WINDOW_BYTES,
                    timeout=target.connect_seconds,
                )
            except (paramiko.SSHException, OSError, EOFError) as error:
                reason = getattr(error, "text", "no answer").lower()
                if not isinstance(error, paramiko.ChannelException):
                    # The connection to the jump host may be dead, so new tunnels get a new one.
                    # The open tunnels keep it until they fail by themselves.
                    self._stop_sharing(jump, shared)
                raise ForwardingError(reason) from None
            try:
                yield channel
            finally:
                with contextlib.suppress(OSError, EOFError):
                    channel.close()

    @contextlib.contextmanager
    def _acquire(self, jump: Destination) -> Iterator[_SharedConnection]:
        with self._lock:
            shared = self._connections.get(jump)
            if is_first := shared is None or _has_ended(shared.transport):
                shared = self._connections[jump] = _SharedConnection()
            assert shared is not None
            shared.tunnels += 1
        try:
            if is_first:
                try:
                    shared.transport.set_result(self._log_in(jump, shared.cleanup))
                except BaseException as error:
                    shared.transport.set_exception(error)
            yield shared
        finally:
            with self._lock:
                shared.tunnels -= 1
                if (is_last := not shared.tunnels) and self._connections.get(jump) is shared:
                    del self._connections[jump]
            if is_last:
                shared.cleanup.close()

    def _stop_sharing(self, jump: Destination, shared: _SharedConnection) -> None:
        with self._lock:
            if self._connections.get(jump) is shared:
                del self._connections[jump]


def _has_ended(transport: Future[paramiko.Transport]) -> bool:
    return transport.done() and bool(transport.exception() or not transport.result().is_active())
