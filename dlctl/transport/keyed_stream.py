"""A byte stream straight to another host's agent, with no SSH."""

from __future__ import annotations

from dlctl.protocol.keyed_socket import KeyedSocket
from dlctl.transport.stream import Stream

_CONNECT_SECONDS = 3


class KeyedStream(Stream):
    """Connects to the port that an agent has opened to the holders of its run's key."""

    def __init__(self, address: tuple[str, int], key: str) -> None:
        self._connection = KeyedSocket.connect(address, key, _CONNECT_SECONDS)
        self._connection.link.settimeout(None)
        super().__init__(lambda limit: b"")

    def receive(self, limit: int) -> bytes:
        return self._connection.recv(limit)

    def send(self, data: bytes) -> None:
        self._connection.sendall(data)

    def close(self) -> None:
        self._connection.close()
