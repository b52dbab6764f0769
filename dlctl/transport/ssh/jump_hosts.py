"""Connections to jump hosts. Each is shared by all hosts behind it, and closed after the last."""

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


class NotForwarded(Exception):
    """The jump host is there, and does not reach the host behind it."""


@dataclass
class _Shared:
    transport: Future[paramiko.Transport] = field(default_factory=Future)
    ending: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    users: int = 0


class Jumps:
    def __init__(self, log_in: LogIn) -> None:
        self._log_in = log_in
        self._shared: dict[Destination, _Shared] = {}
        self._changing = threading.Lock()

    @contextlib.contextmanager
    def tunnel(self, jump: Destination, target: Destination) -> Iterator[paramiko.Channel]:
        with self._using(jump) as shared:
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
                    # It may be this link that is dead. Those who use it find out for themselves.
                    self._retire(jump, shared)
                raise NotForwarded(reason) from None
            try:
                yield channel
            finally:
                with contextlib.suppress(OSError, EOFError):
                    channel.close()

    @contextlib.contextmanager
    def _using(self, jump: Destination) -> Iterator[_Shared]:
        with self._changing:
            shared = self._shared.get(jump)
            if is_first := shared is None or _has_ended(shared.transport):
                shared = self._shared[jump] = _Shared()
            assert shared is not None
            shared.users += 1
        try:
            if is_first:
                try:
                    shared.transport.set_result(self._log_in(jump, shared.ending))
                except BaseException as error:
                    shared.transport.set_exception(error)
            yield shared
        finally:
            with self._changing:
                shared.users -= 1
                if (is_last := not shared.users) and self._shared.get(jump) is shared:
                    del self._shared[jump]
            if is_last:
                shared.ending.close()

    def _retire(self, jump: Destination, shared: _Shared) -> None:
        with self._changing:
            if self._shared.get(jump) is shared:
                del self._shared[jump]


def _has_ended(transport: Future[paramiko.Transport]) -> bool:
    return transport.done() and bool(transport.exception() or not transport.result().is_active())
