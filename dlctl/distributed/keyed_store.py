"""This module has a key-value store for torch.distributed that admits only holders of a key.

It takes the place of torch's TCPStore, which lets anyone read and write.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Literal, TypedDict

import torch.distributed as dist

from dlctl.protocol.frames import encode_frame, read_frame
from dlctl.protocol.keyed_socket import KeyedListener, KeyedSocket

_CONNECT_SECONDS = 30


class _Request(TypedDict, total=False):
    """One operation. Its value, and the reply's, travel as the frame's raw bytes."""

    operation: Literal["set", "get", "add", "compare_set", "delete", "count"]
    keys: Sequence[str]
    seconds: float
    """How long `get` waits for all of the keys. It then returns the value of the last."""
    number: int
    """The amount to add, or the length of the expected value that precedes the new one."""


class KeyedStoreServer:
    """This serves a store on a socket that is already listening."""

    def __init__(self, listener: socket.socket, key: str) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._clients: set[KeyedSocket] = set()
        self._listener = KeyedListener(listener, key, self._serve)

    def close(self) -> None:
        self._listener.close()
        for client in list(self._clients):
            client.close()

    def _serve(self, client: KeyedSocket) -> None:
        self._clients.add(client)
        try:
            while True:
                request, data = read_frame(client.recv)
                with self._changed:
                    number, value = self._carry_out(request, data)
                client.sendall(encode_frame({"number": number}, value))
        finally:
            self._clients.discard(client)

    def _carry_out(self, request: _Request, data: bytes) -> tuple[int, bytes]:
        values, keys = self._values, request["keys"]
        match request["operation"]:
            case "count":
                return len(values), b""
            case "get":
                found = self._changed.wait_for(lambda: values.keys() >= {*keys}, request["seconds"])
                return found, values[keys[-1]] if found and keys else b""
            case "delete":
                return values.pop(keys[0], None) is not None, b""
            case "add":
                data = b"%d" % (int(values.get(keys[0], 0)) + request["number"])
            case "compare_set":
                expected, data = data[: request["number"]], data[request["number"] :]
                if values.get(keys[0], b"") != expected:
                    return 0, values.get(keys[0], expected)
        values[keys[0]] = data
        self._changed.notify_all()
        return 0, data


class KeyedStore(dist.Store):
    """This is a client of a `KeyedStoreServer`. Any thread may use it.

    torch keeps no reference to the Python side of a store, so its owner must.
    """

    timeout: timedelta

    def __init__(self, address: tuple[str, int], key: str, connect_seconds: float) -> None:
        super().__init__()
        self._address, self._key = address, key
        self._idle = [KeyedSocket.connect(address, key, connect_seconds)]

    def set(self, key: str, value: str | bytes) -> None:
        self._ask({"operation": "set", "keys": [key]}, _as_bytes(value))

    def get(self, key: str) -> bytes:
        return self._wait_for([key], self.timeout)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._wait_for(keys, timeout or self.timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._ask({"operation": "get", "keys": keys, "seconds": 0})[0])

    def add(self, key: str, value: int) -> int:
        return int(self._ask({"operation": "add", "keys": [key], "number": value})[1])

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        old, new = _as_bytes(expected), _as_bytes(desired)
        request: _Request = {"operation": "compare_set", "keys": [key], "number": len(old)}
        return self._ask(request, old + new)[1]

    def delete_key(self, key: str) -> bool:
        return bool(self._ask({"operation": "delete", "keys": [key]})[0])

    def num_keys(self) -> int:
        return self._ask({"operation": "count", "keys": []})[0]

    deleteKey, getNumKeys = delete_key, num_keys  # torch calls these two by their C++ names

    def clone(self) -> KeyedStore:
        """NCCL asks for a copy so that its calls block no others, and here none do."""
        return self

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _wait_for(self, keys: Sequence[str], timeout: timedelta) -> bytes:
        seconds = timeout.total_seconds()
        found, value = self._ask({"operation": "get", "keys": keys, "seconds": seconds})
        if not found:
            raise dist.DistStoreError(f"waited {seconds:g} s for {', '.join(keys)} in the store")
        return value

    def _ask(self, request: _Request, data: bytes = b"") -> tuple[int, bytes]:
        try:
            with self._connection() as connection:
                connection.sendall(encode_frame(request, data))
                reply, value = read_frame(connection.recv)
        except (EOFError, OSError) as error:
            raise dist.DistNetworkError(f"Connection closed by peer: the store: {error}") from None
        return reply["number"], value

    @contextlib.contextmanager
    def _connection(self) -> Iterator[KeyedSocket]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = KeyedSocket.connect(self._address, self._key, _CONNECT_SECONDS)
        connection.link.settimeout(None)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
